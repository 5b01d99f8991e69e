"""A sweep by hand in JAX: all runs in one vmap, an epoch in one scan, optax's AdamW, no logging.

It never imports torch, so its weights and its order of data are its own, drawn as torch's are.
It reads which examples runner holds out from `split.npz`.
"""

import itertools
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax import Array
from jax import numpy as jnp

from runner.data.builtin.mnist1d import mnist1d_arrays
from runner.schedules import build

from benchmarks.measure import report

BATCH = 100
Layers = list[tuple[Array, Array]]
# Each layer's inputs and outputs. A convolution's inputs are its taps times its channels.
SHAPES = {
    "mlp": [(40, 100), (100, 100), (100, 10)],
    "cnn": [(5, 25), (75, 25), (75, 25), (125, 10)],
}


def initial(model: str, seed: int) -> Any:
    random = np.random.default_rng(seed)
    return [
        tuple(random.uniform(-1, 1, shape).astype("f") / inputs**0.5 for shape in ((inputs, n), n))
        for inputs, n in SHAPES[model]
    ]


def mlp(layers: Layers, x: Array) -> Array:
    (w1, b1), (w2, b2), (w3, b3) = layers
    x = jax.nn.relu(x @ w1 + b1)
    logits: Array = (x + jax.nn.relu(x @ w2 + b2)) @ w3 + b3
    return logits


def cnn(layers: Layers, x: Array) -> Array:
    """As flat matrix products: under vmap, lax's convolutions take six times as long on a CPU."""
    x = x[..., None]
    for w, b in layers[:-1]:
        kernel, x = len(w) // x.shape[-1], jnp.pad(x, ((0, 0), (1, 1), (0, 0)))
        end = x.shape[1] - kernel + 1
        taps = [jax.lax.slice_in_dim(x, tap, tap + end, 2, axis=1) for tap in range(kernel)]
        windows = jnp.concatenate(taps, axis=-1)
        x = jax.nn.relu(windows.reshape(-1, len(w)) @ w + b).reshape(*windows.shape[:2], -1)
    w, b = layers[-1]
    return x.reshape(len(x), -1) @ w + b


def sweep(model: str, steps: int, grid: list[tuple[str, float, int]]) -> None:
    forward: Callable[[Layers, Array], Array] = {"mlp": mlp, "cnn": cnn}[model]
    arrays = mnist1d_arrays()
    split = np.load("split.npz")
    kept, held = split["train"], split["val"]
    x, y = jnp.asarray(arrays["x"][kept]), jnp.asarray(arrays["y"][kept])
    adamw = optax.adamw(1.0, weight_decay=0.01)

    def score(layers: Layers, x: Array, y: Array) -> tuple[Array, Array]:
        logits = forward(layers, x)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
        return loss, (logits.argmax(-1) == y).mean()

    def update(state: Any, given: tuple[Array, Array]) -> tuple[Any, None]:
        (layers, moments), (rows, rate) = state, given
        gradient, _ = jax.grad(score, has_aux=True)(layers, x[rows], y[rows])
        changes, moments = adamw.update(gradient, moments, layers)
        return (jax.tree.map(lambda w, change: w + rate * change, layers, changes), moments), None

    epoch = jax.jit(jax.vmap(lambda state, *given: jax.lax.scan(update, state, given)[0]))
    evaluate = jax.jit(jax.vmap(score, (0, None, None)))

    curves = [build(name, total_steps=steps, peak=lr) for name, lr, _ in grid]
    rates = np.array([list(map(curve, range(steps))) for curve in curves], "f")
    shufflers = [np.random.default_rng([seed, 1]) for *_, seed in grid]
    layers = jax.tree.map(lambda *each: np.stack(each), *(initial(model, s) for *_, s in grid))
    state, start = (layers, jax.jit(jax.vmap(adamw.init))(layers)), time.perf_counter()
    for own_rates in np.split(rates, steps * BATCH // len(y), axis=1):
        rows = np.stack([shuffler.permutation(len(y)).reshape(-1, BATCH) for shuffler in shufflers])
        state = epoch(state, rows, own_rates)
        jax.block_until_ready(evaluate(state[0], arrays["x"][held], arrays["y"][held]))
    seconds = time.perf_counter() - start
    for accuracy in evaluate(state[0], arrays["x_test"], arrays["y_test"])[1].tolist():
        report(accuracy, seconds / len(grid))


if __name__ == "__main__":
    keys = dict(word.split("=", 1) for word in sys.argv[1:])
    runs = itertools.product(*(keys[name].split(",") for name in ("scheduler", "lr", "seed")))
    sweep(keys["model"], int(keys["steps"]), [(name, float(lr), int(s)) for name, lr, s in runs])

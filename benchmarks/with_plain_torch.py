"""A plain loop: tensors indexed directly, fused AdamW, no logging. A sweep is its runs in turn."""

import itertools
import sys
import time

import torch
from torch import nn

from benchmarks.measure import report
from benchmarks.workload import Pair, Workload, accuracy_of, adamw, loss_of


@torch.no_grad()
def evaluate(network: nn.Module, pair: Pair, batch_size: int) -> tuple[float, float]:
    network.eval()
    loss = accuracy = 0.0
    for x, y in zip(*(tensor.split(batch_size) for tensor in pair), strict=True):
        logits = network(x)
        loss += loss_of(logits, y).item() * len(y)
        accuracy += accuracy_of(logits, y).item() * len(y)
    network.train()
    return loss / len(pair[1]), accuracy / len(pair[1])


def train(work: Workload, scheduler: str, lr: float, seed: int) -> None:
    network, rate, (x, y) = work.network(seed), work.rates(scheduler, lr), work.splits["train"]
    optimizer, eval_every = adamw(network, lr), work.eval_every
    epochs = (work.order(seed, epoch).split(work.batch_size) for epoch in itertools.count())
    start = time.perf_counter()
    for t, rows in zip(range(work.steps), itertools.chain.from_iterable(epochs), strict=False):
        optimizer.param_groups[0]["lr"] = rate(t)
        optimizer.zero_grad()
        loss_of(network(x[rows]), y[rows]).backward()
        optimizer.step()
        if (t + 1) % eval_every == 0:
            evaluate(network, work.splits["val"], work.batch_size)
    seconds = time.perf_counter() - start
    report(evaluate(network, work.splits["test"], work.batch_size)[1], seconds)


if __name__ == "__main__":
    keys = dict(word.split("=", 1) for word in sys.argv[1:])
    work = Workload(keys["model"], int(keys["steps"]), keys.get("text", ""))
    grid = (keys[name].split(",") for name in ("scheduler", "lr", "seed"))
    for scheduler, lr, seed in itertools.product(*grid):
        train(work, scheduler, float(lr), int(seed))

"""A script in the style of nanoGPT's that knows nothing of runner.

Its settings are globals, which `--key=value` flags replace. It takes no seed, and its floor and
warmup are absolute numbers. The model predicts the next of 16 tokens from the last one.
"""

import math
import sys
from ast import literal_eval

import numpy as np

learning_rate = 0.01
min_lr = 0.001
max_iters = 400
warmup_iters = 8
decay_lr = True

for flag in sys.argv[1:]:
    key, _, text = flag.removeprefix("--").partition("=")
    if type(value := literal_eval(text)) is not type(globals()[key]):
        sys.exit(f"{flag} needs a value like {globals()[key]}")
    globals()[key] = value

rng = np.random.default_rng(1337)
truth = rng.dirichlet(np.full(16, 0.3), size=16)
logits, second_moment = np.zeros((16, 16)), np.zeros((16, 16))


def rate_at(step: int) -> float:
    if step < warmup_iters:
        return learning_rate * (step + 1) / warmup_iters
    progress = (step - warmup_iters) / max(1, max_iters - warmup_iters) if decay_lr else 0
    return min_lr + (learning_rate - min_lr) * (1 + math.cos(math.pi * progress)) / 2


for step in range(max_iters + 1):
    log_probs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    counts = rng.multinomial(4, truth)
    if step % 100 == 0 or step == max_iters:
        train_loss, val_loss = -(counts * log_probs).sum() / 64, -(truth * log_probs).sum() / 16
        print(f"step {step}: train loss {train_loss:.4f}, val loss {val_loss:.4f}")
    # RMSprop.
    gradient = np.exp(log_probs) - counts / 4
    second_moment = 0.95 * second_moment + 0.05 * gradient**2
    logits -= rate_at(step) * gradient / (np.sqrt(second_moment) + 1e-8)

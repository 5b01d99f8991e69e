"""Parts that people really write, and that are easy to get wrong."""

import os
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset, get_worker_info

from runner import BatchResult

from parts import Noisy, blobs, points

GENERATORS = {
    "torch": lambda: torch.Generator().manual_seed(1),
    "numpy": lambda: np.random.default_rng(1),
    "legacy": lambda: np.random.RandomState(1),
    "random": lambda: random.Random(1),
}


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), generator=generator).item()
    return generator.random()


def scored(logits, targets):
    return BatchResult(nn.functional.cross_entropy(logits, targets, reduction="sum"), len(targets))


class NoisyTask:
    def __init__(self, kind="torch"):
        self.generator = GENERATORS[kind]()

    def __call__(self, model, batch):
        return scored(model(batch[0] + draw(self.generator)), batch[1])


def noisy_closure(kind="torch"):
    inner = NoisyTask(kind)
    return lambda model, batch: inner(model, batch)


class Shakes:
    def __init__(self, kind="torch"):
        self.generator = GENERATORS[kind]()

    def on_after_optimize(self, ctx, _):
        next(ctx.model.parameters()).data.add_(draw(self.generator) / 10)


class ShakesAndSaves(Shakes):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class OwnNoise(Dataset):
    def __init__(self, kind, chance):
        self.items, self.generator, self.chance = blobs()["train"], GENERATORS[kind](), chance

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        inputs, target = self.items[index]
        return inputs + (draw(self.generator) < self.chance) * draw(self.generator), target


def own_noise(kind="torch", chance=1):
    return {"train": OwnNoise(kind, chance)}


def shaped(inputs=(5,), targets=(), whole=False, size=12):
    x, y = torch.randn(size, *inputs), torch.randn(size, *targets)
    return {"train": TensorDataset(x, (y > 0).long() if whole else y)}


def outputs(shape):
    return nn.Sequential(nn.Linear(5, int(np.prod(shape))), nn.Unflatten(1, tuple(shape)))


def with_void(void=255):
    targets = torch.arange(24) % 6
    return {"train": TensorDataset(torch.randn(24, 5), targets.where(targets < 5, void))}


def named():
    inputs, targets = points(12, 0)
    return {"train": [(x, "abc"[y]) for x, y in zip(inputs, targets, strict=True)]}


def by_name(model, batch):
    return scored(model(batch[0]), torch.tensor(["abc".index(name) for name in batch[1]]))


class Fails:
    def __init__(self, seed, lr):
        self.fails = seed > 0 and lr > 0.05

    def on_before_optimize(self, ctx):
        if self.fails:
            raise ZeroDivisionError


def fails_to_load(seed, lr):
    if seed > 0 and lr > 0.05:
        raise ZeroDivisionError
    return nn.Linear(5, 3)


class LogsUntil:
    def __init__(self, step):
        self.step = step

    def on_after_optimize(self, ctx, _):
        if ctx.step <= self.step:
            ctx.log("val/x_loss", 1 / ctx.step)


class Exits:
    def __init__(self, seed, late):
        self.exits = seed == 0
        if self.exits and not late:
            sys.exit(0)

    def on_before_optimize(self, ctx):
        if self.exits:
            sys.exit(0)


class Prints:
    def on_before_optimize(self, ctx):
        while Path("hold").exists():
            time.sleep(0.01)
        print(ctx.step, flush=True)


class Hangs(Noisy):
    def __getitem__(self, index):
        if get_worker_info():
            Path("hung.partial").write_text(str(os.getpid()))
            Path("hung.partial").rename("hung")
            time.sleep(600)
        return super().__getitem__(index)


def hangs():
    return {"train": Hangs(12)}


class Corrupt(Noisy):
    def __getitem__(self, index):
        if get_worker_info():
            raise ValueError("17.png is corrupt")
        return super().__getitem__(index)


def corrupt():
    return {"train": Corrupt(12)}


class FailsInALaterEvaluation(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)

    def forward(self, x):
        if not self.training and self.weight.grad is not None:
            # A cycle, as torch's wrappers of errors make. It keeps the callers' frames.
            error = ValueError("17.png is corrupt")
            raise error
        return super().forward(x)


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return super().forward(x) * self.scale


class LikeLightning(Scaled):
    def training_step(self, batch, index):
        raise AssertionError


def echo(**keys):
    Path("keys.txt").write_text(repr(keys), "utf-8")
    return nn.Linear(5, 3)


def counted(size):
    with Path("loads.log").open("a") as file:
        print(size, file=file)
    return blobs(size)


def dips(progress, at=0.0):
    """Flat, but for a stretch that is too short for a sample to find."""
    return 0.5 if at and at < progress < at + 0.001 else 1


class OpensLate(Dataset):
    """As one reads HDF5: each loader worker must open the file for itself."""

    def __init__(self):
        self.opened_by = None

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.opened_by = self.opened_by or os.getpid()
        assert self.opened_by == os.getpid()
        return torch.full((5,), float(index)), index % 3


def opens_late():
    return {"train": OpensLate()}

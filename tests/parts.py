"""What a user might write: data, models, tasks, curves and callbacks for the tests."""

import os
import random
import signal
import time
import traceback
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from runner import BatchResult


def points(size, seed):
    generator = torch.Generator().manual_seed(seed)
    targets = torch.arange(size) % 3
    inputs = torch.randn(size, 5, generator=generator) + nn.functional.one_hot(targets, 5)
    return inputs, targets


def blobs(size=12, val=0, test=0):
    sizes = {"train": size, "val": val, "test": test}
    return {k: TensorDataset(*points(n, i)) for i, (k, n) in enumerate(sizes.items()) if n}


def large_blobs():
    inputs, targets = points(12, 0)
    return {"train": TensorDataset(4 * inputs, targets)}


def signal_net():
    convolutions = nn.Conv1d(1, 4, 2, padding=3), nn.Conv1d(4, 2, 3, stride=3, bias=False)
    middle = nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout(0.3)
    ending = nn.Dropout1d(0.2), nn.Flatten(), nn.Linear(6, 3)
    return nn.Sequential(
        nn.Unflatten(1, (1, 5)), convolutions[0], *middle, convolutions[1], *ending
    )


class Noisy(Dataset):
    """Augments with each of the three global generators."""

    def __init__(self, size):
        self.inputs, self.targets = points(size, 0)

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        noise = torch.randn(5) + random.random() + np.random.rand()
        return self.inputs[index] + 0.3 * noise, self.targets[index]


def noisy(size=12, plain_copy=False):
    return {"train": Noisy(size), "train_eval": blobs(size)["train"] if plain_copy else None}


def tokens(size=230):
    """Sequences with anything from none to all of their targets ignored."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randint(7, (size, 6), generator=generator)
    counted = torch.randint(7, (size, 1), generator=generator)
    return {
        "train": TensorDataset(inputs, ((inputs + 1) % 7).where(torch.arange(6) < counted, -100))
    }


def token_model():
    return nn.Sequential(nn.Embedding(7, 8), nn.Tanh(), nn.Linear(8, 7))


def flat_tokens():
    return nn.EmbeddingBag(7, 7)


def table(train, val=None):
    """Rows of numbers, for `scripted` to read its results from."""
    return {"train": torch.tensor(train).double(), "val": val and torch.tensor(val).double()}


class Weight(nn.Module):
    def __init__(self, start=0.0):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(start))


def scripted(model, batch):
    """An item is (count, mean loss, mean gradient, accuracy)."""
    count, loss, gradient, accuracy = batch.T
    shift = model.w - model.w.detach()
    total = (count * (loss + gradient * shift)).sum()
    return BatchResult(total, count.sum(), {"acc": (count * accuracy).sum()})


def net(input_shape, num_classes, dropout=0.3, norm=True, fail=False):
    if fail:
        raise ZeroDivisionError("the user's own mistake")
    middle = [nn.BatchNorm1d(8)] * norm + [nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(nn.Linear(input_shape[0], 8), *middle, nn.Linear(8, num_classes))


class Strays(nn.Module):
    """From its 20th batch on, it reads the column `by`."""

    def __init__(self, input_shape, num_classes, by):
        super().__init__()
        self.head, self.by = nn.Linear(input_shape[0], num_classes), by
        self.register_buffer("calls", torch.zeros(1, dtype=torch.long))

    def forward(self, x):
        return self.head(x + x[:, self.calls.add_(1) // 20 * self.by])


def volume_net():
    layers = nn.Unflatten(1, (1, 1, 1, 5)), nn.Conv3d(1, 2, 1), nn.Flatten(), nn.Linear(10, 3)
    return nn.Sequential(*layers)


def mostly_frozen():
    model = nn.Sequential(nn.Linear(5, 2000), nn.BatchNorm1d(2000), nn.Linear(2000, 3))
    model.requires_grad_(False)[2].bias.requires_grad_(True)
    return model


def anything(**keys):
    return nn.Linear(5, 3)


def triangle(top=0.5):
    return lambda progress: min(progress / top, (1 - progress) / (1 - top))


def square(progress):
    return 1 - progress**2


def too_high(progress):
    return 2.0


def seen(model, batch):
    """Reports which examples an update took, as a sum of powers of two."""
    return BatchResult(model.w * 0 + (2 ** batch[:, 0]).sum(), 1)


class Calls:
    log = []  # noqa: RUF012

    def on_before_optimize(self, ctx):
        self.log.append(("before", ctx.step, ctx.epoch, ctx.lr, ctx.model.w.item()))
        return f"from step {ctx.step}"

    def on_after_optimize(self, ctx, returned):
        self.log.append(("after", returned, ctx.model.w.item()))
        ctx.log("w", ctx.model.w)

    def on_after_epoch(self, ctx):
        self.log.append(("epoch", ctx.epoch))


class Average:
    """A callback with state, in several types, that shows in the history."""

    def __init__(self):
        self.updates, self.mean, self.recent = 0, np.float32(0), np.zeros(2)

    def on_after_optimize(self, ctx, _):
        value = next(ctx.model.parameters()).sum().item() + random.random()
        self.updates += 1
        self.mean += (np.float32(value) - self.mean) / self.updates
        self.recent = np.array([self.recent[1], value])
        ctx.log("average", self.mean + self.recent.sum())

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Trip:
    """Acts as TRIP=action@step[@seed] says. Not a key, so that the experiment stays the same."""

    def __init__(self, seed=0):
        self.seed = seed

    def on_before_optimize(self, ctx):
        action, step, *seed = os.environ.get("TRIP", "none@0").split("@")
        if ctx.step != int(step) or seed not in ([], [str(self.seed)]):
            return
        if action == "raise":
            raise ZeroDivisionError("the user's own mistake")
        if action == "wait":
            Path("waiting").touch()
            while Path("waiting").exists():
                time.sleep(0.02)
        elif action == "await":
            _until_signalled()
        else:
            os.kill(os.getpid(), getattr(signal, action))


def _until_signalled():
    heard, told = os.pipe()
    os.set_blocking(told, False)
    before = signal.set_wakeup_fd(told)
    Path("waiting").touch()
    while os.read(heard, 1)[0] not in (signal.SIGTERM, signal.SIGUSR2):
        pass
    signal.set_wakeup_fd(before)


class WaitsForFolder:
    """The run with seed 2 does."""

    def __init__(self, seed, folder):
        self.seed, self.folder = seed, Path(folder)

    def on_before_optimize(self, ctx):
        deadline = time.monotonic() + 30
        while self.seed == 2 and not self.folder.exists():
            assert time.monotonic() < deadline
            time.sleep(0.02)


class Slow:
    def on_before_optimize(self, ctx):
        time.sleep(float(os.environ.get("PAUSE", 0)))


class Logs:
    def __init__(self, name, values=(0,)):
        self.name, self.values = name, values

    def on_after_optimize(self, ctx, _):
        ctx.log(self.name, self.values[(ctx.step - 1) % len(self.values)])


class Misspelt:
    def on_after_epochs(self, ctx):
        raise AssertionError


class KeepsAnObject(Average):
    def state_dict(self):
        return {"where": Path()}


def sgd_with_groups(params, lr, tensor=False):
    first, *rest = params
    groups = [{"params": [first]}, {"params": rest, "lr": lr / 10}]
    return torch.optim.SGD(groups, lr=torch.tensor(lr) if tensor else lr)


class Annealed(nn.Linear):
    """Keeps a count that no state_dict holds."""

    def __init__(self, kind):
        super().__init__(5, 3)
        if kind == "buffer":
            self.register_buffer("calls", torch.zeros(()), persistent=False)
        else:
            self.calls = {"int": 0, "tensor": torch.zeros(()), "array": np.zeros(())}[kind]

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * (1 + 1 / (1 + float(self.calls)))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 8), nn.Linear(8, 7)
        self.head.weight = self.embedding.weight
        self.frozen = nn.Linear(8, 8).requires_grad_(False)

    def forward(self, x):
        return self.head(self.frozen(self.embedding(x)).tanh())


class Branching(nn.Linear):
    """Has a parameter that only some batches reach, and one that none does."""

    def __init__(self):
        super().__init__(5, 3)
        self.rare, self.never = nn.Parameter(torch.ones(5)), nn.Parameter(torch.ones(1))

    def forward(self, x):
        large = x[:, :1] > 2
        return super().forward(torch.where(large, x * self.rare, x) if large.any() else x)


def breaks_late(progress):
    # Not at the hundredths that are tried before training.
    if progress > 0.5 and round(100 * progress, 6) % 1:
        raise ZeroDivisionError("the user's own mistake")
    return 1


class OnRank(Trip):
    """Trips on one rank only."""

    def on_before_optimize(self, ctx):
        if os.environ.get("RANK") == os.environ.get("TRIP_RANK"):
            super().on_before_optimize(ctx)

    def on_after_optimize(self, ctx, _):
        with Path(f"rank{os.environ.get('RANK', '')}.log").open("a") as file:
            print(ctx.step, ctx.lr, file=file)


def lazy():
    return nn.LazyLinear(3)


def ragged():
    return {"train": [(torch.zeros(n + 1), 0) for n in range(4)]}


def two_arrays():
    return {"train": points(12, 0)}


def plain_loss(model, batch):
    return BatchResult(1.0, 1)


class TakesTooLittle:
    def on_after_optimize(self, ctx):
        raise AssertionError


class Thaws:
    def on_after_epoch(self, ctx):
        ctx.model.requires_grad_(True)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, model, batch):
        loss = nn.functional.cross_entropy(model(batch[0]) * self.temperature, batch[1])
        return BatchResult(loss, torch.tensor(1))


class Shadow:
    """Keeps a moving average of the weights, on their device."""

    mean = 0

    def on_after_optimize(self, ctx, _):
        self.mean = (self.mean + next(ctx.model.parameters()).detach()) / 2
        ctx.log("shadow", self.mean.sum())

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


def hooked():
    model = nn.Linear(5, 3)
    model.weight.register_hook(lambda gradient: gradient.clamp(-9, 9))
    return model


def flat(progress):
    return 1


def sags(progress):
    return min(1, 1.8 - progress)


def breaks_in_training(progress):
    """Sound while a sweep is planned, so that it is packed with others."""
    if progress > 0.5 and any(f.filename.endswith("loop.py") for f in traceback.extract_stack()):
        raise ZeroDivisionError("the user's own mistake")
    return 1


class ReadsItsWeights(nn.Linear):
    """On a short batch, which the trial batch is not, it does what vmap cannot."""

    def __init__(self):
        super().__init__(5, 3)

    def forward(self, x):
        return super().forward(x) + (0 * self.bias.sum().item() if len(x) < 4 else 0)


def counted_blobs():
    """Notes which process loaded it."""
    with Path("loads.log").open("a") as file:
        print(os.getpid(), file=file)
    return blobs(val=6)


class NotesItsProcess:
    def on_after_epoch(self, ctx):
        ctx.log("process", os.getpid())


class Asserts:
    """Seeds 0 and 2 fail as a device-side assert does: nothing more works in their process."""

    def __init__(self, seed):
        self.seed = seed

    def on_before_optimize(self, ctx):
        from runner.training import devices

        if self.seed in (0, 2):
            process = os.getpid()
            devices.cuda_is_broken = lambda: process == os.getpid()
        if devices.cuda_is_broken():
            raise RuntimeError("CUDA error: device-side assert triggered")


def notes_its_maker():
    with Path("makers").open("a") as file:
        print(os.getpid(), file=file)
    return nn.Linear(5, 3)

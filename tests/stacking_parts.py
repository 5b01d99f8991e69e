"""Users' models that try a stack's recording and its substitutes."""

import itertools
import random

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from runner import BatchResult
from runner.base.seeding import derive


def images():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(22, 2, 6, 6, generator=generator)
    return {"train": TensorDataset(inputs, torch.arange(22) % 3)}


class Pictures(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(2, 4, 3, padding="same", groups=2, bias=False)
        self.norm, self.drop = nn.BatchNorm2d(4), nn.Dropout2d(0.2)
        self.second, self.head = nn.Conv2d(4, 3, 2, dilation=2, padding=2), nn.Linear(12, 3)

    def forward(self, x):
        x = functional.max_pool2d(self.drop(self.norm(self.first(x))), 2).tanh()
        x = functional.avg_pool2d(self.second(x), 2)
        return self.head(functional.dropout(x.view(len(x), -1), 0.1, self.training))


class Attends(nn.Module):
    """A padding token, a mask, and dropout inside torch's own attention layer."""

    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(7, 8, padding_idx=2), nn.Linear(8, 7)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
        self.layer.self_attn.dropout = 0.2

    def forward(self, ids):
        x = self.tokens(ids)
        mask = (ids != 2)[:, None, None] | torch.eye(6, dtype=torch.bool, device=ids.device)
        q = x.unflatten(-1, (2, 4)).transpose(1, 2)
        y = functional.scaled_dot_product_attention(q, q, q, attn_mask=mask)
        return self.head(self.layer(x + y.transpose(1, 2).flatten(2)))


class Noises(nn.Linear):
    """Each way to draw that a recording gives to each row, and frozen weights from the seed."""

    def __init__(self):
        super().__init__(5, 3)
        self.turn = nn.Parameter(torch.randn(5), requires_grad=False)
        self.register_buffer("shift", torch.rand(5))

    def forward(self, x):
        x = x * self.turn * self.weight[0].exp() + self.shift
        if self.training:
            x = x + 0.1 * torch.randn_like(x) + torch.rand(5, device=x.device)
            x = x * x.new_empty(len(x), 1).bernoulli_(0.8)
            # What dropout calls on a GPU.
            x = torch.native_dropout(x.tanh(), 0.2, True)[0]
        return super().forward(x)


class Taught(nn.Linear):
    """Keeps an average of its own weights among its parameters."""

    def __init__(self):
        super().__init__(5, 3)
        self.teacher = nn.Parameter(torch.randn(3, 5), requires_grad=False)

    def forward(self, x):
        self.teacher.lerp_(self.weight.detach(), 0.1)
        return super().forward(x)


def mean_times_count(model, batch):
    """Its loss and its gradient are NaN where nothing counts."""
    inputs, targets = batch
    losses = functional.cross_entropy(model(inputs).mT, targets, reduction="none")
    count = (targets != -100).sum()
    return BatchResult(losses.sum() / count * count, count)


class Telling(nn.Module):
    """Each does something faint, that depends on a layout or on a kernel's side effect."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.stem, self.head = kind, nn.Linear(5, 8), nn.Linear(8, 3)
        self.part = {
            "unused_output": nn.BatchNorm1d(8, affine=False),
            "group_norm": nn.Sequential(nn.Conv2d(2, 2, 1), nn.GroupNorm(1, 2)),
            "encoder": nn.TransformerEncoderLayer(4, 2, 4, batch_first=True),
        }.get(kind)

    def forward(self, x):
        h = self.stem(x)
        if self.kind == "noise":
            h = h + 1e-4 * torch.randn_like(h)
        elif self.kind == "transposed_noise" and self.training:
            h = h + 1e-4 * torch.randn_like(h.t()).t()
        elif self.kind in ("view", "flatten"):
            (h.view(-1) if self.kind == "view" else h.flatten()).clamp_(max=2.5)
        elif self.kind == "unused_output":
            self.part(h)
        elif self.part:
            shape = (2, 4) if self.kind == "encoder" else (2, 2, 2)
            h = self.part(h.unflatten(1, shape)).flatten(1)
        return self.head(h)


def tick():
    tick.calls += 1
    return tick.calls


CALLS, FIRST = 0, derive("weights", 0)


class Habit(nn.Linear):
    """Does one thing that a recording would freeze, or give to the wrong seed."""

    calls = 0

    def __init__(self, kind):
        global CALLS
        super().__init__(5, 3)
        self.kind, self.seen, Habit.calls, CALLS, tick.calls = kind, 0, 0, 0, 0
        self.ticks = itertools.cycle(range(20)) if kind == "counter" else None
        self.function = torch.nn.functional.relu
        if kind == "drawn_function":
            # Seeds 0 and 1 choose differently.
            self.function = [functional.relu, functional.silu][torch.initial_seed() == FIRST]
        if kind == "drawn_hook":
            shift = torch.rand(3)
            self.register_forward_hook(lambda _, given, y: y + 1e-12 * shift)
        self.scale = torch.rand(()).item() if kind == "drawn_number" else 1
        self.mask = torch.rand(5) if kind == "drawn_tensor" else torch.ones(5)

    def forward(self, x):
        global CALLS
        x, late = x * self.scale * self.mask.to(x), 0
        if self.training and self.kind == "attribute":
            late = self.seen = self.seen + 1
        elif self.training and self.kind == "class":
            late = Habit.calls = Habit.calls + 1
        elif self.training and self.kind == "global":
            late = CALLS = CALLS + 1
        elif self.training and self.kind == "counter":
            late = next(self.ticks)
        elif self.training and self.kind == "function":
            late = tick()
        elif self.kind == "short" and len(x) < 4:
            x = x * random.random()
        elif self.kind == "python_random":
            late = 100 * (random.random() < 0.05)
        elif self.kind == "reads_data":
            late = 100 * (x.tolist()[0][0] > 2)
        elif self.kind == "permutes":
            x = x + 0.1 * x[torch.randperm(len(x))]
        return super().forward(self.function(x)) * (2 if late > 10 else 1)

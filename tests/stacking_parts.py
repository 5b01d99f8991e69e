"""Users' models that try a stack's recording and its substitutes."""

import random

import stateful_helpers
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


def padded_tokens():
    """Token 0 pads. In training it is only at the ends, and in one held-out batch also before."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(1, 7, (20, 6), generator=generator)
    ids *= torch.arange(6) < torch.randint(2, 7, (20, 1), generator=generator)
    ids[-1, 0] = 0
    targets = torch.arange(20) % 3
    return {
        "train": TensorDataset(ids[:12], targets[:12]),
        "val": TensorDataset(ids[12:], targets[12:]),
    }


class Encodes(nn.Module):
    """Its mean takes in the padding, for which torch's encoder gives zeros only in evaluation."""

    def __init__(self, dropout=0.1, batch_first=True):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 8, dropout, batch_first=batch_first)
        self.tokens, self.batch_first = nn.Embedding(7, 8, padding_idx=0), batch_first
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8), batch_first)
        self.head = nn.Linear(8, 3)

    def forward(self, ids):
        x = self.tokens(ids if self.batch_first else ids.t())
        x = self.encoder(x, src_key_padding_mask=ids == 0)
        return self.head(x.mean(int(self.batch_first)))


class CountsEvaluations(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.register_buffer("evaluations", torch.zeros(()))

    def forward(self, x):
        self.evaluations.add_(not self.training)
        return super().forward(x) * (1 + self.evaluations / 10)


class EvaluatesOtherwise(nn.Linear):
    """Only an evaluation reads its batch in Python, or draws. It prints each call there."""

    def __init__(self, how):
        super().__init__(5, 3)
        self.how = how

    def forward(self, x):
        if self.training:
            return super().forward(x)
        print("evaluating")
        if self.how == "tolist":
            x = x + x.tolist()[0][0]
        elif self.how == "mask":
            x = x + x[x > 0].sum() / len(x[x > 0])
        elif self.how == "dropout":
            x = functional.dropout(x, 0.5)
        return super().forward(x)


def named_pairs():
    """The test split has its names in the other order."""
    generator = torch.Generator().manual_seed(0)
    pairs = torch.randn(24, 2, 5, generator=generator)
    named = [{"x": x, "y": 3 * y} for x, y in pairs]
    test = [dict(reversed(each.items())) for each in named[16:]]
    return {"train": named[:8], "val": named[8:16], "test": test}


def predict_y(model, batch):
    return BatchResult((model(batch["x"]) - batch["y"]).square().sum(), len(batch["x"]))


class DiesAtOnce(nn.Linear):
    """Only the first batch gives its bias a gradient."""

    def __init__(self):
        super().__init__(5, 3)
        self.register_buffer("alive", torch.ones(()))

    def forward(self, x):
        alive = self.alive.clone()
        self.alive.mul_(not self.training)
        return nn.functional.linear(x, self.weight, self.bias * alive)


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


class Switches(nn.Linear):
    """Doubles its outputs whenever a helper in another module gives more than 10."""

    def __init__(self, helper, reset=True):
        super().__init__(5, 3)
        if reset:
            stateful_helpers.reset()
        self.helper = getattr(stateful_helpers, helper)

    def forward(self, x):
        return super().forward(x) * (2 if self.training and self.helper() > 10 else 1)


class CallsAHelper(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        stateful_helpers.reset()

    def forward(self, x):
        return super().forward(x) * (2 if stateful_helpers.count() > 10 else 1)


def sets_the_phase(progress):
    """A schedule that tells the model how far the run is."""
    stateful_helpers.phase = 100 * (progress > 0.5)
    return 1


class CountsInAnAttribute(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.calls = 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * (2 if self.calls > 10 else 1)


class CountsEvaluationsToo(CountsInAnAttribute):
    def forward(self, x):
        self.calls += not self.training
        return super().forward(x) * (1 + self.calls / 10)


class CountsInItsClass(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        CountsInItsClass.calls = 0

    def forward(self, x):
        type(self).calls += self.training
        return super().forward(x) * (2 if self.calls > 10 else 1)


class ShortBatches(nn.Linear):
    """Changes on an epoch's short last batch, which no trial batch is."""

    def __init__(self):
        super().__init__(5, 3)
        self.epochs = 0

    def forward(self, x):
        self.epochs += len(x) < 4
        return super().forward(x) * (1 + self.epochs)


class DrawsInPython(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)

    def forward(self, x):
        return super().forward(x * random.random() if len(x) < 4 else x)


class Unrecordable(nn.Linear):
    """Does one thing that a recording would freeze, or give to the wrong seed."""

    def __init__(self, kind):
        super().__init__(5, 3)
        self.kind, self.function = kind, functional.relu
        if kind == "drawn_function" and torch.initial_seed() == derive("weights", 0):
            self.function = functional.silu
        if kind == "drawn_hook":
            shift = torch.rand(3)
            self.register_forward_hook(lambda _, given, y: y + 1e-12 * shift)
        stateful_helpers.settings["scale"] = 1 + 1e-12 * random.random() * (kind == "drawn_global")
        self.scale = torch.rand(()).item() if kind == "drawn_number" else 1
        self.mask = torch.rand(5) if kind == "drawn_tensor" else torch.ones(5)

    def forward(self, x):
        x = x * self.scale * self.mask.to(x) * stateful_helpers.settings["scale"]
        if self.kind == "reads_data" and x.tolist()[0][0] > 2:
            x = 2 * x
        elif self.kind == "permutes":
            x = x + 0.1 * x[torch.randperm(len(x))]
        return super().forward(self.function(x))


class Counting:
    """A task whose count of its calls keeps a stack from recording it."""

    calls = 0

    def __call__(self, model, batch):
        self.calls += 1
        x, y = batch
        return BatchResult(functional.cross_entropy(model(x), y, reduction="sum"), len(y))

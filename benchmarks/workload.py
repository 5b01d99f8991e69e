"""The work that every program does: the same weights, batches, schedule and evaluations."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.utils.data import Sampler

from runner import data, models
from runner.base.seeding import permutation, reseed
from runner.data.splits import Split, make_splits
from runner.schedules import build
from runner.tasks import IGNORED_TARGET

Pair = tuple[Tensor, Tensor]


@dataclass
class Workload:
    model: str
    steps: int
    # The text that gpt learns; the others learn MNIST-1D.
    text: str = ""

    @property
    def batch_size(self) -> int:
        return 32 if self.model == "gpt" else 100

    @cached_property
    def parts(self) -> dict[str, Split]:
        if self.model == "gpt":
            found = make_splits(data.text(self.text), "text", 0.05, 0.05)
        else:
            found = make_splits(data.mnist1d(), "mnist1d", 0.1, 0)
        named = {"train": found.train, "val": found.val, "test": found.test}
        return {name: split for name, split in named.items() if split}

    @cached_property
    def splits(self) -> dict[str, Pair]:
        return {name: tuple(split.batch(split.rows)) for name, split in self.parts.items()}

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.splits["train"][0]) / self.batch_size)

    @property
    def eval_every(self) -> int:
        return min(self.steps_per_epoch, math.ceil(self.steps / 10))

    def network(self, seed: int) -> nn.Module:
        shape, classes = self.splits["train"][0].shape[1:], 256 if self.model == "gpt" else 10
        reseed("weights", seed)
        network: nn.Module = getattr(models, self.model)(tuple(shape), classes)
        return network

    def order(self, seed: int, epoch: int) -> Tensor:
        """The training rows as runner shuffles them. The first epoch is 0."""
        return permutation(len(self.splits["train"][0]), "order", seed, epoch + 1)

    def rates(self, scheduler: str, peak: float) -> Callable[[int], float]:
        return build(scheduler, total_steps=self.steps, peak=peak)


class Shuffled(Sampler[int]):
    """`Workload.order` for a DataLoader."""

    def __init__(self, work: Workload, seed: int) -> None:
        self._work, self._seed, self._epoch = work, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._work.splits["train"][0])

    def __iter__(self) -> Iterator[int]:
        return iter(self._work.order(self._seed, self._epoch).tolist())


def adamw(network: nn.Module, lr: float) -> torch.optim.AdamW:
    return torch.optim.AdamW(network.parameters(), lr, weight_decay=0.01, fused=True)


def loss_of(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten())


def accuracy_of(logits: Tensor, targets: Tensor) -> Tensor:
    """A text's last window is padded with targets that do not count."""
    return (logits.argmax(-1) == targets).sum() / (targets != IGNORED_TARGET).sum()

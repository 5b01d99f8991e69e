"""An engine holds the weights and optimizer state of some runs, each in a numbered slot."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import nn

from runner.base.metrics import Totals
from runner.schedules.group_schedules import Rates
from runner.store.history import Row
from runner.tasks import Task
from runner.training.distributed.strategy import Strategy


class Step(NamedTuple):
    """An update to make."""

    number: int
    epoch: int
    batches: Sequence[Any]
    # For each slot that is to be updated.
    rates: Mapping[int, Rates]


@dataclass
class Outcome:
    """What one update did to one slot. Its numbers may be tensors until they are fetched."""

    # By their names in a row.
    rates: dict[str, float | None]
    totals: Totals
    grad_norm: Any = 0.0
    loss_scale: Any = 1.0
    # The share of the gradient's entries that are not zero. Counted for trainer.stop_if_dead.
    nonzero_share: Any = 1.0
    # By callbacks.
    logged: dict[str, float] = field(default_factory=dict)

    @property
    def finite(self) -> bool:
        return self.totals.finite and (math.isfinite(self.grad_norm) or not self.totals.count)

    @property
    def skipped(self) -> bool:
        """An overflow that a smaller loss scale may cure is no divergence."""
        return self.loss_scale > 1 and self.totals.finite and not self.finite


class Engine(Protocol):
    # The most updates that it should make before the loop sees their outcomes.
    longest_block: int
    model: nn.Module
    task: Task
    parallel: Strategy

    def advance(self, block: Iterable[Step]) -> Mapping[int, Sequence[Outcome]]:
        """Make these updates. Returns each slot's outcomes, in order, as plain numbers."""

    def end_epoch(self, row: Row) -> Mapping[str, float]:
        """Tell the callbacks that this row's update ended an epoch. Returns what they logged."""

    def evaluate(self, batches: Iterable[Any]) -> Sequence[Totals]:
        """By slot."""

    def weights(self, slot: int) -> dict[str, Any]:
        """What goes into model.pt."""

    def adopt(self, slot: int, weights: dict[str, Any]) -> None:
        """Evaluate and give these `weights` from now on."""

    def export(self, slot: int) -> dict[str, Any]:
        """A slot's state, in the one form that every engine loads."""

    def load(self, slot: int, state: Mapping[str, Any]) -> None: ...

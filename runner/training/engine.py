"""The interface between the training loop and what computes its updates.

An engine holds the weights and optimizer state of some runs, each in a numbered slot.
eager_engine.py has one slot, and stacking/engine.py has one for each run of a stack.
"""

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
    """The inputs of one update."""

    number: int
    epoch: int
    batches: Sequence[Any]
    # For each slot that is to be updated.
    rates: Mapping[int, Rates]


@dataclass
class Outcome:
    """What one update did to one slot. On a GPU its numbers are tensors until they are read."""

    # The learning rates, by their column names in metrics.jsonl.
    rates: dict[str, float | None]
    totals: Totals
    grad_norm: Any = 0.0
    loss_scale: Any = 1.0
    # The share of the gradient's entries that are not zero. Counted for trainer.stop_if_dead.
    nonzero_share: Any = 1.0
    # What callbacks logged.
    logged: dict[str, float] = field(default_factory=dict)

    @property
    def finite(self) -> bool:
        return self.totals.finite and (math.isfinite(self.grad_norm) or not self.totals.count)

    @property
    def skipped(self) -> bool:
        """Whether the gradient overflowed in fp16. A lower loss scale may cure that."""
        return self.loss_scale > 1 and self.totals.finite and not self.finite


class Engine(Protocol):
    # The most updates that it should make before the loop sees their outcomes.
    max_block_size: int
    model: nn.Module
    task: Task
    strategy: Strategy

    def advance(self, block: Iterable[Step]) -> Mapping[int, Sequence[Outcome]]:
        """Make these updates. Returns each slot's outcomes, in order, as plain numbers."""

    def end_epoch(self, row: Row) -> Mapping[str, float]:
        """Tell the callbacks that this row's update ended an epoch. Returns what they logged."""

    def evaluate(self, batches: Iterable[Any], slots: Sequence[int]) -> Mapping[int, Totals]:
        """The totals of each of these slots over these batches."""

    def weights(self, slot: int) -> dict[str, Any]:
        """What goes into model.pt."""

    def load_weights(self, slot: int, weights: dict[str, Any]) -> None:
        """Replace a slot's weights by these, for evaluation and for model.pt."""

    def export(self, slot: int) -> dict[str, Any]:
        """A slot's state for a checkpoint, in a form that every engine can load."""

    def load(self, slot: int, state: Mapping[str, Any]) -> None: ...


class Stack(Engine, Protocol):
    def keep(self, slots: Sequence[int]) -> None:
        """No other slot will be used again, so the stack may shrink to these."""

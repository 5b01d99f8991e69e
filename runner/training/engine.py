"""An engine holds the weights and optimizer state of some runs, each in a numbered slot."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from runner.metrics import Totals
from runner.schedules.bundle import Settings

Batches = Callable[[], Iterable[Any]]


@dataclass
class Outcome:
    """What one update did to one slot. Its numbers may be tensors until they are fetched."""

    # By their names in a row.
    rates: dict[str, float | None]
    totals: Totals
    grad_norm: Any = 0.0
    loss_scale: Any = 1.0
    # By callbacks.
    logged: Mapping[str, float] = field(default_factory=dict)

    @property
    def finite(self) -> bool:
        return self.totals.finite and (math.isfinite(self.grad_norm) or not self.totals.count)

    @property
    def skipped(self) -> bool:
        """An overflow that a smaller loss scale may cure is no divergence."""
        return self.loss_scale > 1 and self.totals.finite and not self.finite


class Engine(Protocol):
    # How many updates it may make before their outcomes should be fetched.
    lag: int

    def update(
        self, batches: Sequence[Any], step: int, epoch: int, settings: Mapping[int, Settings]
    ) -> None:
        """Make one update to each slot that has settings."""

    def fetch(self) -> list[dict[int, Outcome]]:
        """The outcomes of each update since the last call."""

    def end_epoch(self, slot: int) -> Mapping[str, float]:
        """Tell the callbacks that the last update ended an epoch. Returns what they logged."""

    def evaluate(self, batches: Batches, slots: Iterable[int]) -> dict[int, Totals]: ...

    def weights(self, slot: int) -> dict[str, Any]:
        """What goes into model.pt."""

    def export(self, slot: int) -> dict[str, Any]:
        """A slot's state, in the one form that every engine loads."""

    def load(self, slot: int, state: Mapping[str, Any]) -> None: ...

"""An engine holds the weights and optimizer state of some runs, each in a numbered slot."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from runner.metrics import Totals

Batches = Callable[[], Iterable[Any]]


@dataclass(frozen=True)
class Outcome:
    """What one update did to one run."""

    totals: Totals
    grad_norm: float
    diverged: bool = False
    # By fp16's loss scaling.
    skipped: bool = False
    # By callbacks.
    logged: Mapping[str, float] = field(default_factory=dict)


class Engine(Protocol):
    def update(
        self, batches: Sequence[Any], step: int, epoch: int, rates: Mapping[int, float]
    ) -> dict[int, Outcome]:
        """Make one update to each slot that has a rate."""

    def end_epoch(self, slot: int) -> Mapping[str, float]:
        """Tell the callbacks that the last update ended an epoch. Returns what they logged."""

    def evaluate(self, batches: Batches, slots: Sequence[int]) -> dict[int, Totals]: ...

    def weights(self, slot: int) -> dict[str, Any]:
        """What goes into model.pt."""

    def export(self, slot: int) -> dict[str, Any]:
        """A slot's state, in the one form that every engine loads."""

    def load(self, slot: int, state: Mapping[str, Any]) -> None: ...

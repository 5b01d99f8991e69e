"""A run to train, and what came of it. Sweeps, studies and imported runs all come to this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

# `diverged`: the score is not finite, or training went nowhere. `failed`: the run crashed, which
# says nothing of its score. `refused`: the config cannot take this rate or length.
Status = Literal["completed", "diverged", "failed", "refused"]


class Trial(NamedTuple):
    # Entries are numbered from 0.
    entry: int
    # None for an entry that brings its own rates.
    rate: float | None
    seed: int
    # As a share of the full length or, in a forecast, of the longest run allowed.
    length: float = 1.0
    # The name and the value of each other key that a study tunes for this entry.
    tuned: tuple[tuple[str, float], ...] = ()
    # In a forecast from smaller models: its value of that key, as a share of the largest allowed.
    size: float = 1.0

    @property
    def cost(self) -> float:
        """In full-length runs of the largest size."""
        return self.length * self.size


@dataclass(frozen=True)
class Observation:
    trial: Trial
    status: Status
    # Of the metric that chooses the rates. None unless the run completed.
    score: float | None = None
    # In full-length runs.
    cost: float = 1.0
    # Why a study asked for it, or `reused` if it is from another folder.
    stage: str = ""
    metrics: Mapping[str, float | None] = field(default_factory=dict)
    folder: str | None = None
    error: str | None = None
    # What the run warned of, such as a doubt about its data.
    warnings: Sequence[str] = ()

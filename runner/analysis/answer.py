"""What a study is asked, and what it answers."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from runner.analysis.statistics import Interval

Stage = Literal["scan", "refine", "race"]
Call = Literal["best", "worse", "no_better", "inconclusive"]


class Trial(NamedTuple):
    """A run to ask for. Entries are numbered from 0."""

    entry: int
    # None for an entry whose rate cannot be tuned.
    rate: float | None
    seed: int


@dataclass(frozen=True)
class Rules:
    # For each entry, the rate that its search starts from, or None if it has none to tune.
    starts: list[float | None]
    # 1 if a lower score is better, else -1.
    sign: int = 1
    # None is twice the noise. If `relative`, it is a share of the best score.
    margin: float | None = None
    relative: bool = False
    lr_range: Interval | None = None
    # The first of the tuning's seeds.
    seed: int = 0


@dataclass(frozen=True)
class Standing:
    entry: int
    call: Call
    rate: float | None
    # The lowest and the highest rate tried.
    covered: Interval | None
    at_edge: bool
    # Whether its scan may have stepped over a valley.
    coarse: bool
    # By how much better tuning might improve it. None if no rate was eligible.
    allowance: float | None
    # Its runs in the race.
    heats: list[Trial]
    # Its score minus the best entry's, and an interval corrected for all looks and entries.
    diff: float | None
    diff_interval: Interval | None


@dataclass(frozen=True)
class Answer:
    # Best first.
    standings: list[Standing]
    # None if it is to be measured, and the runs were too few.
    margin: float | None
    # By how much any entry, at its best rate, might beat the best one.
    bound: float | None
    decided: bool

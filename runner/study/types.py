"""What the planner is asked, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from runner.analysis.observations import Trial
from runner.analysis.statistics import Interval
from runner.analysis.study_result import Call

Stage = Literal["scan", "refine", "race"]


@dataclass(frozen=True)
class Question:
    # For each entry, the rate that its search starts from, or None if it has none to tune.
    starts: list[float | None]
    # Each study.max_runs that the study has been given, in order.
    budgets: Sequence[int]
    # 1 if a lower score is better, else -1.
    sign: int = 1
    # None is twice the noise. If `relative`, it is a share of the best score.
    margin: float | None = None
    relative: bool = False
    lr_range: Interval | None = None
    # The first of the tuning's seeds.
    seed: int = 0


@dataclass(frozen=True)
class Round:
    stage: Stage
    trials: list[Trial]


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
    race_trials: list[Trial]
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

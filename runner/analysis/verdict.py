"""A Verdict: all that a report shows, for a sweep, a study or imported runs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.analysis.observations import Observation
from runner.analysis.statistics import Gap, Interval
from runner.analysis.study_result import StudyResult
from runner.config.sections import CompareKeys
from runner.store.results import Excluded


@dataclass(frozen=True)
class Candidate:
    """An entry's runs at one rate, and one value of any other tuned key."""

    runs: Sequence[Observation]
    # The peak rate. None for a schedule that brings its own rates, which `lr_scale` multiplies.
    lr: float | None
    # Its place on an axis of rates.
    position: float
    lr_scale: float | None = None
    tuned: Mapping[str, Any] = field(default_factory=dict)
    # Of the metric that chooses the rates. None if a run diverged or failed.
    mean: float | None = None
    # How many more seeds crashed, or gave no score.
    failed: int = 0
    # As a share of the full length.
    length: float = 1.0

    @property
    def diverged(self) -> int:
        return sum(run.status == "diverged" for run in self.runs)

    def values(self, metric: str) -> dict[int, float]:
        """By seed."""
        return {r.trial.seed: v for r in self.runs if (v := r.metrics.get(metric)) is not None}


@dataclass(frozen=True)
class Entry:
    """One of the things compared, such as a schedule."""

    label: str
    scheduler: str | None
    # By rising rate.
    candidates: Sequence[Candidate]
    chosen: Candidate | None
    # Whether the chosen rate is the lowest or the highest of several.
    at_edge: bool
    # The chosen runs' scores by seed, the entry's mean score, and its 95% interval.
    scores: Mapping[int, float]
    mean: float | None
    interval: Interval | None
    gap: Gap = field(default=Gap("unknown"))
    # Its mean in the ranking's `second_metric`.
    second_mean: float | None = None
    # Whether its rates had no seed in common, so that each was judged on seeds of its own.
    tuned_unpaired: bool = False
    # In a study: its full-length runs at any rate, all of which inform its mean.
    full_runs: int | None = None
    # In a forecast: the 95% band of its best rate.
    lr_interval: Interval | None = None


@dataclass(frozen=True)
class Ranking:
    """Entries that solve the same problem with the same budget."""

    # The values that set it apart from other rankings.
    setting: dict[str, Any]
    # The models, data, optimizers and budgets of its runs, as far as they are known.
    subject: dict[str, list[Any]]
    # The metric that chose the rates, the one that scores the entries, and one shown beside it.
    tuned_on: str
    metric: str
    second_metric: str
    # 1 if a lower score is better, else -1.
    sign: int
    # Best first.
    entries: list[Entry]
    # Whether our loop trained the runs, so that their folders hold their histories.
    built_in: bool
    # Equal for rankings that differ only in their budget.
    problem: str = ""
    # The entry that would come first on accuracy rather than loss, or the other way round.
    rival: str | None = None
    # What the runs warned of, such as a doubt about their data.
    warnings: Sequence[str] = ()
    # The step that the scores are from, and the runs' last step, if those differ.
    scored_at: tuple[float, float] | None = None
    # If a study chose the runs: its answer, and the command that trains what it recommends.
    study: StudyResult | None = None
    train_command: str | None = None
    # A command that would sharpen the result.
    follow_up: str | None = None

    @property
    def runs(self) -> list[Observation]:
        return [run for entry in self.entries for each in entry.candidates for run in each.runs]

    @property
    def forecast(self) -> StudyResult | None:
        return self.study if self.study and self.study["forecast"] else None

    @property
    def pairs(self) -> int:
        """How many pairs of entries have scores."""
        return math.comb(sum(bool(entry.scores) for entry in self.entries), 2)

    @property
    def unit(self) -> str:
        """The metric as far as formatting goes: an accuracy above 1 is a percentage already."""
        return "" if any((run.score or 0) > 1 for run in self.runs) else self.metric


@dataclass(frozen=True)
class Verdict:
    keys: CompareKeys
    rankings: list[Ranking]
    excluded: list[Excluded]
    # Every entry's label, in an order that does not depend on the results.
    labels: list[str]
    # The commands that made the runs, as the words after `python -m runner`.
    commands: list[list[str]]
    # The studies of several tasks, each as a whole. Each of their tasks is a ranking.
    across_tasks: list[StudyResult] = field(default_factory=list)

    def beside(self, other: "Verdict") -> "Verdict":
        """Both in one report. No entry of one is compared with an entry of the other."""
        return Verdict(
            self.keys,
            self.rankings + other.rankings,
            self.excluded + other.excluded,
            list(dict.fromkeys(self.labels + other.labels)),
            self.commands + other.commands,
            self.across_tasks + other.across_tasks,
        )

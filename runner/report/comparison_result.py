"""What comparison.json holds, and `runner.run_sweep` and `runner.compare` return."""

from typing import Any, NotRequired, TypedDict

from runner.analysis.statistics import Call
from runner.analysis.study_result import StudyStatus


class ComparisonTrial(TypedDict):
    """An entry's runs at one rate."""

    lr: float | None
    length: float
    tuned: dict[str, Any]
    n: int
    mean: float | None
    diverged: int
    failed: int


class ComparisonEntry(TypedDict):
    label: str
    scheduler: str | None
    lr: float | None
    tuned: dict[str, Any]
    lr_ci95: list[float] | None
    lr_at_edge: bool
    trials: list[ComparisonTrial]
    n: int
    mean: float | None
    ci95: list[float] | None
    diff: float | None
    diff_ci95: list[float] | None
    p_value: float | None
    verdict: Call
    runs: list[str]


class StudyAnswer(TypedDict):
    status: StudyStatus
    margin: float | None
    decided: bool
    recommended: str | None
    bound: float | None
    forecast: bool
    declined: str | None


class ComparisonRanking(TypedDict):
    setting: dict[str, Any]
    metric: str
    tuned_on: str
    notes: list[str]
    study: StudyAnswer | None
    entries: list[ComparisonEntry]


class ExcludedRun(TypedDict):
    run: str
    name: str
    status: str
    reason: str


class Comparison(TypedDict):
    format: int
    metric: str
    excluded: list[ExcludedRun]
    rankings: list[ComparisonRanking]
    # Where the only ranking is a study's, its answer stands here too.
    status: NotRequired[StudyStatus]
    margin: NotRequired[float | None]
    decided: NotRequired[bool]
    recommended: NotRequired[str | None]
    bound: NotRequired[float | None]
    forecast: NotRequired[bool]
    declined: NotRequired[str | None]

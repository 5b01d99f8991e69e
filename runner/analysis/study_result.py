"""What study.json holds, and `runner.run_study` returns. docs/outputs.md describes each field."""

from collections.abc import Mapping
from typing import Any, Literal

from typing_extensions import TypedDict

from runner.analysis.observations import Status
from runner.base.errors import show

# A bound above this share of the score is pointed out as wide.
WIDE_BOUND = 0.1

Call = Literal["best", "worse", "no_better", "inconclusive"]
StudyStatus = Literal["running", "completed", "interrupted", "failed"]


class StudyPoint(TypedDict):
    """One run."""

    label: str
    lr: float | None
    tuned: dict[str, Any]
    seed: int
    length: float
    size: float | None
    stage: str
    status: Status
    score: float | None
    test: float | None
    folder: str | None


class StudyEntry(TypedDict):
    label: str
    params: dict[str, Any]
    lr: float | None
    lr_ci95: list[float] | None
    lr_range: list[float] | None
    lr_at_edge: bool
    tuned: dict[str, Any]
    tuned_at_edge: list[str]
    sensitivity: dict[str, list[Any]]
    coarse: bool
    cost: float
    n: int
    full_runs: int
    mean: float | None
    ci95: list[float] | None
    diff: float | None
    diff_ci95: list[float] | None
    verdict: Call
    allowance: float | None
    bound: float | None
    test_mean: float | None
    command: list[str] | None
    left_out: str | None


class FittedCurve(TypedDict):
    label: str
    length: float
    lr: list[float]
    mean: list[float]
    low: list[float]
    high: list[float]


class KeyCurve(TypedDict):
    label: str
    key: str
    values: list[float]
    mean: list[float]
    low: list[float]
    high: list[float]


class KeyInterval(TypedDict):
    name: str
    low: float
    high: float
    log: bool
    whole: bool


class Collapses(TypedDict):
    """What the full-length runs within a factor of 2 of the recommended rate say of collapses."""

    runs: int
    seen: int
    # The highest share of collapsing runs that fits them, with 95% confidence (Clopper-Pearson).
    could_be: float


class ForecastTarget(TypedDict):
    key: str
    is_length: bool
    value: float
    largest: float
    passes: float | None


class Estimates(TypedDict):
    """Each with the ends of its 95% band."""

    median: list[float]
    low: list[float]
    high: list[float]


class ForecastTrend(TypedDict):
    """An entry's best rate and score at the sizes that were run, and on to the target."""

    label: str
    key: str
    at: list[float]
    lr: Estimates
    score: Estimates


class ForecastCheck(TypedDict):
    """For the largest runs: first the forecast made without them, then what they showed."""

    label: str
    key: str
    lr: Estimates
    score: Estimates | None


class StudyResult(TypedDict):
    format: int
    status: StudyStatus
    metric: str
    mode: Literal["min", "max"]
    max_runs: int | float
    subject: dict[str, list[Any]]
    margin: float | None
    decided: bool
    recommended: str | None
    bound: float | None
    runs: int
    cost: float
    noise: float | None
    seeded: bool
    short_runs_misled: bool
    collapses: Collapses | None
    cost_to_decide: float | None
    cost_to_narrow: float | None
    contradicted_by: list[str]
    warnings: list[str]
    earlier_method: str | None
    entries: list[StudyEntry]
    points: list[StudyPoint]
    curves: list[FittedCurve]
    tuned_keys: list[KeyInterval]
    key_curves: list[KeyCurve]
    forecast: bool
    declined: str | None
    targets: list[ForecastTarget]
    trends: list[ForecastTrend]
    checks: list[ForecastCheck]
    # With several tasks: what sets this one apart, or, for the study as a whole, each one's result.
    task: dict[str, Any]
    tasks: list["StudyResult"]


def task_label(setting: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={show(value)}" for key, value in setting.items())


def metric_on_test(metric: str) -> str:
    """`test/loss` for `val/loss`."""
    return f"test/{metric.rpartition('/')[2]}"

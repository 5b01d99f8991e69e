"""What study.json holds, and `runner.run_study` returns. docs/outputs.md describes each field."""

from typing import Any, Literal

from typing_extensions import TypedDict

from runner.analysis.observations import Status

Call = Literal["best", "worse", "no_better", "inconclusive"]
StudyStatus = Literal["running", "completed", "interrupted", "failed"]


class StudyPoint(TypedDict):
    """One run."""

    label: str
    lr: float | None
    seed: int
    stage: str
    status: Status
    score: float | None
    test: float | None
    folder: str | None


class StudyEntry(TypedDict):
    label: str
    params: dict[str, Any]
    lr: float | None
    lr_range: list[float] | None
    lr_at_edge: bool
    coarse: bool
    n: int
    mean: float | None
    ci95: list[float] | None
    diff: float | None
    diff_ci95: list[float] | None
    verdict: Call
    allowance: float | None
    test_mean: float | None
    command: list[str] | None


class StudyResult(TypedDict):
    format: int
    status: StudyStatus
    metric: str
    mode: Literal["min", "max"]
    max_runs: int
    subject: dict[str, list[Any]]
    margin: float | None
    decided: bool
    recommended: str | None
    bound: float | None
    runs: int
    contradicted_by: list[str]
    warnings: list[str]
    entries: list[StudyEntry]
    points: list[StudyPoint]


def metric_on_test(metric: str) -> str:
    """`test/loss` for `val/loss`."""
    return f"test/{metric.rpartition('/')[2]}"

"""A study's answer in the user's terms, with every run behind it. study.json holds this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

from runner.analysis.answer import Answer, Call, Standing, Trial
from runner.analysis.statistics import ALPHA, Interval, score_interval
from runner.base.files import known_fields

FORMAT = 1


def test_twin(metric: str) -> str:
    return f"test/{metric.rpartition('/')[2]}"


@dataclass(frozen=True)
class Contender:
    """An entry, before any run."""

    label: str
    # Its swept keys.
    params: dict[str, Any]
    # The rate that its search starts from, or None if it has none to tune.
    start: float | None
    # Its runs' keys, but for the rate and the seed. Equal for the same entry in any folder.
    identity: str
    # The words after `python -m runner` that train it, but for the rate. None for a function.
    words: list[str] | None = None


@dataclass(frozen=True)
class Point:
    """One run."""

    label: str
    lr: float | None
    seed: int
    # A `Stage`, or `reused`.
    stage: str
    # `completed`, `diverged` or `failed`; or `refused`, if its config cannot take that rate.
    status: str
    score: float | None = None
    test: float | None = None
    # From the study's folder.
    folder: str | None = None


@dataclass(frozen=True)
class Finding:
    """One entry. docs/outputs.md describes each field."""

    label: str
    params: dict[str, Any]
    lr: float | None
    lr_range: Interval | None
    lr_at_edge: bool
    coarse: bool
    n: int
    mean: float | None
    ci95: Interval | None
    diff: float | None
    diff_ci95: Interval | None
    verdict: Call
    allowance: float | None
    test_mean: float | None
    command: list[str] | None


@dataclass
class Findings:
    """docs/outputs.md describes each field."""

    metric: str
    mode: str
    max_runs: int
    subject: dict[str, list[Any]]
    format: int = FORMAT
    status: Literal["completed", "interrupted", "failed"] = "interrupted"
    margin: float | None = None
    decided: bool = False
    recommended: str | None = None
    bound: float | None = None
    runs: int = 0
    # The entries that the test split puts ahead, against the verdict.
    contradicted_by: list[str] = field(default_factory=list)
    entries: list[Finding] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Findings":
        findings = cls(**known_fields(cls, record))
        findings.entries = [Finding(**known_fields(Finding, each)) for each in record["entries"]]
        findings.points = [Point(**known_fields(Point, each)) for each in record["points"]]
        return findings

    @property
    def sign(self) -> int:
        return 1 if self.mode == "min" else -1

    @property
    def test_metric(self) -> str:
        return test_twin(self.metric)

    @property
    def unit(self) -> str:
        """The metric as far as formatting goes: an accuracy above 1 is a percentage already."""
        return "" if any((point.score or 0) > 1 for point in self.points) else self.metric

    def heats(self, entry: Finding) -> list[Point]:
        """The entry's runs in the race, in the order of their seeds."""
        own = [
            p for p in self.points if (p.stage, p.label, p.lr) == ("race", entry.label, entry.lr)
        ]
        return sorted(own, key=lambda point: point.seed)[: entry.n]

    def take(
        self, answer: Answer, contenders: Sequence[Contender], points: Mapping[Trial, Point]
    ) -> None:
        self.points = list(points.values())
        # Split among the raced entries, so that it also holds for the one that luck put first.
        alpha = ALPHA / max(1, sum(bool(standing.heats) for standing in answer.standings))
        self.entries = [
            self._finding(s, contenders[s.entry], points, alpha) for s in answer.standings
        ]
        self.margin, self.bound = answer.margin, answer.bound
        self.decided = answer.decided and self.status == "completed"
        best, *others = self.entries
        self.recommended = best.label if best.verdict == "best" else None
        self.contradicted_by = [other.label for other in others if self._contradicts(other, best)]

    def _contradicts(self, other: Finding, best: Finding) -> bool:
        """Ahead on test by more than the margin or, if it was called worse, at all."""
        pairs = zip(self.heats(best), self.heats(other), strict=False)
        leads = [a.test - b.test for a, b in pairs if a.test is not None and b.test is not None]
        allowed = 0 if other.verdict == "worse" else self.margin or 0
        return bool(leads) and self.sign * fmean(leads) > allowed

    def _finding(
        self, standing: Standing, who: Contender, points: Mapping[Trial, Point], alpha: float
    ) -> Finding:
        scores = [score for t in standing.heats if (score := points[t].score) is not None]
        tests = [score for t in standing.heats if (score := points[t].test) is not None]
        rate = [f"optimizer.lr={standing.rate:.12g}"] if standing.rate else []
        trainable = standing.allowance is not None
        return Finding(
            label=who.label,
            params=who.params,
            lr=standing.rate,
            lr_range=standing.covered,
            lr_at_edge=standing.at_edge,
            coarse=standing.coarse,
            n=len(scores),
            mean=fmean(scores) if scores else None,
            ci95=score_interval(self.metric, scores, alpha),
            diff=0.0 if standing.call == "best" else standing.diff,
            diff_ci95=standing.diff_interval,
            verdict=standing.call,
            allowance=standing.allowance,
            test_mean=fmean(tests) if tests else None,
            command=[*who.words, *rate] if who.words is not None and trainable else None,
        )

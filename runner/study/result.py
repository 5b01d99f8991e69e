"""study.json: the model's answer, in the user's terms and with every run behind it."""

import math
from collections.abc import Sequence
from statistics import fmean

from runner.analysis.observations import Observation
from runner.analysis.study_model.answer import Answer, Curve, Standing
from runner.analysis.study_model.question import Question
from runner.analysis.study_result import (
    WIDE_BOUND,
    FittedCurve,
    StudyEntry,
    StudyPoint,
    StudyResult,
    StudyStatus,
    metric_on_test,
)
from runner.base.metrics import is_share
from runner.store import migrate
from runner.store.run_folder import STUDY
from runner.study.space import Space


def study_result(
    space: Space,
    question: Question,
    observations: Sequence[Observation],
    answer: Answer,
    curves: Sequence[Curve],
    status: StudyStatus,
) -> StudyResult:
    points = [_point(space, run) for run in observations]
    entries = [_entry(space, standing, points) for standing in answer.standings]
    best, *others = entries
    narrow = WIDE_BOUND * abs(best["mean"] or 0)
    return {
        "format": migrate.current_format(STUDY),
        "status": status,
        "metric": space.compare.metric,
        "mode": "min" if question.sign > 0 else "max",
        "max_runs": int(question.budget) if question.budget % 1 == 0 else question.budget,
        "subject": space.subject,
        "margin": answer.margin,
        "decided": answer.decided and status == "completed",
        "recommended": best["label"] if best["verdict"] == "best" else None,
        "bound": answer.bound,
        "runs": sum(run.stage != "reused" for run in observations),
        "cost": math.fsum(run.cost for run in observations),
        "noise": answer.noise,
        "seeded": question.seeded,
        "short_runs_misled": answer.short_runs_misled,
        "collapses": answer.collapses,
        "cost_to_decide": answer.cost_to_reach(answer.margin or 0),
        "cost_to_narrow": answer.cost_to_reach(narrow),
        "contradicted_by": [
            other["label"] for other in others if _ahead_on_test(other, best, answer, question.sign)
        ],
        "warnings": list(dict.fromkeys(text for run in observations for text in run.warnings)),
        "earlier_method": None,
        "entries": entries,
        "points": points,
        "curves": [_curve(space, curve) for curve in curves],
    }


def _point(space: Space, run: Observation) -> StudyPoint:
    test = run.metrics.get(metric_on_test(space.compare.metric))
    return {
        "label": space.entries[run.trial.entry].label,
        "lr": run.trial.rate,
        "seed": run.trial.seed,
        "length": run.trial.length,
        "stage": run.stage,
        "status": run.status,
        "score": run.score,
        "test": test if run.status == "completed" else None,
        "folder": run.folder,
    }


def _entry(space: Space, standing: Standing, points: Sequence[StudyPoint]) -> StudyEntry:
    spec, mean = space.entries[standing.entry], standing.mean
    setting = (spec.label, standing.rate, 1)
    chosen = [
        p for p in points if (p["label"], p["lr"], p["length"]) == setting and mean is not None
    ]
    scores = [point["score"] for point in chosen if point["score"] is not None]
    tests = [point["test"] for point in chosen if point["test"] is not None]
    interval, command = list(standing.interval or ()), None
    if mean is not None and is_share(space.compare.metric) and all(0 <= x <= 1 for x in scores):
        mean, *interval = (min(1.0, max(0.0, value)) for value in (mean, *interval))
    if spec.words is not None and mean is not None:
        rate = [f"optimizer.lr={standing.rate:.12g}"] if standing.rate else []
        command = [*spec.words, *rate]
    return {
        "label": spec.label,
        "params": spec.params,
        "lr": standing.rate,
        "lr_range": list(standing.covered) if standing.covered else None,
        "lr_at_edge": standing.at_edge,
        "coarse": standing.coarse,
        "n": len(scores),
        "full_runs": standing.full_runs,
        "mean": mean,
        "ci95": interval or None,
        "diff": 0.0 if standing.verdict == "best" else standing.diff,
        "diff_ci95": list(standing.diff_interval) if standing.diff_interval else None,
        "verdict": standing.verdict,
        "allowance": standing.allowance,
        "test_mean": fmean(tests) if tests else None,
        "command": command,
    }


def _ahead_on_test(other: StudyEntry, best: StudyEntry, answer: Answer, sign: int) -> bool:
    """By more than a standard error and, unless it was called worse, the margin too."""
    if other["test_mean"] is None or best["test_mean"] is None:
        return False
    error = (answer.noise or 0) * math.sqrt(1 / other["n"] + 1 / best["n"])
    allowed = 0 if other["verdict"] == "worse" else answer.margin or 0
    return sign * (best["test_mean"] - other["test_mean"]) > allowed + error


def _curve(space: Space, curve: Curve) -> FittedCurve:
    def rounded(values: Sequence[float]) -> list[float]:
        return [float(f"{value:.6g}") for value in values]

    return {
        "label": space.entries[curve.entry].label,
        "length": curve.length,
        "lr": rounded(curve.rates),
        "mean": rounded(curve.mean),
        "low": rounded(curve.low),
        "high": rounded(curve.high),
    }

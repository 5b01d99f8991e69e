"""study.json: the planner's answer, in the user's terms and with every run behind it."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from runner.analysis.observations import Observation, Trial
from runner.analysis.statistics import ALPHA, score_interval
from runner.analysis.study_result import (
    StudyEntry,
    StudyPoint,
    StudyResult,
    StudyStatus,
    metric_on_test,
)
from runner.config.compare_checks import sign_of
from runner.store import migrate
from runner.store.run_folder import STUDY
from runner.study.space import Space
from runner.study.types import Answer, Standing


def study_result(
    space: Space,
    budget: int,
    observations: Sequence[Observation],
    answer: Answer,
    status: StudyStatus,
) -> StudyResult:
    points = {run.trial: _point(space, run) for run in observations}
    # Split among the raced entries, so that it also holds for the one that luck put first.
    alpha = ALPHA / max(1, sum(bool(standing.race_trials) for standing in answer.standings))
    best, *others = answer.standings
    return {
        "format": migrate.current_format(STUDY),
        "status": status,
        "metric": space.compare.metric,
        "mode": "min" if sign_of(space.compare) > 0 else "max",
        "max_runs": budget,
        "subject": space.subject,
        "margin": answer.margin,
        "decided": answer.decided and status == "completed",
        "recommended": space.entries[best.entry].label if best.call == "best" else None,
        "bound": answer.bound,
        "runs": sum(run.stage != "reused" for run in observations),
        "contradicted_by": [
            space.entries[other.entry].label
            for other in others
            if _lead_on_test(other, best, points) * sign_of(space.compare)
            > (0 if other.call == "worse" else answer.margin or 0)
        ],
        "warnings": list(dict.fromkeys(text for run in observations for text in run.warnings)),
        "entries": [_entry(space, standing, points, alpha) for standing in answer.standings],
        "points": list(points.values()),
    }


def _point(space: Space, run: Observation) -> StudyPoint:
    test = run.metrics.get(metric_on_test(space.compare.metric))
    return {
        "label": space.entries[run.trial.entry].label,
        "lr": run.trial.rate,
        "seed": run.trial.seed,
        "stage": run.stage,
        "status": run.status,
        "score": run.score,
        "test": test if run.status == "completed" else None,
        "folder": run.folder,
    }


def _lead_on_test(other: Standing, best: Standing, points: Mapping[Trial, StudyPoint]) -> float:
    """The best entry's mean test score minus the other's, on the seeds that they share."""
    trials = zip(best.race_trials, other.race_trials, strict=False)
    pairs = [(points[a]["test"], points[b]["test"]) for a, b in trials]
    return fmean([a - b for a, b in pairs if a is not None and b is not None] or [0])


def _entry(
    space: Space, standing: Standing, points: Mapping[Trial, StudyPoint], alpha: float
) -> StudyEntry:
    spec, raced = space.entries[standing.entry], [points[trial] for trial in standing.race_trials]
    scores = [point["score"] for point in raced if point["score"] is not None]
    tests = [point["test"] for point in raced if point["test"] is not None]
    interval, command = score_interval(space.compare.metric, scores, alpha), None
    if spec.words is not None and standing.allowance is not None:
        command = (
            [*spec.words, f"optimizer.lr={standing.rate:.12g}"] if standing.rate else spec.words
        )
    return {
        "label": spec.label,
        "params": spec.params,
        "lr": standing.rate,
        "lr_range": list(standing.covered) if standing.covered else None,
        "lr_at_edge": standing.at_edge,
        "coarse": standing.coarse,
        "n": len(scores),
        "mean": fmean(scores) if scores else None,
        "ci95": list(interval) if interval else None,
        "diff": 0.0 if standing.call == "best" else standing.diff,
        "diff_ci95": list(standing.diff_interval) if standing.diff_interval else None,
        "verdict": standing.call,
        "allowance": standing.allowance,
        "test_mean": fmean(tests) if tests else None,
        "command": command,
    }

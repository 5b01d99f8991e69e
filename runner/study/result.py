"""study.json: the model's answer, in the user's terms and with every run behind it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import cast

from runner.analysis.observations import Observation
from runner.analysis.study_model.answer import Answer, Standing, conclude
from runner.analysis.study_model.curves import Curve, curves, key_curves, sensitivity
from runner.analysis.study_model.regret import Fit
from runner.analysis.study_model.tuned_key import TunedKey
from runner.analysis.study_result import (
    WIDE_BOUND,
    FittedCurve,
    KeyCurve,
    KeyInterval,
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


def study_result(space: Space, fit: Fit, status: StudyStatus) -> StudyResult:
    """Of one task. The curves take time to work out, so a study that is running has none."""
    question, observations, answer = fit.question, fit.observations, conclude(fit)
    along_rates, along_keys = ([], []) if status == "running" else (curves(fit), key_curves(fit))
    points = [_point(space, run) for run in observations]
    entries = [_entry(space, fit, each, points, along_keys) for each in answer.standings]
    best, *others = entries
    narrow = WIDE_BOUND * abs(best["mean"] or 0)
    return {
        "format": migrate.current_format(STUDY),
        "status": status,
        "metric": space.compare.metric,
        "mode": "min" if question.sign > 0 else "max",
        "max_runs": int(question.budget) if question.budget % 1 == 0 else question.budget,
        "subject": space.tasks[0].subject,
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
        "curves": [_curve(space, curve) for curve in along_rates],
        "tuned_keys": [cast(KeyInterval, vars(key)) for key in space.tuned],
        "key_curves": [_key_curve(space, curve) for curve in along_keys],
        "task": space.tasks[0].setting,
        "tasks": [],
    }


def result_of_tasks(tasks: list[StudyResult], budget: float) -> StudyResult:
    """The study as a whole. It recommends an entry only if that is within every task's margin."""
    if len(tasks) == 1:
        return tasks[0]
    # For each entry, its bound in margins on each task where that is at most 1.
    bounds = defaultdict(list)
    for task in tasks:
        for entry in task["entries"]:
            if entry["bound"] is not None and entry["bound"] <= (margin := task["margin"] or 0):
                bounds[entry["label"]].append(entry["bound"] / margin if margin else 0)
    everywhere = {label: sum(own) for label, own in bounds.items() if len(own) == len(tasks)}
    return {
        **tasks[0],
        "max_runs": int(budget) if budget % 1 == 0 else budget,
        "decided": all(task["decided"] for task in tasks),
        "recommended": min(everywhere, key=everywhere.__getitem__, default=None),
        "runs": sum(task["runs"] for task in tasks),
        "cost": math.fsum(task["cost"] for task in tasks),
        "short_runs_misled": any(task["short_runs_misled"] for task in tasks),
        "cost_to_decide": sum(task["cost_to_decide"] or 0 for task in tasks),
        "cost_to_narrow": sum(task["cost_to_narrow"] or 0 for task in tasks),
        "warnings": list(dict.fromkeys(text for task in tasks for text in task["warnings"])),
        "points": [point for task in tasks for point in task["points"]],
        "tuned_keys": list({k["name"]: k for task in tasks for k in task["tuned_keys"]}.values()),
        "tasks": tasks,
        # These have a meaning only for one task.
        "subject": {},
        "task": {},
        "margin": None,
        "bound": None,
        "noise": None,
        "collapses": None,
        "contradicted_by": [],
        "entries": [],
        "curves": [],
        "key_curves": [],
    }


def _point(space: Space, run: Observation) -> StudyPoint:
    test = run.metrics.get(metric_on_test(space.compare.metric))
    return {
        "label": space.entries[run.trial.entry].label,
        "lr": run.trial.rate,
        "tuned": dict(run.trial.tuned),
        "seed": run.trial.seed,
        "length": run.trial.length,
        "stage": run.stage,
        "status": run.status,
        "score": run.score,
        "test": test if run.status == "completed" else None,
        "folder": run.folder,
    }


def _entry(
    space: Space,
    fit: Fit,
    standing: Standing,
    points: Sequence[StudyPoint],
    along_keys: Sequence[Curve],
) -> StudyEntry:
    spec, mean = space.entries[standing.entry], standing.mean
    tuned, full = dict(standing.tuned), [p for p in points if p["length"] == 1 and mean is not None]
    chosen = [
        p for p in full if (p["label"], p["lr"], p["tuned"]) == (spec.label, standing.rate, tuned)
    ]
    own = {curve.key: curve for curve in along_keys if curve.entry == standing.entry and curve.key}
    within = {key: sensitivity(fit, curve, tuned[key]) for key, curve in own.items()}
    scores = [point["score"] for point in chosen if point["score"] is not None]
    tests = [point["test"] for point in chosen if point["test"] is not None]
    interval, command = list(standing.interval or ()), None
    if mean is not None and is_share(space.compare.metric) and all(0 <= x <= 1 for x in scores):
        mean, *interval = (min(1.0, max(0.0, value)) for value in (mean, *interval))
    if spec.words is not None and mean is not None:
        rate = [f"optimizer.lr={standing.rate:.12g}"] if standing.rate else []
        command = [*spec.with_values(spec.words, standing.tuned), *rate]
    return {
        "label": spec.label,
        "params": spec.params,
        "lr": standing.rate,
        "lr_range": list(standing.covered) if standing.covered else None,
        "lr_at_edge": standing.at_edge,
        "tuned": tuned,
        "tuned_at_edge": [
            key.name
            for key in space.tuned
            if key.name in own and _at_edge(key, own[key.name], within[key.name], fit.question.sign)
        ],
        "sensitivity": within,
        "coarse": standing.coarse,
        "cost": math.fsum(o.cost for o in fit.observations if o.trial.entry == standing.entry),
        "n": len(scores),
        "full_runs": standing.full_runs,
        "mean": mean,
        "ci95": interval or None,
        "diff": 0.0 if standing.verdict == "best" else standing.diff,
        "diff_ci95": list(standing.diff_interval) if standing.diff_interval else None,
        "verdict": standing.verdict,
        "allowance": standing.allowance,
        "bound": standing.bound,
        "test_mean": fmean(tests) if tests else None,
        "command": command,
    }


def _at_edge(key: TunedKey, curve: Curve, within: list[float], sign: int) -> bool:
    """Whether the fitted score is best at an end of the interval, and not all of it is as good."""
    scored = zip((sign * mean for mean in curve.mean), curve.values, strict=True)
    _, best = min(scored, default=(0, None))
    return best in (key.low, key.high) and best in within and within != [key.low, key.high]


def _ahead_on_test(other: StudyEntry, best: StudyEntry, answer: Answer, sign: int) -> bool:
    """By more than a standard error and, unless it was called worse, the margin too."""
    if other["test_mean"] is None or best["test_mean"] is None:
        return False
    error = (answer.noise or 0) * math.sqrt(1 / other["n"] + 1 / best["n"])
    allowed = 0 if other["verdict"] == "worse" else answer.margin or 0
    return sign * (best["test_mean"] - other["test_mean"]) > allowed + error


def _curve(space: Space, curve: Curve) -> FittedCurve:
    rates, mean, low, high = _rounded(curve)
    label = space.entries[curve.entry].label
    return FittedCurve(label=label, length=curve.length, lr=rates, mean=mean, low=low, high=high)


def _key_curve(space: Space, curve: Curve) -> KeyCurve:
    values, mean, low, high = _rounded(curve)
    label = space.entries[curve.entry].label
    return KeyCurve(label=label, key=str(curve.key), values=values, mean=mean, low=low, high=high)


def _rounded(curve: Curve) -> list[list[float]]:
    rows = (curve.values, curve.mean, curve.low, curve.high)
    return [[float(f"{value:.6g}") for value in row] for row in rows]

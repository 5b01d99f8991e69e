"""study.json: the model's answer, in the user's terms and with every run behind it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import cast

from runner.analysis.observations import Observation
from runner.analysis.study_model.answer import Answer, Standing, conclude
from runner.analysis.study_model.curves import Curve, curves, key_curves, sensitivity
from runner.analysis.study_model.question import Question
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
from runner.study.space import EntrySpec, Space


def blank_result(
    space: Space, question: Question, log: Sequence[Observation], status: StudyStatus
) -> StudyResult:
    """Of one task: its runs, and no answer."""
    return {
        "format": migrate.current_format(STUDY),
        "status": status,
        "metric": space.compare.metric,
        "mode": "min" if question.sign > 0 else "max",
        "max_runs": int(question.budget) if question.budget % 1 == 0 else question.budget,
        "subject": space.tasks[0].subject,
        "margin": None,
        "decided": False,
        "recommended": None,
        "bound": None,
        "runs": sum(run.stage != "reused" for run in log),
        "cost": math.fsum(run.cost for run in log),
        "noise": None,
        "seeded": question.seeded,
        "short_runs_misled": False,
        "collapses": None,
        "cost_to_decide": None,
        "cost_to_narrow": None,
        "contradicted_by": [],
        "warnings": list(dict.fromkeys(text for run in log for text in run.warnings)),
        "earlier_method": None,
        "entries": [],
        "points": [_point(space, run) for run in log],
        "curves": [],
        "tuned_keys": [cast(KeyInterval, vars(key)) for key in space.tuned],
        "key_curves": [],
        "forecast": False,
        "declined": None,
        "targets": [],
        "trends": [],
        "checks": [],
        "task": space.tasks[0].setting,
        "tasks": [],
    }


def study_result(space: Space, fit: Fit, status: StudyStatus) -> StudyResult:
    """Of one task. The curves take time to work out, so a study that is running has none."""
    result, answer = blank_result(space, fit.question, fit.log, status), conclude(fit)
    along_rates, along_keys = ([], []) if status == "running" else (curves(fit), key_curves(fit))
    entries = [_entry(space, fit, each, result["points"], along_keys) for each in answer.standings]
    (best, *others), sign = entries, fit.question.sign
    return {
        **result,
        "margin": answer.margin,
        "decided": answer.decided and status == "completed",
        "recommended": best["label"] if best["verdict"] == "best" else None,
        "bound": answer.bound,
        "noise": answer.noise,
        "short_runs_misled": answer.short_runs_misled,
        "collapses": answer.collapses,
        "cost_to_decide": answer.cost_to_reach(answer.margin or 0),
        "cost_to_narrow": answer.cost_to_reach(WIDE_BOUND * abs(best["mean"] or 0)),
        "contradicted_by": [o["label"] for o in others if _ahead_on_test(o, best, answer, sign)],
        "entries": entries,
        "curves": [_curve(space, curve) for curve in along_rates],
        "key_curves": [_key_curve(space, curve) for curve in along_keys],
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
        "declined": None,
        "targets": [],
        "trends": [],
        "checks": [],
    }


def _point(space: Space, run: Observation) -> StudyPoint:
    length, size = run.trial.length, None
    for target in space.tasks[0].targets:
        if target.is_length:
            length = float(f"{length / target.ratio:.12g}")
        else:
            size = target.size(run.trial.size)
    test = run.metrics.get(metric_on_test(space.compare.metric))
    return {
        "label": space.entries[run.trial.entry].label,
        "lr": run.trial.rate,
        "tuned": dict(run.trial.tuned),
        "seed": run.trial.seed,
        "length": length,
        "size": size,
        "stage": run.stage,
        "status": run.status,
        "score": run.score,
        "test": test if run.status == "completed" else None,
        "folder": run.folder,
    }


def blank_entry(space: Space, log: Sequence[Observation], entry: int) -> StudyEntry:
    """What was run of it, and no answer."""
    spec, own = space.entries[entry], [run for run in log if run.trial.entry == entry]
    ended = [run.trial for run in own if run.status in ("completed", "diverged")]
    rates = [trial.rate for trial in ended if trial.rate]
    return {
        "label": spec.label,
        "params": spec.params,
        "lr": None,
        "lr_ci95": None,
        "lr_range": [min(rates), max(rates)] if rates else None,
        "lr_at_edge": False,
        "tuned": {},
        "tuned_at_edge": [],
        "sensitivity": {},
        "coarse": False,
        "cost": math.fsum(run.cost for run in own),
        "n": 0,
        "full_runs": sum(trial.cost == 1 for trial in ended),
        "mean": None,
        "ci95": None,
        "diff": None,
        "diff_ci95": None,
        "verdict": "inconclusive",
        "allowance": None,
        "bound": None,
        "test_mean": None,
        "command": None,
        "left_out": None,
    }


def train_words(
    spec: EntrySpec, rate: float | None, values: Sequence[tuple[str, float]]
) -> list[str] | None:
    """The words after `python -m runner` that train the entry so, if our loop trains it."""
    if spec.words is None:
        return None
    return spec.with_values(spec.words, values) + ([f"optimizer.lr={rate:.12g}"] if rate else [])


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
    interval = list(standing.interval or ())
    if mean is not None and is_share(space.compare.metric) and all(0 <= x <= 1 for x in scores):
        mean, *interval = (min(1.0, max(0.0, value)) for value in (mean, *interval))
    return blank_entry(space, fit.log, standing.entry) | {
        "lr": standing.rate,
        "lr_at_edge": standing.at_edge,
        "tuned": tuned,
        "tuned_at_edge": [
            key.name
            for key in space.tuned
            if key.name in own and _at_edge(key, own[key.name], within[key.name], fit)
        ],
        "sensitivity": within,
        "coarse": standing.coarse,
        "n": len(scores),
        "mean": mean,
        "ci95": interval or None,
        "diff": 0.0 if standing.verdict == "best" else standing.diff,
        "diff_ci95": list(standing.diff_interval) if standing.diff_interval else None,
        "verdict": standing.verdict,
        "allowance": standing.allowance,
        "bound": standing.bound,
        "test_mean": fmean(tests) if tests else None,
        "command": None if mean is None else train_words(spec, standing.rate, standing.tuned),
    }


def _at_edge(key: TunedKey, curve: Curve, within: list[float], fit: Fit) -> bool:
    """Whether the fitted score is best at an end of the interval, and not all of it is as good."""
    # A curve that is flat, however unsure, is best somewhere by chance.
    if not curve.mean or max(curve.mean) - min(curve.mean) <= (fit.margin or 0):
        return False
    _, best = min(zip((fit.question.sign * mean for mean in curve.mean), curve.values, strict=True))
    return best in (key.low, key.high) and best in within and within != [key.low, key.high]


def _ahead_on_test(other: StudyEntry, best: StudyEntry, answer: Answer, sign: int) -> bool:
    """By more than a standard error and, unless it was called worse, the margin too."""
    if other["test_mean"] is None or best["test_mean"] is None:
        return False
    error = (answer.noise or 0) * math.sqrt(1 / other["n"] + 1 / best["n"])
    allowed = 0 if other["verdict"] == "worse" else answer.margin or 0
    return sign * (best["test_mean"] - other["test_mean"]) > allowed + error


def _curve(space: Space, curve: Curve) -> FittedCurve:
    rates, mean, low, high = _columns(curve)
    label = space.entries[curve.entry].label
    return FittedCurve(label=label, length=curve.length, lr=rates, mean=mean, low=low, high=high)


def _key_curve(space: Space, curve: Curve) -> KeyCurve:
    values, mean, low, high = _columns(curve)
    label = space.entries[curve.entry].label
    return KeyCurve(label=label, key=str(curve.key), values=values, mean=mean, low=low, high=high)


def _columns(curve: Curve) -> list[list[float]]:
    return [rounded(row) for row in (curve.values, curve.mean, curve.low, curve.high)]


def rounded(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.6g}") for value in values]

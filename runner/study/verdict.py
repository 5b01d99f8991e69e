"""A study's folder as the Verdict that the report takes."""

import math
import shlex
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from runner.analysis.observations import Observation, Trial
from runner.analysis.statistics import Gap, Interval
from runner.analysis.study_result import WIDE_BOUND, StudyEntry, StudyResult, metric_on_test
from runner.analysis.verdict import Candidate, Entry, Ranking, Verdict
from runner.base.files import display_path
from runner.config.overrides import command, filled
from runner.config.sections import CompareKeys
from runner.store.results import Excluded
from runner.study.store import Plan, read_log, read_plan, read_result


def read_verdict(folder: Path) -> Verdict:
    result, plan = read_result(folder), read_plan(folder)
    tasks = result["tasks"] or [result]
    rankings = [_ranking(task, plan, folder) for task in tasks]
    if plan.words is not None:
        # One command goes on with all the tasks, so only one of them shows it.
        last = max(range(len(tasks)), key=lambda number: (not tasks[number]["decided"], number))
        rankings[last] = replace(rankings[last], follow_up=_resume_command(result, folder))
    errors = {run.folder: run.error for run in read_log(folder)}
    excluded = [
        Excluded(folder / name, status, errors.get(name) or status, point["label"], of_study=True)
        for point in result["points"]
        if (name := point["folder"]) and (status := point["status"]) != "completed"
    ]
    return Verdict(
        CompareKeys(result["metric"], result["mode"]),
        rankings,
        excluded,
        labels=list(dict.fromkeys(plan.question["entries"])),
        commands=[] if plan.words is None else [["study", *plan.words]],
        across_tasks=[result] if result["tasks"] else [],
    )


def _ranking(result: StudyResult, plan: Plan, folder: Path) -> Ranking:
    subject = result["subject"]
    if plan.command:
        subject = {"command": [shlex.join(plan.command)]}
    elif plan.function:
        subject = {"function": [plan.function]}
    return replace(
        ranking_of(result, folder, subject),
        built_in=not (plan.command or plan.function),
        train_command=_train_command(result, plan),
    )


def ranking_of(result: StudyResult, folder: Path, subject: dict[str, list[Any]]) -> Ranking:
    metric = result["metric"]
    return Ranking(
        setting={name: values[0] for name, values in subject.items() if values} | result["task"],
        subject=subject,
        tuned_on=metric,
        metric=metric,
        second_metric=metric_on_test(metric),
        sign=1 if result["mode"] == "min" else -1,
        entries=[_entry(number, result, folder) for number in range(len(result["entries"]))],
        built_in=False,
        warnings=result["warnings"],
        study=result,
    )


def _entry(number: int, result: StudyResult, folder: Path) -> Entry:
    entry, metric = result["entries"][number], result["metric"]
    by_rate = defaultdict(list)
    for point in result["points"]:
        if point["label"] == entry["label"] and point["status"] != "refused":
            tuned = tuple(point["tuned"].items())
            by_rate[point["lr"] or 0, point["length"], point["size"], tuned].append(
                Observation(
                    Trial(number, point["lr"], point["seed"], point["length"], tuned),
                    point["status"],
                    point["score"],
                    stage=point["stage"],
                    metrics={metric: point["score"]},
                    folder=point["folder"] and str(folder / point["folder"]),
                )
            )
    candidates = [_candidate(by_rate[setting]) for setting in sorted(by_rate)]
    wanted = (entry["lr"], 1, entry["tuned"])
    chosen = next(
        (c for c in candidates if (c.lr, c.length, c.tuned) == wanted and c.values(metric)), None
    )
    scores = list(chosen.values(metric).items())[-entry["n"] :] if chosen and entry["n"] else []
    if result["forecast"]:
        # Nothing was run at the target.
        rate, scores = entry["lr"], []
        chosen = Candidate([], rate, rate, tuned=entry["tuned"]) if rate else None
    diff = None if entry["verdict"] == "best" else entry["diff"]
    return Entry(
        entry["label"],
        entry["params"].get("scheduler"),
        candidates,
        chosen,
        at_edge=entry["lr_at_edge"],
        scores=dict(scores),
        mean=entry["mean"],
        interval=_interval(entry["ci95"]),
        gap=Gap(entry["verdict"], entry["n"], diff, _interval(entry["diff_ci95"])),
        second_mean=entry["test_mean"],
        full_runs=None if result["forecast"] else entry["full_runs"],
        lr_interval=_interval(entry["lr_ci95"]),
    )


def _candidate(runs: list[Observation]) -> Candidate:
    rate, scores = runs[0].trial.rate, [run.score for run in runs if run.score is not None]
    ended = [run for run in runs if run.status != "failed"]
    mean = fmean(scores) if scores and len(scores) == len(ended) else None
    return Candidate(
        ended,
        rate,
        position=rate or 1.0,
        tuned=dict(runs[0].trial.tuned),
        mean=mean,
        failed=len(runs) - len(ended),
        length=runs[0].trial.length,
    )


def _interval(ends: list[float] | None) -> Interval | None:
    return (ends[0], ends[1]) if ends else None


def _train_command(result: StudyResult, plan: Plan) -> str | None:
    best: StudyEntry = result["entries"][0]
    if not result["recommended"]:
        return None
    if plan.command:
        values = {
            **plan.fixed,
            **best["params"],
            **best["tuned"],
            "lr": best["lr"],
            "seed": 0,
            "dir": "outputs/best",
        }
        if length := plan.question.get("study.length"):
            values["length"] = length
        return shlex.join(filled(plan.command, values, plan.typed))
    return None if best["command"] is None else command(best["command"])


def _resume_command(result: StudyResult, folder: Path) -> str | None:
    """None if going on could not help."""
    if result["status"] != "completed":
        return command(["resume", display_path(folder)])
    words, more = ["resume", display_path(folder)], result["cost_to_decide"]
    if result["forecast"]:
        # Only one that the budget cut short can gain from more runs of the same sizes.
        more = result["max_runs"] / 2 if result["cost"] > result["max_runs"] - 1 else None
    elif result["decided"]:
        words.append(f"study.margin={WIDE_BOUND:.0%}")
        more = result["cost_to_narrow"]
    elif result["earlier_method"]:
        more = result["max_runs"]
    if not more:
        return None
    # The estimate is rough, and a study stops as soon as it is decided.
    if (budget := math.ceil(result["cost"] + 2 * more + 1)) > result["max_runs"]:
        words.append(f"study.max_runs={budget}")
    return command(words)

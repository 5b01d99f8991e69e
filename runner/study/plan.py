"""What a study is asked, joined with what its folder and any reused folders already hold."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path

from runner.analysis.study_model.question import typical_cost, usual_budget
from runner.analysis.study_result import StudyResult, task_label
from runner.base import console
from runner.base.errors import ConfigError
from runner.base.files import absolute
from runner.config.compare_checks import sign_of
from runner.store.run_folder import STUDY
from runner.study.backends.base import Backend
from runner.study.store import (
    LoggedRun,
    Plan,
    earlier_plan,
    read_log,
    read_plan,
    read_result,
    require_room,
)
from runner.study.targets import require_forecastable


def plan_and_log(backend: Backend) -> tuple[Plan, list[LoggedRun]]:
    """Refuses a folder that holds another study, or a budget that is spent already."""
    plan = _new_plan(backend)
    require_room(backend.space.folder, plan)
    logged = read_log(backend.space.folder)
    # Mending a script may well change its command, and a study with no score has nothing to lose.
    if logged and not (backend.built_in or any(run.finished for run in logged)):
        logged = []
    elif earlier := earlier_plan(backend.space.folder, plan):
        plan.reused, plan.budget = earlier.reused, backend.space.keys.max_runs or earlier.budget
        asked = math.fsum(run.cost if run.finished else run.trial.cost for run in logged)
        if plan.budget < min(asked - 1e-6, earlier.budget):
            raise ConfigError(
                f"study.max_runs={plan.budget:g} is less than the {asked:.1f} that it has spent.",
                "Raise it, or leave that key out.",
            )
        return plan, logged
    plan.reused = _reused_runs(backend)
    return plan, logged


def _new_plan(backend: Backend) -> Plan:
    space = backend.space
    keys, entries = space.keys, space.entries
    tuned = [len(entry.keys) for entry in entries]
    budget = keys.max_runs or usual_budget(tuned)
    if budget < len(entries):
        raise ConfigError(
            f"study.max_runs={budget:g} is under one full run for each of {len(entries)} entries.",
            f"Raise it. An answer usually takes about {typical_cost(tuned)}.",
        )
    for number, task in enumerate(space.tasks):
        require_forecastable(task.targets, [e.shortest for e in space.only_task(number).entries])
    question = {
        "entries": [entry.label for entry in entries],
        "tasks": [task_label(task.setting) for task in space.tasks if task.setting] or None,
        "tuned keys": [str(key) for key in space.tuned] or None,
        "their settings": dict(space.fixed),
        "starting rates": [entry.start for entry in entries],
        "seed": space.first_seed,
        "compare.metric": space.compare.metric,
        "compare.mode": "min" if sign_of(space.compare) > 0 else "max",
        "study.lr_range": keys.lr_range and list(keys.lr_range),
        "study.length": keys.length,
        "study.max_length": keys.max_length if keys.max_length < 1 else None,
        "study.proxy": keys.proxy and {keys.proxy[0]: list(keys.proxy[1])},
        "study.reuse": list(keys.reuse),
        "command": backend.command and shlex.join(backend.command),
    }
    return Plan(
        question,
        budget,
        [keys.margin.amount, keys.margin.of_peak] if keys.margin else None,
        backend.words,
        working_folder=str(Path.cwd()),
        folder=str(space.folder),
        command=backend.command,
        function=backend.function,
        fixed=dict(space.fixed),
        typed=dict(backend.typed),
    )


def _reused_runs(backend: Backend) -> list[LoggedRun]:
    keys, metric = backend.space.keys, backend.space.compare.metric
    for name in keys.reuse:
        if not absolute(name).is_dir():
            raise ConfigError(f"study.reuse holds {name}, which is not a folder.", "Correct it.")
    low, high = keys.lr_range or (0, math.inf)
    found = {}
    for run in backend.finished_in(list(map(absolute, keys.reuse))):
        rate = run.trial.rate
        if (metric in run.metrics or run.status == "diverged") and low <= (rate or low) <= high:
            score = run.metrics[metric] if run.status == "completed" else None
            found[run.trial] = LoggedRun.of(
                run.trial,
                {"lr": rate, "seed": run.trial.seed, **dict(run.trial.tuned)},
                stage="reused",
                status="diverged" if score is None else "completed",
                metrics={metric: score},
            )
    if found:
        console.say(f"Reusing {console.count(len(found), 'earlier run')}.")
    elif keys.reuse:
        console.warn(f"study.reuse holds no run of these entries with {metric}, so none is reused.")
    return list(found.values())


def earlier_verdict(folder: Path, plan: Plan, logged: Sequence[LoggedRun]) -> StudyResult | None:
    """A study that an earlier method finished keeps its verdict, until more is asked of it."""
    if not (logged and all(run.finished for run in logged) and (folder / STUDY).exists()):
        return None
    result, earlier = read_result(folder), read_plan(folder)
    same = plan.margin == earlier.margin and (result["decided"] or plan.budget == earlier.budget)
    return result if same and result["earlier_method"] and result["status"] == "completed" else None

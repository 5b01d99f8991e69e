"""`python -m runner status DIR`. It only reads the study's files, and fits no model."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from runner.base import console
from runner.base.errors import ConfigError, show
from runner.base.files import display_path
from runner.config.overrides import command
from runner.report import sentences, task_summary
from runner.report.formatting import title
from runner.report.study_sentences import full_runs, length_in_words
from runner.store.records import read_record
from runner.store.run_folder import STUDY, STUDY_PLAN, is_locked
from runner.study.store import LoggedRun, Plan, read_log, read_plan, read_result
from runner.study.verdict import read_verdict
from runner.sweep.slurm_jobs import SUBMITTED

OUTLOOK = ".outlook.json"
_RUNS_SHOWN = 16


@dataclass
class Outlook:
    """What only a study's own process knows. Times are seconds since the epoch."""

    # How many of the pending runs have been started. None for our trainer, which stacks them.
    workers: int | None
    latest_end: float | None = None
    typical_end: float | None = None


def print_status(folder: Path) -> None:
    if not (folder / STUDY_PLAN).is_file():
        what = "holds no study" if folder.is_dir() else "is not a folder"
        raise ConfigError(f"{display_path(folder)} {what}.", "Name one like outputs/STUDY.")
    plan, log, alive = read_plan(folder), read_log(folder), is_locked(folder)
    status = read_result(folder)["status"] if (folder / STUDY).exists() else "running"
    ended = {"completed": "has finished", "interrupted": "was stopped", "failed": "has failed"}
    state = "is running" if alive else ended.get(status, "was killed")
    console.say(f"The study in {display_path(folder)} {state}.")
    if (folder / STUDY).exists():
        _print_answer(folder)
    pending = [run for run in log if run.status == "pending"]
    spent, failed = math.fsum(run.cost for run in log), sum(run.status == "failed" for run in log)
    runs = console.count(len(log) - len(pending), "run") + (f" ({failed} failed)" if failed else "")
    console.say(f"\nCost: {spent:,.1f} of at most {full_runs(plan.budget)}, in {runs}.")
    if alive:
        outlook = Outlook(None)
        # It is written once the study has begun, and removed as it ends.
        with suppress(ConfigError):
            outlook = read_record(folder / OUTLOOK, Outlook)
        _print_pending(pending, plan, outlook.workers)
        console.say(f"Time left: {_time_left(outlook)}.")
    elif status != "completed":
        if pending and (folder / SUBMITTED).exists():
            console.say("Its SLURM jobs may still be running: `squeue --me` lists them.")
        if plan.words is not None:
            console.say(f"To go on:\n  {command(['resume', display_path(folder)])}")


def _print_answer(folder: Path) -> None:
    verdict = read_verdict(folder)
    for study in verdict.across_tasks:
        console.say(f"\n{task_summary.headline(study)}")
    for ranking in verdict.rankings:
        task = f"{title(ranking)}\n" if verdict.across_tasks else ""
        console.say(f"\n{task}{sentences.headline(ranking)}")


def _print_pending(pending: Sequence[LoggedRun], plan: Plan, workers: int | None) -> None:
    begun = pending[:workers]
    waiting = f", and {len(pending) - len(begun)} waiting" if len(pending) > len(begun) else ""
    heading = "Running" if workers else "Running or waiting"
    console.say(f"{heading}: {console.count(len(begun), 'run')}{waiting}.")
    longest = plan.question.get("study.max_length") or 1
    for run in begun[:_RUNS_SHOWN]:
        own = {key: value for key, value in run.params.items() if plan.fixed.get(key) != value}
        keys = " ".join(f"{key}={show(value)}" for key, value in own.items())
        console.say(f"  run {run.number}: {keys}, {length_in_words(run.length * longest)}")
    if begun[_RUNS_SHOWN:]:
        console.say(f"  and {len(begun) - _RUNS_SHOWN} more")


def _time_left(outlook: Outlook) -> str:
    if outlook.latest_end is None:
        return "not known until its first runs have ended"
    if (most := outlook.latest_end - time.time()) <= 0:
        return "it was expected to have ended by now"
    usual = (outlook.typical_end or 0) - time.time()
    typical = f"; a typical study needs about {duration(usual)}" if 0 < usual < most else ""
    return f"about {duration(most)} for the whole budget, at this pace{typical}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.2g} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"

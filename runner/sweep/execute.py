"""Running a sweep's plan: skip finished runs, continue broken ones and retry failed ones."""

import time
from collections.abc import Generator, Mapping
from contextlib import closing
from pathlib import Path

import torch
from hydra.types import HydraContext
from omegaconf import DictConfig
from tqdm import tqdm

from runner import console
from runner.config.job import Job
from runner.metrics import describe
from runner.records.folder import previous_run
from runner.records.progress import bar
from runner.records.summary import Summary
from runner.sweep.layout import held
from runner.sweep.manifest import Abandoned, Manifest
from runner.sweep.tasks import Results, Task, perform
from runner.sweep.workers import in_workers
from runner.training.devices import gpus
from runner.training.plan import Services


def execute(
    jobs: Mapping[int, Job],
    manifest: Manifest,
    services: Services,
    context: HydraContext | None = None,
    configs: Mapping[int, DictConfig] | None = None,
) -> None:
    """`jobs` and `configs` are by number in the manifest."""
    with services.processes.together():
        left = services.processes.lead(lambda: _updates_left(jobs, manifest))
    done = len(jobs) - len(left)
    if done:
        console.say(f"{done:,} of {console.count(len(jobs), 'run')} had finished already.")
    settings = next(iter(jobs.values())).settings
    tasks = []
    for unit in manifest.units:
        whole = jobs.keys() >= set(unit.runs)
        allowed = settings.sweep.share_prefix
        if unit.stacked:
            allowed = settings.sweep.stack is not False and settings.processes == 1
        for runs in [unit.runs] if whole and allowed else [[number] for number in unit.runs]:
            if left.keys() & runs:
                config = configs[runs[0]] if configs else None
                tasks.append(
                    Task({n: jobs[n] for n in runs}, unit.stacked and len(runs) > 1, config)
                )

    pace, failed = _Pace(sum(left.values())), False
    outcomes = _outcomes(tasks, manifest, settings.sweep.workers, services, context)
    with closing(bar("sweep", len(jobs), done, timed=False)) as progress, closing(outcomes):
        for results in outcomes:
            numbers = [number for number in results if number in left]
            time_left = pace.after(sum(left[number] for number in numbers))
            for number in numbers:
                done += 1
                timed = bool(progress.disable) and number == numbers[-1] and done < len(jobs)
                line = f"{jobs[number].name}: {result_line(jobs[number], results[number])}"
                console.say(f"[{done}/{len(jobs)}] {line}" + f"  ({time_left})" * timed)
            progress.set_postfix_str(time_left, refresh=False)
            progress.update(len(numbers))
            if None in results.values() and settings.sweep.fail_fast:
                failed = True
                tasks.clear()
    services.stop.raise_if_requested()
    if failed:
        raise Abandoned


def _outcomes(
    tasks: list[Task],
    manifest: Manifest,
    asked: int | None,
    services: Services,
    context: HydraContext | None,
) -> Generator[Results]:
    # The threads that the plan gave each run, since their number decides the rounding.
    available = torch.get_num_threads()
    threads = manifest.threads or available
    # A sweep may be resumed on a smaller machine.
    workers = asked or min(manifest.workers, gpus() or max(1, available // threads))
    if min(workers, len(tasks)) > 1 and not manifest.solitary and services.processes.size == 1:
        threads = min(threads, max(1, available // min(workers, len(tasks))))
        yield from in_workers(tasks, workers, threads, services, context)
        return
    if threads != available:
        torch.set_num_threads(threads)
    try:
        while tasks and not services.stopping():
            yield perform(tasks.pop(0), services, context)
    finally:
        if threads != available:
            torch.set_num_threads(available)


def _updates_left(jobs: Mapping[int, Job], manifest: Manifest) -> dict[int, int]:
    left = {}
    for number, job in jobs.items():
        previous = previous_run(job)
        if not (previous and previous.finished):
            left[number] = max(
                1, manifest.runs[number].updates - (previous.steps if previous else 0)
            )
    return left


def result_line(job: Job, summary: Summary | None) -> str:
    if summary is None:
        return "failed"
    if summary.status == "diverged":
        return f"diverged: {summary.error}"
    if summary.status != "completed":
        return f"{summary.status} after step {summary.steps:,}"
    split = "val" if "val/loss" in summary.metrics else "train"
    names = dict.fromkeys([f"{split}/loss", f"{split}/acc", job.settings.compare.metric])
    return describe(summary.metrics, *names)


def continue_sweep(folder: Path, jobs: Mapping[int, Job], manifest: Manifest) -> None:
    services = Services()
    with held(folder, services.processes):
        execute(jobs, manifest, services)


class _Pace:
    def __init__(self, updates: int) -> None:
        self._total, self._made, self._start = updates, 0, time.monotonic()

    def after(self, updates: int) -> str:
        self._made += updates
        seconds = (time.monotonic() - self._start) * (self._total / max(1, self._made) - 1)
        return f"about {tqdm.format_interval(seconds)} left"

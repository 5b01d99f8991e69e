"""A study's runs as jobs of our own loop. They all go to one `Sweep`, or to Hydra's launcher."""

import os
import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, TypeVar

from runner.analysis.observations import Observation, Status, Trial
from runner.base import console
from runner.base.code_fingerprint import Fingerprint
from runner.base.errors import ConfigError, first_line
from runner.config.job import Job
from runner.config.sections import LoggerKeys
from runner.hydra_app.plugins import hand_to_launcher
from runner.store.code_changes import changed_since
from runner.store.results import Result
from runner.store.run_folder import previous_run, require_same_data
from runner.store.sweep_manifest import wandb_group_of
from runner.study.backends.base import Backend, TrainFunction
from runner.study.backends.builtin_entries import Entries
from runner.study.backends.builtin_reuse import finished_in
from runner.study.store import LoggedRun
from runner.sweep.dispatch import Overlap
from runner.sweep.job_checks import warn_once
from runner.sweep.prober import gpu_workers
from runner.sweep.slurm_jobs import jobs_of_a_study
from runner.sweep.work_item import Outcomes

T = TypeVar("T")

# Stacks, and a CPU's cores, could take many more runs at once. But each is then chosen with less
# known: a study costs about a fifth more with so many, and three quarters more with 32.
_RUNS_AT_ONCE = 8


class _Begun(NamedTuple):
    trial: Trial
    job: Job
    queued_at: float


class BuiltInBackend(Backend):
    built_in = True

    @staticmethod
    def accepts(words: Sequence[str], train: TrainFunction | None) -> bool:
        return True

    def __init__(self, words: Sequence[str], train: TrainFunction | None = None) -> None:
        super().__init__(words, train)
        self._entries = entries = Entries(words)
        self.space, self._sweep = entries.space, entries.sweep
        self._warned, self._taken = False, set[Trial]()
        # The runs that the sweep has, and that have not been yielded, by their numbers there.
        self._begun: dict[int, _Begun] = {}

    @property
    def workers(self) -> int:
        entries, asked = self._entries, self.space.sweep.workers
        if slurm := self._sweep.context.slurm:
            return jobs_of_a_study(slurm, asked)
        on_gpus = entries.here and gpu_workers(entries.jobs[0])
        return asked or on_gpus or min(self._sweep.cpu_workers, _RUNS_AT_ONCE)

    @property
    def overlaps(self) -> bool:
        alone = self._sweep.context.in_process or self._sweep.services.processes.size > 1
        return self.workers > 1 and self._entries.here and not alone

    def room(self, pending: Collection[Trial]) -> int:
        idle = self.workers - self._sweep.busy - len(set(pending) - self._taken)
        return idle * (max(1, _RUNS_AT_ONCE // self.workers) if self._sweep.has_stacks else 1)

    def open(self) -> None:
        self.enter_context(self._sweep).open()
        warn_once(self._entries.jobs)
        self.enter_context(self._entries.request.multirun())

    def train(self, runs: Sequence[LoggedRun]) -> Generator[Observation]:
        # Finished runs too: a stack that was stopped goes on with all its members.
        ended = self._begin([run.trial for run in runs if run.trial not in self._taken])
        yield from ended
        if ended and self.overlaps:
            return
        if self._sweep.busy:
            overlap = Overlap(self.workers, self.while_waiting) if self.overlaps else Overlap()
            with closing(self._sweep.train(overlap)) as units:
                for outcomes in units:
                    yield from self._ended(outcomes)
        if not self._sweep.busy:
            yield from map(self._observe, list(self._begun))

    def _begin(self, trials: Sequence[Trial]) -> list[Observation]:
        """Queue their jobs. Returns those that need no training."""
        self._entries.begin_round()
        self._taken.update(trials)
        sweep, jobs, ended = self._sweep, {}, []
        for trial in trials:
            try:
                jobs[trial] = self._entries.job(trial)
            except ConfigError as error:
                if not self._warned:
                    console.warn(f"Some runs are left out: {first_line(error)}")
                self._warned = True
                ended.append(Observation(trial, "refused", cost=0, error=first_line(error)))
        if not jobs:
            return ended
        numbers = dict(zip(sweep.add(list(jobs.values())), jobs, strict=True))
        self._begun |= {n: _Begun(t, sweep.jobs[n], time.monotonic()) for n, t in numbers.items()}
        left = sweep.updates_left()
        if self._entries.here:
            sweep.pack(spread=True)
            sweep.queue(left)
        else:
            placed, request = sweep.hand_over(), self._entries.request
            # A launcher numbers its jobs in a row.
            for _, row in groupby(enumerate(left), lambda pair: pair[1] - pair[0]):
                in_row = {number: placed[number] for _, number in row}
                hand_to_launcher(request.context, request.task, request.config, in_row)
        return ended + [self._observe(number) for number in numbers if number not in left]

    def _ended(self, outcomes: Outcomes) -> Iterator[Observation]:
        # A run that a signal stopped has not ended.
        ended = {n: s for n, s in outcomes.items() if n in self._begun and (not s or s.finished)}
        runs = [self._begun[number] for number in ended]
        if runs and self.overlaps:
            seconds = max(summary.timing["seconds"] if summary else 0 for summary in ended.values())
            # A job also waits in SLURM's queue.
            if self._sweep.context.slurm:
                seconds = time.monotonic() - runs[0].queued_at
            each = seconds / sum(run.trial.cost for run in runs)
            self.seconds |= {run.trial: each * run.trial.cost for run in runs}
        return map(self._observe, ended)

    def finished_in(self, folders: Sequence[Path]) -> Iterator[Observation]:
        for observation, summary in finished_in(folders, self._entries):
            if changed := changed_since(summary, self.fingerprint()):
                self.changed_since_reused[observation.trial] = changed
            yield observation

    def fingerprint(self) -> Fingerprint:
        found = map(self._sweep.services.user_code.fingerprint, self._entries.jobs)
        return {name: digest for each in found for name, digest in each.items()}

    def train_again(self, run: LoggedRun, folder: Path) -> Observation:
        result = self._sweep.train_again(self._entries.job(run.trial), run.folder, folder)
        if not isinstance(result, Result):
            return Observation(run.trial, "failed", error=result.reason)
        return Observation(run.trial, self._status(result), metrics=result.metrics)

    def require_same_entries(self, logged: Sequence[LoggedRun]) -> None:
        """One run of each entry is checked against its folder, as a resumed run is."""
        for run in {run.entry: run for run in logged if run.folder}.values():
            job = replace(self._entries.job(run.trial), folder=self.space.folder / str(run.folder))
            self.on_rank_zero(partial(previous_run, job))

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        return self._sweep.on_rank_zero(work)

    def wandb_group(self) -> tuple[LoggerKeys, str]:
        return self._entries.jobs[0].logger, wandb_group_of(self.space.folder)

    def _observe(self, number: int) -> Observation:
        trial, job, _ = self._begun.pop(number)
        result, metric = self._sweep.result(number, job), self.space.compare.metric
        folder = os.path.relpath(result.folder, self.space.folder)
        if not isinstance(result, Result):
            return Observation(trial, "failed", cost=trial.cost, folder=folder, error=result.reason)
        # Another process may have loaded its data.
        require_same_data(job, result.summary, job.folder)
        if metric in result.stale:
            raise ConfigError(
                f"compare.metric={metric} is not final: {job.name} {result.lacks(metric)}.",
                "Log it at the run's end too.",
            )
        if result.status == "completed" and metric not in result.metrics:
            names = [name for name in result.metrics if not name.startswith("test/")]
            raise ConfigError(
                f"compare.metric={metric} is not a metric of these runs.",
                f"Use one of: {', '.join(names)}.",
            )
        status, cost = self._status(result), trial.cost
        if status == "diverged":
            # A run that diverged, or was ended as dead, counts for what it used.
            cost *= min(1, result.summary.steps / (result.summary.planned_steps or 1))
        return Observation(
            trial,
            status,
            cost=cost,
            metrics=result.metrics,
            folder=folder,
            error=result.summary.error,
            warnings=result.summary.warnings,
        )

    def _status(self, result: Result) -> Status:
        has_score = result.value(self.space.compare.metric) is not None
        return "completed" if result.status == "completed" and has_score else "diverged"

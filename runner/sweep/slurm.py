"""A sweep's units as SLURM jobs, through submitit. The queue says which are alive, and each run's
own folder says how it ended."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from runner.base import console
from runner.base.errors import RunnerError, Stopped
from runner.base.files import writing_to
from runner.base.signals import Stop
from runner.config.job import Job
from runner.stacking.kept_recordings import KeptRecordings
from runner.store.run_folder import is_run, previous_run, write_config
from runner.store.summary import Summary, read_summary
from runner.sweep.slurm_jobs import ArrayTask, Requeueable, SlurmJobs, seconds_between_polls
from runner.sweep.work_item import Outcomes, WorkItem
from runner.sweep.worker_pool import WorkerPool
from runner.tracking.recorder import Recorder
from runner.training.shared_services import Services

# SLURM's default MaxArraySize allows no more.
_LONGEST_ARRAY = 1000


class SlurmQueue:
    def __init__(self, keys: Mapping[str, Any], folder: Path) -> None:
        """`keys` are those of Hydra's submitit_slurm launcher. `folder` is the sweep's."""
        self._slurm = SlurmJobs(keys, folder)
        self._watched: dict[ArrayTask, dict[int, Job]] = {}

    def train(
        self, waiting: list[WorkItem], while_waiting: Callable[[], object]
    ) -> Iterator[Outcomes]:
        """Takes from `waiting`, to which the caller may add, until all its jobs have ended."""
        watched, began = self._watched, time.monotonic()
        try:
            while waiting or watched:
                if waiting:
                    units, waiting[:], began = waiting[:], [], time.monotonic()
                    yield from self._submit(units)
                    continue
                while_waiting()
                time.sleep(seconds_between_polls(time.monotonic() - began))
                for task in sorted(watched.keys() - self._slurm.alive()):
                    jobs = watched.pop(task)
                    outcomes = {number: self._outcome(job, task) for number, job in jobs.items()}
                    yield outcomes
                    if None in outcomes.values() and jobs[min(jobs)].sweep.fail_fast:
                        self._slurm.cancel(watched)
                        watched.clear()
                        return
        finally:
            self._slurm.leave(watched)

    def _submit(self, units: list[WorkItem]) -> list[Outcomes]:
        """Those that no earlier command left in the queue. Returns the ones that have finished."""
        jobs = {number: job for unit in units for number, job in unit.jobs.items()}
        # Read the queue before the folders: a job that has left it has finished writing.
        found = {
            task: runs
            for task, own in self._slurm.alive().items()
            if (runs := {n: jobs[n] for n in own if n in jobs})
        }
        if found:
            console.say(f"Waiting for {console.count(len(found), 'job')} in SLURM's queue.")
        self._watched |= found
        taken = {number for runs in found.values() for number in runs}
        finished, new = [], []
        for unit in units:
            if not (free := {n: job for n, job in unit.jobs.items() if n not in taken}):
                continue
            earlier = {number: previous_run(job) for number, job in free.items()}
            if all(summary and summary.finished for summary in earlier.values()):
                finished.append(earlier)
            else:
                new += [unit] if free == unit.jobs else unit.separately(free)
        for start in range(0, len(new), _LONGEST_ARRAY):
            array = new[start : start + _LONGEST_ARRAY]
            tasks = self._slurm.submit(list(map(_SlurmJob, array)), [list(u.jobs) for u in array])
            self._watched |= {task: unit.jobs for task, unit in zip(tasks, array, strict=True)}
        return finished

    def _outcome(self, job: Job, task: ArrayTask) -> Summary | None:
        with writing_to(job.folder):
            job.folder.mkdir(parents=True, exist_ok=True)
            # Listing it makes NFS drop what it has cached of it.
            list(job.folder.iterdir())
        summary = read_summary(job.folder) if is_run(job.folder) else None
        if summary and summary.finished:
            return summary
        number = self._slurm.ids[task]
        if not (summary and summary.status == "failed"):
            if not summary:
                write_config(job.folder, job.config)
            cause = f"SLURM job {number} ended before the run did"
            summary = replace(summary or Recorder(job, None).summary, status="failed", error=cause)
            summary.write(job.folder)
        logs = self._slurm.logs(task)
        console.report(
            RunnerError(f"{job.name}: {summary.error}", f"Its job's logs are in {logs}.")
        )
        return None


@dataclass(frozen=True)
class _SlurmJob(Requeueable):
    unit: WorkItem

    def __call__(self) -> None:
        services = Services(stop=Stop.under_launcher())
        outcomes: Outcomes = {}
        with services.stop.deferring(), suppress(Stopped):
            outcomes, leftover = self.unit.train(services, KeptRecordings())
            with closing(WorkerPool(1, torch.get_num_threads(), services)) as workers:
                for more in workers.train(leftover or []):
                    outcomes |= more
        summaries = map(outcomes.get, self.unit.jobs)
        if not all(summary and summary.finished for summary in summaries):
            services.stop.pass_on_warning()

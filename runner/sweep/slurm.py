"""A sweep's units as SLURM jobs, through submitit. The queue says which are alive, and each run's
own folder says how it ended."""

import os
import secrets
import shutil
import subprocess
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from runner.base import console
from runner.base.errors import ConfigError, RunnerError, Stopped
from runner.base.files import display_path, writing_to
from runner.base.secrets import reveal
from runner.base.signals import Stop
from runner.config.job import Job
from runner.store.records import read_record, write_record
from runner.store.run_folder import is_run, previous_run, write_config
from runner.store.summary import Summary, read_summary
from runner.sweep.work_item import Outcomes, WorkItem
from runner.sweep.worker_pool import WorkerPool
from runner.tracking.recorder import Recorder
from runner.training.shared_services import Services

SUBMITTED = "slurm.json"

# submitit's own names. Its other keys are SLURM's, and take a prefix.
_GENERAL = {"timeout_min", "cpus_per_task", "gpus_per_node", "tasks_per_node", "mem_gb", "nodes"}
_GENERAL |= {"name", "stderr_to_stdout"}
# SLURM's default MaxArraySize allows no more.
_LONGEST_ARRAY = 1000
_MOST_SECONDS_BETWEEN_POLLS = 30

# A SLURM job: the tag that ends its array's name, and its index there.
ArrayTask = tuple[str, int]


@dataclass
class _Submitted:
    """slurm.json. For each array, by its tag: the runs of each of its jobs."""

    arrays: dict[str, list[list[int]]]


class SlurmQueue:
    def __init__(self, keys: Mapping[str, Any], folder: Path) -> None:
        """`keys` are those of Hydra's submitit_slurm launcher. `folder` is the sweep's."""
        if keys["nodes"] * keys["tasks_per_node"] > 1:
            raise ConfigError(
                "hydra.launcher.nodes and tasks_per_node must be 1: each job is one process.",
                "For runs on several GPUs, start torchrun with sbatch, as docs/hardware.md shows.",
            )
        self._keys, self._folder = keys, folder
        self._logs = folder / keys["submitit_folder"]
        # By tag: the runs of each job of that array.
        self._arrays: dict[str, list[list[int]]] = {}
        self._ids: dict[ArrayTask, str] = {}

    def train(self, waiting: list[WorkItem]) -> Iterator[Outcomes]:
        """Submit the work that is not in the queue from an earlier command, and wait for it all."""
        self._arrays = _submitted(self._folder)
        jobs = {number: job for unit in waiting for number, job in unit.jobs.items()}
        # Read the queue before the folders: a job that has left it has finished writing.
        watched = {
            task: runs
            for task in self._alive()
            if (runs := [n for n in self._arrays[task[0]][task[1]] if n in jobs])
        }
        if watched:
            console.say(f"Waiting for {console.count(len(watched), 'job')} in SLURM's queue.")
        taken = {number for runs in watched.values() for number in runs}
        new = []
        for unit in waiting:
            if not (free := {n: job for n, job in unit.jobs.items() if n not in taken}):
                continue
            earlier = {number: previous_run(job) for number, job in free.items()}
            if all(summary and summary.finished for summary in earlier.values()):
                yield earlier
            else:
                new += [unit] if free == unit.jobs else unit.separately(free)
        for start in range(0, len(new), _LONGEST_ARRAY):
            watched |= self._submit(new[start : start + _LONGEST_ARRAY])
        yield from self._watch(watched, jobs)

    def _watch(
        self, watched: dict[ArrayTask, list[int]], jobs: Mapping[int, Job]
    ) -> Iterator[Outcomes]:
        began = time.monotonic()
        try:
            while watched:
                time.sleep(min(1 + (time.monotonic() - began) / 20, _MOST_SECONDS_BETWEEN_POLLS))
                for task in sorted(watched.keys() - self._alive()):
                    outcomes = {n: self._outcome(jobs[n], task) for n in watched.pop(task)}
                    yield outcomes
                    if None in outcomes.values() and jobs[min(outcomes)].sweep.fail_fast:
                        if watched:
                            subprocess.run(["scancel", *map(self._ids.__getitem__, watched)])
                        watched.clear()
                        return
        finally:
            if watched:
                line = _scancel(self._ids[task] for task in watched)
                console.say(f"SLURM's jobs go on. To stop them: {line}")

    def _submit(self, units: Sequence[WorkItem]) -> dict[ArrayTask, list[int]]:
        import submitit

        tag, keys = secrets.token_hex(4), reveal(self._keys)
        self._arrays[tag] = [list(unit.jobs) for unit in units]
        # Written before submitting, so that after a kill the next command knows every job.
        write_record(self._folder / SUBMITTED, _Submitted(self._arrays))
        del keys["submitit_folder"]
        keys["name"] = f"{keys['name']}-{tag}"
        try:
            executor = submitit.AutoExecutor(
                self._logs, "slurm", slurm_max_num_timeout=keys.pop("max_num_timeout")
            )
            executor.update_parameters(
                **{key if key in _GENERAL else f"slurm_{key}": value for key, value in keys.items()}
            )
            submitted = executor.submit_array([_SlurmJob(unit) for unit in units])
        except (RuntimeError, ValueError) as error:
            raise ConfigError(
                f"SLURM did not take the jobs: {str(error).strip()}",
                "Run this on a login node, with the hydra.launcher keys that your cluster needs.",
            ) from None
        self._ids |= {(tag, index): job.job_id for index, job in enumerate(submitted)}
        return {(tag, index): runs for index, runs in enumerate(self._arrays[tag])}

    def _alive(self) -> set[ArrayTask]:
        self._ids |= (queued := _queued(self._arrays))
        return set(queued)

    def _outcome(self, job: Job, task: ArrayTask) -> Summary | None:
        with writing_to(job.folder):
            job.folder.mkdir(parents=True, exist_ok=True)
            # Listing it makes NFS drop what it has cached of it.
            list(job.folder.iterdir())
        summary = read_summary(job.folder) if is_run(job.folder) else None
        if summary and summary.finished:
            return summary
        number = self._ids[task]
        if not (summary and summary.status == "failed"):
            if not summary:
                write_config(job.folder, job.config)
            cause = f"SLURM job {number} ended before the run did"
            summary = replace(summary or Recorder(job, None).summary, status="failed", error=cause)
            summary.write(job.folder)
        logs = display_path(Path(str(self._logs).replace("%j", number)))
        console.report(
            RunnerError(f"{job.name}: {summary.error}", f"Its job's logs are in {logs}.")
        )
        return None


def require_no_jobs(folder: Path) -> None:
    """Refuse to train a sweep elsewhere while SLURM still has jobs of it."""
    if shutil.which("squeue") and (queued := _queued(_submitted(folder))):
        raise ConfigError(
            f"SLURM still has {console.count(len(queued), 'job')} of {display_path(folder)}.",
            f"Wait for them, or end them: {_scancel(queued.values())}",
        )


def _scancel(numbers: Iterable[str]) -> str:
    return " ".join(["scancel", *sorted({number.partition("_")[0] for number in numbers})])


def _submitted(folder: Path) -> dict[str, list[list[int]]]:
    path = folder / SUBMITTED
    return read_record(path, _Submitted).arrays if path.exists() else {}


def _queued(tags: Collection[str]) -> dict[ArrayTask, str]:
    """SLURM's ids for these arrays' jobs that are waiting, running or being requeued."""
    found = {}
    for line in _queue() if tags else ():
        number, index, name = line.split("|", 2)
        if (tag := name.rpartition("-")[2]) in tags:
            # A lone job is no array.
            found[tag, int(index) if index.isdigit() else 0] = number
    return found


def _queue() -> list[str]:
    """The lines of `squeue`, retried until it answers: no answer does not mean no jobs."""
    command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i|%K|%j"]
    # These would filter the list.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("SQUEUE_")}
    warned = False
    while (
        done := subprocess.run(command, capture_output=True, text=True, env=environment)
    ).returncode:
        if not warned:
            console.warn(f"{done.stderr.strip()}\nTrying again until it answers.")
        warned = True
        time.sleep(_MOST_SECONDS_BETWEEN_POLLS)
    return done.stdout.splitlines()


@dataclass(frozen=True)
class _SlurmJob:
    """What submitit calls on the node. After a requeue it is called again, and the runs go on."""

    unit: WorkItem

    def __call__(self) -> None:
        services = Services(stop=Stop.under_launcher())
        outcomes: Outcomes = {}
        with services.stop.deferring(), suppress(Stopped):
            outcomes, leftover = self.unit.train(services)
            with closing(WorkerPool(1, torch.get_num_threads(), services)) as workers:
                for more in workers.train(leftover or []):
                    outcomes |= more
        summaries = map(outcomes.get, self.unit.jobs)
        if not all(summary and summary.finished for summary in summaries):
            services.stop.pass_on_warning()

    def checkpoint(self) -> Any:
        """submitit requeues only what has this method."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)

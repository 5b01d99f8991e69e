"""Submitting a folder's SLURM jobs through submitit, and finding them in the queue again."""

import os
import secrets
import shutil
import subprocess
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from runner.base import console
from runner.base.errors import ConfigError
from runner.base.files import display_path
from runner.base.secrets import redact, reveal
from runner.store.records import read_record, write_record

SUBMITTED = "slurm.json"

# submitit's own names. Its other keys are SLURM's, and take a prefix.
_GENERAL = {"timeout_min", "cpus_per_task", "gpus_per_node", "tasks_per_node", "mem_gb", "nodes"}
_GENERAL |= {"name", "stderr_to_stdout"}
_MOST_SECONDS_BETWEEN_POLLS = 30
# With more, a study runs more than it needs: each run is chosen before the others have ended.
_USUAL_JOBS_OF_A_STUDY = 8

# A SLURM job: the tag that ends its array's name, and its index there.
ArrayTask = tuple[str, int]


@dataclass
class _Submitted:
    """slurm.json. For each array, by its tag: the runs of each of its jobs."""

    arrays: dict[str, list[list[int]]]


class Requeueable:
    """What submitit calls on the node. After a requeue it is called again."""

    def __call__(self) -> None:
        raise NotImplementedError

    def checkpoint(self) -> Any:
        """submitit requeues only what has this method."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


class SlurmJobs:
    """Those of this command, and of earlier ones in the same folder."""

    def __init__(self, keys: Mapping[str, Any], folder: Path) -> None:
        """`keys` are those of Hydra's submitit_slurm launcher."""
        require_one_process(keys)
        self._keys, self._folder = keys, folder
        self._logs = folder / keys["submitit_folder"]
        self._arrays = _submitted(folder)
        self.ids: dict[ArrayTask, str] = {}

    def submit(
        self, jobs: Sequence[Requeueable], runs: list[list[int]]
    ) -> dict[ArrayTask, list[int]]:
        """As one array. `runs` has the numbers of each job's runs."""
        import submitit

        tag, keys = secrets.token_hex(4), reveal(self._keys)
        self._arrays[tag] = runs
        # Written before submitting, so that after a kill the next command knows every job.
        write_record(self._folder / SUBMITTED, _Submitted(self._arrays))
        del keys["submitit_folder"]
        keys["name"] = f"{keys['name']}-{tag}"
        environment, setup = _without_own_job(), "\n".join(keys.get("setup") or ())
        # The job's script is a file that others may read, so a secret goes in its environment.
        if redact(setup) != setup:
            environment["RUNNER_SETUP"] = setup
            keys["setup"] = ['eval "${RUNNER_SETUP:?sbatch must export it}"', "unset RUNNER_SETUP"]
        try:
            executor = submitit.AutoExecutor(
                self._logs, "slurm", slurm_max_num_timeout=keys.pop("max_num_timeout")
            )
            executor.update_parameters(
                **{key if key in _GENERAL else f"slurm_{key}": value for key, value in keys.items()}
            )
            with patch.dict(os.environ, environment, clear=True):
                submitted = executor.submit_array(jobs)
        except (RuntimeError, ValueError) as error:
            raise ConfigError(
                f"SLURM did not take the jobs: {str(error).strip()}",
                "Run this on a login node, with the hydra.launcher keys that your cluster needs.",
            ) from None
        self.ids |= {(tag, index): job.job_id for index, job in enumerate(submitted)}
        return {(tag, index): own for index, own in enumerate(runs)}

    def alive(self, *filters: str) -> dict[ArrayTask, list[int]]:
        """The runs of each job that is in the queue. `filters` are flags of `squeue`."""
        self.ids |= (queued := _queued(self._arrays, *filters))
        return {(tag, index): self._arrays[tag][index] for tag, index in queued}

    def cancel(self, tasks: Collection[ArrayTask]) -> None:
        if tasks:
            subprocess.run(["scancel", *map(self.ids.__getitem__, tasks)])

    def leave(self, tasks: Collection[ArrayTask]) -> None:
        if tasks:
            line = _scancel(self.ids[task] for task in tasks)
            console.say(f"SLURM's jobs go on. To stop them: {line}")

    def logs(self, task: ArrayTask) -> str:
        return display_path(Path(str(self._logs).replace("%j", self.ids[task])))


def seconds_between_polls(waited: float) -> float:
    """Long jobs can wait, and the queue is shared by all of a cluster's users."""
    return min(1 + waited / 20, _MOST_SECONDS_BETWEEN_POLLS)


def jobs_of_a_study(keys: Mapping[str, Any], asked: int | None) -> int:
    """How many a study keeps in the queue. `asked` is sweep.workers."""
    return int(min(asked or _USUAL_JOBS_OF_A_STUDY, keys["array_parallelism"]))


def require_one_process(keys: Mapping[str, Any]) -> None:
    if keys["nodes"] * keys["tasks_per_node"] > 1:
        raise ConfigError(
            "hydra.launcher.nodes and tasks_per_node must be 1: each job is one process.",
            "For runs on several GPUs, start torchrun as docs/hardware.md shows.",
        )


def require_no_jobs(folder: Path) -> None:
    """Refuse to train a folder's runs elsewhere while SLURM still has jobs of it."""
    if shutil.which("squeue") and (queued := _queued(_submitted(folder))):
        raise ConfigError(
            f"SLURM still has {console.count(len(queued), 'job')} of {display_path(folder)}.",
            f"Wait for them, or end them: {_scancel(queued.values())}",
        )


def _without_own_job() -> dict[str, str]:
    """If this command is a job itself, a new job's `srun` would ask for this one's resources."""
    ours = ("SLURM_", "SLURMD_") if "SLURM_JOB_ID" in os.environ else ()
    return {
        k: v for k, v in os.environ.items() if k.startswith("SLURM_CONF") or not k.startswith(ours)
    }


def _scancel(numbers: Iterable[str]) -> str:
    return " ".join(["scancel", *sorted({number.partition("_")[0] for number in numbers})])


def _submitted(folder: Path) -> dict[str, list[list[int]]]:
    path = folder / SUBMITTED
    return read_record(path, _Submitted).arrays if path.exists() else {}


def _queued(tags: Collection[str], *filters: str) -> dict[ArrayTask, str]:
    """SLURM's ids for these arrays' jobs that are waiting, running or being requeued."""
    found = {}
    for line in _queue(filters) if tags else ():
        number, index, name = line.split("|", 2)
        if (tag := name.rpartition("-")[2]) in tags:
            # A lone job is no array.
            found[tag, int(index) if index.isdigit() else 0] = number
    return found


def _queue(filters: Sequence[str]) -> list[str]:
    """The lines of `squeue`, retried until it answers: no answer does not mean no jobs."""
    command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i|%K|%j", *filters]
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

"""The say that whatever composed a sweep's jobs may have in where and how they run."""

import operator
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.config.job import Job

# Calls some work and returns its result. It is pickled for a worker.
Wrapper = Callable[[Callable[[], Any]], Any]


class LaunchContext:
    """This one has no wishes: runs get numbered folders, and train as they are."""

    # Why every run must train alone and in this process, if it must.
    in_process: str | None = None

    def __init__(self, folder: Path, slurm: dict[str, Any] | None = None) -> None:
        """`slurm` has the launcher's keys, if the runs train there."""
        self.folder, self.slurm = folder, slurm

    def place(self, job: Job, number: int) -> Job:
        """The job in its own folder."""
        return moved(job, self.folder / str(number))

    def wrapper(self, job: Job) -> Wrapper:
        """What surrounds the training of the runs that this job is the first of."""
        return operator.call


def moved(job: Job, folder: Path) -> Job:
    return replace(job, folder=folder, origin=replace(job.origin, folder=str(folder)))

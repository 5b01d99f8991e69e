"""Where and how a sweep's runs are launched. `hydra_app` has a subclass for Hydra's settings."""

import operator
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.config.job import Job

# Calls some work and returns its result. It is pickled for a worker.
Wrapper = Callable[[Callable[[], Any]], Any]


class LaunchContext:
    """By default, runs get numbered folders and train with nothing wrapped around them."""

    # Why every run must train alone and in this process, if it must.
    in_process: str | None = None

    def __init__(self, folder: Path, slurm: dict[str, Any] | None = None) -> None:
        """`slurm` has the launcher's keys, if the runs train there."""
        self.folder, self.slurm = folder, slurm

    def place(self, job: Job, number: int) -> Job:
        """The job in its own folder."""
        return moved(job, self.folder / str(number))

    def wrapper(self, job: Job) -> Wrapper:
        """What is called to train the work item whose first job this is."""
        return operator.call


def moved(job: Job, folder: Path) -> Job:
    return replace(job, folder=folder, origin=replace(job.origin, folder=str(folder)))

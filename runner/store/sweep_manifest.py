"""sweep.json: the jobs of a sweep, so that it can be resumed and compared without Hydra."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from annotated_types import MinLen

from runner.base.files import absolute
from runner.config.job import Job, Origin, read_job
from runner.store.records import read_record, write_record
from runner.store.run_folder import MANIFEST, dump_config, parse_config
from runner.store.secrets_file import save_secrets

# How a stack makes an update: by calling the model, or from a recording, which may be compiled.
Form = Literal["called", "recorded", "compiled"]


@dataclass(frozen=True)
class StoredJob:
    """A job as the file has it."""

    # Relative to the sweep's folder.
    folder: str
    name: str
    origin: Origin
    # As YAML text: JSON would lose infinities, and turn a user's number keys into strings.
    config: str
    updates: int
    short: bool = False


@dataclass(frozen=True)
class Unit:
    """Runs that train together, by number: as a stack, or else sharing their first updates."""

    runs: list[int]
    stacked: bool = False
    form: Form = "called"
    # Whether the stack uses our faster layers, whose outputs have another memory layout.
    fast_layers: bool = False


@dataclass
class Manifest:
    # The words after `python -m runner`.
    command: list[str] = field(default_factory=list)
    # For wandb.
    group: str = ""
    runs: Annotated[list[StoredJob], MinLen(1)] = field(default_factory=list)
    processes: int = 1
    units: list[Unit] = field(default_factory=list)
    workers: int = 1
    # For each worker, if there are several.
    threads: int | None = None
    # Whether Hydra's settings need each run to train alone, in the command's own process.
    in_process: bool = False
    # The launcher's keys, if its runs train on SLURM.
    slurm: dict[str, Any] | None = None

    def unpacked(self, numbers: Iterable[int]) -> list[int]:
        """Those of these runs that are in no unit yet."""
        packed = {number for unit in self.units for number in unit.runs}
        return [number for number in numbers if number not in packed]

    def jobs(self, folder: Path, processes: int) -> list[Job]:
        return [self.job(number, folder, processes) for number in range(len(self.runs))]

    def job(self, number: int, folder: Path, processes: int) -> Job:
        stored = self.runs[number]
        known = {"origin": stored.origin, "name": stored.name, "short": stored.short}
        config = parse_config(stored.config, folder / MANIFEST)
        own = absolute(folder / stored.folder)
        return read_job(config, processes, folder=own, wandb_group=self.group, **known)

    def write(self, folder: Path) -> None:
        save_secrets(folder, self)
        write_record(folder / MANIFEST, self)


def to_stored(job: Job, sweep_folder: Path) -> StoredJob:
    folder = os.path.relpath(job.folder, sweep_folder)
    config = dump_config(job.config)
    return StoredJob(folder, job.name or "", job.origin, config, job.updates, job.short)


def read_manifest(folder: Path) -> Manifest:
    return read_record(folder / MANIFEST, Manifest, required=("runs", "units"))


def wandb_group_of(folder: Path) -> str:
    """A sweep that another launcher ran has no manifest."""
    return read_manifest(folder).group if (folder / MANIFEST).exists() else folder.name

"""sweep.json: the jobs of a sweep, so that it can be resumed and compared without Hydra."""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from runner.base.errors import ConfigError
from runner.base.files import absolute, known_fields, read_record, write_json
from runner.config.job import Job, Origin, read_job
from runner.store.run_folder import MANIFEST, dump_config, parse_config

FORMAT = 1

# How a stack makes an update: by calling the model, or from a recording, which may be compiled.
Form = Literal["called", "recorded", "compiled"]


@dataclass(frozen=True)
class StoredJob:
    """A job as the file has it."""

    # From the sweep's folder.
    folder: str
    name: str
    origin: Origin
    # As YAML text: JSON would lose infinities, and turn a user's number keys into strings.
    config: str
    updates: int


@dataclass(frozen=True)
class Unit:
    """Runs that train together, by number: as a stack, or else sharing their first updates."""

    runs: list[int]
    stacked: bool = False
    form: Form = "called"
    # Whether the stack's layers may lay their outputs out in memory in a faster way than torch's.
    fast_layers: bool = False


@dataclass
class Manifest:
    format: int = FORMAT
    # The words after `python -m runner`.
    command: list[str] = field(default_factory=list)
    # For wandb.
    group: str = ""
    runs: list[StoredJob] = field(default_factory=list)
    processes: int = 1
    units: list[Unit] = field(default_factory=list)
    workers: int = 1
    # For each worker, if there are several.
    threads: int | None = None
    # Whether Hydra's settings need every run to have this process to itself.
    in_process: bool = False
    # The launcher's keys, if its runs train on SLURM.
    slurm: dict[str, Any] | None = None

    def unpacked(self, numbers: Iterable[int]) -> list[int]:
        packed = {number for unit in self.units for number in unit.runs}
        return [number for number in numbers if number not in packed]

    def jobs(self, folder: Path, processes: int) -> list[Job]:
        return [self._job(folder, listed, processes) for listed in self.runs]

    def _job(self, folder: Path, listed: StoredJob, processes: int) -> Job:
        known = {"origin": listed.origin, "name": listed.name, "wandb_group": self.group}
        config = parse_config(listed.config, folder / MANIFEST)
        return read_job(config, processes, folder=absolute(folder / listed.folder), **known)

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, asdict(self))


def list_job(job: Job, sweep_folder: Path) -> StoredJob:
    folder = os.path.relpath(job.folder, sweep_folder)
    return StoredJob(folder, job.name or "", job.origin, dump_config(job.config), job.updates)


def read_manifest(folder: Path) -> Manifest:
    record = read_record(folder / MANIFEST, FORMAT)
    try:
        manifest = Manifest(**known_fields(Manifest, record))
        manifest.runs = [
            StoredJob(
                str(run["folder"]),
                str(run["name"]),
                Origin(**known_fields(Origin, run["origin"])),
                str(run["config"]),
                int(run["updates"]),
            )
            for run in record["runs"]
        ]
        manifest.units = [Unit(**known_fields(Unit, unit)) for unit in record["units"]]
    except (TypeError, KeyError, ValueError):
        manifest = Manifest()
    if not manifest.runs:
        raise ConfigError(f"{folder / MANIFEST} is not the list of a sweep's runs.")
    return manifest

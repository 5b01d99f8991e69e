"""`python -m runner resume DIR [key=value ...]`."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from runner.cli.results import conclude_sweep, run_alone
from runner.config.job import Job, Origin
from runner.config.overrides import parse, tidy
from runner.config.settings import read_settings
from runner.errors import ConfigError
from runner.ranks import world_size
from runner.records import summary
from runner.records.folder import MANIFEST, is_run, read_config
from runner.sweep.manifest import read_manifest


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m runner resume",
        description="Finish a run or a sweep. This runs the code that its config names.",
    )
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="such as trainer.device=cpu"
    )
    arguments = parser.parse_args(words)
    folder = Path(os.path.normpath(Path(arguments.folder).expanduser().absolute()))
    overrides = list(map(tidy, arguments.overrides))
    if (folder / MANIFEST).is_file():
        return _sweep(folder, overrides)
    if not is_run(folder):
        what = "holds neither a run nor a sweep" if folder.is_dir() else "is not a folder"
        raise ConfigError(f"{arguments.folder} {what}.", "Name one like outputs/RUN.")
    has_summary = (folder / summary.NAME).exists()
    origin = summary.read_summary(folder).origin if has_summary else Origin(folder=str(folder))
    job = _changed(Job(read_settings(read_config(folder), world_size()), origin, folder), overrides)
    with _in_project(job):
        return run_alone(job)


def _sweep(folder: Path, overrides: list[str]) -> int:
    manifest = read_manifest(folder)
    stored = manifest.jobs(folder, manifest.processes)
    jobs = [_changed(job, overrides) for job in manifest.jobs(folder, world_size())]
    for before, after in zip(stored, jobs, strict=True):
        after.require_same_experiment(before)

    def sweep() -> None:
        from runner.sweep.execute import continue_sweep

        with _in_project(jobs[0]):
            continue_sweep(folder, dict(enumerate(jobs)), manifest)

    return conclude_sweep(sweep, folder, jobs[0].settings.compare)


def _changed(job: Job, overrides: list[str]) -> Job:
    if not overrides:
        return job
    config = OmegaConf.create(job.settings.config)
    for override in map(parse, overrides):
        key = override.key_or_group
        if override.is_sweep_override() or override.is_delete() or key in job.origin.choices:
            raise ConfigError(
                f"resume cannot take {override.input_line}: it goes on with the stored experiment.",
                "It takes keys like trainer.device=cpu. For another schedule, use branch_from=. "
                "For more runs, give the larger sweep the same hydra.sweep.dir.",
            )
        if mode := {"logger=none": "disabled", "logger=wandb": "auto"}.get(
            str(override.input_line)
        ):
            OmegaConf.update(config, "logger.mode", mode)
        else:
            OmegaConf.update(config, key, override.value(), force_add=True)
    values: Any = OmegaConf.to_container(config)
    return replace(job, settings=read_settings(values, world_size()))


@contextmanager
def _in_project(job: Job) -> Iterator[None]:
    """Work where the run was started, so that its own modules and relative paths are found."""
    origin = job.origin
    project = Path(origin.working_folder or Path.cwd())
    if not project.is_dir():
        # The project may have been moved with its outputs inside it.
        back = Path(os.path.normpath(job.folder / os.path.relpath(project, origin.folder)))
        inside = Path(origin.folder).is_relative_to(project)
        moved = inside and back / Path(origin.folder).relative_to(project) == job.folder
        project = back if moved else Path.cwd()
    sys.path.insert(0, str(project))
    try:
        with chdir(project):
            yield
    finally:
        sys.path.remove(str(project))

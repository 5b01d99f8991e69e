"""`python -m runner resume DIR [key=value ...]`."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

from runner.api.launch import conclude_sweep, run_alone
from runner.api.study import study_command
from runner.base import console
from runner.base.errors import ConfigError
from runner.base.files import absolute
from runner.base.ranks import world_size
from runner.config.job import Origin, read_job
from runner.config.overrides import key_of, literal, without
from runner.config.same_experiment import experiment_of, list_changes
from runner.config.secrets import require_unchanged
from runner.hydra_app.config_to_job import overridden
from runner.hydra_app.parse_overrides import normalize_override, single_value
from runner.hydra_app.secrets import hide_words
from runner.store import summary
from runner.store.run_folder import MANIFEST, STUDY_PLAN, is_run, read_config
from runner.store.secrets_file import load_secrets
from runner.store.sweep_manifest import Manifest, read_manifest
from runner.study.store import read_plan
from runner.sweep.launch_context import LaunchContext

_HERE = "hydra/launcher=runner"


def resume(name: str, words: list[str]) -> int:
    folder, overrides = absolute(name), list(map(normalize_override, hide_words(words)))
    load_secrets(folder)
    if (folder / STUDY_PLAN).is_file():
        return _study(folder, overrides)
    if (folder / MANIFEST).is_file():
        return _sweep(folder, overrides)
    if not is_run(folder):
        what = "holds neither a run nor a sweep" if folder.is_dir() else "is not a folder"
        raise ConfigError(f"{name} {what}.", "Name one like outputs/RUN.")
    has_summary = (folder / summary.NAME).exists()
    origin = summary.read_summary(folder).origin if has_summary else Origin(folder=str(folder))
    job = read_job(read_config(folder), world_size(), origin=origin, folder=folder)
    with _in_project(origin, folder):
        return run_alone(overridden(job, overrides))


def _study(folder: Path, overrides: list[str]) -> int:
    """Give its command again, which goes on from its log."""
    plan = read_plan(folder)
    if plan.words is None:
        raise ConfigError(
            "This study trains a function.",
            "Call runner.run_study again, with the same keys and the same hydra.sweep.dir.",
        )
    given = [*overrides, f"hydra.sweep.dir={literal(str(folder))}"]
    with _in_project(Origin(working_folder=plan.working_folder, folder=plan.folder), folder):
        command = ["--", *plan.command] if plan.command else []
        keys = plan.words[: len(plan.words) - len(command)]
        return study_command([*without(keys, *map(key_of, given)), *given, *command])


def _sweep(folder: Path, overrides: list[str]) -> int:
    manifest = read_manifest(folder)
    slurm, overrides = _launcher(manifest, folder, overrides)
    stored = manifest.jobs(folder, manifest.processes)
    jobs = [overridden(job, overrides) for job in manifest.jobs(folder, world_size())]
    for before, after in zip(stored, jobs, strict=True):
        if changes := experiment_of(before).changes(experiment_of(after)):
            raise ConfigError(
                f"That would make it another experiment:\n{list_changes(changes)}",
                "Start a new run, or use branch_from= to go on with other settings.",
            )

    def sweep() -> None:
        from runner.sweep.driver import Sweep

        with (
            _in_project(jobs[0].origin, jobs[0].folder),
            Sweep(LaunchContext(folder, slurm)) as resumed,
        ):
            resumed.resume(manifest, jobs)

    return conclude_sweep(sweep, folder, jobs[0].compare, jobs[0].sweep.report)


def _launcher(
    manifest: Manifest, folder: Path, overrides: list[str]
) -> tuple[dict[str, Any] | None, list[str]]:
    """The keys of the SLURM launcher that a sweep goes on with, and the other overrides."""
    if _HERE in overrides:
        return None, [word for word in overrides if word != _HERE]
    if not manifest.slurm:
        if any(folder.glob(".submitit/**/*.sh")):
            console.warn(
                "This sweep has not stored its launcher, so it goes on in this process.\n"
                "To use SLURM, give its first command again, with this hydra.sweep.dir."
            )
        return None, overrides
    if not shutil.which("sbatch") or world_size() > 1:
        raise ConfigError(
            "This sweep trains on SLURM, and cannot submit its jobs from here.",
            f"Resume it on a login node. To train in this process, add {_HERE}.",
        )
    keys, rest = dict(manifest.slurm), []
    for word in overrides:
        key, value = single_value(word) or ("", None)
        if key.startswith("hydra.launcher.") and key.removeprefix("hydra.launcher.") in keys:
            keys[key.removeprefix("hydra.launcher.")] = value
        else:
            rest.append(word)
    return keys, rest


@contextmanager
def _in_project(origin: Origin, folder: Path) -> Iterator[None]:
    """Work where the run was started, so that its own modules and relative paths are found."""
    require_unchanged(origin.environment)
    project = Path(origin.working_folder or Path.cwd())
    if not project.is_dir():
        # The project may have been moved with its outputs inside it.
        back = absolute(folder / os.path.relpath(project, origin.folder))
        inside = Path(origin.folder).is_relative_to(project)
        moved = inside and back / Path(origin.folder).relative_to(project) == folder
        project = back if moved else Path.cwd()
    sys.path.insert(0, str(project))
    try:
        with chdir(project):
            yield
    finally:
        sys.path.remove(str(project))

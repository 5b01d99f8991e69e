"""Giving a sweep's jobs their folders, beside any that an earlier command left there."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from runner import ranks
from runner.config.experiment import list_changes
from runner.errors import ConfigError
from runner.files import shown
from runner.records.folder import MANIFEST, is_run, locked, previous_run
from runner.sweep.manifest import Manifest, list_job, read_manifest
from runner.sweep.plan import Planned, Planner, named

if TYPE_CHECKING:
    from runner.training.processes import Processes

_ELSEWHERE = "Use another folder (hydra.sweep.dir=...), or leave that key out to get a new one."


def lay_out(
    planner: Planner,
    planned: Sequence[Planned],
    manifest: Manifest,
    command: list[str],
    whole: bool = True,
) -> dict[int, Planned]:
    """Add the jobs to the manifest. Earlier jobs keep their numbers, and new ones follow.

    If `planned` is the `whole` sweep, it must include every earlier job.
    """
    folder = planner.folder
    earlier = manifest.jobs(folder, manifest.processes)
    # The earlier jobs are measured against today's data. Each run's own folder checks that too.
    numbers = {
        job.experiment(examples).identity: number
        for examples in {one.examples for one in planned}
        for number, job in enumerate(earlier)
    }
    placed: dict[int, Planned] = {}
    count = len(earlier)
    for one in named(planned, manifest.group):
        number = numbers.get(one.identity, count)
        count = max(count, number + 1)
        numbered = planner.number(one, number)
        placed[number] = replace(
            numbered, job=replace(numbered.job, name=one.job.name, group=one.job.group)
        )
    for number, job in enumerate(earlier if whole else []):
        if number not in placed:
            new = [one for n, one in placed.items() if n >= len(earlier)] or placed.values()
            changes = min(
                (job.experiment(p.examples).changes(p.job.experiment(p.examples)) for p in new),
                key=len,
            )
            raise ConfigError(
                f"{shown(folder)} holds another sweep. This one lacks its run "
                f"{manifest.runs[number].folder}, and the nearest job differs in:\n"
                f"{list_changes(changes)}",
                _ELSEWHERE,
            )
    listed = dict(enumerate(manifest.runs)) | {
        n: list_job(p.job, folder, p.updates) for n, p in placed.items()
    }
    manifest.runs, manifest.command = [listed[n] for n in sorted(listed)], command
    manifest.processes = ranks.world_size()
    _require_own_folders(manifest)
    for one in placed.values() if ranks.rank() == 0 else ():
        previous_run(one.job, one.examples)
    return dict(sorted(placed.items()))


@contextmanager
def held(folder: Path, processes: "Processes") -> Iterator[None]:
    """The sweep's folder, locked by rank 0."""
    with ExitStack() as lock:
        with processes.together():
            processes.lead(lambda: lock.enter_context(locked(folder)))
        yield


def earlier_manifest(folder: Path) -> Manifest:
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"{shown(folder)} is a file, not a folder.", _ELSEWHERE)
    if is_run(folder):
        raise ConfigError(f"{shown(folder)} holds a single run.", _ELSEWHERE)
    if (folder / MANIFEST).exists():
        return read_manifest(folder)
    # Two sweeps may go into folders of one name, and must not share a wandb group.
    return Manifest(group=f"{folder.name[:100]}-{secrets.token_hex(2)}")


def _require_own_folders(manifest: Manifest) -> None:
    taken = {"."}
    for listed in manifest.runs:
        if listed.folder in taken:
            raise ConfigError(
                f"hydra.sweep.subdir does not give each run a folder of its own: {listed.folder}.",
                "Put ${hydra.job.num} in it, or leave that key out.",
            )
        taken.add(listed.folder)

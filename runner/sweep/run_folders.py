"""Giving a sweep's jobs their folders, beside any that an earlier command left there."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from runner.base import ranks
from runner.base.errors import ConfigError
from runner.base.files import display_path
from runner.config.job import Job
from runner.config.same_experiment import experiment_of, list_changes
from runner.store.run_folder import MANIFEST, is_run, previous_run
from runner.store.sweep_manifest import Manifest, read_manifest, to_stored
from runner.sweep.launch_context import LaunchContext

_ELSEWHERE = "Use another folder (hydra.sweep.dir=...), or leave that key out to get a new one."

# For each size of the data, in examples and tokens: those of a manifest's first jobs, in order.
Identities = dict[tuple[int | None, int | None], list[bytes]]


def assign_folders(
    jobs: Sequence[Job], context: LaunchContext, manifest: Manifest, whole: bool, known: Identities
) -> dict[int, Job]:
    """Add the jobs to the manifest. Earlier jobs keep their numbers, and new ones follow.

    If they are the `whole` sweep, they must include every earlier job. `known` is kept from one
    call to the next, so that a round of a study need not read all the earlier rounds' jobs.
    """
    numbers: dict[bytes, int] = {}
    # The earlier jobs are measured against today's data. Each run's own folder checks that too.
    for sizes in {(job.examples, job.tokens) for job in jobs}:
        own = known.setdefault(sizes, [])
        for number in range(len(own), len(manifest.runs)):
            job = manifest.job(number, context.folder, manifest.processes)
            own.append(_identity(job.sized(*sizes)))
        numbers |= {identity: number for number, identity in enumerate(own)}
    earlier = manifest.jobs(context.folder, manifest.processes) if whole else []
    placed: dict[int, Job] = {}
    count = len(manifest.runs)
    for job in jobs:
        number = numbers.get(identity := _identity(job), count)
        if number == len(own := known[job.examples, job.tokens]):
            own.append(identity)
        count = max(count, number + 1)
        placed[number] = replace(context.place(job, number), wandb_group=manifest.group)
    for number, lost in enumerate(earlier):
        if number not in placed:
            new = [job for n, job in placed.items() if n >= len(earlier)] or placed.values()
            pairs = [(lost.sized(job.examples, job.tokens), job) for job in new]
            changes = min((experiment_of(a).changes(experiment_of(b)) for a, b in pairs), key=len)
            raise ConfigError(
                f"{display_path(context.folder)} holds another sweep. This one lacks its run "
                f"{manifest.runs[number].folder}, and the nearest job differs in:\n"
                f"{list_changes(changes)}",
                _ELSEWHERE,
            )
    stored = dict(enumerate(manifest.runs))
    stored |= {number: to_stored(job, context.folder) for number, job in placed.items()}
    manifest.runs, manifest.processes = [stored[n] for n in sorted(stored)], ranks.world_size()
    _require_own_folders(manifest)
    if ranks.rank() == 0:
        for job in placed.values():
            # This refuses a folder that holds another run.
            previous_run(job)
    return placed


def _identity(job: Job) -> bytes:
    return hashlib.sha256(experiment_of(job).identity.encode()).digest()


def earlier_manifest(folder: Path) -> Manifest:
    if is_run(folder):
        raise ConfigError(f"{display_path(folder)} holds a single run.", _ELSEWHERE)
    if (folder / MANIFEST).exists():
        return read_manifest(folder)
    # Two sweeps may go into folders of one name, and must not share a wandb group.
    return Manifest(group=f"{folder.name[:100]}-{secrets.token_hex(2)}")


def _require_own_folders(manifest: Manifest) -> None:
    taken = {"."}
    for stored in manifest.runs:
        if stored.folder in taken:
            raise ConfigError(
                f"hydra.sweep.subdir does not give each run a folder of its own: {stored.folder}.",
                "Put ${hydra.job.num} in it, or leave that key out.",
            )
        taken.add(stored.folder)

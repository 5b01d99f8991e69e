"""Reading the results in some folders, and setting aside those that cannot be ranked."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from runner.base.errors import ConfigError, first_line
from runner.base.files import absolute
from runner.config.experiment import Experiment, experiment_of
from runner.config.job import Job
from runner.records.folder import MANIFEST, is_run, stored_job
from runner.records.manifest import read_manifest
from runner.records.summary import Summary, read_summary

_DEEPEST = 4


@dataclass(frozen=True)
class Result:
    """A run that completed or diverged, as read from its folder."""

    job: Job
    summary: Summary
    experiment: Experiment

    @property
    def status(self) -> str:
        return self.summary.status

    @property
    def seed(self) -> int:
        return self.job.seed

    def value(self, metric: str) -> float | None:
        return self.summary.metrics.get(metric)


@dataclass(frozen=True)
class Excluded:
    folder: Path
    # A run's own status, or `not started`, `duplicate` or `skipped` (not a readable run).
    status: str
    reason: str
    name: str = ""


@dataclass
class Found:
    sources: Sequence[Path]
    runs: list[Result] = field(default_factory=list)
    excluded: list[Excluded] = field(default_factory=list)
    # The words of each sweep's command.
    commands: list[list[str]] = field(default_factory=list)

    @property
    def statuses(self) -> set[str]:
        return {run.status for run in self.runs} | {run.status for run in self.excluded}


def collect(sources: Sequence[Path]) -> Found:
    found = Found(sources)
    names: dict[Path, str] = {}
    seen: set[Path] = set()
    first: dict[str, Path] = {}
    for source in sources:
        for folder, problem in _walk(source, found, names, _DEEPEST):
            if folder.resolve() in seen:
                continue
            seen.add(folder.resolve())
            read = problem or read_result(folder)
            if isinstance(read, Result):
                twin = first.setdefault(read.experiment.identity, folder)
                if twin != folder:
                    read = Excluded(folder, "duplicate", f"the same experiment and seed as {twin}")
                else:
                    found.runs.append(read)
                    if read.status == "diverged":
                        read = Excluded(folder, "diverged", read.summary.error or "diverged")
            if isinstance(read, Excluded):
                found.excluded.append(replace(read, name=names.get(folder, read.name)))
    return found


def _walk(
    folder: Path, found: Found, names: dict[Path, str], depth: int
) -> Iterator[tuple[Path, Excluded | None]]:
    if is_run(folder):
        yield folder, None
        return
    try:
        children = sorted(filter(Path.is_dir, folder.iterdir()), key=_natural)
        is_sweep = (folder / MANIFEST).exists()
    except OSError as error:
        yield folder, Excluded(folder, "skipped", str(error.strerror))
        return
    if is_sweep:
        try:
            manifest = read_manifest(folder)
            found.commands.append(manifest.command)
            for listed in manifest.runs:
                place = absolute(folder / listed.folder)
                names[place] = listed.name
                started = is_run(place)
                yield place, None if started else Excluded(place, "not started", "not started")
        except ConfigError as error:
            yield folder, Excluded(folder, "skipped", first_line(error))
    inside = [
        item
        for child in (children if depth else [])
        if not child.name.startswith(".") and child.name != "wandb"
        for item in _walk(child, found, names, depth - 1)
    ]
    if is_sweep or any(not problem or problem.status != "skipped" for _, problem in inside):
        yield from inside
    elif depth == _DEEPEST or not (folder / "comparison.json").exists():
        yield folder, Excluded(folder, "skipped", "holds no run: it has no summary.json")


def read_result(folder: Path) -> Result | Excluded:
    try:
        summary = read_summary(folder)
        job = stored_job(folder, summary)
    except ConfigError as error:
        reason = first_line(error).replace(f"{folder}{os.sep}", "")
        return Excluded(folder, "skipped", reason)
    if not summary.finished:
        reason = summary.error or f"at step {summary.steps:,} of {summary.planned_steps or 0:,}"
        return Excluded(folder, summary.status, reason, " ".join(job.origin.overrides))
    experiment = experiment_of(job)
    if summary.parent:
        # What matters is the kind of run that it branched from, not where that was stored.
        parent = Path(str(summary.parent.get("folder"))).name
        experiment.resolved["branch_from"] = str(summary.parent.get("lineage"))
        experiment.spelled["branch_from"] = f"{parent}@{summary.parent.get('step')}"
    return Result(job, summary, experiment)


def _natural(path: Path) -> tuple[int, str]:
    """2 before 10."""
    return len(path.name) if path.name.isdigit() else 1000, path.name

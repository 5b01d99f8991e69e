"""Reading the results in some folders, and setting aside those that cannot be ranked."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from runner.base.errors import ConfigError, first_line
from runner.base.files import absolute
from runner.config.job import Job
from runner.config.key_roles import FINGERPRINT
from runner.config.same_experiment import Experiment, experiment_of, within
from runner.schema.parts import PARTS
from runner.store.history import last_logged
from runner.store.run_folder import MANIFEST, STUDY, STUDY_PLAN, is_run, stored_job
from runner.store.summary import Summary, read_summary
from runner.store.sweep_manifest import read_manifest

_DEEPEST = 4


@dataclass(frozen=True)
class FinishedRun:
    """What a comparison needs of a run that has ended, whoever trained it."""

    folder: Path
    status: str
    # Below 0 if it has none, so that it is paired with no other run.
    seed: int
    metrics: Mapping[str, float | None]
    # None where the schedule brings its own rates.
    peak: float | None
    experiment: Experiment
    # What its scheduler, optimizer, model, data and task are called.
    options: Mapping[str, str]
    # For another trainer's run: the values that separate its ranking from others.
    setting: Mapping[str, str] | None
    # (the step of its score, its last step), if it trained on after it was last evaluated.
    scored_at: tuple[float, float] | None = field(default=None, kw_only=True)

    def option(self, part: str) -> str:
        return self.options.get(part, "")

    def value(self, metric: str) -> float | None:
        return self.metrics.get(metric)

    def lacks(self, metric: str) -> str:
        """Why it has no `value`."""
        return f"has no finite {metric}"


@dataclass(frozen=True)
class Result(FinishedRun):
    """A run of ours that has ended, as read from its folder."""

    job: Job
    summary: Summary
    # The metrics that it stopped logging before its end, each with its last step.
    stale: Mapping[str, int]

    @classmethod
    def of(cls, job: Job, summary: Summary, stale: Mapping[str, int] = {}) -> "Result":
        parts = {name: vars(job)[name] for name in PARTS} | {"scheduler": job.scheduler.part}
        options = {name: job.option(part) for name, part in parts.items()}
        ended = job.folder, summary.status, job.seed, summary.metrics, job.peak
        return cls(*ended, experiment_of(job), options, None, job, summary, stale)

    def value(self, metric: str) -> float | None:
        return None if metric in self.stale else super().value(metric)

    def lacks(self, metric: str) -> str:
        if metric not in self.stale:
            return super().lacks(metric)
        return f"last logged {metric} at step {self.stale[metric]:,} of {self.summary.steps:,}"


def ours(runs: Iterable[FinishedRun]) -> list[Result]:
    return [run for run in runs if isinstance(run, Result)]


@dataclass(frozen=True)
class Excluded:
    folder: Path
    # A run's own status, or `not started`, `unfinished`, `duplicate` or `skipped` (unreadable).
    status: str
    reason: str
    name: str = ""
    of_study: bool = False


@dataclass
class Found:
    sources: Sequence[Path]
    # Those that completed or diverged.
    runs: list[FinishedRun] = field(default_factory=list)
    failed: list[FinishedRun] = field(default_factory=list)
    excluded: list[Excluded] = field(default_factory=list)
    # The folders of studies. Their runs are in none of the lists above.
    studies: list[Path] = field(default_factory=list)
    # The words of each sweep's command.
    commands: list[list[str]] = field(default_factory=list)


def collect(sources: Sequence[Path]) -> Found:
    """The order of `sources` changes nothing."""
    found = Found(sorted(sources))
    names: dict[Path, str] = {}
    reads: dict[Path, Result | Excluded] = {}
    for source in found.sources:
        for item in _walk(source, found, names, _DEEPEST):
            if isinstance(item, Excluded):
                reads.setdefault(item.folder.resolve(), item)
            elif not is_run(item):
                found.studies.append(item)
            elif item.resolve() not in reads:
                reads[item.resolve()] = _read(item)
    _tell_data_apart([read for read in reads.values() if isinstance(read, Result)])

    first: dict[str, Path] = {}
    excluded = []
    for read in reads.values():
        folder = read.folder
        if isinstance(read, Excluded):
            excluded.append(read)
        elif read.status == "failed":
            found.failed.append(read)
            excluded.append(_unfinished(read.job, read.summary))
        elif (twin := first.setdefault(read.experiment.identity, folder)) != folder:
            reason = f"the same experiment and seed as {twin}"
            excluded.append(Excluded(folder, "duplicate", reason))
        else:
            found.runs.append(read)
            if read.status == "diverged":
                excluded.append(Excluded(folder, "diverged", read.summary.error or "diverged"))
    found.excluded = [replace(run, name=names.get(run.folder, run.name)) for run in excluded]
    return found


def _tell_data_apart(runs: Sequence[Result]) -> None:
    """Where the same keys gave different data, its fingerprint joins them.

    So a run that has none is ranked with the others, unless they disagree among themselves.
    """
    alike = defaultdict(list)
    for run in runs:
        keys = run.experiment.resolved.items()
        alike[frozenset(pair for pair in keys if within(pair[0], ("data", "task")))].append(run)
    for group in alike.values():
        found = {run.summary.data_fingerprint or "" for run in group}
        # An older run's fingerprint is the first part of a newer run's on the same data.
        distinct = found - {""} - {each.partition("-")[0] for each in found if "-" in each}
        if len(distinct) > 1:
            for run in group:
                fitting = list(filter(run.summary.has_same_data, distinct))
                own = run.summary.data_fingerprint or "unknown"
                mark = fitting[0] if len(fitting) == 1 else own
                run.experiment.spelled[FINGERPRINT] = run.experiment.resolved[FINGERPRINT] = mark


def _walk(
    folder: Path, found: Found, names: dict[Path, str], depth: int
) -> Iterator[Path | Excluded]:
    """The folders of runs and studies. Notes each sweep's command, and the `names` of its runs."""
    if is_run(folder) or ((folder / STUDY).is_file() and (folder / STUDY_PLAN).is_file()):
        yield folder
        return
    try:
        children = sorted(filter(Path.is_dir, folder.iterdir()), key=_natural)
        is_sweep = (folder / MANIFEST).exists()
    except OSError as error:
        yield Excluded(folder, "skipped", str(error.strerror))
        return
    if is_sweep:
        try:
            manifest = read_manifest(folder)
            found.commands.append(manifest.command)
            for listed in manifest.runs:
                place = absolute(folder / listed.folder)
                names[place] = listed.name
                yield place if is_run(place) else Excluded(place, "not started", "not started")
        except ConfigError as error:
            yield Excluded(folder, "skipped", first_line(error))
    inside = [
        item
        for child in (children if depth else [])
        if not child.name.startswith(".") and child.name != "wandb"
        for item in _walk(child, found, names, depth - 1)
    ]
    if is_sweep or any(isinstance(item, Path) or item.status != "skipped" for item in inside):
        yield from inside
    elif depth == _DEEPEST or not (folder / "comparison.json").exists():
        yield Excluded(folder, "skipped", "holds no run: it has no summary.json")


def read_result(folder: Path, job: Job | None = None) -> Result | Excluded:
    """A result only if it completed or diverged. Its `job`, if known, saves reading its config."""
    read = _read(folder, job)
    if isinstance(read, Result) and not read.summary.finished:
        return _unfinished(read.job, read.summary)
    return read


def _unfinished(job: Job, summary: Summary) -> Excluded:
    reason = summary.error or f"at step {summary.steps:,} of {summary.planned_steps or 0:,}"
    return Excluded(job.folder, summary.status, reason, " ".join(job.origin.overrides))


def _read(folder: Path, known: Job | None = None) -> Result | Excluded:
    try:
        summary = read_summary(folder)
        sizes = summary.train_examples, summary.tokens_per_example
        job = known.sized(*sizes) if known else stored_job(folder, summary)
    except ConfigError as error:
        reason = first_line(error).replace(f"{folder}{os.sep}", "")
        return Excluded(folder, "skipped", reason)
    if not summary.finished and summary.status != "failed":
        return _unfinished(job, summary)
    result = Result.of(job, summary, _stale(job, summary))
    if summary.parent:
        # What matters is the kind of run that it branched from, not where that was stored.
        parent = Path(str(summary.parent.get("folder"))).name
        result.experiment.resolved["branch_from"] = str(summary.parent.get("lineage"))
        result.experiment.spelled["branch_from"] = f"{parent}@{summary.parent.get('step')}"
    return result


def _stale(job: Job, summary: Summary) -> dict[str, int]:
    """A value is final if it is from the run's last tenth, or from the end of its last epoch."""
    if summary.status != "completed" or (job.task.built_in and not job.callbacks):
        return {}
    end = summary.steps
    recent = min(0.9 * end, end - end % job.timeline.steps_per_epoch or end)
    steps = last_logged(job.folder, [n for n in summary.metrics if not n.startswith("test/")])
    return {name: step for name, step in steps.items() if step < recent}


def _natural(path: Path) -> tuple[int, str]:
    """2 before 10."""
    return len(path.name) if path.name.isdigit() else 1000, path.name

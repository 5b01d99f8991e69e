"""Finding the finished runs of our own trainer that a study can use as its own."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

from runner.analysis import grouping
from runner.analysis.observations import Observation, Status, Trial
from runner.base.errors import ConfigError
from runner.config.job import Job
from runner.config.key_roles import FINGERPRINT
from runner.config.same_experiment import within
from runner.store.results import Result, collect, ours
from runner.store.summary import Summary
from runner.study.backends import builtin_keys
from runner.study.backends.builtin_entries import CHOSEN, Entries, as_result
from runner.study.store import read_log


def finished_in(folders: Sequence[Path], entries: Entries) -> Iterator[tuple[Observation, Summary]]:
    space = entries.space
    names = [key.name for key in space.tuned]
    settings = {}
    sizes = space.keys.proxy[1] if space.keys.proxy else (1,)
    for entry, spec in enumerate(space.entries if folders else ()):
        lengths = {spec.shortest, max(spec.shortest, 0.25), spec.shortest**0.5, 1.0}
        for length, size in product(lengths, sizes):
            with suppress(ConfigError):
                at = Trial(entry, spec.start, space.first_seed, length, size=size / sizes[-1])
                settings[_identity(as_result(entries.job(at)), names)] = at
    found = collect(folders)
    in_studies = [s / run.folder for s in found.studies for run in read_log(s) if run.folder]
    for run in ours([*found.runs, *collect(in_studies).runs]):
        if (identity := _identity(run, names)) not in settings or run.job.peak == 0:
            continue
        at = settings[identity]
        entry, length = at.entry, at.length * space.keys.max_length
        job = entries.jobs[entry]
        rate = float(f"{run.job.peak / job.lr_scale:.12g}") if run.job.peak else None
        same_data = run.summary.has_same_data(job.data_fingerprint) or _data_follows_seed(job)
        own = [key for key in space.tuned if key.name in space.entries[entry].keys]
        tuned = builtin_keys.values_in(run, own, length)
        if same_data and (rate or run.job.lr_scale == job.lr_scale) and len(tuned) == len(own):
            trial = at._replace(rate=rate, seed=run.seed, tuned=tuned)
            metrics = {k: v for k, v in run.metrics.items() if k not in run.stale}
            status: Status = "diverged" if run.status == "diverged" else "completed"
            yield Observation(trial, status, metrics=metrics), run.summary


def _data_follows_seed(job: Job) -> bool:
    return any(within(k, ["data"]) and "${seed}" in f for k, f in job.origin.formulas.items())


def _identity(run: Result, tuned: Sequence[str]) -> str:
    resolved = grouping.with_formulas(run, CHOSEN).experiment.resolved
    return grouping.text_without(resolved, ("seed", FINGERPRINT, *CHOSEN.tune, *tuned))

"""The data that a process has loaded, kept from one run to the next."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

from runner.base import console
from runner.base.mutation_check import outline_of
from runner.base.seeding import reseed
from runner.config.job import Job
from runner.data.files import free_memory
from runner.data.fingerprint import fingerprint
from runner.data.split_plan import SplitPlan
from runner.data.splits import Data, make_splits
from runner.schema import targets
from runner.tasks import classification

T = TypeVar("T")

# What is kept beside a data set that is about to be loaded.
_KEPT_BYTES, _KEPT_SETS = 2**29, 16
_STATEFUL_WARNING = (
    "Reading the data changes it, as a generator of its own would. So each run loads it again and "
    "trains alone, and no resume is exact.\nDraw from the global generators of torch, NumPy or "
    "random: they are seeded for each item."
)


class DataCache:
    def __init__(self) -> None:
        # Each with the memory that loading it took.
        self._kept: dict[str, tuple[Data, int]] = {}
        self._stateful: set[str] = set()
        # Kept for other processes and later loads, since making one reads all of the data.
        self._plans: dict[str, SplitPlan] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Another process loads its own."""
        return {**vars(self), "_kept": {}}

    def data(self, job: Job) -> Data:
        key = _key(job)
        if key not in self._kept:
            taken = sum(size for _, size in self._kept.values())
            if taken > _KEPT_BYTES or len(self._kept) >= _KEPT_SETS:
                self._kept.clear()
            free = free_memory()
            self._kept[key] = self._load(job, key), max(0, free - free_memory())
        return self._kept[key][0]

    def is_stateful(self, job: Job) -> bool:
        """Whether reading the job's data is known to change it."""
        return _key(job) in self._stateful

    def drop_stateful(self) -> None:
        """Drop data that reading has changed, so that no run depends on the one before it."""
        self._kept = {key: kept for key, kept in self._kept.items() if key not in self._stateful}

    def _load(self, job: Job, key: str) -> Data:
        if key not in self._stateful:
            data, has_grown = self._call_target(job, key)
            digest = fingerprint(data)
            # A file that it opened on its first read would be shared by all loader workers.
            if digest and not has_grown():
                return replace(data, fingerprint=digest)
            del data, has_grown
            if digest:
                return replace(self._call_target(job, key)[0], fingerprint=digest)
            self._stateful.add(key)
        data = self._call_target(job, key)[0]
        return replace(data, warnings=[*data.warnings, _STATEFUL_WARNING])

    def _call_target(self, job: Job, key: str) -> tuple[Data, Callable[[], bool]]:
        """The data, and a function that says whether reading it has added to its attributes."""

        def call() -> Any:
            # Not from the run's seed: data that is generated must be the same for every run.
            reseed("data")
            return targets.bind(job.data, **_supplied(job))()

        trainer = job.trainer
        fractions = trainer.val_fraction, trainer.test_fraction
        with console.recording_warnings() as printed:
            returned, plan = call(), self._plans.get(key)
            outline = outline_of(returned) if trainer.num_workers else None
            data = make_splits(
                returned, job.data.target, *fractions, call, trainer.group_duplicates, plan
            )
        self._plans[key] = data.plan
        given = frozenset() if "fractions" in _supplied(job) else data.given
        data = replace(data, given=given, printed_warnings=tuple(printed))
        return data, lambda: outline is not None and outline_of(returned) != outline


def grouped_by_data(items: Iterable[T], job_of: Callable[[T], Job]) -> list[T]:
    """Reorder items so that those of one data set are adjacent, and it is loaded once."""
    groups: dict[str, list[T]] = {}
    for item in items:
        groups.setdefault(_key(job_of(item)), []).append(item)
    return [item for group in groups.values() for item in group]


def _supplied(job: Job) -> dict[str, Any]:
    """What built-in data may ask for. It numbers its classes only for a task that has classes."""
    offered = {
        "classify": job.task.built_in is classification,
        "ignored": job.ignored_target,
        "void_is_class": job.task.keys.get("void_is_class", True),
        "group_duplicates": job.trainer.group_duplicates,
        "fractions": (job.trainer.val_fraction, job.trainer.test_fraction),
    }
    named = targets.parameters(job.data) if job.data.built_in else None
    return {name: value for name, value in offered.items() if name in (named or {})}


def _key(job: Job) -> str:
    split = job.trainer.val_fraction, job.trainer.test_fraction, job.trainer.group_duplicates
    return json.dumps([job.data.target, job.data.keys, split, _supplied(job)], default=str)

"""Noticing that the code of the user's own parts has changed since a run was trained."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from runner.base import console
from runner.base.code_fingerprint import Fingerprint, fingerprint_modules
from runner.base.errors import ConfigError
from runner.base.files import display_path
from runner.config.job import Job
from runner.store.summary import NAME, Summary, read_summary


class UserCode:
    """Keep one for a whole command: what it has imported stays the same when a file is edited."""

    def __init__(self) -> None:
        self._known: dict[frozenset[str], Fingerprint] = {}

    def fingerprint(self, job: Job) -> Fingerprint:
        targets = frozenset(_user_targets(job.config))
        if targets not in self._known:
            self._known[targets] = fingerprint_modules(targets)
        return self._known[targets]

    def require_unchanged(self, runs: Sequence[tuple[Job, Summary | None]]) -> None:
        """Refuse to go on with a run or a sweep whose code has changed, unless the user allows it
        or a run has failed, since then the change is likely to be the repair."""
        changed = [
            (job, name)
            for job, earlier in runs
            if earlier and earlier.steps
            for name in changed_since(earlier, self.fingerprint(job))
        ]
        if not changed:
            return
        job, names = changed[0][0], ", ".join(sorted({name for _, name in changed}))
        problem = f"Your code has changed since {display_path(job.folder)} was trained: {names}."
        if not (job.trainer.allow_code_change or any(_has_failed(each) for each, _ in runs)):
            raise ConfigError(
                problem,
                "Put the old code back, or start again in another folder. If the change does not "
                "affect training, add trainer.allow_code_change=true.",
            )
        console.warn(f"{problem} What was trained with the old code is kept.")


def changed_since(earlier: Summary, now: Fingerprint) -> list[str]:
    """The run's files whose content is gone. One that has only moved has not changed."""
    return [name for name, digest in earlier.code.items() if digest not in now.values()]


def mixed_code_warning(runs: Iterable[Summary]) -> str | None:
    """For a report on runs that were not all trained with one version of each file."""
    versions = defaultdict(set)
    for run in runs:
        for name, digest in run.code.items():
            versions[name].add(digest)
        for change in run.changes:
            if change.get("key") == "code":
                versions[change["file"]] |= {change["from"], change["to"]}
    if not (names := sorted(name for name, digests in versions.items() if len(digests) > 1)):
        return None
    return (
        f"These runs were trained with different versions of {', '.join(names)}, "
        "which may explain a difference between them."
    )


def _has_failed(job: Job) -> bool:
    # From the folder, since a run that failed before its first update counts as no earlier run.
    return (job.folder / NAME).is_file() and read_summary(job.folder).status == "failed"


def _user_targets(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if isinstance(target := value.get("_target_"), str) and not target.startswith("runner."):
            yield target
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _user_targets(item)

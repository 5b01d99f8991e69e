"""The only code that knows the formats of earlier releases. All else reads and writes today's.

Stored files are converted in memory, when they are read. `configs` converts a run's config, and
`upgrade` one of our JSON files.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.base.errors import ConfigError
from runner.store.migrate import runs, studies

Record = dict[str, Any]

# For each file, the functions that take format 1 to 2, 2 to 3, and so on. Each gets the record,
# which it changes in place, and the file's folder. A file that is not listed is at format 1.
_STEPS: dict[str, list[Callable[[Record, Path], None]]] = {
    "summary.json": [runs.summary_1_to_2],
    "sweep.json": [runs.manifest_1_to_2],
    "study.json": [studies.result_1_to_2],
    "study_plan.json": [studies.plan_1_to_2],
}


def current_format(name: str) -> int:
    """The format that a file of this name is written in."""
    return len(_STEPS.get(name, ())) + 1


def upgrade(path: Path, record: Record) -> Record:
    """The record that was read from `path`, in today's format."""
    newest = current_format(path.name)
    require_known_format(path, record["format"], newest)
    for step in _STEPS.get(path.name, [])[record["format"] - 1 :]:
        step(record, path.parent)
    return record | {"format": newest}


def require_known_format(path: Path, found: int, newest: int) -> None:
    if found > newest:
        raise ConfigError(
            f"{path} has format {found}, but this version of runner reads up to {newest}.",
            "Upgrade runner.",
        )

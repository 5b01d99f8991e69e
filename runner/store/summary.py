"""summary.json: where a run stands."""

import platform
import subprocess
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal, get_args

from runner.base.errors import ConfigError
from runner.base.files import known_fields, read_record, write_json
from runner.config.job import Origin

FORMAT = 1
NAME = "summary.json"

Status = Literal["running", "completed", "diverged", "interrupted", "failed"]


@dataclass
class Summary:
    """docs/outputs.md describes each field."""

    format: int = FORMAT
    status: Status = "running"
    steps: int = 0
    planned_steps: int | None = None
    selected_step: int | None = None
    examples_per_update: int | None = None
    tokens_per_example: int | None = None
    seed: int = 0
    metrics: dict[str, float | None] = field(default_factory=dict)
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    train_examples: int | None = None
    data_fingerprint: str | None = None
    examples_seen: int = 0
    planned_examples: int | None = None
    timing: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    device: str | None = None
    processes: int = 1
    threads: int | None = None
    stack: dict[str, int] | None = None
    examples_per_second: float | None = None
    peak_memory_bytes: int | None = None
    git_commit: str | None = None
    origin: Origin = field(default_factory=Origin)
    changes: list[dict[str, Any]] = field(default_factory=list)
    kept_checkpoints: list[int] = field(default_factory=list)
    parent: dict[str, Any] | None = None
    wandb: dict[str, Any] | None = None

    @property
    def finished(self) -> bool:
        return self.status in ("completed", "diverged")

    def write(self, folder: Path) -> None:
        write_json(folder / NAME, asdict(self))


def read_summary(folder: Path) -> Summary:
    record = read_record(folder / NAME, FORMAT)
    try:
        summary = Summary(**known_fields(Summary, record))
        summary.origin = Origin(**known_fields(Origin, record.get("origin", {})))
        counts = [summary.planned_steps, summary.train_examples, summary.planned_examples]
        counts.append(summary.tokens_per_example)
        whole = (
            record["status"] in get_args(Status)
            and isinstance(record["steps"], int)
            and isinstance(summary.data_fingerprint, str | None)
            and summary.processes >= 1
            and all(isinstance(count, int | None) for count in counts)
            and all(isinstance(value, int | float | None) for value in summary.metrics.values())
        )
    except (TypeError, KeyError, AttributeError):
        whole = False
    if not whole:
        raise ConfigError(f"{folder / NAME} is not a run's summary.")
    return summary


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("runner", "torch", "numpy", "hydra-core", "wandb"):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


@cache
def git_commit(folder: str) -> str | None:
    """The commit of the user's project, with `-dirty` if tracked files have changed."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() or None

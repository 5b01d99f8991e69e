"""summary.json: where a run stands."""

import platform
import subprocess
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict, cast

from annotated_types import Gt

from runner.base.files import json_safe
from runner.base.secrets import redact
from runner.config.job import Origin
from runner.store.migrate import current_format
from runner.store.records import read_record, write_record

NAME = "summary.json"

Status = Literal["running", "completed", "diverged", "interrupted", "failed"]


@dataclass
class Summary:
    """docs/outputs.md describes each field."""

    format: int = current_format(NAME)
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
    processes: Annotated[int, Gt(0)] = 1
    threads: int | None = None
    stack: dict[str, int] | None = None
    examples_per_second: float | None = None
    peak_memory_bytes: int | None = None
    git_commit: str | None = None
    code: dict[str, str] = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)
    changes: list[dict[str, Any]] = field(default_factory=list)
    kept_checkpoints: list[int] = field(default_factory=list)
    parent: dict[str, Any] | None = None
    wandb: dict[str, Any] | None = None

    def has_same_data(self, fingerprint: str | None) -> bool:
        """As far as is known: an older run has only a fingerprint's first part, or none."""
        ours, theirs = self.data_fingerprint or "", fingerprint or ""
        return ours.startswith(theirs) or theirs.startswith(ours)

    @property
    def finished(self) -> bool:
        return self.status in ("completed", "diverged")

    def write(self, folder: Path) -> None:
        # These hold what other code said.
        self.error, self.warnings = self.error and redact(self.error), [*map(redact, self.warnings)]
        write_record(folder / NAME, self)


class RunResult(TypedDict):
    """What `runner.run` returns: the fields of summary.json, and the run's folder."""

    format: int
    status: Status
    steps: int
    planned_steps: int | None
    selected_step: int | None
    examples_per_update: int | None
    tokens_per_example: int | None
    seed: int
    metrics: dict[str, float | None]
    error: str | None
    warnings: list[str]
    train_examples: int | None
    data_fingerprint: str | None
    examples_seen: int
    planned_examples: int | None
    timing: dict[str, Any]
    versions: dict[str, str]
    device: str | None
    processes: int
    threads: int | None
    stack: dict[str, int] | None
    examples_per_second: float | None
    peak_memory_bytes: int | None
    git_commit: str | None
    code: dict[str, str]
    origin: dict[str, Any]
    changes: list[dict[str, Any]]
    kept_checkpoints: list[int]
    parent: dict[str, Any] | None
    wandb: dict[str, Any] | None
    folder: str


def read_run_result(folder: Path) -> RunResult:
    return cast(RunResult, {**json_safe(asdict(read_summary(folder))), "folder": str(folder)})


def read_summary(folder: Path) -> Summary:
    return read_record(folder / NAME, Summary, required=("status", "steps"))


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

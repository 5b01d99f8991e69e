"""study_plan.json: what a study was asked, so that it can go on, and can refuse to be another."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from runner.base.errors import ConfigError, show
from runner.base.files import display_path, known_fields, read_record, write_json
from runner.store.run_folder import MANIFEST, STUDY_PLAN, is_run

FORMAT = 1

_ELSEWHERE = "Use another folder (hydra.sweep.dir=...)."


@dataclass
class Charter:
    # All that decides which runs it asks for, but for its budget.
    question: dict[str, Any]
    # Each study.max_runs that it has been given, in order.
    budgets: list[int]
    # The words after `python -m runner study`, or None if it trains a function.
    words: list[str] | None
    working_folder: str
    folder: str
    # (entry, rate, seed, score) of each earlier run, as they were when the study began.
    reused: list[list[Any]] = field(default_factory=list)
    # What trains, if our loop does not.
    command: list[str] | None = None
    function: str | None = None
    # The keys that all its runs are given, and how the user spelt their values.
    fixed: dict[str, Any] = field(default_factory=dict)
    typed: dict[str, str] = field(default_factory=dict)
    format: int = FORMAT

    def write(self, folder: Path) -> None:
        write_json(folder / STUDY_PLAN, asdict(self))


def read_charter(folder: Path) -> Charter:
    try:
        return Charter(**known_fields(Charter, read_record(folder / STUDY_PLAN, FORMAT)))
    except TypeError:
        raise ConfigError(f"{folder / STUDY_PLAN} is not a study's plan.") from None


def earlier_charter(folder: Path, asked: Charter) -> Charter | None:
    """The study that the folder holds already. Refuses anything else."""
    reuse = f'To learn from its runs, add "study.reuse=[{display_path(folder)}]".'
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"{display_path(folder)} is a file, not a folder.", _ELSEWHERE)
    if not (folder / STUDY_PLAN).exists():
        if is_run(folder) or (folder / MANIFEST).exists():
            raise ConfigError(
                f"{display_path(folder)} holds a run or a sweep.", f"{_ELSEWHERE} {reuse}"
            )
        return None
    earlier = read_charter(folder)
    changes = [
        f"  {key}: {show(earlier.question.get(key))} -> {show(value)}"
        for key, value in asked.question.items()
        if earlier.question.get(key) != value
    ]
    if asked.budgets[-1] < earlier.budgets[-1]:
        changes.append(f"  study.max_runs: {earlier.budgets[-1]} -> {asked.budgets[-1]}, a cut")
    if changes:
        problem = "\n".join(
            [f"{display_path(folder)} holds another study. These differ:", *changes]
        )
        raise ConfigError(problem, f"{_ELSEWHERE} {reuse}")
    return earlier

"""A study's own files: its plan (study_plan.json) and its log of runs (runs.jsonl)."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from runner.analysis.observations import Observation, Status, Trial
from runner.analysis.study_result import StudyResult
from runner.base import ranks
from runner.base.errors import ConfigError, show
from runner.base.files import display_path, json_safe, write_text, writing_to
from runner.store.migrate.studies import upgrade_log
from runner.store.overwrite_guard import require_safe_to_write
from runner.store.records import parse_record, read_record
from runner.store.run_folder import MANIFEST, STUDY, STUDY_LOG, STUDY_PLAN, is_run

_ELSEWHERE = "Use another folder (hydra.sweep.dir=...)."


@dataclass(frozen=True)
class LoggedRun:
    """A line of runs.jsonl. docs/outputs.md describes each field."""

    entry: int
    # The entry's keys, with `lr` and `seed`.
    params: dict[str, Any]
    length: float = 1.0
    # From 0, in the order asked.
    number: int = 0
    round: int = 0
    stage: str = ""
    status: Status | Literal["pending"] = "pending"
    metrics: dict[str, float | None] = field(default_factory=dict)
    cost: float = 0.0
    folder: str | None = None
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    # The names of the keys in `params` that the study chose, beside the rate and the seed.
    tuned: list[str] = field(default_factory=list)
    # Its value of study.proxy's key, as a share of the largest.
    size: float = 1.0

    @classmethod
    def of(cls, trial: Trial, params: dict[str, Any], **rest: Any) -> Self:
        tuned = list(dict(trial.tuned))
        return cls(trial.entry, params, trial.length, tuned=tuned, size=trial.size, **rest)

    @property
    def trial(self) -> Trial:
        tuned = tuple((name, self.params[name]) for name in self.tuned)
        rate, seed = self.params["lr"], self.params["seed"]
        return Trial(self.entry, rate, seed, self.length, tuned, self.size)

    @property
    def finished(self) -> bool:
        """A run that failed is tried again when its study goes on."""
        return self.status not in ("pending", "failed")

    def observation(self, metric: str) -> Observation:
        assert self.status != "pending"
        score = self.metrics.get(metric) if self.status == "completed" else None
        rest = self.cost, self.stage, self.metrics, self.folder, self.error, self.warnings
        return Observation(self.trial, self.status, score, *rest)


@dataclass
class Plan:
    """What a study was asked, so that it can go on, and can refuse to become another study."""

    # What must stay the same, by the name that an error gives it.
    question: dict[str, Any]
    # These two may change as it goes on. A margin is its size, and whether that is a share.
    budget: float
    margin: list[float | bool] | None
    # The words after `python -m runner study`, or None if it trains a function.
    words: list[str] | None
    working_folder: str
    folder: str
    # The runs from other folders, as they were when the study began.
    reused: list[LoggedRun] = field(default_factory=list)
    # What trains, if our loop does not.
    command: list[str] | None = None
    function: str | None = None
    # The keys that all its runs are given, and how the user spelt their values.
    fixed: dict[str, Any] = field(default_factory=dict)
    typed: dict[str, str] = field(default_factory=dict)
    # The digests of the user's code, and the study.score that a command's runs were read by.
    code: dict[str, str] = field(default_factory=dict)
    score: str | None = None

    def asks_the_same_as(self, earlier: "Plan") -> bool:
        return all(earlier.question.get(key) == value for key, value in self.question.items())


def read_plan(folder: Path) -> Plan:
    return read_record(folder / STUDY_PLAN, Plan)


def read_result(folder: Path) -> StudyResult:
    return read_record(folder / STUDY, StudyResult)


def earlier_plan(folder: Path, asked: Plan) -> Plan | None:
    """That of the study which the folder holds already. Refuses any other study, run or sweep."""
    name = display_path(folder)
    fix = f'{_ELSEWHERE} To learn from its runs, add "study.reuse=[{name}]".'
    if not (folder / STUDY_PLAN).exists():
        if is_run(folder) or (folder / MANIFEST).exists():
            raise ConfigError(f"{name} holds a run or a sweep.", fix)
        return None
    earlier = read_plan(folder)
    changes = [
        f"  {key}: {show(earlier.question.get(key))} -> {show(value)}"
        for key, value in asked.question.items()
        if earlier.question.get(key) != value
    ]
    if asked.function != earlier.function:
        changes.append(f"  train: {show(earlier.function)} -> {show(asked.function)}")
    if changes:
        raise ConfigError("\n".join([f"{name} holds another study. These differ:", *changes]), fix)
    return earlier


def require_room(folder: Path, asked: Plan) -> None:
    """Refuse a folder where the study's files, or its new runs, would replace the user's."""
    taken = len(read_log(folder)) if (folder / STUDY_PLAN).exists() else 0
    # Far more than a study asks for, however short its runs.
    most = taken + math.ceil(16 * asked.budget)
    # Each run of our own trainer checks its subfolder by itself.
    new_runs = () if (folder / MANIFEST).exists() else range(taken, most)
    require_safe_to_write(folder, "study", new_runs=new_runs)


def read_log(folder: Path) -> list[LoggedRun]:
    """The last line of each run, in the order asked."""
    lines = []
    with suppress(FileNotFoundError, NotADirectoryError), (folder / STUDY_LOG).open("rb") as file:
        for text in file:
            # A kill may have torn a line.
            with suppress(ValueError):
                lines.append(json.loads(text))
    runs = [parse_record(x, LoggedRun, folder / STUDY_LOG) for x in upgrade_log(lines, folder)]
    return list({run.trial: run for run in runs}.values())


class TrialLog:
    """Adds a line for each run of a round before any trains, and another when one ends.

    So a study that is killed finishes its round first, and then asks what an unbroken one would.
    """

    def __init__(self, folder: Path, runs: Iterable[LoggedRun]) -> None:
        """The file begins anew, with these runs."""
        self._path, self._runs = folder / STUDY_LOG, {run.trial: run for run in runs}
        if not ranks.rank():
            write_text(self._path, "".join(map(_line, self)))

    def __iter__(self) -> Iterator[LoggedRun]:
        """In the order asked, not the order in which the runs happened to end."""
        return iter(self._runs.values())

    def add_round(self, stage: str, params: Mapping[Trial, dict[str, Any]]) -> list[LoggedRun]:
        round = max((run.round + 1 for run in self), default=0)
        runs = [
            LoggedRun.of(trial, own, number=number, round=round, stage=stage)
            for number, (trial, own) in enumerate(params.items(), start=len(self._runs))
        ]
        self._append(runs)
        return runs

    def reopen(self, runs: Iterable[LoggedRun]) -> None:
        """Those of these that failed are pending again."""
        failed = [run for run in runs if run.status == "failed"]
        self._append([replace(run, status="pending", cost=0.0, error=None) for run in failed])

    def record(self, observation: Observation) -> None:
        ended = {name: getattr(observation, name) for name in ("status", "cost", "folder", "error")}
        metrics, warnings = json_safe(dict(observation.metrics)), list(observation.warnings)
        run = self._runs[observation.trial]
        self._append([replace(run, metrics=metrics, warnings=warnings, **ended)])

    def _append(self, runs: list[LoggedRun]) -> None:
        self._runs |= {run.trial: run for run in runs}
        if not ranks.rank():
            with writing_to(self._path.parent), self._path.open("a") as file:
                file.write("".join(map(_line, runs)))


def _line(run: LoggedRun) -> str:
    return json.dumps(vars(run)) + "\n"

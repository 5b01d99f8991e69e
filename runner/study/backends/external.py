"""What a user's function and command share as a study's trainer: free keys, and a journal."""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from runner.analysis.answer import Trial
from runner.analysis.findings import Contender, test_twin
from runner.base.errors import ConfigError, FailFast, show
from runner.base.files import absolute
from runner.base.metrics import direction
from runner.config.job import read_section
from runner.config.sections import CompareKeys, StudyKeys, SweepKeys, TuningMetric
from runner.hydra_app.parse_overrides import expand, normalize_override, single_value, swept_keys
from runner.importers.column_names import standard_name
from runner.schema.keys import Natural, Positive, Text, read_value
from runner.store.run_folder import STUDY_PLAN, locked
from runner.study.backends.base import Ending, Trainer, refuse_swept
from runner.study.journal import JOURNAL, Journal, Line
from runner.study.store import read_charter

_OURS = ("study", "compare", "sweep")


class FreeKeys(Trainer):
    def __init__(self, overrides: Sequence[str]) -> None:
        super().__init__()
        jobs = expand({}, list(map(normalize_override, overrides)), None)
        self._swept = swept = swept_keys(jobs)
        refuse_swept(swept, "lr")
        given = [dict(filter(None, map(single_value, words))) for words in jobs]
        first, sections = given[0], dict[str, dict[str, Any]]()
        for key, value in first.items():
            section, dot, name = key.partition(".")
            if dot and section in _OURS:
                sections.setdefault(section, {})[name] = value
        if "dir" in first or "hydra.sweep.dir" in swept:
            raise ConfigError("The study gives each run its dir.", "Set one hydra.sweep.dir.")
        if "optimizer.lr" in first:
            raise ConfigError("optimizer.lr is a key of our trainer.", "For yours, write lr=...")

        # Its metrics need no val/ in their names.
        metric = read_value(
            Text, sections.get("compare", {}).pop("metric", "val/loss"), "compare.metric"
        )
        if metric.startswith("test/"):
            read_value(TuningMetric, metric, "compare.metric")
        mode = read_section(CompareKeys, sections, "compare").mode
        self.compare = CompareKeys(metric, mode or direction(standard_name(metric)))
        self.keys = read_section(StudyKeys, sections, "study")
        self._sweep = read_section(SweepKeys, sections, "sweep")
        default = f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}_study"
        self.folder = absolute(str(first.get("hydra.sweep.dir", default)))
        self.seed = read_value(Natural, first.get("seed", 0), "seed")
        self.subject = {}

        self._params = list({_identity(params): params for params in map(_free, given)}.values())
        self.fixed = {key: value for key, value in self._params[0].items() if key not in swept}
        start = read_value(Positive, first.get("lr", 0.001), "lr")
        own = [{key: params[key] for key in swept} for params in self._params]
        alone = show(self.fixed.get("scheduler", "train"))
        labels = [_label(params, bare=True) or alone for params in own]
        if len(set(labels)) < len(labels):
            labels = [_label(params, bare=False) for params in own]
        self.contenders = [
            Contender(label, keys, start, _identity(params))
            for label, keys, params in zip(labels, own, self._params, strict=True)
        ]

    def may_start_over(self) -> bool:
        lines = Journal(self.folder).lines.values() if self.folder.is_dir() else []
        return bool(lines) and not any(line.finished for line in lines)

    def claim(self) -> None:
        self.enter_context(locked(self.folder))
        self._journal = Journal(self.folder)

    def earlier(self, folders: Sequence[Path]) -> Iterator[tuple[Trial, Ending]]:
        entries = {contender.identity: entry for entry, contender in enumerate(self.contenders)}
        for path in (path for folder in folders for path in sorted(folder.rglob(JOURNAL))):
            if (
                not (path.parent / STUDY_PLAN).exists()
                or read_charter(path.parent).command == self.command
            ):
                for line in Journal(path.parent).lines.values():
                    entry = entries.get(_identity(_free(line.params)))
                    if entry is not None and line.finished:
                        yield Trial(entry, line.params["lr"], line.params["seed"]), _ending(line)

    def _begin(self, trial: Trial) -> Line:
        params = {**self._params[trial.entry], "lr": trial.rate, "seed": trial.seed}
        return self._journal.begin(params)

    def _given(self, line: Line) -> dict[str, Any]:
        return {**line.params, "dir": str(self.folder / line.folder)}

    def _judged(self) -> dict[str, str]:
        """The metric and its twin on the test split, each with a spelling to look for."""
        metric = self.compare.metric
        twin = f"test/{standard_name(metric).rpartition('/')[2]}"
        return {test_twin(metric): twin, metric: metric}

    def _told(self, trial: Trial, line: Line) -> Iterator[tuple[Trial, Ending]]:
        yield trial, _ending(line)
        if line.status == "failed" and self._sweep.fail_fast:
            raise FailFast


def _ending(line: Line) -> Ending:
    return Ending(line.status, line.metrics, line.folder, line.error)


def _free(given: dict[str, Any]) -> dict[str, Any]:
    ours = tuple(f"{section}." for section in _OURS)
    chosen = ("lr", "seed", "hydra.sweep.dir")
    return {k: v for k, v in given.items() if k not in chosen and not k.startswith(ours)}


def _identity(params: dict[str, Any]) -> str:
    return json.dumps(params, sort_keys=True)


def _label(params: dict[str, Any], bare: bool) -> str:
    """`cosine warmup=5%`: a name stands alone, and a quantity needs its key."""

    def word(key: str, value: Any) -> str:
        named = isinstance(value, str) and (key == "scheduler" or value[:1].isalpha())
        return value if named and bare else f"{key}={show(value)}"

    return " ".join(word(key, value) for key, value in params.items())

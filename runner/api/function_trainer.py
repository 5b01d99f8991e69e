"""A study's runs as calls of a user's function. Its overrides are free keys."""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from runner.analysis.answer import Trial
from runner.analysis.findings import Contender
from runner.base.errors import Abandoned, ConfigError, show
from runner.base.files import absolute
from runner.base.metrics import direction
from runner.config.job import read_section
from runner.config.sections import CompareKeys, StudyKeys, SweepKeys, tuning_metric
from runner.hydra_app.grammar import expand, single_value, swept_keys, tidy
from runner.records.folder import locked
from runner.schema.keys import integer, positive, read_value, text
from runner.study.trainer import Ending, Trainer, refuse_swept
from runner.sweep.function import JOURNAL, Journal, Train

_OURS = ("study", "compare", "sweep")


class FunctionTrainer(Trainer):
    def __init__(self, overrides: Sequence[str], train: Train) -> None:
        super().__init__()
        if not callable(train):
            raise ConfigError(f"train={train!r} cannot be called.", "Pass the function itself.")
        jobs = expand({}, list(map(tidy, overrides)), None)
        refuse_swept(swept := swept_keys(jobs), "lr")
        given = [dict(filter(None, map(single_value, words))) for words in jobs]
        first, sections = given[0], dict[str, dict[str, Any]]()
        for key, value in first.items():
            section, dot, name = key.partition(".")
            if dot and section in _OURS:
                sections.setdefault(section, {})[name] = value
        if "dir" in first or "hydra.sweep.dir" in swept:
            raise ConfigError("The study gives each run its dir.", "Set one hydra.sweep.dir.")

        # Its metrics need no val/ in their names.
        metric = read_value(
            text, sections.get("compare", {}).pop("metric", "val/loss"), "compare.metric"
        )
        if metric.startswith("test/"):
            read_value(tuning_metric, metric, "compare.metric")
        mode = read_section(CompareKeys, sections, "compare").mode or direction(metric)
        self.compare, self.keys = (
            CompareKeys(metric, mode),
            read_section(StudyKeys, sections, "study"),
        )
        self._fail_fast = read_section(SweepKeys, sections, "sweep").fail_fast
        default = f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}_study"
        self.folder = absolute(str(first.get("hydra.sweep.dir", default)))
        self.seed = read_value(integer(0), first.get("seed", 0), "seed")
        self._train, name = train, getattr(train, "__name__", "train")
        self.subject = {"function": [name]}

        self._params = list({_identity(params): params for params in map(_free, given)}.values())
        start = read_value(positive, first.get("lr", 0.001), "lr")
        own = [{key: params[key] for key in swept} for params in self._params]
        labels = [_label(params, bare=True) or name for params in own]
        if len(set(labels)) < len(labels):
            labels = [_label(params, bare=False) for params in own]
        self.contenders = [
            Contender(label, keys, start, _identity(params))
            for label, keys, params in zip(labels, own, self._params, strict=True)
        ]

    def claim(self) -> None:
        self.enter_context(locked(self.folder))
        self._journal = Journal(self.folder)

    def earlier(self, folders: Sequence[Path]) -> Iterator[tuple[Trial, Ending]]:
        entries = {contender.identity: entry for entry, contender in enumerate(self.contenders)}
        for path in (path for folder in folders for path in sorted(folder.rglob(JOURNAL))):
            for run in Journal(path.parent).runs.values():
                params = run["params"]
                entry = entries.get(_identity(_free(params)))
                if entry is not None and run["status"] != "failed":
                    yield Trial(entry, params["lr"], params["seed"]), _ending(run)

    def train(self, trials: Sequence[Trial]) -> Iterator[tuple[Trial, Ending]]:
        for trial in trials:
            params = {**self._params[trial.entry], "lr": trial.rate, "seed": trial.seed}
            run = self._journal.run(self._train, params, self.compare.metric)
            yield trial, _ending(run)
            if run["status"] == "failed" and self._fail_fast:
                raise Abandoned


def _ending(run: dict[str, Any]) -> Ending:
    return Ending(run["status"], run["metrics"], run["folder"], run["error"])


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

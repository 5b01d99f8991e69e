"""A study's runs as calls of a user's function, one at a time."""

import reprlib
import traceback
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.analysis.observations import Observation
from runner.base import console
from runner.base.code_fingerprint import Fingerprint
from runner.base.errors import ConfigError, RunnerError, refusing_exit
from runner.base.secrets import reveal
from runner.config.overrides import names_launcher
from runner.importers.column_names import matching_names
from runner.study.backends.base import TrainFunction, refuse_command_keys
from runner.study.backends.function_fingerprint import fingerprint_function
from runner.study.backends.user_trainer import ExternalBackend
from runner.study.space import free_space
from runner.study.store import LoggedRun


class FunctionBackend(ExternalBackend):
    @staticmethod
    def accepts(words: Sequence[str], train: TrainFunction | None) -> bool:
        return train is not None

    def __init__(self, words: Sequence[str], train: TrainFunction | None = None) -> None:
        super().__init__(words, train)
        if not callable(train):
            raise ConfigError(f"train={train!r} cannot be called.", "Pass the function itself.")
        if launcher := [word for word in words if names_launcher(word)]:
            raise ConfigError(
                f"{launcher[0]} has no effect: a function is called in this process.",
                "Leave it out. To use a cluster, study a command that calls the function.",
            )
        self.space = free_space(words)
        refuse_command_keys(self.space.keys)
        if (self.space.sweep.workers or 1) > 1:
            console.warn("sweep.workers has no effect: a function is called one run at a time.")
        self._train, self.function = train, getattr(train, "__name__", "train")
        self._fingerprint = fingerprint_function(train)
        self._shown_a_failure = False

    @property
    def workers(self) -> int:
        return 1

    def train(self, runs: Sequence[LoggedRun]) -> Generator[Observation]:
        self._move_displaced_aside()
        return (self.train_again(run, self._make_folder(run)) for run in runs if not run.finished)

    def fingerprint(self) -> Fingerprint:
        return self._fingerprint

    def train_again(self, run: LoggedRun, folder: Path) -> Observation:
        params = reveal(self._params(run, self._make_folder(run, folder)))
        try:
            with refusing_exit():
                returned = self._train(params)
            return self._scored(run, self._metrics(returned))
        except Exception as error:
            cause = traceback.format_exception_only(error)[0].strip()
            # One traceback is enough to find the cause.
            if self._shown_a_failure:
                console.warn(f"Run {run.number} failed: {cause}")
            else:
                console.report(error)
            self._shown_a_failure = True
            return self._failed(run, cause)

    def _metrics(self, returned: Any) -> dict[str, float]:
        """Of a dict, the values that are numbers. A bare number is the metric."""
        metric, metrics = self.space.compare.metric, {}
        given = returned if isinstance(returned, Mapping) else {metric: returned}
        for name, value in given.items():
            with suppress(TypeError, ValueError, RuntimeError):
                metrics[str(name)] = float(value)
        wanted = [self._metric_on_test(), (metric, metric)]
        found = {key: matching_names(name, metrics) for key, name in wanted}
        metrics |= {key: metrics[names[0]] for key, names in found.items() if len(names) == 1}
        if metric not in metrics:
            raise RunnerError(
                f"train returned {reprlib.repr(returned)}, with no number for {metric}.",
                "Return a number, or a dict of metrics that has compare.metric.",
            )
        return metrics

"""A study's runs as calls of a user's function, one at a time."""

import reprlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from runner.analysis.answer import Trial
from runner.base import console
from runner.base.errors import ConfigError, RunnerError, refusing_exit
from runner.importers.column_names import matching_names
from runner.study.backends.base import Ending, refuse_timeout
from runner.study.backends.external import FreeKeys
from runner.study.journal import Line


class FunctionTrainer(FreeKeys):
    def __init__(self, overrides: Sequence[str], train: Callable[[dict[str, Any]], Any]) -> None:
        if not callable(train):
            raise ConfigError(f"train={train!r} cannot be called.", "Pass the function itself.")
        super().__init__(overrides)
        refuse_timeout(self.keys)
        if (self._sweep.workers or 1) > 1:
            console.warn("sweep.workers has no effect: a function is called one run at a time.")
        self._train, self.function = train, getattr(train, "__name__", "train")
        self._shown_a_failure = False

    def train(self, trials: Sequence[Trial]) -> Iterator[tuple[Trial, Ending]]:
        for trial in trials:
            if not (line := self._begin(trial)).finished:
                self._call(line)
                self._journal.write(line)
            yield from self._told(trial, line)

    def _call(self, line: Line) -> None:
        try:
            with refusing_exit():
                returned = self._train(self._given(line))
            line.score(self._metrics(returned), self.compare.metric)
        except Exception as error:
            line.fail(traceback.format_exception_only(error)[0].strip())
            # One traceback is enough to find the cause.
            if self._shown_a_failure:
                console.warn(f"Run {line.folder} failed: {line.error}")
            else:
                console.report(error)
            self._shown_a_failure = True

    def _metrics(self, returned: Any) -> dict[str, float]:
        """Of a dict, the values that are numbers. A bare number is the metric."""
        metrics = {}
        given = returned if isinstance(returned, Mapping) else {self.compare.metric: returned}
        for name, value in given.items():
            with suppress(TypeError, ValueError, RuntimeError):
                metrics[str(name)] = float(value)
        found = {key: matching_names(name, metrics) for key, name in self._judged().items()}
        metrics |= {key: metrics[names[0]] for key, names in found.items() if len(names) == 1}
        if self.compare.metric not in metrics:
            raise RunnerError(
                f"train returned {reprlib.repr(returned)}, with no number for "
                f"{self.compare.metric}.",
                "Return a number, or a dict of metrics that has compare.metric.",
            )
        return metrics

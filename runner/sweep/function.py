"""A user's function in place of our loop: its runs, one at a time, and a journal of them."""

import json
import math
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.base import console
from runner.base.errors import RunnerError, refusing_exit
from runner.base.files import strict, writing_to

JOURNAL = "runs.jsonl"

Train = Callable[[dict[str, Any]], Any]


class Journal:
    """A line for each run as it ends: its `folder`, `params`, `status`, `metrics` and `error`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # By their params. A run that was tried again has its last line.
        self.runs: dict[str, dict[str, Any]] = {}
        with suppress(FileNotFoundError), (folder / JOURNAL).open("rb") as file:
            for line in file:
                # A kill may have torn one.
                with suppress(ValueError, KeyError, TypeError):
                    run = json.loads(line)
                    self.runs[_key(run["params"])] = run
        self._shown_a_failure = False

    def run(self, train: Train, params: dict[str, Any], metric: str) -> dict[str, Any]:
        """Call `train`, unless it has finished with these params. A bare number is `metric`."""
        earlier = self.runs.get(_key(params))
        if earlier and earlier["status"] != "failed":
            return earlier
        name = earlier["folder"] if earlier else str(len(self.runs))
        run: dict[str, Any] = {"folder": name, "params": params, "metrics": {}, "error": None}
        with writing_to(self._folder):
            (self._folder / name).mkdir(exist_ok=True)
        try:
            with refusing_exit():
                returned = train({**params, "dir": str(self._folder / name)})
            run["metrics"] = _metrics(returned, metric)
            run["status"] = (
                "completed" if math.isfinite(run["metrics"].get(metric, 0)) else "diverged"
            )
        except Exception as error:
            run.update(status="failed", error=traceback.format_exception_only(error)[0].strip())
            # One traceback is enough to find the cause.
            if self._shown_a_failure:
                console.warn(f"Run {name} failed: {run['error']}")
            else:
                console.report(error)
            self._shown_a_failure = True
        run["metrics"] = strict(run["metrics"])
        self.runs[_key(params)] = run
        with writing_to(self._folder), (self._folder / JOURNAL).open("a") as file:
            # The line break comes first, to end a torn line.
            file.write("\n" * bool(file.tell()) + json.dumps(run))
        return run


def _key(params: Mapping[str, Any]) -> str:
    return json.dumps(strict(dict(params)), sort_keys=True)


def _metrics(returned: Any, metric: str) -> dict[str, float]:
    """Of a dict, the values that are numbers."""
    metrics = {}
    for name, value in returned.items() if isinstance(returned, Mapping) else [(metric, returned)]:
        with suppress(TypeError, ValueError, RuntimeError):
            metrics[str(name)] = float(value)
    if not metrics:
        raise RunnerError(f"train returned {returned!r}.", "Return a number, or a dict of metrics.")
    return metrics

"""runs.jsonl: the runs of a user's function or command."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.base.files import json_safe, known_fields, writing_to

JOURNAL = "runs.jsonl"


@dataclass
class Line:
    # From the study's folder.
    folder: str
    params: dict[str, Any]
    status: str = "running"
    metrics: dict[str, Any] = field(default_factory=dict)
    error: str | None = None

    @property
    def finished(self) -> bool:
        return self.status in ("completed", "diverged")

    def score(self, metrics: Mapping[str, float], metric: str) -> None:
        self.status = "completed" if math.isfinite(metrics.get(metric, 0)) else "diverged"
        self.metrics = json_safe(dict(metrics))

    def fail(self, error: str) -> None:
        self.status, self.error = "failed", error


class Journal:
    """A run has a line when it starts, so that its folder stays its own, and one when it ends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # The last of each run, by its params.
        self.lines: dict[str, Line] = {}
        with suppress(FileNotFoundError), (folder / JOURNAL).open("rb") as file:
            for text in file:
                # A kill may have torn one.
                with suppress(ValueError, KeyError, TypeError):
                    line = Line(**known_fields(Line, json.loads(text)))
                    self.lines[_key(line.params)] = line

    def begin(self, params: dict[str, Any]) -> Line:
        """The run with these params, if it has finished. Otherwise it starts, or starts again."""
        earlier = self.lines.get(_key(params))
        if earlier and earlier.finished:
            return earlier
        line = Line(earlier.folder if earlier else str(len(self.lines)), params)
        with writing_to(self._folder):
            (self._folder / line.folder).mkdir(exist_ok=True)
        self.write(line)
        return line

    def write(self, line: Line) -> None:
        self.lines[_key(line.params)] = line
        with writing_to(self._folder), (self._folder / JOURNAL).open("a") as file:
            # The line break comes first, to end a torn line.
            file.write("\n" * bool(file.tell()) + json.dumps(vars(line)))


def _key(params: Mapping[str, Any]) -> str:
    return json.dumps(json_safe(dict(params)), sort_keys=True)

"""What another trainer left of one run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.config.experiment import flatten
from runner.tabular.parse_numbers import is_missing


@dataclass
class Trail:
    path: Path
    # Which trainer's. Runs of one kind name their keys, and count their steps, alike.
    kind: str
    config: dict[str, Any] = field(default_factory=dict)
    # The last value of each, and the step or epoch at which it was logged.
    metrics: dict[str, Any] = field(default_factory=dict)
    steps: dict[str, float] = field(default_factory=dict)
    # `failed`, or how far it is from its planned end, if the log says so.
    ending: str | None = None
    # Whether it is from a checkpoint that is not the run's last word.
    stale: bool = False
    # When its newest file was written.
    written: float = 0.0

    def configure(self, values: Mapping[str, Any]) -> None:
        self.config.update((str(key), value) for key, value in flatten(values))

    def log(self, row: Mapping[str, Any], step: float) -> None:
        for name, value in row.items():
            if isinstance(value, int | float | str) and not is_missing(value):
                self.metrics[name], self.steps[name] = value, step

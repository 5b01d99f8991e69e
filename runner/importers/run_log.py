"""One run of another trainer, as its log or its row in a table describes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.config.same_experiment import flatten
from runner.importers.column_names import is_logged_in_training
from runner.tabular.parse_numbers import is_missing

# A score from before this share of a run's steps is not its final one.
FULL_LENGTH = 0.99


@dataclass
class RunLog:
    path: Path
    # Such as `Lightning`. Runs of one trainer name their keys and count their steps alike.
    trainer: str
    config: dict[str, Any] = field(default_factory=dict)
    # Each metric's last value, and the step or epoch at which that was logged.
    metrics: dict[str, Any] = field(default_factory=dict)
    steps: dict[str, float] = field(default_factory=dict)
    # `failed`, `diverged` or why the run is unfinished, if the log says so.
    ending: str | None = None
    # True if the log is a checkpoint's copy, so that the run may have logged more afterwards.
    partial: bool = False
    # Logs with the same id are parts of one resumed run.
    run_id: str | None = None
    # The subfolders that may hold other runs.
    subfolders: list[Path] = field(default_factory=list)
    # When its newest file was written.
    written: float = 0.0
    # The highest step that training logged, and what that was when each metric was last logged.
    # `steps` would not do: a log may count epochs for one metric and batches for another.
    last_step: float = 0
    trained_for: dict[str, float] = field(default_factory=dict)

    def add_config(self, values: Mapping[str, Any]) -> None:
        self.config.update((str(key), value) for key, value in flatten(values))

    def add_metrics(self, row: Mapping[str, Any], step: float) -> None:
        row = {
            k: v for k, v in row.items() if isinstance(v, int | float | str) and not is_missing(v)
        }
        if any(map(is_logged_in_training, row)):
            self.last_step = max(self.last_step, step)
        for name, value in row.items():
            self.metrics[name], self.steps[name] = value, step
            self.trained_for[name] = self.last_step

    def scored_at(self, metric: str) -> tuple[float, float] | None:
        """If training went on after the metric was last logged: that step, and the last."""
        step = self.trained_for.get(metric, self.last_step)
        return (step, self.last_step) if step < FULL_LENGTH * self.last_step else None

    def extend(self, resumed: "RunLog") -> None:
        self.config |= resumed.config
        self.metrics |= resumed.metrics
        self.steps |= resumed.steps
        self.trained_for |= resumed.trained_for
        self.last_step = max(self.last_step, resumed.last_step)
        self.ending, self.written = resumed.ending, resumed.written

"""The best evaluation so far, for `trainer.early_stopping` and `trainer.select=best`."""

import math
from collections.abc import Callable, Collection
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from runner.base.errors import ConfigError
from runner.base.metrics import direction
from runner.config.sections import TrainerKeys
from runner.store.history import Row
from runner.training.devices import map_tensors


@dataclass
class BestEvaluation:
    """Its fields go into a checkpoint under these names."""

    # The best so far, with the sign that makes lower better.
    lowest: float = math.inf
    # The evaluations since then.
    waited: int = 0
    # Under `select=best`, the run's metrics and weights at that evaluation.
    row: Row = field(default_factory=dict)
    weights: dict[str, Any] | None = None

    def see(self, keys: TrainerKeys, row: Row, weights: Callable[[], dict[str, Any]]) -> None:
        require_monitor_among(keys, row)
        sign = 1 if (keys.monitor_mode or direction(keys.monitor)) == "min" else -1
        self.waited += 1
        if sign * row[keys.monitor] < self.lowest:
            self.lowest, self.waited = sign * row[keys.monitor], 0
            if keys.select == "best":
                self.row = dict(row)
                self.weights = deepcopy(map_tensors(lambda tensor: tensor.to("cpu"), weights()))

    def out_of_patience(self, keys: TrainerKeys) -> bool:
        return self.waited >= (keys.early_stopping or math.inf)


def require_monitor_among(keys: TrainerKeys, names: Collection[str]) -> None:
    if keys.watches and keys.monitor not in names:
        raise ConfigError(
            f"trainer.monitor={keys.monitor} is not a metric of this run.",
            f"Add it to metrics, or use: {', '.join(name for name in names if '/' in name)}.",
        )

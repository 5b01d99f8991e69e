"""`scheduler=plateau`: cut the rate when a metric stops improving."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from typing import Annotated, Literal

from annotated_types import Lt

from runner.base.metrics import direction, unknown_direction
from runner.schedules.curve_base import ScheduleParams, Shape
from runner.schema.keys import Natural, NonNegative, Positive, Text


class Plateau(Shape):
    """P·factor^(the cuts so far), stopping at m. The keys mean what they do in torch."""

    announced = True

    def __init__(
        self,
        params: ScheduleParams,
        monitor: Text = "val/loss",
        mode: Literal["min", "max"] | None = None,
        factor: Annotated[Positive, Lt(1)] = 0.1,
        patience: Natural = 10,
        threshold: NonNegative = 1e-4,
        threshold_mode: Literal["rel", "abs"] = "rel",
        cooldown: Natural = 0,
    ) -> None:
        if not (better := mode or direction(monitor)):
            raise unknown_direction("scheduler.monitor", monitor, "scheduler.mode")
        self.monitors, self.patience = (monitor,), patience
        self._params, self._factor, self._cooldown = params, factor, cooldown
        self._sign = 1 if better == "min" else -1
        self._threshold, self._relative = threshold, threshold_mode == "rel"
        self._best: float | None = None
        self._bad_evaluations = self._cooldown_left = 0
        self._cuts: list[int] = []

    def __call__(self, t: int) -> float:
        cuts = bisect_right(self._cuts, t)
        return max(self._params.floor, self._params.peak * self._factor**cuts)

    def observe(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._improves(value := metrics[self.monitors[0]]):
            self._best, self._bad_evaluations = value, 0
        elif self._params.warmup < step < self._params.length:
            self._bad_evaluations += 1
        if self._cooldown_left:
            self._cooldown_left -= 1
            self._bad_evaluations = 0
        if self._bad_evaluations > self.patience:
            self._cuts.append(step)
            self._cooldown_left, self._bad_evaluations = self._cooldown, 0

    def _improves(self, value: float) -> bool:
        if (best := self._best) is None:
            return math.isfinite(value)
        # Of |best|: torch's best·(1 − threshold) counts a flat negative metric as improving.
        margin = self._threshold * abs(best) if self._relative else self._threshold
        return self._sign * value < self._sign * best - margin

"""`scheduler=sequence`: schedules one after another."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any

from pydantic import PlainValidator

from runner.base.errors import ConfigError
from runner.schedules.curve_base import LengthError, ScheduleParams, Shape
from runner.schedules.schedule import Schedule
from runner.schedules.units import Duration, Rate
from runner.schema.keys import Invalid


@dataclass(frozen=True)
class Phase:
    # None for a last phase that takes what is left.
    length: Duration | None
    peak: Rate
    # `SchedulerConfig.bind` of the phase's schedule.
    bind: Callable[..., Schedule]
    # Every key of the phase's schedule, and the text that it was given as.
    keys: Mapping[str, Any]
    text: str

    def __str__(self) -> str:
        return self.text


def _listed(value: Any) -> list[Any]:
    if not (isinstance(value, list) and value and all(isinstance(v, dict) for v in value)):
        raise Invalid(
            "is not a list of phases", "Write [{name:constant,length:80%},{name:linear,warmup:0}]."
        )
    return value


class Phases(Shape):
    """Each phase is a whole schedule of its own length. After the last, the rate holds."""

    def __init__(
        self, params: ScheduleParams, phases: Annotated[Sequence[Phase], PlainValidator(_listed)]
    ) -> None:
        self.starts: list[int] = []
        self.schedules: list[Schedule] = []
        sizes = {"step": 1, "epoch": params.steps_per_epoch, "share": params.length}
        shares = sum(p.length.amount for p in phases if p.length and p.length.unit == "share")
        if shares > 1:
            raise ConfigError("scheduler.phases add up to more than 100%.", "Shorten one.")
        exact, start = Fraction(), 0
        for index, phase in enumerate(phases):
            # Round the boundaries, not the lengths: two halves of 5 updates must fit in 5.
            exact += phase.length.amount * sizes[phase.length.unit] if phase.length else 0
            stop = math.ceil(exact) if phase.length else params.length
            if stop > params.length or stop <= start:
                raise LengthError(
                    f"scheduler.phases.{index} would run from update {start + 1:,} to {stop:,}, "
                    f"in a schedule of {params.length:,}.",
                    "Change the phases' lengths, or the run's.",
                )
            peak = phase.peak.value(params.peak)
            schedule = phase.bind(peak, stop - start, params.steps_per_epoch, offset=start)
            params.warnings += schedule.params.warnings
            self.starts.append(start)
            self.schedules.append(schedule)
            start = stop
        self.monitors = tuple({name for s in self.schedules for name in s.shape.monitors})

    def __call__(self, t: int) -> float:
        schedule, start = self._phase(t)
        return schedule(t - start)

    def momentum(self, t: int) -> float | None:
        schedule, start = self._phase(t)
        return schedule.momentum(t - start)

    def observe(self, step: int, metrics: Mapping[str, float]) -> None:
        schedule, start = self._phase(step - 1)
        schedule.observe(step - start, metrics)

    def _phase(self, t: int) -> tuple[Schedule, int]:
        index = bisect_right(self.starts, t) - 1
        return self.schedules[index], self.starts[index]

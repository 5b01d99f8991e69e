"""The `scheduler` section, and the schedule that it describes."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from runner import schedules
from runner.config import targets
from runner.config.parts import Part, read_part
from runner.keys import keys_of, read_keys
from runner.schedules.schedule import Schedule, Shape, SharedKeys, user_shape
from runner.schedules.span import LengthError
from runner.schedules.units import Duration
from runner.timeline import Timeline


@dataclass(frozen=True)
class Scheduling:
    part: Part
    shared: SharedKeys

    @property
    def keys(self) -> dict[str, Any]:
        return {**vars(self.shared), **self.part.keys}

    @property
    def has_own_rates(self) -> bool:
        return self.part.built_in is schedules.piecewise

    def bind(self, lr: float, scale: float, timeline: Timeline) -> Schedule:
        return Schedule(
            self._shape(),
            self.shared,
            peak=max(piece.rate for piece in self.part.keys["spec"]) if self.has_own_rates else lr,
            total_steps=timeline.total_steps,
            steps_per_epoch=timeline.steps_per_epoch,
            scale=scale,
        )

    def check_without_data(self, lr: float, max_steps: int | None) -> None:
        """Find the mistakes that do not depend on how many examples there are."""
        # A user's curve may import torch; any shape serves to check the shared keys.
        scheduling = self
        if not self.part.built_in:
            scheduling = replace(self, part=Part(self.part.path, "", {}, schedules.linear))
        timeline = Timeline(examples=1, examples_per_update=1, max_epochs=10**15, max_steps=None)
        with suppress(LengthError):
            scheduling.bind(lr, 1, timeline)
        durations = [value for value in self.keys.values() if isinstance(value, Duration)]
        if max_steps and not self.has_own_rates and all(d.unit != "epoch" for d in durations):
            scheduling.bind(lr, 1, replace(timeline, max_steps=max_steps))

    def _shape(self) -> Shape:
        if self.part.built_in:
            return partial(self.part.built_in, **self.part.keys)
        return user_shape(targets.function(self.part, arguments=1), self.part.target)


def read_scheduling(path: str, values: Any) -> Scheduling:
    names = keys_of(SharedKeys)
    part = read_part(path, values, shared=names)
    given = {name: values[name] for name in names if name in values}
    return Scheduling(part, SharedKeys(**read_keys(SharedKeys, given, f"{path}.")))

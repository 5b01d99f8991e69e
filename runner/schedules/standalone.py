"""`runner.schedules.build`: a schedule for use in your own training loop."""

import warnings
from collections.abc import Callable
from typing import Any

from runner.base.errors import ConfigError
from runner.schedules.config import counts_epochs, read_scheduler
from runner.schedules.schedule import Schedule
from runner.schema.builtin_options import option_values
from runner.schema.keys import Count, NonNegative, read_value


def build(
    name: str,
    /,
    *,
    total_steps: int,
    peak: float | None = None,
    steps_per_epoch: int | None = None,
    **keys: Any,
) -> Callable[[int], float]:
    """The rate of `scheduler=name` as a function of t, the number of updates already made.

    Without a `peak` it peaks at 1 or, under `runner.optim.Scheduler`, at the optimizer's rate.
    """
    return Built(name, total_steps, peak, steps_per_epoch, keys)


class Built:
    # LambdaLR puts a callable's `__dict__` into its state_dict, so that stays empty.
    __slots__ = ("__dict__", "_given", "_schedule")

    def __init__(
        self, name: str, total: int, peak: float | None, per_epoch: int | None, keys: dict[str, Any]
    ) -> None:
        self._given = name, total, peak, per_epoch, keys
        self._schedule = _schedule_of(name, total, 1 if peak is None else peak, per_epoch, keys)

    def __call__(self, t: int) -> float:
        if t < 0:
            raise ValueError(f"t is {t}, but it counts the updates already made, from 0.")
        return self._schedule(t)

    def __reduce__(self) -> tuple[Any, ...]:
        return Built, self._given

    def under(self, lr: float) -> Schedule:
        """The schedule under an optimizer with this rate, for `runner.optim.Scheduler`."""
        name, total, peak, per_epoch, keys = self._given
        return _schedule_of(name, total, lr, per_epoch, keys) if peak is None else self._schedule


def _schedule_of(
    name: str, total_steps: int, peak: float, steps_per_epoch: int | None, keys: dict[str, Any]
) -> Schedule:
    scheduler = read_scheduler("scheduler", option_values("scheduler", name, "name") | keys)
    if scheduler.kind == "adafactor":
        raise ConfigError(
            "adafactor has no curve.", "Adafactor's relative step needs no scheduler."
        )
    total = read_value(Count, total_steps, "total_steps")
    peak = read_value(NonNegative, peak, "peak")
    if steps_per_epoch is None and counts_epochs(scheduler.keys):
        raise ConfigError(f"These {name} settings count epochs.", "Pass steps_per_epoch.")
    per_epoch = total if steps_per_epoch is None else steps_per_epoch
    schedule = scheduler.bind(peak, total, read_value(Count, per_epoch, "steps_per_epoch"))
    for warning in schedule.params.warnings:
        warnings.warn(warning, stacklevel=4)
    return schedule

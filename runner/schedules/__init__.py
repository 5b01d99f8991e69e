"""Learning-rate schedules: pure maths. Only `torch` imports torch, when it is used.

But for `build`, these names are the `_target_`s in stored configs, so they never change.
"""

from collections.abc import Callable
from typing import Any

from runner.schedules.borrowed import Adafactor as adafactor
from runner.schedules.borrowed import Torch as torch
from runner.schedules.curves import Multistep as multistep
from runner.schedules.curves import OneCycle as one_cycle
from runner.schedules.curves import (
    constant,
    cosine,
    cosine_with_restarts,
    exponential,
    inverse_sqrt,
    linear,
    polynomial,
    wsd,
)
from runner.schedules.phases import Phases as sequence
from runner.schedules.pieces import Piecewise as piecewise
from runner.schedules.reduce_on_plateau import Plateau as plateau

__all__ = [
    "adafactor",
    "build",
    "constant",
    "cosine",
    "cosine_with_restarts",
    "exponential",
    "inverse_sqrt",
    "linear",
    "multistep",
    "one_cycle",
    "piecewise",
    "plateau",
    "polynomial",
    "sequence",
    "torch",
    "wsd",
]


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
    from runner.config.scheduling import build_schedule

    schedule = build_schedule(name, total_steps, 1 if peak is None else peak, steps_per_epoch, keys)

    # A true function: LambdaLR would put any other callable's attributes into its state_dict.
    def rate(t: int) -> float:
        if t < 0:
            raise ValueError(f"t is {t}, but it counts the updates already made, from 0.")
        return schedule(t)

    def schedule_for(lr: float) -> Any:
        """Scheduler also needs the peak, the momentum and plateau's memory."""
        if peak is None:
            return build_schedule(name, total_steps, lr, steps_per_epoch, keys)
        return schedule

    vars(rate)["_schedule_for"] = schedule_for
    return rate

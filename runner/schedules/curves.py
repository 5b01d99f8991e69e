"""The built-in schedules without state. Each returns the rate after warmup as a function of t.

P is the peak, m the floor (`min_lr`), W the warmup, T the length and p = (t − W) / (T − W).
"""

import math
from typing import Literal

from runner.base.errors import ConfigError
from runner.schedules.curve_base import Curve, RateAt, ScheduleParams, Shape
from runner.schedules.units import DurationKey, PositiveDurationKey, duration
from runner.schema.keys import BelowOne, Count, Flag, ListOf, Positive, UpToOne

# Each is a `_target_` in conf/scheduler/, as `runner.schedules.NAME`.
__all__ = ["constant", "cosine", "cosine_with_restarts", "exponential", "inverse_sqrt", "linear"]
__all__ += ["adafactor", "multistep", "one_cycle", "polynomial", "wsd"]

DECAYS: dict[str, Curve] = {
    "linear": lambda p: 1 - p,
    "cos": lambda p: (1 + math.cos(math.pi * p)) / 2,
    "1-sqrt": lambda p: 1 - math.sqrt(p),
}
Decay = Literal["linear", "cos", "1-sqrt"]

_LAST_FIFTH = duration("20%")
_HALF_AND_THREE_QUARTERS = (duration("50%"), duration("75%"))


def constant(params: ScheduleParams) -> RateAt:
    """P."""
    return lambda t: params.peak


def linear(params: ScheduleParams) -> RateAt:
    """m + (P − m)(1 − p)."""
    return params.along(DECAYS["linear"])


def cosine(params: ScheduleParams) -> RateAt:
    """m + (P − m)(1 + cos πp) / 2."""
    return params.along(DECAYS["cos"])


def polynomial(params: ScheduleParams, power: Positive = 2) -> RateAt:
    """m + (P − m)(1 − p)^power."""
    return params.along(lambda p: math.pow(1 - p, power))


def exponential(params: ScheduleParams) -> RateAt:
    """P·(m / P)^p."""
    if params.peak and not params.floor:
        raise ConfigError(
            "scheduler.min_lr=0 is never reached by an exponential decay.",
            "Give the rate to end at (scheduler.min_lr=1%).",
        )
    ratio = params.floor / params.peak if params.peak else 0.0
    return lambda t: params.peak * math.pow(ratio, params.progress(t))


def inverse_sqrt(params: ScheduleParams, timescale: PositiveDurationKey | None = None) -> RateAt:
    """P·√(s / (t − W + s)), stopping at m. s is `timescale`, or else W, or else 10,000."""
    s = params.steps(timescale) if timescale else params.warmup or 10_000
    return lambda t: max(params.floor, params.peak * math.sqrt(s / (t - params.warmup + s)))


def cosine_with_restarts(
    params: ScheduleParams, cycles: Count | None = None, peak_decay: UpToOne = 1
) -> RateAt:
    """A cosine of frac(cycles·p). Cycle k, from 0, starts at P·peak_decay^k."""
    updates = params.length - params.warmup
    number = cycles or math.ceil(math.sqrt(updates / params.steps_per_epoch))

    def rate_at(t: int) -> float:
        if t >= params.length:
            return params.floor
        # In integers, or rounding could put a restart one update late.
        cycle, part = divmod(number * (t - params.warmup), updates)
        top = max(params.floor, params.peak * peak_decay**cycle)
        return min(top, params.floor + (top - params.floor) * DECAYS["cos"](part / updates))

    return rate_at


def wsd(
    params: ScheduleParams, decay: DurationKey = _LAST_FIFTH, annealing_func: Decay = "1-sqrt"
) -> RateAt:
    """Warmup, stable, decay: P, then a fall to m over the last `decay`."""
    params.require_fits(decay=decay)
    updates, fall = params.steps(decay), DECAYS[annealing_func]
    start = params.length - updates

    def rate_at(t: int) -> float:
        if t >= params.length:
            return params.floor
        return params.peak if t < start else params.rescale(fall((t - start) / updates))

    return rate_at


class OneCycle(Shape):
    """Rise by f(1 − t/W)^warmup_exp, then m + (P − m)·f(p)^annealing_exp."""

    def __init__(
        self,
        params: ScheduleParams,
        warmup_func: Decay = "cos",
        annealing_func: Decay = "cos",
        warmup_exp: Positive = 1,
        annealing_exp: Positive = 1,
        cycle_momentum: Flag = False,
        base_momentum: BelowOne = 0.85,
        max_momentum: BelowOne = 0.95,
    ) -> None:
        self._params = params
        self._rise: Curve = lambda x: math.pow(DECAYS[warmup_func](1 - x), warmup_exp)
        self._fall: Curve = lambda p: math.pow(DECAYS[annealing_func](p), annealing_exp)
        self._momenta = (max_momentum, base_momentum) if cycle_momentum else None

    def __call__(self, t: int) -> float:
        return self._params.rescale(self._fall(self._params.progress(t)))

    def rise(self, share: float) -> float:
        return self._rise(share)

    def momentum(self, t: int) -> float | None:
        """From max_momentum down to base_momentum at the peak, and back."""
        if not self._momenta:
            return None
        params, (high, low) = self._params, self._momenta
        warmup = params.warmup
        height = self._rise(t / warmup) if t < warmup else self._fall(params.progress(t))
        return high + (low - high) * height


class Multistep(Shape):
    """P·gamma^(the number of milestones ≤ t), stopping at m."""

    staircase = True

    def __init__(
        self,
        params: ScheduleParams,
        milestones: ListOf[DurationKey] = _HALF_AND_THREE_QUARTERS,
        gamma: UpToOne = 0.1,
    ) -> None:
        self._params, self._gamma = params, gamma
        self._milestones = [params.steps(milestone) for milestone in milestones]
        for given, steps in zip(milestones, self._milestones, strict=True):
            if steps > params.length or steps >= params.run_length:
                params.warnings.append(
                    f"scheduler.milestones holds {given}, which has no effect: "
                    f"the schedule ends after update {min(params.length, params.run_length):,}."
                )

    def __call__(self, t: int) -> float:
        cuts = sum(milestone <= t for milestone in self._milestones)
        return max(self._params.floor, self._params.peak * self._gamma**cuts)


class Adafactor(Shape):
    """No curve: the optimizer's relative step sets the rate."""

    left_to_optimizer = True

    def __init__(self, params: ScheduleParams) -> None:
        super().__init__(lambda t: math.nan)


adafactor, multistep, one_cycle = Adafactor, Multistep, OneCycle

"""A schedule: a curve, plus the warmup, floor, length and interval that every curve shares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from runner.base.errors import ConfigError
from runner.schedules.curve_base import Curve, RateAt, ScheduleParams, Shape
from runner.schedules.units import DurationKey, PositiveDurationKey, RateKey, duration, rate

MakeShape = Callable[[ScheduleParams], RateAt]

_NO_STEPS, _WHOLE_RUN, _ZERO = duration(0), duration("100%"), rate(0)


@dataclass(frozen=True)
class SharedKeys:
    warmup: DurationKey = _NO_STEPS
    start_lr: RateKey = _ZERO
    min_lr: RateKey = _ZERO
    length: PositiveDurationKey = _WHOLE_RUN
    interval: Literal["step", "epoch"] = "step"


class Schedule:
    """The rate as a function of t = step − 1. It knows nothing of batches or processes."""

    def __init__(
        self,
        make_shape: MakeShape,
        keys: SharedKeys,
        peak: float,
        total_steps: int,
        steps_per_epoch: int,
        scale: float = 1.0,
        offset: int = 0,
    ) -> None:
        """`offset` is the number of updates before this schedule's first."""
        for name, given in (("start_lr", keys.start_lr), ("min_lr", keys.min_lr)):
            if given.value(peak) > peak:
                raise ConfigError(
                    f"scheduler.{name}={given} is above the peak rate, {peak:g}.",
                    f"Lower it, or give it as a share of the peak (scheduler.{name}=1%).",
                )
        self.params = ScheduleParams(
            peak=peak,
            floor=keys.min_lr.value(peak),
            warmup_as_given=keys.warmup,
            length=keys.length.steps(total_steps, steps_per_epoch),
            run_length=total_steps,
            steps_per_epoch=steps_per_epoch,
            by_epoch=keys.interval == "epoch",
        )
        self.params.require_fits()
        shape = make_shape(self.params)
        self.shape = shape if isinstance(shape, Shape) else Shape(shape)
        self._start, self._scale, self._offset = keys.start_lr.value(peak), scale, offset
        self.peak = peak * scale
        # The number of updates that the run makes.
        self.end = self.shape.end or total_steps

    def __call__(self, t: int) -> float:
        params = self.params
        if t >= params.warmup:
            return self._scale * self.shape(self._clamped_step(t))
        # start + (r − start)·t/W, where r is the peak, or a staircase's own rate at t.
        goal = self.shape(t) if self.shape.staircase else params.peak
        risen = self.shape.rise(t / params.warmup)
        return self._scale * (self._start + (goal - self._start) * risen)

    def momentum(self, t: int) -> float | None:
        """None leaves the optimizer's own."""
        return self.shape.momentum(t if t < self.params.warmup else self._clamped_step(t))

    def _clamped_step(self, t: int) -> int:
        params = self.params
        if t >= params.length:
            return params.length
        if params.by_epoch:
            return max(params.warmup, t - (t + self._offset) % params.steps_per_epoch)
        return t

    def announces(self, t: int) -> bool:
        """Whether the rate changes at t in a way that is worth a line in the terminal."""
        return self.shape.announced and t > self.params.warmup and self(t) != self(t - 1)

    def observe(self, step: int, metrics: Mapping[str, float]) -> None:
        """Take in the evaluation that followed update `step`. A cut applies from the next one."""
        self.shape.observe(step, metrics)


def user_shape(curve: Curve, target: str) -> MakeShape:
    """The shape of a user's function from p in [0, 1] to a factor in [0, 1]."""

    def checked(progress: float) -> float:
        result = curve(progress)
        try:
            # A formula that is exact on paper may miss its ends by a rounding error.
            if -1e-9 <= (factor := float(result)) <= 1 + 1e-9:
                return min(1.0, max(0.0, factor))
        except (TypeError, ValueError):
            pass
        raise ConfigError(
            f"scheduler._target_={target} gave {result!r} at progress {progress:g}.",
            "A curve returns a factor from 0 to 1; optimizer.lr sets the peak.",
        )

    # Find a bad curve now rather than hours into the run.
    for index in range(101):
        checked(index / 100)
    return lambda params: params.along(checked)

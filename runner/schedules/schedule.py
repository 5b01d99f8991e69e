"""A schedule: a shape, with the five keys that every shape shares around it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from runner.errors import ConfigError
from runner.keys import choice
from runner.schedules.curves import Multistep, OneCycle
from runner.schedules.pieces import Piecewise
from runner.schedules.reduce_on_plateau import Plateau
from runner.schedules.span import Curve, RateAt, Span
from runner.schedules.units import DurationKey, PositiveDurationKey, RateKey, duration, rate

Shape = Callable[[Span], RateAt]

_NO_STEPS, _WHOLE_RUN, _ZERO = duration(0), duration("100%"), rate(0)


@dataclass(frozen=True)
class SharedKeys:
    warmup: DurationKey = _NO_STEPS
    start_lr: RateKey = _ZERO
    min_lr: RateKey = _ZERO
    length: PositiveDurationKey = _WHOLE_RUN
    interval: Annotated[str, choice("step", "epoch")] = "step"


class Schedule:
    """The rate as a function of t = step − 1. It knows nothing of batches or processes."""

    def __init__(
        self,
        shape: Shape,
        keys: SharedKeys,
        *,
        peak: float,
        total_steps: int,
        steps_per_epoch: int,
        scale: float = 1.0,
    ) -> None:
        for name, given in (("start_lr", keys.start_lr), ("min_lr", keys.min_lr)):
            if given.value(peak) > peak:
                raise ConfigError(
                    f"scheduler.{name}={given} is above the peak rate, {peak:g}.",
                    f"Lower it, or give it as a share of the peak (scheduler.{name}=1%).",
                )
        self.span = Span(
            peak=peak,
            floor=keys.min_lr.value(peak),
            warmup_as_given=keys.warmup,
            length=keys.length.steps(total_steps, steps_per_epoch),
            run_length=total_steps,
            steps_per_epoch=steps_per_epoch,
        )
        self.span.require_room()
        self._shape = shape(self.span)
        self._start, self._scale = keys.start_lr.value(peak), scale
        self._by_epoch = keys.interval == "epoch"
        self.peak = peak * scale
        self.plateau = self._shape if isinstance(self._shape, Plateau) else None
        # The number of updates that the run makes.
        self.end = self._shape.end if isinstance(self._shape, Piecewise) else total_steps

    def __call__(self, t: int) -> float:
        span = self.span
        if t < span.warmup:
            return self._scale * self._warming(t)
        if t >= span.length:
            t = span.length
        elif self._by_epoch:
            t = max(span.warmup, t - t % span.steps_per_epoch)
        return self._scale * self._shape(t)

    def _warming(self, t: int) -> float:
        """start + (r − start)·t/W, where r is the peak, or a staircase's own rate at t."""
        shape, share = self._shape, t / self.span.warmup
        goal = shape(t) if isinstance(shape, Multistep | Piecewise) else self.span.peak
        if isinstance(shape, OneCycle):
            share = shape.rise(share)
        return self._start + (goal - self._start) * share

    def announces(self, t: int) -> bool:
        """Whether the rate changes at t in a way that is worth a line in the terminal."""
        stairs = isinstance(self._shape, Piecewise | Plateau)
        return stairs and t > self.span.warmup and self(t) != self(t - 1)

    def observe(self, step: int, metrics: Mapping[str, float]) -> None:
        """Take in the evaluation that followed update `step`."""
        if self.plateau:
            self.require_monitor_among(list(metrics))
            self.plateau.observe(step, metrics[self.plateau.monitor])

    def require_monitor_among(self, names: list[str]) -> None:
        if self.plateau and self.plateau.monitor not in names:
            raise ConfigError(
                f"scheduler.monitor={self.plateau.monitor} is not a metric of this run.",
                f"Use one of: {', '.join(name for name in names if '/' in name)}.",
            )

    def state_dict(self) -> dict[str, Any]:
        return self.plateau.state_dict() if self.plateau else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.plateau and state:
            self.plateau.load_state_dict(state)


def user_shape(curve: Curve, target: str) -> Shape:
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
    return lambda span: span.along(checked)

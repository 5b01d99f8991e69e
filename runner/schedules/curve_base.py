"""The base class of a schedule's curve, and its parameters: peak, floor, warmup and length."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from runner.base.console import count
from runner.base.errors import ConfigError
from runner.schedules.units import Duration

# The rate at t, the number of updates already made.
RateAt = Callable[[int], float]
# A factor in [0, 1] at the progress p in [0, 1].
Curve = Callable[[float], float]


class LengthError(ConfigError):
    """A mistake that shows only once durations are counted in updates."""


class Shape:
    """The rate after warmup. Subclass it where a plain function of t is not enough."""

    # Warmup leads up to the shape's own rate at each t, rather than to the peak.
    staircase = False
    # Each change of rate gets a line in the terminal.
    announced = False
    # The optimizer chooses the rate, as Adafactor does.
    left_to_optimizer = False
    # The metrics that it watches.
    monitors: tuple[str, ...] = ()
    # The update after which it ends the run.
    end: int | None = None

    def __init__(self, rate_at: RateAt) -> None:
        self._rate_at = rate_at

    def __call__(self, t: int) -> float:
        return self._rate_at(t)

    def rise(self, share: float) -> float:
        """How far the rate has risen after this share of the warmup."""
        return share

    def momentum(self, t: int) -> float | None:
        return None

    def observe(self, step: int, metrics: Mapping[str, float]) -> None:
        """Take in the evaluation that followed update `step`."""


@dataclass
class ScheduleParams:
    peak: float
    floor: float
    warmup_as_given: Duration
    length: int
    run_length: int
    steps_per_epoch: int
    by_epoch: bool
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.warmup = self.steps(self.warmup_as_given)

    def steps(self, duration: Duration) -> int:
        return duration.steps(self.length, self.steps_per_epoch)

    def progress(self, t: int) -> float:
        """p = (t − W) / (T − W), or 1 if W = T."""
        return 1.0 if t >= self.length else (t - self.warmup) / (self.length - self.warmup)

    def rescale(self, factor: float) -> float:
        """m + (P − m)·factor, in a form that is exact at both ends."""
        return min(self.peak, self.peak * factor + self.floor * (1 - factor))

    def along(self, curve: Curve) -> RateAt:
        """Follow a curve of p from the end of the warmup to the end of the schedule."""
        return lambda t: self.rescale(curve(self.progress(t)))

    def require_fits(self, **others: Duration) -> None:
        """Refuse a warmup that, with the other phases, is longer than the schedule."""
        phases = {"warmup": self.warmup_as_given, **others}
        named = " plus ".join(f"scheduler.{key}={value}" for key, value in phases.items())
        shorten = f"Shorten {'one' if others else 'it'} (scheduler.warmup=5%)"
        if sum(p.amount for p in phases.values() if p.unit == "share") > 1:
            raise ConfigError(f"{named} is more than the whole schedule.", f"{shorten}.")
        needed = sum(map(self.steps, phases.values()))
        if needed > self.length:
            whole, longer = ("the run", "trainer.max_epochs (or trainer.max_steps, if set)")
            if self.length != self.run_length:
                whole = longer = "scheduler.length"
            raise LengthError(
                f"{named} is {count(needed, 'update')}, but {whole} has {self.length:,}.",
                f"{shorten} or raise {longer}.",
            )

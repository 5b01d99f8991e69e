"""How a run's examples fall into updates and epochs. A step is one update, counted from 1."""

from dataclasses import dataclass
from functools import cached_property

from runner.schedules.units import Duration


@dataclass(frozen=True)
class Timeline:
    examples: int
    examples_per_update: int
    max_epochs: int
    max_steps: int | None

    @cached_property
    def steps_per_epoch(self) -> int:
        return -(-self.examples // self.examples_per_update)

    @cached_property
    def total_steps(self) -> int:
        return self.max_steps or self.max_epochs * self.steps_per_epoch

    def steps(self, duration: Duration) -> int:
        return duration.steps(self.total_steps, self.steps_per_epoch)

    def between_evaluations(self, given: Duration | None) -> int:
        """By default an epoch, or a tenth of the run if that is shorter."""
        return self.steps(given) if given else min(self.steps_per_epoch, -(-self.total_steps // 10))

    def epoch(self, step: int) -> int:
        return (step - 1) // self.steps_per_epoch + 1

    def ends_epoch(self, step: int) -> bool:
        return step % self.steps_per_epoch == 0

    def window(self, step: int) -> slice:
        """The part of the epoch's order that an update takes. The last one takes what is left."""
        start = (step - 1) % self.steps_per_epoch * self.examples_per_update
        return slice(start, min(self.examples, start + self.examples_per_update))

    def examples_seen(self, steps: int) -> int:
        epochs, rest = divmod(steps, self.steps_per_epoch)
        return epochs * self.examples + rest * self.examples_per_update

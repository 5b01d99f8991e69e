"""A run's schedules: the main one, and one for each parameter group."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from runner.base.errors import ConfigError
from runner.schedules.schedule import Schedule

# The group of the parameters that no named group took.
MAIN = ""


class GroupRate(NamedTuple):
    # None where the optimizer chooses its own.
    lr: float | None
    momentum: float | None = None


# The rates of one update, by parameter group.
Rates = Mapping[str, GroupRate]


class Schedules:
    def __init__(self, main: Schedule, groups: Mapping[str, tuple[Schedule, float]]) -> None:
        """A group follows a schedule, perhaps the main one, times a ratio."""
        self.main = main
        self._groups = {MAIN: (main, 1.0), **groups}
        self.all = list({id(s): s for s, _ in self._groups.values()}.values())
        self.monitors = sorted({name for s in self.all for name in s.shape.monitors})
        # A schedule's state follows from the evaluations that it saw, so a checkpoint holds those.
        self.seen: list[tuple[int, dict[str, float]]] = []

    @property
    def depends_on_training(self) -> bool:
        return bool(self.monitors) or any(s.shape.left_to_optimizer for s in self.all)

    def at(self, t: int) -> Rates:
        return {
            name: GroupRate(None if s.shape.left_to_optimizer else s(t) * ratio, s.momentum(t))
            for name, (s, ratio) in self._groups.items()
        }

    def peaks(self) -> dict[str, float | None]:
        return {
            name: None if s.shape.left_to_optimizer else s.peak * ratio
            for name, (s, ratio) in self._groups.items()
        }

    def observe(self, step: int, metrics: Mapping[str, float]) -> None:
        self.require_monitors_among(metrics)
        self.seen.append((step, {name: float(metrics[name]) for name in self.monitors}))
        for schedule in self.all:
            schedule.observe(step, metrics)

    def replay(self, seen: Iterable[Any]) -> None:
        for step, metrics in seen if self.monitors else ():
            # A branch may watch another metric than its parent did.
            if all(name in metrics for name in self.monitors):
                self.observe(step, metrics)

    def require_monitors_among(self, names: Collection[str]) -> None:
        for monitor in self.monitors:
            if monitor not in names:
                raise ConfigError(
                    f"scheduler.monitor={monitor} is not a metric of this run.",
                    f"Use one of: {', '.join(name for name in names if '/' in name)}.",
                )

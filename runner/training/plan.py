"""Everything about a run that is settled before it trains."""

import json
import os
from dataclasses import dataclass, field

from runner import console
from runner.config import targets
from runner.config.job import Job
from runner.config.notices import notices
from runner.config.settings import Settings
from runner.data.splits import Data, make_splits
from runner.errors import ConfigError
from runner.records.mirror import Wandb, connection
from runner.schedules.schedule import Schedule
from runner.schedules.units import Duration
from runner.seeding import reseed
from runner.signals import Stop
from runner.tasks import LOGGED
from runner.timeline import Timeline
from runner.training.assembly import check_targets
from runner.training.devices import Placement, place


@dataclass
class Services:
    """What the runs of one command share."""

    wandb: Wandb = field(default_factory=connection)
    stop: Stop = field(default_factory=Stop)
    # The latest only: two data sets may not fit in memory.
    _data: tuple[str, Data] | None = None

    def data(self, settings: Settings) -> Data:
        fractions = settings.trainer.val_fraction, settings.trainer.test_fraction
        key = json.dumps([settings.data.target, settings.data.keys, fractions], default=str)
        if self._data is None or self._data[0] != key:
            self._data = None
            # Not from the run's seed: data that is generated must be the same for every run.
            reseed("data")
            returned = targets.bind(settings.data)()
            self._data = key, make_splits(returned, settings.data.target, *fractions)
        return self._data[1]


@dataclass(frozen=True)
class Plan:
    job: Job
    data: Data
    timeline: Timeline
    schedule: Schedule
    placement: Placement
    warnings: list[str]

    def describe(self) -> str:
        job, timeline, settings = self.job, self.timeline, self.job.settings
        splits = {"train": self.data.train, "val": self.data.val, "test": self.data.test}
        parts = (settings.model, settings.data, settings.optimizer, settings.scheduler.part)
        model, data, optimizer, scheduler = map(job.option, parts)
        ending = ""
        if self.schedule.end < timeline.total_steps:
            ending = f"; scheduler.spec ends the run there, before its {timeline.total_steps:,}"
        rows = {
            "examples": ", ".join(f"{len(s):,} {name}" for name, s in splits.items() if s),
            "updates": f"{self.schedule.end:,} ({timeline.steps_per_epoch:,} an epoch, "
            f"{console.count(timeline.examples_per_update, 'example')} each){ending}",
            "peak lr": f"{self.schedule.peak:g}",
            "durations": self.durations(),
        }
        title = (
            f"{model} on {data}: {scheduler}, {optimizer}, seed {settings.seed}, "
            f"{self.placement.name}, {self.placement.precision}"
        )
        return "\n".join([title, *(f"  {name:<10}{text}" for name, text in rows.items())])

    def durations(self) -> str:
        """Each duration in steps."""
        settings, span, timeline = self.job.settings, self.schedule.span, self.timeline
        found = []
        for key, value in settings.scheduler.keys.items():
            for item in value if isinstance(value, tuple) else [value]:
                duration = getattr(item, "until", item)
                if isinstance(duration, Duration):
                    steps = span.length if key == "length" else span.steps(duration)
                    if key != "length" or steps != timeline.total_steps:
                        found.append(_in_steps(key, duration, steps))
        every = timeline.between_evaluations(settings.trainer.eval_every)
        if self.data.val:
            found.append(_in_steps("eval_every", settings.trainer.eval_every, every))
        if given := settings.trainer.checkpoint_every:
            found.append(_in_steps("checkpoint_every", given, timeline.steps(given)))
        for kept in settings.trainer.keep_checkpoints:
            found.append(_in_steps("keep_checkpoints", kept, timeline.steps(kept)))
        return ", ".join(found)


def _in_steps(key: str, given: Duration | None, steps: int) -> str:
    return f"{key} {given} = {steps:,}" if given and given.unit != "step" else f"{key} {steps:,}"


def plan_run(job: Job, services: Services) -> Plan:
    settings = job.settings
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ConfigError(
            f"WORLD_SIZE={os.environ['WORLD_SIZE']}, but a run takes one process.",
            "Start it with python -m runner.",
        )
    placement = place(settings.trainer)
    check_targets(settings)
    data = services.data(settings)
    timeline = settings.timeline(len(data.train))
    schedule = settings.schedule(timeline)
    _check_monitor(settings, schedule, data)
    warnings = notices(job, timeline, schedule, data.given)
    return Plan(job, data, timeline, schedule, placement, warnings)


def _check_monitor(settings: Settings, schedule: Schedule, data: Data) -> None:
    """A user's task or callback may log anything, so those are checked at the first evaluation."""
    if not schedule.plateau or settings.callbacks:
        return
    if schedule.plateau.monitor.startswith("val/") and not data.val:
        raise ConfigError(
            f"scheduler.monitor={schedule.plateau.monitor}, but the run has no val split.",
            "Hold one out (trainer.val_fraction=0.1), or use scheduler.monitor=train/loss.",
        )
    if settings.task.built_in:
        schedule.require_monitor_among(list(LOGGED))

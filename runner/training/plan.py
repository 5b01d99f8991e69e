"""Everything about a run that is settled before it trains."""

import json
from dataclasses import dataclass, field
from typing import Any

import torch

from runner import console, ranks
from runner.config import targets
from runner.config.job import Job
from runner.config.notices import notices
from runner.config.settings import Settings
from runner.data.splits import Data, make_splits
from runner.errors import ConfigError
from runner.records.mirror import Wandb, connection
from runner.schedules.bundle import Schedules
from runner.schedules.phases import Phases
from runner.schedules.schedule import Schedule
from runner.schedules.units import Duration
from runner.seeding import reseed
from runner.signals import Stop
from runner.tasks import classification, logged_by
from runner.timeline import Timeline
from runner.training.assembly import check_targets
from runner.training.devices import Placement, place
from runner.training.fit import check_fit
from runner.training.processes import Processes, join


@dataclass
class Services:
    """What the runs of one command share."""

    wandb: Wandb = field(default_factory=connection)
    stop: Stop = field(default_factory=Stop)
    processes: Processes = field(default_factory=join)
    gpu: int = field(default_factory=ranks.local_rank)
    # The latest only: two data sets may not fit in memory.
    _data: tuple[str, Data] | None = None

    def stopping(self) -> bool:
        """Whether any process has had a signal."""
        agreed = next(filter(None, self.processes.exchange(self.stop.signal)), None)
        if agreed:
            self.stop.signal = agreed
        return agreed is not None

    def data(self, settings: Settings) -> Data:
        fractions = settings.trainer.val_fraction, settings.trainer.test_fraction
        # Built-in data numbers its classes only for a task that has classes.
        supplied = {}
        if settings.data.built_in and "classify" in (targets.parameters(settings.data) or {}):
            supplied["classify"] = settings.task.built_in is classification
        key = json.dumps(
            [settings.data.target, settings.data.keys, fractions, supplied], default=str
        )
        if self._data is None or self._data[0] != key:
            self._data = None
            # Not from the run's seed: data that is generated must be the same for every run.
            reseed("data")
            returned = targets.bind(settings.data, **supplied)()
            self._data = key, make_splits(returned, settings.data.target, *fractions)
        return self._data[1]


@dataclass(frozen=True)
class Plan:
    job: Job
    data: Data
    timeline: Timeline
    schedules: Schedules
    placement: Placement
    warnings: list[str]

    @property
    def schedule(self) -> Schedule:
        return self.schedules.main

    def facts(self) -> dict[str, Any]:
        """For the summary."""
        return {
            "planned_steps": self.schedule.end,
            "examples_per_update": self.timeline.examples_per_update,
            "train_examples": self.timeline.examples,
            "planned_examples": self.timeline.examples_seen(self.schedule.end),
            "device": self.placement.name,
            "processes": self.job.settings.processes,
            "threads": torch.get_num_threads(),
        }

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
            "peak lr": self._peaks(),
            "durations": self.durations(),
        }
        title = (
            f"{model} on {data}: {scheduler}, {optimizer}, seed {settings.seed}, "
            f"{self.placement.name}, {self.placement.precision}"
        )
        if settings.processes > 1:
            title += f", {settings.processes} processes"
        return "\n".join([title, *(f"  {name:<10}{text}" for name, text in rows.items())])

    def _peaks(self) -> str:
        return ", ".join(
            f"{'chosen by Adafactor' if peak is None else format(peak, 'g')} {name}".strip()
            for name, peak in self.schedules.peaks().items()
        )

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
        if isinstance(shape := self.schedule.shape, Phases):
            for start, phase in zip(shape.starts, shape.schedules, strict=True):
                warmup = f" (warmup {phase.span.warmup:,})" if phase.span.warmup else ""
                found.append(f"phase {start + 1:,}-{start + phase.span.length:,}{warmup}")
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
    placement = place(settings.trainer, services.gpu)
    check_targets(settings)
    data = services.data(settings)
    check_fit(settings, data)
    timeline = settings.timeline(len(data.train))
    schedules = settings.schedules(timeline)
    _check_monitors(settings, schedules, data)
    warnings = notices(job, timeline, schedules, data.given) + data.warnings
    return Plan(job, data, timeline, schedules, placement, warnings)


def _check_monitors(settings: Settings, schedules: Schedules, data: Data) -> None:
    """A user's task or callback may log anything, so those are checked at the first evaluation."""
    if settings.callbacks:
        return
    for monitor in schedules.monitors:
        if monitor.startswith("val/") and not data.val:
            raise ConfigError(
                f"scheduler.monitor={monitor}, but the run has no val split.",
                "Hold one out (trainer.val_fraction=0.1), or use scheduler.monitor=train/loss.",
            )
    if settings.task.built_in:
        schedules.require_monitors_among(logged_by(settings.task.name))

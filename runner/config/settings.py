"""The whole config, parsed. Past this point, code sees typed values."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from runner.config.groups import Group, paired, read_group
from runner.config.parts import Part, read_part
from runner.config.scheduling import Scheduling, read_scheduling
from runner.config.sections import CompareKeys, LoggerKeys, SweepKeys, TopKeys, TrainerKeys
from runner.errors import ConfigError, UnknownKeyError, show
from runner.keys import keys_of, read_keys
from runner.schedules.bundle import Schedules
from runner.timeline import Timeline

PARTS = ("data", "model", "task", "optimizer", "scheduler")
_SECTIONS = (*PARTS, "trainer", "logger", "param_groups", "callbacks", "sweep", "compare")

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    # The resolved config that these were read from.
    config: dict[str, Any]
    seed: int
    lr_scale: float
    branch_from: str | None
    data: Part
    model: Part
    task: Part
    optimizer: Part
    scheduler: Scheduling
    param_groups: dict[str, Group]
    callbacks: dict[str, Part]
    trainer: TrainerKeys
    logger: LoggerKeys
    sweep: SweepKeys
    compare: CompareKeys
    # How many share the run. Not a key: torchrun says.
    processes: int

    @property
    def lr(self) -> float:
        return float(self.optimizer.keys["lr"])

    @property
    def peak(self) -> float | None:
        """None where the schedule brings its own rates."""
        return None if self.scheduler.has_own_rates else self.lr * self.lr_scale

    def timeline(self, examples: int) -> Timeline:
        trainer = self.trainer
        per_update = trainer.batch_size * trainer.gradient_accumulation_steps * self.processes
        return Timeline(examples, per_update, trainer.max_epochs, trainer.max_steps)

    @property
    def parts(self) -> list[Part]:
        groups = self.param_groups.values()
        schedulers = [self.scheduler, *(group.scheduler for group in groups if group.scheduler)]
        return [
            *(self.data, self.model, self.task, self.optimizer),
            *(group.optimizer for group in groups if group.optimizer),
            *(scheduler.part for scheduler in schedulers),
            *self.callbacks.values(),
        ]

    def schedules(self, timeline: Timeline) -> Schedules:
        main = self.scheduler.bind(self.lr, self.lr_scale, timeline)
        groups = {}
        for name, group in self.param_groups.items():
            peak = group.peak(main.span.peak)
            if group.scheduler or not main.span.peak:
                scheduling = group.scheduler or self.scheduler
                groups[name] = scheduling.bind(peak, self.lr_scale, timeline), 1.0
            else:
                groups[name] = main, peak / main.span.peak
        return Schedules(main, groups)


def read_settings(config: dict[str, Any], processes: int = 1) -> Settings:
    """Runs no code that the config names. A key that it lacks takes its default."""
    _refuse_strays(config)
    top = read_keys(TopKeys, config, "", also_known=_SECTIONS)
    scheduler = read_scheduling("scheduler", config.get("scheduler"))
    optimizer = paired(read_part("optimizer", config.get("optimizer")), scheduler)
    settings = Settings(
        config=config,
        processes=processes,
        **top,
        data=read_part("data", config.get("data")),
        model=read_part("model", config.get("model")),
        task=read_part("task", config.get("task")),
        optimizer=optimizer,
        scheduler=scheduler,
        param_groups={
            str(name): read_group(f"param_groups.{name}", values, optimizer, scheduler)
            for name, values in _mapping(config, "param_groups").items()
            if values is not None
        },
        callbacks={
            str(name): read_part(f"callbacks.{name}", values)
            for name, values in _mapping(config, "callbacks").items()
            if values is not None
        },
        trainer=read_section(TrainerKeys, config, "trainer"),
        logger=read_section(LoggerKeys, config, "logger"),
        sweep=read_section(SweepKeys, config, "sweep"),
        compare=read_section(CompareKeys, config, "compare"),
    )
    if not math.isfinite(settings.lr * settings.lr_scale):
        raise ConfigError(
            f"optimizer.lr={settings.lr:g} times lr_scale={settings.lr_scale:g} is not finite.",
            "Lower one of them.",
        )
    settings.scheduler.check_without_data(settings.lr, settings.trainer.max_steps)
    return settings


def read_section(schema: Callable[..., T], config: Mapping[str, Any], name: str) -> T:
    return schema(**read_keys(schema, _mapping(config, name), f"{name}."))


def _mapping(config: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    values = config.get(name)
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        raise ConfigError(
            f"{name}={show(values)} is a single value, but {name} holds keys.",
            f"Set one of them: {name}.KEY=VALUE.",
        )
    return values


def _refuse_strays(config: Mapping[str, Any]) -> None:
    """Point a key that was typed without its section, such as `lr=0.1`, to its place."""
    known = {*keys_of(TopKeys), *_SECTIONS}
    for key in config.keys() - known:
        for section in _SECTIONS:
            if isinstance(values := config.get(section), Mapping) and key in values:
                raise UnknownKeyError(key, config[key], known, meant=f"{section}.{key}")

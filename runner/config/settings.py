"""The whole config, parsed. Past this point, code sees typed values."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from runner.config.parts import Part, read_part
from runner.config.scheduling import Scheduling, read_scheduling
from runner.config.sections import CompareKeys, LoggerKeys, SweepKeys, TopKeys, TrainerKeys
from runner.errors import ConfigError, UnknownKeyError, show
from runner.keys import keys_of, read_keys
from runner.schedules.schedule import Schedule
from runner.timeline import Timeline

PARTS = ("data", "model", "task", "optimizer", "scheduler")
_SECTIONS = (*PARTS, "trainer", "logger", "callbacks", "sweep", "compare")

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
    callbacks: dict[str, Part]
    trainer: TrainerKeys
    logger: LoggerKeys
    sweep: SweepKeys
    compare: CompareKeys

    @property
    def lr(self) -> float:
        return float(self.optimizer.keys["lr"])

    @property
    def peak(self) -> float | None:
        """None where the schedule brings its own rates."""
        return None if self.scheduler.has_own_rates else self.lr * self.lr_scale

    def timeline(self, examples: int) -> Timeline:
        trainer = self.trainer
        per_update = trainer.batch_size * trainer.gradient_accumulation_steps
        return Timeline(examples, per_update, trainer.max_epochs, trainer.max_steps)

    def schedule(self, timeline: Timeline) -> Schedule:
        return self.scheduler.bind(self.lr, self.lr_scale, timeline)


def read_settings(config: dict[str, Any]) -> Settings:
    """Runs no code that the config names. A key that it lacks takes its default."""
    _refuse_strays(config)
    settings = Settings(
        config=config,
        **read_keys(TopKeys, config, "", also_known=_SECTIONS),
        data=read_part("data", config.get("data")),
        model=read_part("model", config.get("model")),
        task=read_part("task", config.get("task")),
        optimizer=read_part("optimizer", config.get("optimizer")),
        scheduler=read_scheduling("scheduler", config.get("scheduler")),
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

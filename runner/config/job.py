"""A job: one run's config, checked. Past this point, code sees typed values."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from runner.base.errors import ConfigError, UnknownKeyError, show
from runner.base.metrics import direction, unknown_direction
from runner.config.metrics import Metrics, read_metrics
from runner.config.param_groups import (
    ParamGroup,
    optimizer_under,
    read_group,
    read_layer_decay,
    traits,
)
from runner.config.sections import (
    CompareKeys,
    LimitKeys,
    LoggerKeys,
    StudyKeys,
    SweepKeys,
    TopKeys,
    TrainerKeys,
)
from runner.config.suggestions import with_suggestion
from runner.config.token_durations import counts_tokens, in_updates
from runner.schedules.config import SchedulerConfig, read_scheduler
from runner.schedules.group_schedules import Schedules
from runner.schedules.timeline import Timeline
from runner.schema.keys import keys_of, read_keys
from runner.schema.parts import PARTS, Part, read_part

_SECTIONS = (
    *PARTS,
    *("trainer", "logger", "param_groups", "callbacks", "metrics"),
    *("sweep", "compare", "study", "limits"),
)
TOP_LEVEL = {*keys_of(TopKeys), *_SECTIONS}
# Raise it in a release that changes a default or a meaning: see store/migrate/configs.py.
CONFIG_FORMAT = 2

T = TypeVar("T")


@dataclass(frozen=True)
class Origin:
    """The command behind a run, kept so that we can print one like it, and resume from anywhere."""

    overrides: list[str] = field(default_factory=list)
    # The flags that say where configs are, such as -cd DIR.
    flags: list[str] = field(default_factory=list)
    # The option chosen in each config group.
    choices: dict[str, str] = field(default_factory=dict)
    # The keys that were given as ${...}, with that text.
    formulas: dict[str, str] = field(default_factory=dict)
    # A digest of each environment variable that the config refers to, credentials aside.
    environment: dict[str, str] = field(default_factory=dict)
    working_folder: str = ""
    # Where the run was first written.
    folder: str = ""
    # The command takes the defaults that went with this format.
    config_format: int = CONFIG_FORMAT

    @property
    def uses_own_folder(self) -> bool:
        """Whether a key may hold the run's folder or number."""
        return any("${hydra" in formula for formula in self.formulas.values())


@dataclass(frozen=True)
class Notice:
    """A warning about a job."""

    text: str
    # The override that has no effect, if that is what it is about.
    idle: str | None = None


@dataclass(frozen=True)
class Job:
    # The resolved config that it was read from.
    config: dict[str, Any]
    seed: int
    lr_scale: float
    branch_from: str | None
    data: Part
    model: Part
    task: Part
    optimizer: Part
    scheduler: SchedulerConfig
    param_groups: dict[str, ParamGroup]
    layer_decay: float | None
    callbacks: dict[str, Part]
    metrics: Metrics
    trainer: TrainerKeys
    logger: LoggerKeys
    sweep: SweepKeys
    compare: CompareKeys
    # The number of processes that train it. It comes from torchrun, not from a key.
    processes: int
    origin: Origin = field(default_factory=Origin)
    folder: Path = Path()
    # In a sweep: what sets this run apart, and the sweep's name.
    name: str | None = None
    wandb_group: str | None = None
    # A study's short run. It is trained for its scores, so it keeps no weights.
    short: bool = False
    # The rest is filled in when the job is checked against its data.
    # The number of training examples: 0 for a stream.
    examples: int | None = None
    # The tokens in one example, if a duration is given in tokens.
    tokens: int | None = None
    data_fingerprint: str | None = None
    # The steps that it computes. A branch leaves out those of its parent.
    steps: range | None = None
    notices: tuple[Notice, ...] = ()

    @property
    def updates(self) -> int:
        return len(self.steps or ())

    @property
    def streams(self) -> bool:
        return self.examples == 0

    @property
    def sharded(self) -> bool:
        return self.trainer.parallel == "fsdp" and self.processes > 1

    def sized(self, examples: int | None, tokens: int | None) -> "Job":
        """This job with the data's size filled in, and durations in tokens turned into steps."""
        if tokens in (None, self.tokens) or not counts_tokens(self.config):
            return replace(self, examples=examples)
        read = vars(read_job(self.config, self.processes, tokens=tokens))
        changed = {name: read[name] for name in ("tokens", "trainer", "scheduler", "param_groups")}
        return replace(self, examples=examples, **changed)

    @property
    def lr(self) -> float:
        return float(self.optimizer.keys["lr"])

    @property
    def peak(self) -> float | None:
        """The peak learning rate, or None if the schedule sets absolute rates."""
        return None if self.scheduler.has_own_rates else self.lr * self.lr_scale

    @property
    def timeline(self) -> Timeline:
        """Until the data's size is known, this assumes a very large data set."""
        trainer, examples = self.trainer, self.examples or (10**18 if self.streams else 10**9)
        per_update = trainer.batch_size * trainer.gradient_accumulation_steps * self.processes
        if trainer.drop_last and examples >= per_update:
            examples -= examples % per_update
        return Timeline(examples, per_update, trainer.max_epochs, trainer.max_steps)

    @property
    def ignored_target(self) -> int:
        return int(self.task.keys.get("ignore_index", -100)) if self.task.built_in else -100

    @property
    def optimizers(self) -> list[Part]:
        return [self.optimizer, *(g.optimizer for g in self.param_groups.values() if g.optimizer)]

    @property
    def schedulers(self) -> list[SchedulerConfig]:
        return [self.scheduler, *(g.scheduler for g in self.param_groups.values() if g.scheduler)]

    @property
    def parts(self) -> list[Part]:
        schedulers, callbacks = [each.part for each in self.schedulers], self.callbacks.values()
        return [self.data, self.model, self.task, *self.optimizers, *schedulers, *callbacks]

    def option(self, part: Part) -> str:
        """What to call a part: the option that was chosen, or else its target."""
        chosen = self.origin.choices.get(part.path, "custom")
        retargeted = any(
            override.lstrip("+").startswith(f"{part.path}._target_=")
            for override in self.origin.overrides
        )
        return part.name if chosen == "custom" or retargeted else chosen

    def schedules(self) -> Schedules:
        """Built anew at each call, since a plateau schedule has state."""
        lengths = self.timeline.total_steps, self.timeline.steps_per_epoch
        main = self.scheduler.bind(self.lr, *lengths, self.lr_scale)
        groups = {}
        for name, group in self.param_groups.items():
            peak = group.peak(main.params.peak)
            if group.scheduler or not main.params.peak:
                scheduler = group.scheduler or self.scheduler
                groups[name] = scheduler.bind(peak, *lengths, self.lr_scale), 1.0
            else:
                groups[name] = main, peak / main.params.peak
        return Schedules(main, groups)


def read_job(given: dict[str, Any], processes: int = 1, **known: Any) -> Job:
    """Check a config, without running any code that it names. Missing keys take defaults.

    `known` holds the job's fields that do not come from its config.
    """
    try:
        return _read_job(given, processes, known)
    except UnknownKeyError as error:
        raise with_suggestion(error, given) from None


def _read_job(given: dict[str, Any], processes: int, known: dict[str, Any]) -> Job:
    if (config := in_updates(given, 1)) != given:
        sizes = read_section(TrainerKeys, config, "trainer")
        examples = sizes.batch_size * sizes.gradient_accumulation_steps * processes
        config = in_updates(given, examples * (known.get("tokens") or 1))
    groups = dict(_mapping(config, "param_groups"))
    layer_decay = read_layer_decay(groups)
    top = read_keys(TopKeys, config, "", also_known=_SECTIONS)
    scheduler = read_scheduler("scheduler", config.get("scheduler"))
    optimizer = optimizer_under(read_part("optimizer", config.get("optimizer")), scheduler)
    read_section(StudyKeys, config, "study")
    read_section(LimitKeys, config, "limits")
    job = Job(
        config=given,
        processes=processes,
        **top,
        **known,
        data=read_part("data", config.get("data")),
        model=read_part("model", config.get("model")),
        task=read_part("task", config.get("task")),
        optimizer=optimizer,
        scheduler=scheduler,
        param_groups={
            str(name): read_group(f"param_groups.{name}", values, optimizer, scheduler)
            for name, values in groups.items()
            if values is not None
        },
        layer_decay=layer_decay,
        metrics=read_metrics(config.get("metrics")),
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
    if not math.isfinite(job.lr * job.lr_scale):
        raise ConfigError(
            f"optimizer.lr={job.lr:g} times lr_scale={job.lr_scale:g} is not finite.",
            "Lower one of them.",
        )
    _refuse_conflicts(job)
    if job.tokens or config == given:
        job.scheduler.check_without_data(job.lr, job.trainer.max_steps)
    return job


def _refuse_conflicts(job: Job) -> None:
    trainer = job.trainer
    if trainer.watches and not (trainer.monitor_mode or direction(trainer.monitor)):
        raise unknown_direction("trainer.monitor", trainer.monitor, "trainer.monitor_mode")
    for part in job.optimizers if job.layer_decay else ():
        if traits(part).one_rate or part.keys.get("relative_step"):
            raise ConfigError(
                f"param_groups=layer_decay gives each layer a rate, and {part} chooses its own.",
                "Use another optimizer, or param_groups=no_decay.",
            )


def read_section(schema: Callable[..., T], config: Mapping[str, Any], name: str) -> T:
    try:
        return schema(**read_keys(schema, _mapping(config, name), f"{name}."))
    except UnknownKeyError as error:
        raise with_suggestion(error, config) from None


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

"""The config's own sections. docs/config.md says what each key means."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, PlainValidator

from runner.base.errors import show
from runner.schedules.units import PositiveDurationKey, Rate, rate
from runner.schema.keys import (
    BelowOne,
    Count,
    Flag,
    Invalid,
    ListOf,
    Natural,
    NonNegative,
    OptionalText,
    OrAuto,
    Pair,
    Positive,
    Text,
)


def _device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise Invalid("is not a device", "Use auto, cpu, cuda, or cuda:1 for the second GPU.")
    return name


def _tag(tag: str) -> str:
    if not 0 < len(tag) <= 64:
        raise Invalid("is not 1 to 64 characters long", "wandb takes no other tags.")
    return tag


def _tuning_metric(metric: str) -> str:
    split, _, name = metric.partition("/")
    if split == "test":
        raise Invalid(
            "would choose rates on the test split",
            f"Use val/{name}: the chosen runs are then scored on test/{name}.",
        )
    if split not in ("val", "train") or not name:
        raise Invalid("is not a val/ or train/ metric", "Use one like val/loss or val/acc.")
    return metric


def _monitor(name: str) -> str:
    if name.startswith("test/"):
        raise Invalid("is measured only at the end", f"Use val/{name[5:]}.")
    return name


def _margin(value: Any) -> Rate:
    fix = "Write a difference in the metric's units (0.01), or a share of the best score (1%)."
    try:
        margin = rate(value)
    except Invalid:
        raise Invalid("is not a margin", fix) from None
    if not margin.amount:
        raise Invalid("is zero, and no number of runs can show that nothing is better", fix)
    return margin


def _time(value: Any) -> float:
    text, seconds = show(value).lower().replace(" ", ""), {"s": 1, "m": 60, "h": 3600, "d": 86400}
    part = r"(\d*\.?\d+)(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?)(?![a-z])"
    total = sum(float(number) * seconds[unit[0]] for number, unit in re.findall(part, text))
    if not (total and re.fullmatch(f"(?:{part})+", text)):
        raise Invalid(
            "is not a length of time", "Write it with its unit: 90min, 8h, 1h30min or 2d."
        )
    return total


def _share(value: Any) -> float:
    with suppress(ValueError, ZeroDivisionError):
        above, _, below = show(value).replace("%", "/100").partition("/")
        if 0 < (share := float(above) / float(below or 1)) <= 1:
            return share
    raise Invalid("is not a share of the full length", "Write one like 0.25, 1/4, 25% or 1.")


def _proxy(value: Any) -> tuple[str, tuple[float, ...]]:
    fix, names = "Write it like 'study.proxy={model.width:[32,64,128]}'.", []
    # A YAML file may nest the key's parts.
    while isinstance(value, dict) and len(value) == 1:
        ((name, value),) = value.items()
        names.append(str(name))
    if not (names and isinstance(value, list | tuple)):
        raise Invalid("is not one key with a list of values", fix)
    if not all(type(size) in (int, float) and 0 < size < math.inf for size in value):
        raise Invalid("holds a value that is not a positive number", fix)
    if not value or max(value) < 1.5 * min(value):
        raise Invalid("has no two values that are 1.5 times apart, so it can show no trend", fix)
    return ".".join(names), tuple(sorted(set(value)))


def _rising(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] >= pair[1]:
        raise Invalid("does not rise", "Write [low,high], like [1e-4,0.1].")
    return pair


TuningMetric = Annotated[Text, AfterValidator(_tuning_metric)]


@dataclass(frozen=True)
class TopKeys:
    seed: Natural = 0
    lr_scale: NonNegative = 1.0
    branch_from: OptionalText = None


@dataclass(frozen=True)
class TrainerKeys:
    max_epochs: Count = 10
    max_steps: Count | None = None
    batch_size: Count = 32
    gradient_accumulation_steps: Count = 1
    clip_grad_norm: Positive | None = None
    shuffle: Flag = True
    drop_last: Flag = False
    sampler: Literal["balanced", "weights"] | None = None
    ema: BelowOne | None = None
    ema_bias_correction: Flag = True
    recompute_batch_norm: Flag = True
    monitor: Annotated[Text, AfterValidator(_monitor)] = "val/loss"
    monitor_mode: Literal["min", "max"] | None = None
    select: Literal["last", "best"] = "last"
    early_stopping: Count | None = None
    stop_if_dead: Flag = False
    val_fraction: BelowOne = 0.1
    test_fraction: BelowOne = 0.0
    group_duplicates: Flag = True
    eval_every: PositiveDurationKey | None = None
    max_eval_batches: Count | None = None
    checkpoint_every: PositiveDurationKey | None = None
    keep_checkpoints: ListOf[PositiveDurationKey] = ()
    save: Literal["all", "trainable"] = "all"
    device: Annotated[Text, AfterValidator(_device)] = "auto"
    precision: Literal["fp32", "bf16", "fp16", "fp64"] = "fp32"
    parallel: Literal["ddp", "fsdp"] = "ddp"
    compile: Flag = False
    tf32: Flag = False
    deterministic: Flag = False
    num_workers: Natural = 0
    allow_code_change: Flag = False

    @property
    def watches(self) -> bool:
        return self.select == "best" or bool(self.early_stopping)


@dataclass(frozen=True)
class LoggerKeys:
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    every: Count = 10
    project: OptionalText = None
    entity: OptionalText = None
    name: OptionalText = None
    group: OptionalText = None
    tags: ListOf[Annotated[Text, AfterValidator(_tag)]] = ()


@dataclass(frozen=True)
class SweepKeys:
    fail_fast: Flag = False
    stack: OrAuto[Flag] = None
    compile: OrAuto[Flag] = None
    share_prefix: Flag = True
    workers: OrAuto[Count] = None
    report: Flag = True


@dataclass(frozen=True)
class CompareKeys:
    metric: TuningMetric = "val/loss"
    mode: Literal["min", "max"] | None = None
    tune: ListOf[Text] = ("optimizer.lr", "lr_scale")
    by: ListOf[Text] | None = None


def _score_pattern(pattern: str) -> str:
    example = "Write it like study.score='^final val_loss (\\S+)'."
    try:
        groups = re.compile(pattern).groups
    except (re.error, OverflowError, RecursionError) as error:
        raise Invalid(f"is not a regular expression: {error}", example) from None
    if groups != 1:
        raise Invalid(f"has {groups} groups, and needs one, around the score", example)
    return pattern


@dataclass(frozen=True)
class StudyKeys:
    margin: OrAuto[Annotated[Rate, PlainValidator(_margin)]] = None
    max_runs: Positive | None = None
    # In seconds.
    max_time: Annotated[float, PlainValidator(_time)] | None = None
    min_length: Annotated[float, PlainValidator(_share)] = 0.0625
    max_length: Annotated[float, PlainValidator(_share)] = 1.0
    # The key, and its values in rising order.
    proxy: Annotated[tuple[str, tuple[float, ...]], PlainValidator(_proxy)] | None = None
    lr_range: Annotated[Pair[Positive], AfterValidator(_rising)] | None = None
    reuse: ListOf[Text] = ()
    report: Flag = True
    timeout: Positive | None = None
    length: Count | None = None
    score: Annotated[Text, AfterValidator(_score_pattern)] | None = None
    on_code_change: Literal["stop", "check", "ignore"] = "stop"


@dataclass(frozen=True)
class LimitKeys:
    jobs: Count = 10_000
    config_values: Count = 100_000

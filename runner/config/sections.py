"""The config's own sections. docs/config.md says what each key means."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from runner.schedules.units import Duration, OptionalDurationKey, Rate, positive_duration, rate
from runner.schema.keys import (
    BelowOne,
    Count,
    Flag,
    Invalid,
    Natural,
    NonNegative,
    OptionalText,
    Parser,
    below_one,
    choice,
    flag,
    integer,
    list_of,
    optional,
    positive,
    text,
)


def _device(value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name := text(value)):
        raise Invalid("is not a device", "Use auto, cpu, cuda, or cuda:1 for the second GPU.")
    return name


def _or_auto(parser: Parser) -> Parser:
    def parse(value: Any) -> Any:
        try:
            return None if value in ("auto", None) else parser(value)
        except Invalid as error:
            raise Invalid(error.problem, f"{error.fix} Or use auto.") from None

    return parse


def _tag(value: Any) -> str:
    if not 0 < len(tag := text(value)) <= 64:
        raise Invalid("is not 1 to 64 characters long", "wandb takes no other tags.")
    return tag


def tuning_metric(value: Any) -> str:
    split, _, name = text(value).partition("/")
    if split == "test":
        raise Invalid(
            "would choose rates on the test split",
            f"Use val/{name}: the chosen runs are then scored on test/{name}.",
        )
    if split not in ("val", "train") or not name:
        raise Invalid("is not a val/ or train/ metric", "Use one like val/loss or val/acc.")
    return str(value)


def _monitor(value: Any) -> str:
    if (name := text(value)).startswith("test/"):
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


def _range(value: Any) -> tuple[float, float]:
    low, high = list_of(positive, length=2)(value)
    if low >= high:
        raise Invalid("does not rise", "Write [low,high], like [1e-4,0.1].")
    return low, high


@dataclass(frozen=True)
class TopKeys:
    seed: Natural = 0
    lr_scale: NonNegative = 1.0
    branch_from: OptionalText = None


@dataclass(frozen=True)
class TrainerKeys:
    max_epochs: Count = 10
    max_steps: Annotated[int | None, optional(integer(1))] = None
    batch_size: Count = 32
    gradient_accumulation_steps: Count = 1
    clip_grad_norm: Annotated[float | None, optional(positive)] = None
    shuffle: Flag = True
    drop_last: Flag = False
    sampler: Annotated[str | None, optional(choice("balanced", "weights"))] = None
    ema: Annotated[float | None, optional(below_one)] = None
    monitor: Annotated[str, _monitor] = "val/loss"
    monitor_mode: Annotated[str | None, optional(choice("min", "max"))] = None
    select: Annotated[str, choice("last", "best")] = "last"
    early_stopping: Annotated[int | None, optional(integer(1))] = None
    val_fraction: BelowOne = 0.1
    test_fraction: BelowOne = 0.0
    eval_every: OptionalDurationKey = None
    max_eval_batches: Annotated[int | None, optional(integer(1))] = None
    checkpoint_every: OptionalDurationKey = None
    keep_checkpoints: Annotated[tuple[Duration, ...], list_of(positive_duration)] = ()
    save: Annotated[str, choice("all", "trainable")] = "all"
    device: Annotated[str, _device] = "auto"
    precision: Annotated[str, choice("fp32", "bf16", "fp16", "fp64")] = "fp32"
    parallel: Annotated[str, choice("ddp", "fsdp")] = "ddp"
    compile: Flag = False
    tf32: Flag = False
    deterministic: Flag = False
    num_workers: Natural = 0

    @property
    def watches(self) -> bool:
        return self.select == "best" or bool(self.early_stopping)


@dataclass(frozen=True)
class LoggerKeys:
    mode: Annotated[str, choice("auto", "online", "offline", "disabled")] = "auto"
    every: Count = 10
    project: OptionalText = None
    entity: OptionalText = None
    name: OptionalText = None
    group: OptionalText = None
    tags: Annotated[tuple[str, ...], list_of(_tag)] = ()


@dataclass(frozen=True)
class SweepKeys:
    fail_fast: Flag = False
    # None is `auto`.
    stack: Annotated[bool | None, _or_auto(flag)] = None
    compile: Annotated[bool | None, _or_auto(flag)] = None
    share_prefix: Flag = True
    workers: Annotated[int | None, _or_auto(integer(1))] = None
    report: Flag = True


@dataclass(frozen=True)
class CompareKeys:
    metric: Annotated[str, tuning_metric] = "val/loss"
    mode: Annotated[str | None, optional(choice("min", "max"))] = None
    tune: Annotated[tuple[str, ...], list_of(text)] = ("optimizer.lr", "lr_scale")
    by: Annotated[tuple[str, ...] | None, optional(list_of(text))] = None


@dataclass(frozen=True)
class StudyKeys:
    # None is `auto`.
    margin: Annotated[Rate | None, _or_auto(_margin)] = None
    max_runs: Annotated[int | None, optional(integer(1))] = None
    lr_range: Annotated[tuple[float, float] | None, optional(_range)] = None
    reuse: Annotated[tuple[str, ...], list_of(text)] = ()
    report: Flag = True
    timeout: Annotated[float | None, optional(positive)] = None


@dataclass(frozen=True)
class LimitKeys:
    jobs: Count = 10_000
    config_values: Count = 100_000

"""`param_groups`, and which optimizers go with which schedules."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Annotated, Any

from annotated_types import Gt

from runner.base.errors import ConfigError, show
from runner.schedules.config import SchedulerConfig, read_scheduler
from runner.schedules.units import RateKey
from runner.schema.builtin_options import expand_name
from runner.schema.keys import ListOf, Natural, NonNegative, Text, UpToOne, read_keys
from runner.schema.parts import Part, read_part

LAYER_DECAY = "layer_decay"


@dataclass(frozen=True)
class Traits:
    """What the rest of the code must know about an optimizer. optim/catalog.py has the table."""

    # What to install for it; it is imported by the same name.
    package: str | None = None
    # If it can be stacked, the keys that may differ among the runs of a stack.
    per_row: tuple[str, ...] = ()
    # It takes one rate for all its parameters.
    one_rate: bool = False
    has_momentum: bool = True
    # It can choose its own rate.
    relative_step: bool = False
    # It is passed the model, and picks parameters by their shapes.
    takes_model: bool = False
    # It is torch's fused AdamW, whose kernel may be called directly.
    direct: bool = False
    # It cannot work on a slice of each parameter.
    needs_whole: bool = False


def traits(optimizer: Part) -> Traits:
    """From the table beside a built-in target. A user's has the defaults."""
    table = import_module(optimizer.built_in.__module__).TRAITS if optimizer.built_in else {}
    return table.get(optimizer.name, Traits())  # type: ignore[no-any-return]


@dataclass(frozen=True)
class GroupKeys:
    match: ListOf[Text]
    max_ndim: Natural | None = None
    lr: RateKey | None = None
    weight_decay: NonNegative | None = None


@dataclass(frozen=True)
class LayerDecayKeys:
    factor: Annotated[UpToOne, Gt(0)]


@dataclass(frozen=True)
class ParamGroup:
    path: str
    keys: GroupKeys
    optimizer: Part | None
    scheduler: SchedulerConfig | None

    def peak(self, main: float) -> float:
        """The group's peak rate before `lr_scale`, given the run's."""
        if self.keys.lr:
            return self.keys.lr.value(main)
        return float(self.optimizer.keys["lr"]) if self.optimizer else main


def read_layer_decay(groups: dict[str, Any]) -> float | None:
    """Remove `layer_decay` from `groups` and return its factor, which applies to every group."""
    values = groups.get(LAYER_DECAY)
    if not isinstance(values, Mapping) or "match" in values:
        return None
    del groups[LAYER_DECAY]
    return float(read_keys(LayerDecayKeys, values, f"param_groups.{LAYER_DECAY}.")["factor"])


def read_group(path: str, values: Any, optimizer: Part, scheduler: SchedulerConfig) -> ParamGroup:
    """`optimizer` and `scheduler` are the run's own, used by a group that names none."""
    if not isinstance(values, Mapping):
        raise ConfigError(f"{path}={show(values)} is not a group.", f"Add {path}.match=[head.*].")
    own = ("optimizer", "scheduler")
    keys = GroupKeys(**read_keys(GroupKeys, values, f"{path}.", also_known=own))
    given = {name: expand_name(name, f"{path}.{name}", values.get(name)) for name in own}
    own_scheduler = own_optimizer = None
    if given["scheduler"]:
        own_scheduler = read_scheduler(f"{path}.scheduler", given["scheduler"])
    if given["optimizer"]:
        own_optimizer = read_part(f"{path}.optimizer", given["optimizer"], group="optimizer")
        own_optimizer = optimizer_under(own_optimizer, own_scheduler or scheduler)
    elif own_scheduler:
        optimizer_under(optimizer, own_scheduler)

    lr = keys.lr and keys.lr.value(optimizer.keys["lr"])
    if (own_scheduler or scheduler).kind == "adafactor" and keys.lr:
        raise ConfigError(
            f"{path}.lr={keys.lr}, but under scheduler=adafactor the optimizer chooses the rate.",
            "Remove it, or use another schedule.",
        )
    differs = own_scheduler or lr not in (None, 0, optimizer.keys["lr"])
    if own_optimizer is None and differs and traits(optimizer).one_rate:
        raise ConfigError(
            f"{path} has a rate of its own, but {optimizer} takes one for all its parameters.",
            f"Give the group an optimizer too: {path}.optimizer={optimizer.name}.",
        )
    return ParamGroup(path, keys, own_optimizer, own_scheduler)


def optimizer_under(optimizer: Part, scheduler: SchedulerConfig) -> Part:
    """The optimizer as it runs under this schedule. Refuses a pairing that makes no sense."""
    known, path = traits(optimizer), optimizer.path
    relative = scheduler.kind == "adafactor"
    if relative and not known.relative_step:
        raise ConfigError(
            f"{scheduler.part} reports the rate that Adafactor chooses, but this is {optimizer}.",
            f"Use {path}=adafactor, or another schedule.",
        )
    if scheduler.cycles_momentum and not known.has_momentum:
        raise ConfigError(
            f"{scheduler.part.path}.cycle_momentum=true, but {optimizer} has no momentum to move.",
            "Remove it.",
        )
    if not known.relative_step:
        return optimizer
    if optimizer.keys["relative_step"] not in (None, relative):
        raise ConfigError(
            f"{path}.relative_step={show(not relative)} does not go with {scheduler.part}.",
            "With its relative step, Adafactor takes scheduler=adafactor; without, any other.",
        )
    if optimizer.keys["warmup_init"] and not relative:
        raise ConfigError(
            f"{path}.warmup_init=true is part of Adafactor's relative step.",
            "Use scheduler=adafactor, or scheduler.warmup instead.",
        )
    return replace(optimizer, keys={**optimizer.keys, "relative_step": relative})

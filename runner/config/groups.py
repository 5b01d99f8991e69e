"""`param_groups`, and which optimizers go with which schedules."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from runner.config.parts import Part, read_part
from runner.config.scheduling import Scheduling, by_name, read_scheduling
from runner.errors import ConfigError, show
from runner.keys import integer, list_of, non_negative, optional, read_keys, text
from runner.schedules.units import Rate, rate


@dataclass(frozen=True)
class GroupKeys:
    match: Annotated[tuple[str, ...], list_of(text)]
    max_ndim: Annotated[int | None, optional(integer(0))] = None
    lr: Annotated[Rate | None, optional(rate)] = None
    weight_decay: Annotated[float | None, optional(non_negative)] = None


@dataclass(frozen=True)
class Group:
    path: str
    keys: GroupKeys
    optimizer: Part | None
    scheduler: Scheduling | None

    def peak(self, main: float) -> float:
        """Before `lr_scale`."""
        if self.keys.lr:
            return self.keys.lr.value(main)
        return float(self.optimizer.keys["lr"]) if self.optimizer else main


def read_group(path: str, values: Any, optimizer: Part, scheduler: Scheduling) -> Group:
    """`optimizer` and `scheduler` are the run's own, which serve a group that brings none."""
    if not isinstance(values, Mapping):
        raise ConfigError(f"{path}={show(values)} is not a group.", f"Add {path}.match=[head.*].")
    own = ("optimizer", "scheduler")
    keys = GroupKeys(**read_keys(GroupKeys, values, f"{path}.", also_known=own))
    given = {name: by_name(name, f"{path}.{name}", values.get(name)) for name in own}
    its_scheduler = its_optimizer = None
    if given["scheduler"]:
        its_scheduler = read_scheduling(f"{path}.scheduler", given["scheduler"])
    if given["optimizer"]:
        its_optimizer = read_part(f"{path}.optimizer", given["optimizer"], group="optimizer")
        its_optimizer = paired(its_optimizer, its_scheduler or scheduler)
    elif its_scheduler:
        paired(optimizer, its_scheduler)

    sharing = its_optimizer is None and optimizer.built_in
    lr = keys.lr and keys.lr.value(optimizer.keys["lr"])
    if (its_scheduler or scheduler).kind == "adafactor" and keys.lr:
        raise ConfigError(
            f"{path}.lr={keys.lr}, but under scheduler=adafactor the optimizer chooses the rate.",
            "Remove it, or use another schedule.",
        )
    differs = its_scheduler or lr not in (None, 0, optimizer.keys["lr"])
    if sharing and differs and optimizer.name in ("prodigy", "dadapt_adam"):
        raise ConfigError(
            f"{path} has a rate of its own, but {optimizer} takes one for all its parameters.",
            f"Give the group an optimizer too: {path}.optimizer={optimizer.name}.",
        )
    return Group(path, keys, its_optimizer, its_scheduler)


def paired(optimizer: Part, scheduler: Scheduling) -> Part:
    """The optimizer as it runs under this schedule. Refuses a pairing that makes no sense."""
    name, path = optimizer.name if optimizer.built_in else None, optimizer.path
    relative = scheduler.kind == "adafactor"
    if relative and name != "adafactor":
        raise ConfigError(
            f"{scheduler.part} reports the rate that Adafactor chooses, but this is {optimizer}.",
            f"Use {path}=adafactor, or another schedule.",
        )
    if scheduler.cycles_momentum and name in ("adafactor", "schedule_free"):
        raise ConfigError(
            f"{scheduler.part.path}.cycle_momentum=true, but {optimizer} has no momentum to move.",
            "Remove it.",
        )
    if name != "adafactor":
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

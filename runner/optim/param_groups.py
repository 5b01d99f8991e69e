"""Sorting a model's parameters into `param_groups`, and building their optimizers."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from runner.base.errors import ConfigError
from runner.config.job import Job
from runner.config.param_groups import ParamGroup, traits
from runner.optim.layer_decay import by_layer
from runner.optim.optimizer_group import TAG, OptimizerGroup, ScheduledOptimizer
from runner.schedules.group_schedules import MAIN
from runner.schema import targets
from runner.schema.parts import Part


def require_trainable(job: Job, model: nn.Module) -> list[nn.Parameter]:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise ConfigError(f"{job.model} has no parameter to train.", "Unfreeze one.")
    return trainable


def build_optimizers(job: Job, model: nn.Module) -> OptimizerGroup:
    members = [_member(*each, model) for each in optimizer_arguments(job, model)]
    if job.trainer.ema is not None and any(member.has_modes for member in members):
        raise ConfigError(
            f"trainer.ema={job.trainer.ema:g}, but the optimizer averages the weights itself.",
            "Leave that key out, or use another optimizer.",
        )
    return OptimizerGroup(members, require_trainable(job, model), job.trainer.ema)


def optimizer_arguments(job: Job, model: nn.Module) -> list[tuple[str, Part, list[dict[str, Any]]]]:
    """Each optimizer's name, its config, and its parameter groups in torch's form."""
    trainable = require_trainable(job, model)
    _require_shapes(job, trainable)
    taken = sort_parameters(job.param_groups, model)
    named = {parameter for parameters in taken.values() for parameter in parameters}
    rest = [parameter for parameter in trainable if parameter not in named]
    shared: list[dict[str, Any]] = [{"params": rest}] if rest else []
    found = []
    for name, group in job.param_groups.items():
        keys: dict[str, Any] = {"params": taken[name], TAG: name}
        if group.keys.weight_decay is not None:
            keys["weight_decay"] = group.keys.weight_decay
        if group.optimizer:
            found.append((name, group.optimizer, [keys]))
        else:
            shared.append(keys)
    if shared:
        found.insert(0, (MAIN, job.optimizer, shared))
    for _, part, groups in found:
        if job.layer_decay:
            groups[:] = by_layer(groups, model, job.layer_decay, part.keys["lr"])
    return found


def _require_shapes(job: Job, parameters: Sequence[nn.Parameter]) -> None:
    groups = job.param_groups.values()
    choosers = [f"{group.path}.max_ndim" for group in groups if group.keys.max_ndim is not None]
    choosers += [str(part) for part in job.optimizers if traits(part).takes_model]
    if choosers and any(map(is_lazy, parameters)):
        raise ConfigError(
            f"{choosers[0]} picks parameters by shape, and {job.model} has lazy ones.",
            "Give its layers their sizes, or call it once before you return it.",
        )


def _member(
    name: str, part: Part, groups: list[dict[str, Any]], model: nn.Module
) -> ScheduledOptimizer:
    # A plain list where that says it all, since a user's target may make groups of its own.
    plain = len(groups) == 1 and not groups[0].keys() & {"weight_decay", "lr"}
    plain = plain and groups[0].get(TAG, MAIN) == name
    supplied = {"model": model} if traits(part).takes_model else {}
    optimizer = targets.bind(part, **supplied)(groups[0]["params"] if plain else groups)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigError(
            f"{part} returned a {type(optimizer).__name__}.", "It must return a torch Optimizer."
        )
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ConfigError(
            f"{part} evaluates the loss several times a step, and an update does so once.",
            "Use an optimizer whose step needs no closure.",
        )
    return ScheduledOptimizer(name, optimizer, part.keys["lr"], part.keys, traits(part).direct)


def sort_parameters(
    groups: Mapping[str, ParamGroup], model: nn.Module
) -> dict[str, list[nn.Parameter]]:
    """Each group's trainable parameters. A tied one answers to any of its names."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    owners: dict[nn.Parameter, ParamGroup] = {}
    taken = {}
    for label, group in groups.items():
        patterns, most = group.keys.match, group.keys.max_ndim
        matched = [
            parameter
            for parameter, aliases in names.items()
            if any(fnmatchcase(alias, pattern) for alias in aliases for pattern in patterns)
            and (most is None or parameter.ndim <= most)
        ]
        taken[label] = [parameter for parameter in matched if parameter.requires_grad]
        if not taken[label]:
            free = [aliases[0] for p, aliases in names.items() if p.requires_grad]
            raise ConfigError(
                f"{group.path}.match=[{','.join(patterns)}] matches "
                f"{'only frozen parameters' if matched else 'no parameter'}.",
                f"The trainable ones are: {_some(free)}.",
            )
        if twice := [parameter for parameter in taken[label] if parameter in owners]:
            raise ConfigError(
                f"{owners[twice[0]].path} and {group.path} both match "
                f"{_some([names[parameter][0] for parameter in twice])}.",
                "A parameter belongs to one group: narrow one's match.",
            )
        owners.update(dict.fromkeys(taken[label], group))
    return taken


def _some(names: Sequence[str]) -> str:
    shown = names if len(names) <= 24 else [*names[:14], f"({len(names) - 22} more)", *names[-8:]]
    return ", ".join(shown)

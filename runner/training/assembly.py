"""Building a run's model, task, optimizers and callbacks from their targets."""

from collections import deque
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from runner import console
from runner.config import targets
from runner.config.settings import Settings
from runner.data.splits import Data
from runner.errors import ConfigError
from runner.optim.borrowed import PACKAGES
from runner.optim.together import Optimizers
from runner.seeding import reseed
from runner.tasks import Task
from runner.training.callbacks import Callbacks
from runner.training.devices import Placement
from runner.training.fit import fact
from runner.training.grouping import build_optimizers

_FROM_DATA = ("input_shape", "num_classes")
_OF_EVERY_MODULE = vars(torch.nn.Module()).keys() - {"training"}


@dataclass(frozen=True)
class Assembly:
    model: torch.nn.Module
    task: Task
    optimizers: Optimizers
    callbacks: Callbacks

    def unsaved_state(self) -> list[Any]:
        """What no checkpoint holds, as far as it shows: if this changes, a fork would lose it."""
        found: list[Any] = [parameter.requires_grad for parameter in self.model.parameters()]
        for owner in (*self.model.modules(), self.task, *self.callbacks.stateless):
            values = dict(getattr(owner, "__dict__", {}))
            if isinstance(owner, torch.nn.Module):
                values = {name: values[name] for name in values.keys() - _OF_EVERY_MODULE}
                unsaved = owner._non_persistent_buffers_set if owner is not self.task else None
                values |= {
                    k: v for k, v in owner._buffers.items() if unsaved is None or k in unsaved
                }
            found.append(_fingerprint(values))
        return found


def _fingerprint(value: Any, depth: int = 4) -> Any:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    if isinstance(value, dict) and depth:
        return {key: _fingerprint(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | deque) and depth:
        return [_fingerprint(item, depth - 1) for item in value]
    return repr(value) if isinstance(value, int | float | str | None) else id(value)


def check_targets(settings: Settings) -> None:
    """Find what can be found without calling any of them."""
    targets.check(settings.data)
    targets.check(settings.model, supplied=_FROM_DATA)
    targets.lacking(settings.task)
    for part in settings.callbacks.values():
        targets.check(part)
    groups = settings.param_groups.values()
    for part in (settings.optimizer, *(group.optimizer for group in groups if group.optimizer)):
        targets.check(part, positional=1)
        if part.built_in and (package := PACKAGES.get(part.name)) and not find_spec(package):
            raise ConfigError(
                f"{part} needs its makers' package, which is not installed.",
                f"Install it: python -m pip install {package}",
            )


def assemble(settings: Settings, data: Data, placement: Placement) -> Assembly:
    model = placement.module(build_model(settings, data))
    task = build_task(settings, placement)
    if isinstance(task, torch.nn.Module) and any(p.requires_grad for p in task.parameters()):
        console.warn(
            f"{settings.task} has parameters, and only the model's are trained.\n"
            "Move them into the model, or freeze them."
        )
    return Assembly(model, task, build_optimizers(settings, model), Callbacks(settings.callbacks))


def build_task(settings: Settings, placement: Placement) -> Task:
    reseed("parts", settings.seed, device=placement.device)
    task: Task = targets.function(settings.task, arguments=2)
    if isinstance(task, torch.nn.Module):
        placement.module(task)
    return task


def build_model(settings: Settings, data: Data) -> torch.nn.Module:
    part = settings.model
    named = targets.parameters(part) or {}
    facts = {
        key: fact(key, settings, data)
        for key in _FROM_DATA
        if key in named and key not in part.keys
    }
    # On the CPU, so that a seed gives the same weights on every device.
    reseed("weights", settings.seed)
    model = targets.bind(part, **facts)()
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(
            f"{part} returned a {type(model).__name__}.", "It must return a torch.nn.Module."
        )
    # Pretrained models arrive in eval mode. One that is mixed was set so on purpose.
    return model if model.training else model.train()

"""Building a run's model, task, optimizer and callbacks from their targets."""

from dataclasses import dataclass
from typing import Any

import torch

from runner.config import targets
from runner.config.parts import Part
from runner.config.settings import Settings
from runner.data.splits import Data
from runner.errors import ConfigError
from runner.seeding import reseed
from runner.tasks import Task
from runner.training.callbacks import Callbacks
from runner.training.devices import Placement

_FROM_DATA = ("input_shape", "num_classes")


@dataclass(frozen=True)
class Assembly:
    model: torch.nn.Module
    task: Task
    optimizer: torch.optim.Optimizer
    callbacks: Callbacks


def check_targets(settings: Settings) -> None:
    """Find what can be found without calling any of them."""
    targets.check(settings.data)
    targets.check(settings.model, supplied=_FROM_DATA)
    targets.check(settings.optimizer, positional=1)
    targets.lacking(settings.task)
    for part in settings.callbacks.values():
        targets.check(part)


def assemble(settings: Settings, data: Data, placement: Placement) -> Assembly:
    model = placement.module(build_model(settings, data))
    reseed("parts", settings.seed, device=placement.device)
    task = targets.function(settings.task, arguments=2)
    if isinstance(task, torch.nn.Module):
        placement.module(task)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise ConfigError(f"{settings.model} has no parameter to train.", "Unfreeze one.")
    optimizer = targets.bind(settings.optimizer)(trainable)
    _require(torch.optim.Optimizer, optimizer, settings.optimizer)
    return Assembly(model, task, optimizer, Callbacks(settings.callbacks))


def build_model(settings: Settings, data: Data) -> torch.nn.Module:
    part = settings.model
    named = targets.parameters(part) or {}
    facts = {key: getattr(data, key) for key in _FROM_DATA if key in named and key not in part.keys}
    # On the CPU, so that a seed gives the same weights on every device.
    reseed("weights", settings.seed)
    model: torch.nn.Module = targets.bind(part, **facts)()
    _require(torch.nn.Module, model, part)
    # Pretrained models arrive in eval mode. One that is mixed was set so on purpose.
    return model if model.training else model.train()


def _require(kind: type, built: Any, part: Part) -> None:
    if not isinstance(built, kind):
        raise ConfigError(
            f"{part} returned a {type(built).__name__}.", f"It must return a torch {kind.__name__}."
        )

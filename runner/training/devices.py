"""Choosing a device, and putting models and batches on it."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch

from runner.config.sections import TrainerKeys
from runner.errors import ConfigError

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Placement:
    device: torch.device
    precision: str

    @property
    def name(self) -> str:
        if self.device.type == "cuda":
            return f"{self.device} ({torch.cuda.get_device_name(self.device)})"
        return str(self.device)

    def autocast(self) -> torch.autocast:
        dtype = _AUTOCAST.get(self.precision)
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)

    def module(self, module: torch.nn.Module) -> torch.nn.Module:
        return (module.double() if self.precision == "fp64" else module).to(self.device)

    def batch(self, batch: Any) -> Any:
        return map_tensors(self._tensor, batch)

    def _tensor(self, tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return tensor.to(self.device)
        dtype = tensor.dtype
        if self.precision == "fp64" and tensor.is_floating_point():
            dtype = torch.float64
        elif dtype == torch.float64:
            # NumPy's default, which a model's float32 weights would refuse.
            dtype = torch.float32
        return tensor.to(self.device, dtype)


def place(trainer: TrainerKeys) -> Placement:
    available = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if trainer.device == "cpu" or (trainer.device == "auto" and not available):
        return Placement(torch.device("cpu"), trainer.precision)
    index = int(trainer.device.partition(":")[2] or 0)
    if index >= available:
        found = f"{available} GPU{'s' * (available > 1)}" if available else "no GPU"
        raise ConfigError(
            f"trainer.device={trainer.device}, but torch {torch.__version__} finds {found}.",
            "Use trainer.device=auto or trainer.device=cpu.",
        )
    return Placement(torch.device("cuda", index), trainer.precision)


def map_tensors(change: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `change` applied to each tensor, and to each other object with a `to`."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        changed = copy.copy(value) if isinstance(value, MutableMapping) else {}
        changed.update({key: map_tensors(change, item) for key, item in value.items()})
        return changed
    if hasattr(value, "to"):
        return change(value)
    if is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in fields(value):
            object.__setattr__(value, field.name, map_tensors(change, getattr(value, field.name)))
    return value

"""Users' hooks around an update and after an epoch."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from runner.base.errors import ConfigError, closest
from runner.schema import targets
from runner.schema.parts import Part
from runner.training.devices import map_tensors, tensors_in

_HOOKS = {
    "on_before_optimize": ["ctx"],
    "on_after_optimize": ["ctx", "returned"],
    "on_after_epoch": ["ctx"],
}
_TAKEN = re.compile(r"step|epoch|lr(/.*)?|test/.*")


@dataclass(frozen=True)
class Context:
    """What a callback is passed."""

    model: torch.nn.Module
    # None before an update whose rate Adafactor chooses.
    lr: float | None
    step: int
    epoch: int
    logged: dict[str, float] = field(default_factory=dict, repr=False)

    def log(self, name: str, value: float | torch.Tensor) -> None:
        """Add a number to this step's row."""
        if _TAKEN.fullmatch(name):
            raise name_clash(name)
        # Under trainer.parallel=fsdp, each process may hold only its part of a sum.
        value = value.full_tensor() if hasattr(value, "full_tensor") else value
        self.logged[name] = float(value.detach() if isinstance(value, torch.Tensor) else value)


def name_clash(name: str) -> ConfigError:
    return ConfigError(
        f"A callback logs {name}, a name that the runner uses.", "Give it another name."
    )


class Callbacks:
    def __init__(self, parts: Mapping[str, Part]) -> None:
        self._parts = parts
        self._all = {name: _build(part) for name, part in parts.items()}
        self.stateless = [each for each in self._all.values() if not hasattr(each, "state_dict")]

    def before_optimize(self, context: Context) -> dict[str, Any]:
        return {name: hook(context) for name, hook in self._each("on_before_optimize")}

    def after_optimize(self, context: Context, returned: Mapping[str, Any]) -> None:
        for name, hook in self._each("on_after_optimize"):
            hook(context, returned.get(name))

    def after_epoch(self, context: Context) -> None:
        for _, hook in self._each("on_after_epoch"):
            hook(context)

    def state_dict(self) -> dict[str, Any]:
        saved = {}
        for name, export in self._each("state_dict"):
            state = export()
            on_gpu = [getattr(tensor, "is_cuda", False) for tensor in tensors_in(state)]
            saved[name] = {"target": self._parts[name].target, "state": state, "on_gpu": on_gpu}
        return saved

    def load_state_dict(self, saved: Mapping[str, Any], device: torch.device) -> None:
        """Tensors that were on a GPU come back on `device`."""
        for name, load in self._each("load_state_dict"):
            # A branch may bring other callbacks than its parent's.
            if name in saved and saved[name]["target"] == self._parts[name].target:
                load(_placed(saved[name]["state"], saved[name]["on_gpu"], device))

    def _each(self, method: str) -> list[tuple[str, Any]]:
        return [(n, getattr(c, method)) for n, c in self._all.items() if hasattr(c, method)]


def _placed(state: Any, on_gpu: list[bool], device: torch.device) -> Any:
    flags = iter(on_gpu)
    return map_tensors(lambda tensor: tensor.to(device) if next(flags) else tensor, state)


def _build(part: Part) -> Any:
    callback = targets.bind(part)()
    for name in dir(callback):
        if name.startswith("on_") and name not in _HOOKS and callable(getattr(callback, name)):
            raise ConfigError(
                f"{part} has the method {name}, which would never be called.",
                f"Did you mean {closest(name, _HOOKS) or 'on_after_epoch'}? "
                f"The hooks are: {', '.join(_HOOKS)}.",
            )
    for name, arguments in _HOOKS.items():
        try:
            if hasattr(callback, name):
                inspect.signature(getattr(callback, name)).bind(*arguments)
        except TypeError:
            raise ConfigError(
                f"{part} has an {name} that cannot take what it is passed.",
                f"Write it as {name}(self, {', '.join(arguments)}).",
            ) from None
    if not any(hasattr(callback, name) for name in (*_HOOKS, "state_dict")):
        raise ConfigError(f"{part} has no hook.", f"Give it one of: {', '.join(_HOOKS)}.")
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        raise ConfigError(
            f"{part} has only one of state_dict and load_state_dict.",
            "Give it both, so that its state survives a resume.",
        )
    return callback

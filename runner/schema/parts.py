"""A part is a `_target_` and its arguments: the data, model, task, optimizer or a callback."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from runner.base.errors import ConfigError, show
from runner.schema.keys import Count, ListOf, NonNegative, read_keys, read_value

PARTS = ("data", "model", "task", "optimizer", "scheduler")
# The module whose `__all__` lists each group's built-in targets. They are found by name, as a
# user's are, and import no torch until they are called.
_MODULES = {
    "data": "runner.data",
    "model": "runner.models",
    "task": "runner.tasks",
    "optimizer": "runner.optim",
    "scheduler": "runner.schedules",
}
# Keys that the runner itself reads, so they are checked for a user's target too.
_COMMON: dict[str, dict[str, Any]] = {
    "model": {"input_shape": ListOf[Count], "num_classes": Count},
    "optimizer": {"lr": NonNegative},
}


@dataclass(frozen=True)
class Part:
    # Where it is in the config, such as `model` or `callbacks.ema`.
    path: str
    target: str
    # Parsed, with defaults filled in, for a built-in target; as given for a user's.
    keys: dict[str, Any]
    built_in: Callable[..., Any] | None = None

    @property
    def name(self) -> str:
        return self.target.rpartition(".")[2]

    @property
    def kind(self) -> str | None:
        """The name of a built-in target."""
        return self.name if self.built_in else None

    def __str__(self) -> str:
        if self.built_in:
            return f"{self.path}={self.name}"
        return f"{self.path}._target_={self.target}"


def read_part(path: str, values: Any, shared: Iterable[str] = (), group: str = "") -> Part:
    """Check a part's keys as far as that can be done without running anyone's code.

    `shared` names keys of the same section that are not the target's. `group` says what kind
    of part it is, where its path does not.
    """
    target = values.get("_target_") if isinstance(values, Mapping) else None
    if not isinstance(target, str):
        given = f"{path}={show(values)} names" if values else f"{path} has"
        raise ConfigError(
            f"{given} no class or function to call.",
            f"Give its dotted path: {path}._target_=my_module.my_function.",
        )
    group, shared = group or path, set(shared)
    given_keys = {k: v for k, v in values.items() if k != "_target_" and k not in shared}
    common = _COMMON.get(group, {})
    keys = given_keys
    built_in = built_in_target(group, target)
    if built_in:
        owner = f"{path}={target.rpartition('.')[2]}"
        keys = read_keys(built_in, keys, f"{path}.", owner=owner, also_known={*shared, *common})
    if built_in or group == "optimizer":
        for name in (common.keys() & given_keys.keys()) - (keys.keys() if built_in else set()):
            keys[name] = read_value(common[name], given_keys[name], f"{path}.{name}")
    if group == "optimizer" and "lr" not in keys:
        raise ConfigError(f"{path}.lr is required: it is the peak rate.", f"Add {path}.lr=0.001.")
    return Part(path, target, keys, built_in)


def built_in_target(group: str, target: str) -> Callable[..., Any] | None:
    package, _, name = target.rpartition(".")
    if package != _MODULES.get(group) or not name.islower() or name == "build":
        return None
    module = import_module(package)
    return getattr(module, name) if name in module.__all__ else None

"""Finding and calling `_target_`s.

Not Hydra's `instantiate`, which wraps a user's exception and a misspelt key in the same error.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from runner.base.errors import ConfigError, UnknownKeyError, suggest
from runner.base.secrets import reveal
from runner.schema.parts import Part

_RESERVED = ("_target_", "_args_", "_partial_", "_convert_", "_recursive_")


def locate(part: Part) -> Callable[..., Any]:
    if part.built_in:
        return part.built_in
    first, *rest = names = part.target.split(".")
    if not rest or not all(name.isidentifier() for name in names):
        raise ConfigError(f"{part} is not a dotted path.", "Write it like my_module.MyClass.")
    found: Any = _module(first)
    if found is None:
        raise ConfigError(
            f"{part} names the module {first}, which was not found.",
            f"Run from the folder that holds {first}.py, or install its package.",
        )
    for index, name in enumerate(rest, start=1):
        if not hasattr(found, name) and isinstance(found, ModuleType):
            _module(".".join(names[: index + 1]))
        if not hasattr(found, name):
            raise ConfigError(
                f"{part} was not found: {'.'.join(names[:index])} has no {name}.",
                suggest(name, dir(found)) or "Check the name.",
            )
        found = getattr(found, name)
    if not callable(found):
        raise ConfigError(f"{part} cannot be called.", "Name a class or a function.")
    return found  # type: ignore[no-any-return]


def _module(name: str) -> ModuleType | None:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        # An import that fails inside the user's module is theirs, and keeps its traceback.
        if error.name != name:
            raise
        return None


def parameters(part: Part) -> Mapping[str, inspect.Parameter] | None:
    """The target's parameters, or None if it has no signature."""
    target = locate(part)
    try:
        return inspect.signature(target).parameters
    except (TypeError, ValueError):
        return None


def missing_arguments(part: Part, supplied: Collection[str] = ()) -> list[str]:
    """The required parameters that the config gives no value. Refuses keys that fit none."""
    if part.built_in or (found := parameters(part)) is None:
        return []
    named = [p for p in found.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if not any(p.kind is p.VAR_KEYWORD for p in found.values()):
        for key, value in part.keys.items():
            if key not in found and key not in _RESERVED:
                known = [p.name for p in named]
                raise UnknownKeyError(f"{part.path}.{key}", value, known, part.target)
    return [
        p.name
        for p in named[len(part.keys.get("_args_", ())) :]
        if p.default is p.empty and p.name not in part.keys and p.name not in supplied
    ]


def check(part: Part, supplied: Collection[str] = (), positional: int = 0) -> None:
    """Refuse a target that cannot be called with its keys and with what the runner passes."""
    for name in missing_arguments(part, supplied)[positional:]:
        if name == "optimizer" and part.path.endswith("scheduler"):
            raise ConfigError(
                f"{part} takes an optimizer, as a torch scheduler does.",
                f"Use {part.path}=torch {part.path}.name={part.target}.",
            )
        raise ConfigError(f"{part} needs a value for {name}.", f"Add {part.path}.{name}=...")


def bind(part: Part, **supplied: Any) -> Callable[..., Any]:
    """The target with its keys filled in, secrets revealed and nested targets built."""
    part = replace(part, keys=reveal(part.keys))
    nested = _nested if part.keys.get("_recursive_", True) else lambda path, value: value
    keys = {
        key: nested(f"{part.path}.{key}", value)
        for key, value in part.keys.items()
        if key not in _RESERVED
    }
    arguments = nested(f"{part.path}._args_", part.keys.get("_args_", []))
    return partial(locate(part), *arguments, **{**supplied, **keys})


def function(part: Part, arguments: int) -> Any:
    """A function that takes this many arguments: the target itself, or the one that it returns."""
    if len(missing_arguments(part)) == arguments and not inspect.isclass(locate(part)):
        return bind(part)
    check(part)
    if not callable(result := bind(part)()):
        raise ConfigError(
            f"{part} returned a {type(result).__name__}, not a function.",
            "docs/own-parts.md shows what each part returns.",
        )
    return result


def _nested(path: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_nested(f"{path}.{index}", item) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if "_target_" not in value:
        return {key: _nested(f"{path}.{key}", item) for key, item in value.items()}
    part = Part(path, str(value["_target_"]), value)
    if value.get("_partial_"):
        missing_arguments(part)
        return bind(part)
    check(part)
    return bind(part)()

"""Importing optional dependencies, with an error that says what to install."""

from importlib import import_module
from typing import Any

from runner.base.errors import ConfigError, first_line


class MissingExtra(ConfigError):
    """An optional dependency is missing. Callers must not skip the file as unreadable."""


def optional_module(name: str, needed_for: object) -> Any:
    package = name.partition(".")[0]
    try:
        return import_module(name)
    except ModuleNotFoundError:
        raise MissingExtra(
            f"Reading {needed_for} needs {package}, which is not installed.",
            f"Install it: python -m pip install {package}",
        ) from None


def pretrained(kind: str, name: str, **keys: Any) -> Any:
    """From transformers: `kind` is a class such as AutoTokenizer."""
    maker = getattr(optional_module("transformers", name), kind)
    try:
        return maker.from_pretrained(name, **keys)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{name} cannot be loaded: {first_line(error)}", "Name a hub's model, or its folder."
        ) from None

"""Libraries that only some files need."""

from importlib import import_module
from pathlib import Path
from typing import Any

from runner.base.errors import ConfigError


class MissingExtra(ConfigError):
    """Never a reason to pass over a file."""


def optional_module(name: str, needed_for: Path) -> Any:
    package = name.partition(".")[0]
    try:
        return import_module(name)
    except ModuleNotFoundError:
        raise MissingExtra(
            f"Reading {needed_for} needs {package}, which is not installed.",
            f"Install it: python -m pip install {package}",
        ) from None

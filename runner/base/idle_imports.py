"""Importing what a command needs at its end while it only waits for its workers."""

import sys
from contextlib import suppress
from importlib import import_module

from runner.base.garbage_collection import importing

_wanted: list[str] = []


def import_when_idle(*modules: str) -> None:
    _wanted.extend(name for name in modules if name not in sys.modules)


def import_next() -> None:
    """Not in a thread, which would make a fork unsafe."""
    if _wanted:
        # Whoever needs the module imports it again, and gets the error.
        with suppress(Exception), importing():
            import_module(_wanted.pop(0))

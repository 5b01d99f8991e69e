"""Overrides as text: their keys, their quotes, and commands made of them."""

import re
import shlex
from collections.abc import Iterable, Sequence


def quote(text: str) -> str:
    """Hydra takes a backslash as an escape only before a quote, the closing one too."""
    return "'" + re.sub(r"(\\+)(?='|\Z)", r"\1\1", text).replace("'", "\\'") + "'"


def literal(text: str) -> str:
    """The value that Hydra reads as exactly this text."""
    plain = re.fullmatch(r"[A-Za-z_/][\w./-]*", text, re.ASCII)
    plain = plain if text.lower() not in ("true", "false", "null", "inf", "nan") else None
    return text if plain else quote(text.replace("${", "\\${"))


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def without(overrides: Iterable[str], *keys: str) -> list[str]:
    return [override for override in overrides if key_of(override) not in keys]


def command(words: Sequence[str]) -> str:
    """A command to paste into a shell."""
    return shlex.join(["python", "-m", "runner", *words])

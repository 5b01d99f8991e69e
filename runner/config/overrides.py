"""Overrides as text: their keys, their quotes, and commands made of them."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal

from runner.base.errors import show

PLACEHOLDER = re.compile(
    r"\{(?P<key>[^{}*]+)(?:\*(?P<factor>-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d\d?)?))?\}"
)


def quote(text: str) -> str:
    """Hydra takes a backslash as an escape only before a quote, the closing one too."""
    return "'" + re.sub(r"(\\+)(?='|\Z)", r"\1\1", text).replace("'", "\\'") + "'"


def literal(text: str) -> str:
    """The value that Hydra reads as exactly this text."""
    plain = re.fullmatch(r"[A-Za-z_/][\w./-]*", text, re.ASCII)
    reserved = text.lower() in ("true", "false", "null", "inf", "nan")
    return text if plain and not reserved else quote(text.replace("${", "\\${"))


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def without(overrides: Iterable[str], *keys: str) -> list[str]:
    return [override for override in overrides if key_of(override) not in keys]


def filled(
    words: Sequence[str], values: Mapping[str, object], typed: Mapping[str, str]
) -> list[str]:
    """Each `{key}` becomes its value as it was `typed`, within its word. Other braces stay.

    `{key*NUMBER}` scales a number, and a whole number stays whole.
    """

    def fill(match: re.Match[str]) -> str:
        if (key := match["key"]) not in values:
            return match[0]
        value = values[key]
        if match["factor"] and isinstance(value, int | float):
            scaled = Decimal(repr(value)) * Decimal(match["factor"])
            return str(round(scaled) if isinstance(value, int) else float(scaled))
        return typed.get(f"{key}={show(value)}", show(value))

    return [PLACEHOLDER.sub(fill, word) for word in words]


def command(words: Sequence[str]) -> str:
    """A command to paste into a shell."""
    return shlex.join(["python", "-m", "runner", *words])


def names_launcher(word: str) -> bool:
    return key_of(word).startswith(("hydra/launcher", "hydra.launcher."))

"""Overrides as text: their keys, their quotes, and commands made of them."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

from runner.base.errors import show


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


def filled(
    words: Sequence[str], values: Mapping[str, object], typed: Mapping[str, str]
) -> list[str]:
    """Each `{key}` becomes its value as it was `typed`, within its word. Other braces stay."""
    texts = {f"{{{k}}}": typed.get(f"{k}={show(v)}", show(v)) for k, v in values.items()}
    keys = re.compile("|".join(map(re.escape, texts)))
    return [keys.sub(lambda match: texts[match[0]], word) for word in words]


def command(words: Sequence[str]) -> str:
    """A command to paste into a shell."""
    return shlex.join(["python", "-m", "runner", *words])


def names_launcher(word: str) -> bool:
    return key_of(word).startswith(("hydra/launcher", "hydra.launcher."))

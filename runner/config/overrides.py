"""Overrides as people type them, put into Hydra's grammar."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from runner.errors import ConfigError

# What marks a value as more than plain text to Hydra.
_SYNTAX = re.compile(r"""^['"\[{]|^\w+\(|\$\{""")


def tidy(word: str) -> str:
    """Add the quotes and the `+` that Hydra needs, where the meaning is plain without them."""
    key, equals, value = word.partition("=")
    if not equals and not word.startswith("~"):
        raise ConfigError(
            f"{word} is neither a command nor an override.",
            "Write key=value, with no spaces around = or after commas. --help lists the commands.",
        )
    if key in ("experiment", "param_groups") and not value.startswith("{"):
        word = f"+{word}"
    if _is_one_path(key, value):
        word = f"{key}={quote(value)}"
    elif equals and not _SYNTAX.search(value):
        # The commas of a piecewise spec are its own, not a sweep's.
        if key.endswith("scheduler.spec"):
            word = f"{key}={quote(value)}"
        elif not _parses(word):
            items = [i if _parses(f"key={i}") else quote(i) for i in value.split(",")]
            word = f"{key}={','.join(items)}"
    parse(word)
    return word


def _is_one_path(key: str, value: str) -> bool:
    """Commas and brackets in the name of a file are its own."""
    if re.fullmatch(r"[\w./-]*", value, re.ASCII) or value[0] in "'\"":
        return False
    if key.lstrip("+") in ("hydra.run.dir", "hydra.sweep.dir"):
        return True
    return key.endswith(("path", "dir", "root", "branch_from")) and os.path.exists(  # noqa: PTH110
        os.path.expanduser(value)  # noqa: PTH111
    )


def parse(word: str) -> Override:
    try:
        return OverridesParser.create().parse_override(word)
    except HydraException as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(
            f"{word} is not an override that Hydra can read: {reason}",
            "Write key=value. Put text with brackets or commas in two pairs of quotes: "
            "\"key='a,b'\".",
        ) from None


def _parses(word: str) -> bool:
    try:
        parse(word)
    except ConfigError:
        return False
    return True


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def assignment(key: str, text: str) -> str:
    """The override that sets `key` to exactly this text."""
    plain = re.fullmatch(r"[A-Za-z_/][\w./-]*", text, re.ASCII)
    plain = plain if text.lower() not in ("true", "false", "null", "inf", "nan") else None
    return f"{key}={text if plain else quote(text.replace('${', chr(92) + '${'))}"


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def without(overrides: Iterable[str], *keys: str) -> list[str]:
    return [override for override in overrides if key_of(override) not in keys]


def command(words: Sequence[str]) -> str:
    """A command to paste into a shell."""
    return shlex.join(["python", "-m", "runner", *words])

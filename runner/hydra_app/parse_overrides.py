"""Parsing `key=value` overrides as people type them, and expanding them into a sweep's jobs."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from itertools import accumulate, product
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep, ValueType
from hydra.errors import HydraException
from hydra.types import RunMode

from runner.base.errors import ConfigError, first_line, show
from runner.config.overrides import key_of, quote
from runner.config.sections import LimitKeys
from runner.config.suggestions import option_named
from runner.schema.yaml_limits import MAX_DEPTH, too_deep

_FOLDER_KEYS = ("hydra.run.dir", "hydra.sweep.dir")
# What marks a value as more than plain text to Hydra.
_SYNTAX = re.compile(r"""^['"\[{]|^\w+\(|\$\{""")
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
_NONE = re.compile(_QUOTED.pattern + r"|(?:^|(?<=[,\[:])|(?<=[,:] ))None(?=$|[,\]}])")


def normalize_override(word: str) -> str:
    """Add the quotes and the `+` that Hydra needs, where the meaning is plain without them."""
    key, equals, value = word.partition("=")
    if not equals and not word.startswith("~"):
        hint = f"Did you mean {meant}? " if (meant := option_named(word)) else ""
        raise ConfigError(
            f"{word} is neither a command nor an override.",
            f"{hint}Write key=value, with no spaces around = or after commas. --help lists the "
            "commands.",
        )
    if key == "study.score" and value != "null" and not _QUOTED.fullmatch(value):
        # A regular expression, whose quotes the shell has removed.
        return f"{key}={quote(value)}"
    nesting = accumulate((c in "[{(") - (c in "]})") for c in _QUOTED.sub("", value))
    if key.count(".") + max(nesting, default=0) > MAX_DEPTH:
        raise too_deep(f"{word[:40]}...")
    # Python's spelling, which wandb's agent writes.
    if key.lstrip("+") not in _FOLDER_KEYS:
        value = _NONE.sub(lambda match: "null" if match[0] == "None" else match[0], value)
    word = key + equals + value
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
    """Whether the value is a path, whose commas, brackets and digits are not Hydra's syntax."""
    if not value or value[0] in "'\"":
        return False
    plain = re.fullmatch(r"[\w./-]*", value, re.ASCII)
    if key.lstrip("+") in _FOLDER_KEYS:
        # Hydra would read 007 as 7, and 1e3 as 1000.0.
        return not plain or parse(f"key={value}").value() != value
    if plain:
        return False
    names_path = key.endswith(("path", "dir", "root", "branch_from"))
    return names_path and os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111


_parser = cache(OverridesParser.create)


@lru_cache(maxsize=4096)
def parse(word: str) -> Override:
    try:
        override = _parser().parse_override(word)
    except HydraException as error:
        raise ConfigError(
            f"{word} is not an override that Hydra can read: {first_line(error)}",
            "Write key=value. Put text with brackets or commas in two pairs of quotes: "
            "\"key='a,b'\".",
        ) from None
    # Hydra lets an interval stand in a list, and then cannot store it.
    if "interval" in word and repr(override.value()).rfind("IntervalSweep(") > 0:
        raise _not_an_interval(word)
    return override


def _not_an_interval(word: str) -> ConfigError:
    key = key_of(word)
    return ConfigError(
        f"{word} is not one interval between two plain numbers.",
        f"Write '{key}=interval(0,0.2)', with no quotes inside, and 0.2 for 20%. For an item of a "
        f"list, write '{key}.0=interval(...)'.",
    )


def _parses(word: str) -> bool:
    try:
        parse(word)
    except ConfigError:
        return False
    return True


def check_sweeps(overrides: list[Override], mode: RunMode) -> None:
    for override in overrides:
        if override.is_sweep_override() and override.is_hydra_override():
            raise ConfigError(
                f"{override.input_line} holds several values, but Hydra's keys take one.",
                "To keep a comma, put the value in two pairs of quotes: \"key='a,b'\".",
            )
        if override.is_sweep_override() and mode == RunMode.RUN:
            raise ConfigError(
                f"{override.input_line} holds several values.",
                "Add -m to sweep over them. A list goes in brackets: key=[a,b].",
            )


def expand(
    params: Mapping[str, Any],
    overrides: Sequence[str],
    loader: ConfigLoader | None,
    most: int = LimitKeys.jobs,
) -> list[list[str]]:
    """The overrides of each job. A typed one replaces the same key in a preset's `params`."""
    parser = OverridesParser.create(config_loader=loader)
    axes: dict[str, list[str]] = {}
    preset = [normalize_override(f"{key}={value}") for key, value in params.items()]
    for word in [*preset, *overrides]:
        (override,) = parser.parse_overrides([word])
        key = override.get_key_element()
        if not override.is_sweep_override():
            values = [word]
        elif not override.is_discrete_sweep():
            raise ConfigError(
                f"{word} has no end of values.",
                "List them (key=a,b,c), or have `python -m runner study` tune the key.",
            )
        elif key.startswith(("compare.", "sweep.", "study.", "limits.")):
            raise ConfigError(f"{word} sweeps a key of the sweep itself.", "Give it one value.")
        elif isinstance(span := override.value(), RangeSweep) and _length(span) > most:
            raise _too_many(word, _length(span), most)
        else:
            try:
                values = [f"{key}={value}" for value in override.sweep_string_iterator()]
            except HydraException as error:
                raise ConfigError(f"{word} cannot be expanded: {error}") from None
            if override.value_type == ValueType.GLOB_CHOICE_SWEEP:
                # `custom` only stands in for a user's `_target_`.
                values = [value for value in values if value != f"{key}=custom"]
        if not values:
            raise ConfigError(f"{word} has no values, so the sweep has no jobs.", "Correct it.")
        axes[key_of(word)] = values
    if (jobs := math.prod(map(len, axes.values()))) > most:
        sizes = [f"{len(values):,} of {key}" for key, values in axes.items() if len(values) > 1]
        raise _too_many(f"A sweep over {' and '.join(sizes)}", jobs, most)
    return [list(job) for job in product(*axes.values())]


def _length(span: RangeSweep) -> float:
    if not span.step:
        raise ConfigError("A range with a step of 0 has no end.", "Give it another step.")
    return float((span.stop or 0) - (span.start or 0)) / span.step


def _too_many(what: str, jobs: float, most: int) -> ConfigError:
    return ConfigError(
        f"{what} makes {jobs:,.0f} jobs, and the limit is {most:,}.",
        "Sweep fewer values, or raise limits.jobs. A study chooses its own rates and seeds.",
    )


def single_value(word: str) -> tuple[str, Any] | None:
    """The key and the value, unless the override sweeps or deletes."""
    override = parse(word)
    if override.is_sweep_override() or override.is_delete():
        return None
    return override.key_or_group, override.value()


def interval_of(word: str) -> tuple[float, float, set[str]] | None:
    """The ends and the tags, if the word is an override with one. `int(...)` gives ints."""
    if not re.match(r"(?!-|study\.score)[^=]+=(.*[^\w/.-])?interval\s*\(", word):
        return None
    span = parse(word).value() if _parses(word) else None
    if not isinstance(span, IntervalSweep) or span.start is None or span.end is None:
        raise _not_an_interval(word)
    return span.start, span.end, span.tags


def swept_keys(jobs: Sequence[Sequence[str]]) -> list[str]:
    """The keys that differ among the jobs that `expand` gave."""
    return [key_of(words[0]) for words in zip(*jobs, strict=True) if len(set(words)) > 1]


def as_typed(overrides: Sequence[str]) -> dict[str, str]:
    """The user's spelling of each unquoted value: `ema=True` gives {"ema=true": "True"}."""
    typed = {}
    for key, _, values in (word.partition("=") for word in overrides):
        for text in values.split(",") if re.fullmatch(r"[\w.,+-]+", values) else ():
            if pair := single_value(normalize_override(f"{key}={text}")):
                typed[f"{pair[0]}={show(pair[1])}"] = text
    return typed

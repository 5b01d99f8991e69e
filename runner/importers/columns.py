"""Which columns or keys of other people's runs are the score, the entry, the rate and the seed."""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from runner.base import console
from runner.base.errors import ConfigError, show
from runner.base.metrics import direction
from runner.importers import column_names
from runner.importers.column_names import called, plain_metric, spelt_like
from runner.tabular.parse_numbers import NumberFormat, is_missing

_DIGIT = re.compile(r"\d")


@dataclass(frozen=True)
class Hints:
    """`compare`'s flags."""

    metric: str | None = None
    entry: str | None = None
    lr: str | None = None
    seed: str | None = None
    pattern: str | None = None
    decimal: str | None = None
    # compare.by and compare.tune.
    by: Sequence[str] | None = None
    tune: Sequence[str] = ()


@dataclass
class Ledger:
    """Runs that name things alike: one table's, or one trainer's."""

    name: str
    places: list[Path]
    # For each run, its keys and its results. A table's row is both.
    keys: list[dict[str, Any]]
    results: list[dict[str, Any]]
    # For each run, when it last logged each result, and its `Trail.ending`.
    steps: list[Mapping[str, float]]
    endings: list[str | None]
    notation: NumberFormat = field(default_factory=NumberFormat)
    # Those of the keys that came from --pattern.
    preferred: Collection[str] = ()

    def __post_init__(self) -> None:
        self.column = cache(self._column)
        self._text = cache(self._as_text)

    @property
    def key_names(self) -> list[str]:
        return _names(self.keys)

    @cached_property
    def result_names(self) -> list[str]:
        return _names(self.results)

    def _column(self, name: str) -> list[str]:
        """As texts that are equal where the cells mean the same."""
        cells = (row.get(name) for row in self.keys)
        return [self._text(c if isinstance(c, str | None) else show(c)) for c in cells]

    def _as_text(self, cell: str | None) -> str:
        if cell is None or not cell.strip():
            return ""
        number = self.notation.parse(cell)
        if number is None or (cell.isdigit() and len(cell) > 7):
            return " ".join(cell.split()).casefold().removesuffix(".")
        return f"{number:.7g}" if number % 1 else f"{number:.15g}"

    def varies(self, name: str) -> bool:
        return len(set(self.column(name)) - {""}) > 1


@dataclass(frozen=True)
class Columns:
    metric: str
    entry: list[str]
    lr: str | None
    seed: str | None
    # Those that separate rankings, and those that are tuned beside the rate.
    setting: list[str]
    tuned: list[str]


def choose(ledger: Ledger, hints: Hints) -> Columns:
    """Prints what it had to guess."""
    names = ledger.key_names
    metric = _metric(ledger, hints.metric)
    settings = [n for n in names if n != metric and not column_names.is_measured(n)]
    lr = _one(ledger, "lr", hints.lr, spelt_like(column_names.RATE, settings))
    seed = _one(ledger, "seed", hints.seed, spelt_like(column_names.SEED, settings))
    tuned = [name for key in hints.tune for name in called(key, names) if name != lr]
    if hints.by is None:
        setting = [n for n in spelt_like(column_names.SETTING, settings) if ledger.varies(n)]
    else:
        setting = [name for key in hints.by for name in called(key, names)]
    if hints.entry:
        asked = [hints.entry] if called(hints.entry, names) else hints.entry.split(",")
        entry = [_given("entry", name.strip(), names, ledger) for name in asked]
    else:
        usual = [n for n in spelt_like(column_names.ENTRY, settings) if n not in setting]
        patterned = [n for n in ledger.preferred if n not in (lr, seed, *setting, *tuned)]
        entry = patterned or list(filter(None, [_one(ledger, "entry", None, usual)]))
    setting = [name for name in setting if name not in (*entry, *tuned)]
    columns = Columns(metric, entry, lr, seed, setting, tuned)
    _require_repeats(ledger, columns, settings, hints)

    guesses = {"metric": metric, "entry": ",".join(entry), "lr": lr, "seed": seed}
    words = [w for flag, name in guesses.items() if name for w in (f"--{flag}", name)]
    lacking = " or ".join(flag for flag in ("lr", "seed") if not guesses[flag])
    remark = f", with no {lacking}" * bool(lacking)
    runs = console.count(len(ledger.keys), "run")
    console.say(f"{ledger.name}: {runs}, read as {shlex.join(words)}{remark}.")
    return columns


def _metric(ledger: Ledger, asked: str | None) -> str:
    def values(name: str) -> set[str]:
        return {show(row.get(name)) for row in ledger.results if not is_missing(row.get(name))}

    names = ledger.result_names
    if asked:
        return _given("metric", asked, names, ledger)
    scores = [
        n for n in filter(column_names.is_measured, names) if _DIGIT.search(" ".join(values(n)))
    ]
    held_out = [name for name in scores if plain_metric(name).startswith("val/")]
    found = (
        called("val/loss", scores)
        or [name for name in held_out if direction(plain_metric(name))]
        or [name for name in held_out if len(values(name)) > 1]
        or [name for name in scores if direction(plain_metric(name))]
    )
    if len(found) != 1:
        raise _ambiguous(ledger, "metric", found, names)
    return found[0]


def _one(ledger: Ledger, flag: str, asked: str | None, usual: list[str]) -> str | None:
    if asked:
        return None if asked == "none" else _given(flag, asked, ledger.key_names, ledger)
    varying = [name for name in usual if ledger.varies(name)]
    found = (
        [name for name in usual if name in ledger.preferred]
        or varying
        or sorted(usual, key=len)[:1]
    )
    # Two names for one thing are one candidate.
    shapes = {
        tuple(_numbered(ledger.column(n)) if flag == "entry" else ledger.column(n)) for n in found
    }
    if len(shapes) > 1:
        raise _ambiguous(ledger, flag, found, found)
    return min(found, key=len, default=None)


def _numbered(values: Sequence[str]) -> list[int]:
    first: dict[str, int] = {}
    return [first.setdefault(value, len(first)) for value in values]


def _given(flag: str, asked: str, names: Sequence[str], ledger: Ledger) -> str:
    found = called(asked, names)
    if len(found) != 1:
        raise ConfigError(
            f"--{flag} {asked} is {'ambiguous in' if found else 'not in'} {ledger.name}.",
            f"Use one of: {_some(found or names)}.",
        )
    return found[0]


def _ambiguous(
    ledger: Ledger, flag: str, found: Sequence[str], names: Sequence[str]
) -> ConfigError:
    several = " Several go between commas." * (flag == "entry")
    return ConfigError(
        f"In {ledger.name}, {len(found) or 'no'} names look like the {flag}.",
        f"Give --{flag} one of: {_some(found or names)}.{several}",
    )


def _require_repeats(ledger: Ledger, columns: Columns, settings: list[str], hints: Hints) -> None:
    """Runs that are averaged as repeats must differ in nothing that could matter."""
    fixed = [*columns.entry, *columns.setting, *columns.tuned, *filter(None, [columns.lr])]
    cells = list(zip(*map(ledger.column, fixed), strict=True)) or [()] * len(ledger.keys)
    seeds = ledger.column(columns.seed) if columns.seed else range(len(cells))
    repeated = len(set(zip(cells, seeds, strict=True))) < len(cells)

    def differs(name: str) -> bool:
        within = defaultdict(set)
        for cell, value in zip(cells, ledger.column(name), strict=True):
            within[cell].add(value)
        return any(len(values - {""}) > 1 for values in within.values())

    def is_unique(name: str) -> bool:
        return 2 * len(set(ledger.column(name))) > len(cells)

    others = [n for n in settings if n not in (*fixed, columns.seed)]
    others = [n for n in others if not column_names.is_bookkeeping(n, is_unique(n)) and differs(n)]
    # In a table, what has a value of its own in most rows was measured, or names the run.
    measured = [n for n in others if ledger.keys is ledger.results and is_unique(n)]
    others = [name for name in others if name not in measured]
    if measured and not (columns.lr or columns.seed or hints.lr):
        raise ConfigError(
            f"{ledger.name} has no usual name for the rate or the seed.",
            f"Give --lr one of: {_some(measured)}. Or say that the rows are repeats: --lr none.",
        )
    both = shlex.quote(",".join([*columns.entry, *others[:4]]))
    if others and (repeated or not hints.entry):
        pool = f" To pool them, add --entry {shlex.quote(','.join(columns.entry))}."
        raise ConfigError(
            f"In {ledger.name}, runs of one entry and rate also differ in: {_some(others)}.",
            f"To make entries of those, add --entry {both}."
            + pool * bool(columns.entry and not repeated)
            + " If one is the rate, name it with --lr." * (not columns.lr),
        )
    if others:
        console.warn(f"Runs that are taken as repeats differ in: {_some(others)}.")
    elif not columns.entry and len(cells) > 1 and (repeated or columns.setting or not columns.seed):
        raise ConfigError(
            f"Nothing in {ledger.name} says which entry each run is of.",
            f"Give --entry one of: {_some(ledger.key_names)}. Or take it from the paths: "
            "--pattern '{scheduler}_lr{lr}_s{seed}'.",
        )


def pattern_of(text: str) -> re.Pattern[str]:
    """`{scheduler}_lr{lr}_s{seed}`, as whole names within a path. `*` is any text in a name."""
    kinds = {"lr": r"\d*\.?\d+(?:[eE][-+]?\d+)?", "seed": r"\d+"}
    pieces = re.split(r"\{([A-Za-z_]\w*)\}", text.strip("/"))
    fields = pieces[1::2]
    if not 0 < len(fields) == len(set(fields)) or len(fields) + text.count("*") > 8:
        raise ConfigError(
            f"--pattern {text} does not name 1 to 8 different keys.",
            "Write it like '{scheduler}_lr{lr}_s{seed}'.",
        )
    pieces[::2] = [re.escape(piece).replace(r"\*", "[^/]*?") for piece in pieces[::2]]
    pieces[1::2] = [f"(?P<{name}>{kinds.get(name, '[^/]+?')})" for name in fields]
    # The last place that fits: the folders above the runs are not theirs.
    return re.compile(f"(?:.*/)?{''.join(pieces)}(?=/|$)")


def _names(rows: Sequence[dict[str, Any]]) -> list[str]:
    found: dict[str, None] = {}
    for row in rows:
        found.update(
            (name, None) for name in row if name not in found and not is_missing(row[name])
        )
    return list(found)


def _some(names: Sequence[str], most: int = 40) -> str:
    return (
        ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most) or "none"
    )

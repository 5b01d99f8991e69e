"""Deciding which columns or keys of imported runs are the metric, entry, rate and seed."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from runner.base import console
from runner.base.errors import ConfigError, show
from runner.base.metrics import direction
from runner.importers import column_names
from runner.importers.column_names import is_metric, matching_names, names_ending_in, standard_name
from runner.importers.imported_runs import RunTable
from runner.tabular.parse_numbers import is_missing


@dataclass(frozen=True)
class ImportOptions:
    """`compare`'s flags, and its keys compare.by, compare.tune and compare.forecast."""

    metric: str | None = None
    entry: str | None = None
    lr: str | None = None
    seed: str | None = None
    pattern: str | None = None
    decimal: str | None = None
    by: Sequence[str] | None = None
    tune: Sequence[str] = ()
    forecast: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Columns:
    metric: str
    entry: list[str]
    lr: str | None
    seed: str | None
    # Runs that differ in these are ranked apart.
    setting: list[str]
    # These are tuned, as the rate is.
    tuned: list[str]


def guess_columns(table: RunTable, options: ImportOptions) -> Columns:
    """Prints the guess as the flags that would give it."""
    names, metric = table.key_names(), _guess_metric(table, options.metric)
    keys = [name for name in names if name != metric and not is_metric(name)]
    lr = _guess_key(table, "lr", options.lr, names_ending_in(column_names.RATE, keys))
    seed = _guess_key(table, "seed", options.seed, names_ending_in(column_names.SEED, keys))
    tuned = [name for key in options.tune for name in matching_names(key, names) if name != lr]
    if options.by is None:
        setting = list(filter(table.varies, names_ending_in(column_names.SETTING, keys)))
    else:
        setting = [name for key in options.by for name in matching_names(key, names)]
    if options.forecast:
        setting = [*dict.fromkeys([*setting, *_forecast_columns(table, options.forecast, keys)])]
    if asked := options.entry:
        parts = [asked] if matching_names(asked, names) else asked.split(",")
        entry = [_look_up(table, "entry", part.strip(), names) for part in parts]
    elif not (entry := [n for n in table.pattern_keys if n not in (lr, seed, *setting, *tuned)]):
        usual = [n for n in names_ending_in(column_names.ENTRY, keys) if n not in setting]
        entry = list(filter(None, [_guess_key(table, "entry", None, usual)]))
    setting = [name for name in setting if name not in (*entry, *tuned)]
    columns = Columns(metric, entry, lr, seed, setting, tuned)
    if options.forecast and lr:
        _refuse_checkpoints(table, lr, [*setting, *entry, *filter(None, [seed])], keys)
    _require_true_repeats(table, columns, keys, options)

    guesses = {"metric": metric, "entry": ",".join(entry), "lr": lr, "seed": seed}
    flags = shlex.join(w for flag, name in guesses.items() if name for w in (f"--{flag}", name))
    if lacking := " or ".join(flag for flag in ("lr", "seed") if not guesses[flag]):
        flags += f", with no {lacking}"
    console.say(f"{table.name}: {console.count(len(table.runs), 'run')}, read as {flags}.")
    return columns


def _forecast_columns(table: RunTable, asked: Mapping[str, float], keys: list[str]) -> list[str]:
    """Those that the forecast follows, and a batch size that varies: it holds for only one."""
    names = table.key_names()
    for key in asked:
        if len(matching_names(key, names)) != 1:
            raise ConfigError(
                f"compare.forecast holds {key}, which is not one column or key of {table.name}.",
                f"Use one of: {_listed(names)}.",
            )
    batch = filter(table.varies, names_ending_in(column_names.BATCH, keys))
    return [*(matching_names(key, names)[0] for key in asked), *batch]


def _refuse_checkpoints(table: RunTable, lr: str, known: Sequence[str], keys: list[str]) -> None:
    """A name that goes with one rate, but with several rows, is one run's."""
    for name in names_ending_in(f"{column_names.NAME}|^(run_)?id", keys):
        runs = len(set(table.column(name)))
        if name not in known and 1 < runs == len(set(table.groups([name, lr]))) < len(table.runs):
            raise ConfigError(
                f"In {table.name}, one {name} has rows at several sizes, like one run's "
                "checkpoints. Those say little about a run whose schedule ends there.",
                f"Give the final scores of whole runs. If these are, remove the column {name}.",
            )


def _guess_metric(table: RunTable, asked: str | None) -> str:
    def values(name: str) -> set[str]:
        cells = (run.metrics.get(name) for run in table.runs)
        return {show(cell) for cell in cells if not is_missing(cell)}

    names = table.metric_names()
    if asked:
        return _look_up(table, "metric", asked, names)
    scores = [name for name in names if is_metric(name) and re.search(r"\d", "".join(values(name)))]
    held_out = [name for name in scores if standard_name(name).startswith("val/")]
    found = (
        matching_names("val/loss", scores)
        or [name for name in held_out if direction(standard_name(name))]
        or [name for name in held_out if len(values(name)) > 1]
        or [name for name in scores if direction(standard_name(name))]
        or scores
    )
    if len(found) != 1:
        raise _ambiguous(table, "metric", len(found), found or names)
    return found[0]


def _guess_key(table: RunTable, flag: str, asked: str | None, usual: list[str]) -> str | None:
    if asked:
        return None if asked == "none" else _look_up(table, flag, asked, table.key_names())
    found = (
        [name for name in usual if name in table.pattern_keys]
        or list(filter(table.varies, usual))
        or sorted(usual, key=len)[:1]
    )
    # Columns that say the same are one candidate. For entries, it is enough that they group alike.
    if flag == "entry":
        same = all(len(set(table.column(n))) == len(set(table.groups(found))) for n in found)
    else:
        same = all(table.column(name) == table.column(found[0]) for name in found)
    if not same:
        raise _ambiguous(table, flag, len(found), found)
    return min(found, key=len, default=None)


def _look_up(table: RunTable, flag: str, asked: str, names: Sequence[str]) -> str:
    if len(found := matching_names(asked, names)) != 1:
        raise ConfigError(
            f"--{flag} {asked} is {'ambiguous in' if found else 'not in'} {table.name}.",
            f"Use one of: {_listed(found or names)}.",
        )
    return found[0]


def _ambiguous(table: RunTable, flag: str, count: int, choices: Sequence[str]) -> ConfigError:
    fix = f"Give --{flag} one of: {_listed(choices)}."
    if flag == "entry":
        fix += " Several go between commas."
    return ConfigError(f"In {table.name}, {count or 'no'} names look like the {flag}.", fix)


def _require_true_repeats(
    table: RunTable, columns: Columns, keys: list[str], options: ImportOptions
) -> None:
    """Runs that will be averaged as repeats must differ in no key that could matter."""
    fixed = [*columns.entry, *columns.setting, *columns.tuned, *filter(None, [columns.lr])]
    groups = table.groups(fixed)
    seed_repeats = columns.seed and len(set(table.groups([*fixed, columns.seed]))) < len(groups)

    def differs_within_a_group(name: str) -> bool:
        pairs = {pair for pair in zip(groups, table.column(name), strict=True) if pair[1]}
        return len(pairs) > len(dict(pairs))

    def mostly_unique(name: str) -> bool:
        return 2 * len(set(table.column(name))) > len(groups)

    others = [n for n in keys if n not in (*fixed, columns.seed) and differs_within_a_group(n)]
    others = [name for name in others if not column_names.is_bookkeeping(name, mostly_unique(name))]
    # In a file, a column with another value in most rows was measured, or names the run.
    measured = [name for name in others if table.is_file and mostly_unique(name)]
    others = [name for name in others if name not in measured]
    if measured and not (columns.lr or columns.seed or options.lr):
        raise ConfigError(
            f"{table.name} has no usual name for the rate or the seed.",
            f"Give --lr one of: {_listed(measured)}. Or say that the rows are repeats: --lr none.",
        )
    if others and (seed_repeats or not options.entry):
        both = shlex.quote(",".join([*columns.entry, *others[:4]]))
        fix = f"To make entries of those, add --entry {both}."
        if columns.entry and not seed_repeats:
            fix += f" To pool them, add --entry {shlex.quote(','.join(columns.entry))}."
        if not columns.lr:
            fix += " If one is the rate, name it with --lr."
        raise ConfigError(
            f"In {table.name}, runs of one entry and rate also differ in: {_listed(others)}.", fix
        )
    if others:
        console.warn(f"Runs that are taken as repeats differ in: {_listed(others)}.")
    elif columns.entry or (options.forecast and not seed_repeats):
        return
    elif groups[1:] and (seed_repeats or columns.setting or not columns.seed):
        raise ConfigError(
            f"Nothing in {table.name} says which entry each run belongs to.",
            f"Give --entry one of: {_listed(table.key_names())}. Or take it from the paths: "
            "--pattern '{scheduler}_lr{lr}_s{seed}'.",
        )


def _listed(names: Sequence[str], most: int = 40) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more or "none"

"""What a study compares: overrides in, entries and settings out."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from runner.base.errors import ConfigError, show
from runner.base.files import absolute
from runner.base.metrics import direction
from runner.config.job import read_section
from runner.config.sections import CompareKeys, StudyKeys, SweepKeys, TuningMetric
from runner.hydra_app.parse_overrides import expand, normalize_override, single_value, swept_keys
from runner.importers.column_names import standard_name
from runner.schema.keys import Natural, Positive, Text, read_value

_OUR_SECTIONS = ("study", "compare", "sweep")


@dataclass(frozen=True)
class EntrySpec:
    """One of the things compared, before any run."""

    label: str
    # Its swept keys.
    params: dict[str, Any]
    # The rate that its search starts from, or None if it brings its own rates.
    start: float | None
    # For our trainer: the words after `python -m runner` that train it, but for the rate.
    words: list[str] | None = None
    # Its shortest run, as a share of the full length, and why that is 1 against the user's wish.
    shortest: float = 1.0
    why_full_length: str | None = None


@dataclass(frozen=True)
class Space:
    entries: list[EntrySpec]
    folder: Path
    keys: StudyKeys
    compare: CompareKeys
    sweep: SweepKeys
    first_seed: int
    # For our trainer: its models, data, optimizers and budgets.
    subject: dict[str, list[Any]] = field(default_factory=dict)
    # For a user's: the keys that every run is given.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    # False for a command that takes no seed.
    seeded: bool = True


def free_space(overrides: Sequence[str]) -> Space:
    """For a user's function or command, whose keys may be any but our own sections'."""
    jobs = expand({}, list(map(normalize_override, overrides)), None)
    refuse_swept(swept := swept_keys(jobs), "lr")
    given = [dict(filter(None, map(single_value, words))) for words in jobs]
    first, sections = given[0], dict[str, dict[str, Any]]()
    for key, value in first.items():
        section, dot, name = key.partition(".")
        if dot and section in _OUR_SECTIONS:
            sections.setdefault(section, {})[name] = value
    if "dir" in first or "hydra.sweep.dir" in swept:
        raise ConfigError("The study gives each run its dir.", "Set one hydra.sweep.dir.")
    if "length" in first and first.get("study.length") is not None:
        raise ConfigError(
            "With study.length, the study gives each run its length.",
            "Rename your key `length`, or leave it out.",
        )
    if "optimizer.lr" in first:
        raise ConfigError("optimizer.lr is a key of our trainer.", "For yours, write lr=...")

    chosen, ours = ("lr", "seed", "hydra.sweep.dir", *swept), tuple(f"{s}." for s in _OUR_SECTIONS)
    fixed = {k: v for k, v in first.items() if k not in chosen and not k.startswith(ours)}
    own = [{key: params[key] for key in swept} for params in given]
    own = list({json.dumps(params): params for params in own}.values())
    labels = [_label(params, bare=True) or show(fixed.get("scheduler", "train")) for params in own]
    if len(set(labels)) < len(labels):
        labels = [_label(params, bare=False) for params in own]
    start = read_value(Positive, first.get("lr", 0.001), "lr")
    default_folder = f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}_study"
    keys = read_section(StudyKeys, sections, "study")
    shortest = max(keys.min_length, 1 / keys.length) if keys.length else 1.0
    why = (
        "give study.length to allow short runs" if not keys.length and keys.min_length < 1 else None
    )
    return Space(
        entries=[
            EntrySpec(*pair, start, None, shortest, why) for pair in zip(labels, own, strict=True)
        ],
        folder=absolute(str(first.get("hydra.sweep.dir", default_folder))),
        keys=keys,
        compare=_compare_keys(sections.get("compare", {})),
        sweep=read_section(SweepKeys, sections, "sweep"),
        first_seed=read_value(Natural, first.get("seed", 0), "seed"),
        fixed=fixed,
    )


def refuse_swept(swept: Sequence[str], rate_key: str) -> None:
    for key in swept:
        if key in (rate_key, "lr_scale", "seed"):
            raise ConfigError(
                f"{key} is swept, but a study chooses its own rates and seeds.",
                "Give it one value, to start from. study.lr_range=[low,high] limits the rates, and "
                "study.max_runs the runs.",
            )


def require_only_the_rate_tuned(keys: CompareKeys) -> None:
    if not keys.tune or set(keys.tune) - {"lr", *CompareKeys.tune}:
        raise ConfigError(
            f"compare.tune={show(keys.tune)}, but a study tunes the rate, and nothing else.",
            "Leave it out: each value of a swept key is then an entry, with its own tuned rate.",
        )


def _compare_keys(given: dict[str, Any]) -> CompareKeys:
    # A user's metric needs no val/ in its name.
    metric = read_value(Text, given.pop("metric", "val/loss"), "compare.metric")
    if metric.startswith("test/"):
        read_value(TuningMetric, metric, "compare.metric")
    keys = read_section(CompareKeys, {"compare": given}, "compare")
    require_only_the_rate_tuned(keys)
    if keys.by:
        raise ConfigError(
            f"compare.by={show(keys.by)}, but a study has one answer.",
            "Make a study of each value.",
        )
    return CompareKeys(metric, keys.mode or direction(standard_name(metric)))


def _label(params: dict[str, Any], bare: bool) -> str:
    """`cosine warmup=5%`: a name stands alone, and a quantity needs its key."""

    def word(key: str, value: Any) -> str:
        named = isinstance(value, str) and (key == "scheduler" or value[:1].isalpha())
        return value if named and bare else f"{key}={show(value)}"

    return " ".join(word(key, value) for key, value in params.items())

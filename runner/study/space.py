"""What a study compares: overrides in, entries and settings out."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from runner.analysis.observations import Trial
from runner.analysis.study_model.target import Target
from runner.analysis.study_model.tuned_key import TunedKey
from runner.base.errors import ConfigError, show, suggest
from runner.base.files import absolute
from runner.base.metrics import direction
from runner.config.job import read_section
from runner.config.overrides import key_of
from runner.config.sections import CompareKeys, StudyKeys, SweepKeys, TuningMetric
from runner.hydra_app.parse_overrides import expand, normalize_override, single_value, swept_keys
from runner.importers.column_names import standard_name
from runner.schema.keys import Natural, Positive, Text, read_value
from runner.study.intervals import take_intervals
from runner.study.targets import length_target, size_target, whole_share

_OUR_SECTIONS = ("study", "compare", "sweep")
_SIZE = re.compile(
    r".*batch_?(size)?|bsz?|(\w+_)?accum(ulate|ulation)?(_\w+)?"
    r"|((max|num|n|train|total)_)*(epochs|steps|iters|iterations)"
)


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
    # Its shortest run, as a share of the longest, and why that is 1 against the user's wish.
    shortest: float = 1.0
    why_full_length: str | None = None
    # The names of the tuned keys that it has, and of those that are shares of the run.
    keys: tuple[str, ...] = ()
    shares: frozenset[str] = frozenset()
    # An index into `Space.tasks`.
    task: int = 0

    def with_values(self, words: Sequence[str], tuned: Iterable[tuple[str, float]]) -> list[str]:
        """These overrides, with those of the tuned keys set to these values."""
        texts = {k: f"{100 * v:.10g}%" if k in self.shares else show(v) for k, v in tuned}
        return [
            f"{word.partition('=')[0]}={texts[key_of(word)]}" if key_of(word) in texts else word
            for word in words
        ]


@dataclass(frozen=True)
class TaskSpec:
    """A problem on which entries are compared. Scores of two tasks cannot be."""

    # The values that set it apart from the study's other tasks.
    setting: dict[str, Any] = field(default_factory=dict)
    # For our trainer: its models, data, optimizers and budgets.
    subject: dict[str, list[Any]] = field(default_factory=dict)
    # What is forecast, the length first. Without any, the study runs the task itself.
    targets: tuple[Target, ...] = ()


@dataclass(frozen=True)
class Space:
    entries: list[EntrySpec]
    folder: Path
    keys: StudyKeys
    compare: CompareKeys
    sweep: SweepKeys
    first_seed: int
    tasks: list[TaskSpec]
    # What is tuned beside the rate.
    tuned: tuple[TunedKey, ...]
    # For a user's trainer: the keys that every run is given.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    # False for a command that takes no seed.
    seeded: bool = True

    def proxy_value(self, trial: Trial) -> dict[str, float]:
        """The proxy's key and this run's value of it, if the study has one."""
        targets = self.tasks[self.entries[trial.entry].task].targets
        return {each.key: each.size(trial.size) for each in targets if not each.is_length}

    def only_task(self, number: int) -> "Space":
        entries = [replace(entry, task=0) for entry in self.entries if entry.task == number]
        tuned = tuple(key for key in self.tuned if any(key.name in e.keys for e in entries))
        return replace(self, entries=entries, tasks=[self.tasks[number]], tuned=tuned)


def free_space(overrides: Sequence[str]) -> Space:
    """For a user's function or command, whose keys may be any but our own sections'."""
    plain, tuned = take_intervals(overrides, "lr")
    _refuse_sizes(tuned)
    jobs = expand({}, list(map(normalize_override, plain)), None)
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

    names, compare = tuple(key.name for key in tuned), _compare_keys(sections.get("compare", {}))
    chosen = ("lr", "seed", "hydra.sweep.dir", *swept, *names)
    ours = tuple(f"{section}." for section in _OUR_SECTIONS)
    fixed = {k: v for k, v in first.items() if k not in chosen and not k.startswith(ours)}
    own = [{key: params[key] for key in swept} for params in given]
    own = list({json.dumps(params): params for params in own}.values())
    settings = _task_settings(own, compare.by or (), fixed)
    tasks = list({json.dumps(setting): setting for setting in settings}.values())
    apart = [{k: v for k, v in params.items() if k not in settings[0]} for params in own]
    labels = [_label(each, bare=True) or show(fixed.get("scheduler", "train")) for each in apart]
    if len(set(labels)) * len(tasks) < len(labels):
        labels = [_label(each, bare=False) for each in apart]
    start = read_value(Positive, first.get("lr", 0.001), "lr")
    default_folder = f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}_study"
    keys = read_section(StudyKeys, sections, "study")
    if keys.length:
        keys = replace(keys, max_length=whole_share(keys.max_length, keys.length))
    shortest = max(keys.min_length, 1 / keys.length / keys.max_length) if keys.length else 1.0
    targets = _free_targets(keys, fixed, chosen)
    why = (
        "give study.length to allow short runs" if not keys.length and keys.min_length < 1 else None
    )
    return Space(
        entries=[
            EntrySpec(label, params, start, None, shortest, why, names, task=tasks.index(setting))
            for label, params, setting in zip(labels, own, settings, strict=True)
        ],
        folder=absolute(str(first.get("hydra.sweep.dir", default_folder))),
        keys=keys,
        compare=compare,
        sweep=read_section(SweepKeys, sections, "sweep"),
        first_seed=read_value(Natural, first.get("seed", 0), "seed"),
        tasks=[TaskSpec(setting, targets=targets) for setting in tasks],
        tuned=tuned,
        fixed=fixed,
    )


def _free_targets(
    keys: StudyKeys, fixed: Mapping[str, Any], varied: Sequence[str]
) -> tuple[Target, ...]:
    targets = []
    if keys.max_length < 1:
        if not keys.length:
            raise ConfigError(
                "study.max_length is a share of the full length, which is not given.",
                "Add study.length=N, the length of the run to forecast.",
            )
        targets.append(replace(length_target(keys, "length", keys.length), whole=True))
    if keys.proxy:
        targets.append(size_target(keys, [fixed.get(keys.proxy[0])], varied))
    return tuple(targets)


def _task_settings(
    entries: Sequence[dict[str, Any]], by: Sequence[str], fixed: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """For each entry, its values of the keys that name a task."""
    for key in by:
        if key not in entries[0] and key not in fixed:
            raise ConfigError(
                f"compare.by holds {key}, which has no list of values.",
                suggest(key, entries[0]) or f"Give one value for each task, as in {key}=a,b.",
            )
    return [{key: params[key] for key in by if key in params} for params in entries]


def _refuse_sizes(keys: Sequence[TunedKey]) -> None:
    """Only its name can tell what a key of a user's trainer does."""
    for key in keys:
        if _SIZE.fullmatch(key.name.rpartition(".")[2].lower().replace("-", "_")):
            raise ConfigError(
                f"A study cannot tune {key.name}: by its name, it changes how many examples a run "
                "sees, so the value that trains the most would win.",
                "If your runs see as many examples whatever its value, give the key another name. "
                f"To judge a few values apart, add {key.name}=a,b compare.by=[{key.name}].",
            )


def refuse_swept(swept: Sequence[str], rate_key: str) -> None:
    for key in swept:
        if key in (rate_key, "lr_scale", "seed"):
            raise ConfigError(
                f"{key} is swept, but a study chooses its own rates and seeds.",
                "Give it one value, to start from. study.lr_range=[low,high] limits the rates, and "
                "study.max_runs the runs.",
            )


def refuse_compare_tune(keys: CompareKeys) -> None:
    if not keys.tune or set(keys.tune) - {"lr", *CompareKeys.tune}:
        raise ConfigError(
            f"compare.tune={show(keys.tune)} chooses among a sweep's values, and a study has none.",
            "Leave it out, and give each key to tune an interval: 'KEY=interval(low,high)'.",
        )


def _compare_keys(given: dict[str, Any]) -> CompareKeys:
    # A user's metric needs no val/ in its name.
    metric = read_value(Text, given.pop("metric", "val/loss"), "compare.metric")
    if metric.startswith("test/"):
        read_value(TuningMetric, metric, "compare.metric")
    keys = read_section(CompareKeys, {"compare": given}, "compare")
    refuse_compare_tune(keys)
    return CompareKeys(metric, keys.mode or direction(standard_name(metric)), by=keys.by)


def _label(params: dict[str, Any], bare: bool) -> str:
    """`cosine warmup=5%`: a name stands alone, and a quantity needs its key."""

    def word(key: str, value: Any) -> str:
        named = isinstance(value, str) and (key == "scheduler" or value[:1].isalpha())
        return value if named and bare else f"{key}={show(value)}"

    return " ".join(word(key, value) for key, value in params.items())

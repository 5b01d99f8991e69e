"""Configs of earlier releases. A stored run keeps the behaviour that it was trained with."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from runner.base.metrics import direction
from runner.schema.builtin_options import options_of


@dataclass(frozen=True)
class Change:
    """A key that earlier releases did not have."""

    key: str
    # The value that gives the old behaviour today.
    old: Any
    # Today's default.
    new: Any
    # For a key of a part: a pattern for the `_target_` names that have it.
    target: str = "*"
    # The first config format (`config.job.CONFIG_FORMAT`) that has the change.
    since: int = 2


# Every new key of the experiment needs a line.
CHANGES = (
    Change("trainer.drop_last", old=False, new=False),
    Change("trainer.sampler", old=None, new=None),
    Change("trainer.ema", old=None, new=None),
    Change("trainer.ema_bias_correction", old=False, new=True),
    Change("trainer.recompute_batch_norm", old=False, new=True),
    Change("trainer.monitor", old="val/loss", new="val/loss"),
    Change("trainer.monitor_mode", old=None, new=None),
    Change("trainer.select", old="last", new="last"),
    Change("trainer.early_stopping", old=None, new=None),
    Change("task.ignore_index", old=-100, new=-100, target="runner.tasks.*"),
    Change("task.class_weights", old=None, new=None, target="runner.tasks.*"),
    Change("task.label_smoothing", old=0, new=0, target="runner.tasks.*"),
    Change("model.channel_axis", old=None, new=None, target="runner.models.*"),
    Change("data.pixels", old=None, new=None, target="runner.data.*"),
    Change("data.keep", old=[], new=[], target="runner.data.table"),
    Change("data.version", old=1, new=2, target="runner.data.table"),
    Change("trainer.group_duplicates", old=False, new=True),
    Change("task.void_is_class", old=True, new=False, target="runner.tasks.classification"),
    Change("task.void_is_class", old=True, new=False, target="runner.tasks.transformers"),
)


def upgrade_config(config: dict[str, Any], format: int) -> dict[str, Any]:
    """A stored config of that format, with the values that mean today what it meant then."""
    config = deepcopy(config)
    for change, section, name in _changes_since(format, config):
        section.setdefault(name, change.old)
    if format == 1:
        _spell_out_schedules(config)
    return config


def _spell_out_schedules(values: Any) -> None:
    """Format 1 assumed a later phase's warmup and a torch scheduler's mode, where we now ask."""
    if not isinstance(values, dict):
        return
    kind = values.get("_target_") or f"runner.schedules.{values.get('name')}"
    # A damaged config is reported when it is read.
    with suppress(LookupError, TypeError, AttributeError):
        if kind == "runner.schedules.sequence":
            for phase in values["phases"][1:]:
                if usual := options_of("scheduler")[phase["name"]].get("warmup"):
                    phase.setdefault("warmup", usual)
        plateau = kind == "runner.schedules.torch" and values["name"].endswith("OnPlateau")
        if plateau and not direction(values.get("monitor", "val/loss")):
            values["args"] = {"mode": "min", **(values.get("args") or {})}
    for inner in values.values():
        _spell_out_schedules(inner)


def with_old_defaults(
    config: dict[str, Any], typed: Iterable[str], stored: dict[str, Any], format: int
) -> dict[str, Any]:
    """A config that was composed today, as its command meant it when `format` was current.

    `typed` are the keys that the command sets. `stored` is an upgraded config of the folder that
    the command is given for: a key which has another value there is left alone.
    """
    config, typed = deepcopy(config), set(typed)
    theirs = {
        c.key: section.get(name, c.new) for c, section, name in _changes_since(format, stored)
    }
    for change, section, name in _changes_since(format, config):
        by_default = section.get(name, change.new) == change.new and change.key not in typed
        if by_default and theirs.get(change.key, change.old) == change.old:
            section[name] = change.old
    return config


def stable_keys(resolved: Mapping[str, str]) -> dict[str, str]:
    """`Experiment.resolved` as the first release had it, for a digest that is stored."""
    keys = dict(resolved)
    for change in reversed(CHANGES):
        target = json.loads(keys.get(f"{change.key.rpartition('.')[0]}._target_", '""'))
        if keys.get(change.key) == json.dumps(change.old) and fnmatchcase(target, change.target):
            del keys[change.key]
    return keys


def _changes_since(
    format: int, config: dict[str, Any]
) -> Iterator[tuple[Change, dict[str, Any], str]]:
    """The changed defaults of this config, each with the section and the name of its key."""
    for change in CHANGES:
        path, _, name = change.key.rpartition(".")
        section = config.get(path) if path else config
        applies = change.since > format and change.old != change.new and isinstance(section, dict)
        if applies and section and fnmatchcase(str(section.get("_target_")), change.target):
            yield change, section, name

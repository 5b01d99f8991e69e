"""What a mistaken key or flag was probably meant to be."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from runner.base.errors import ConfigError, UnknownKeyError, closest, same_name, show
from runner.schema.builtin_options import BUILT_IN, options_of
from runner.schema.keys import keys_of
from runner.schema.parts import PARTS, built_in_target

_DATA_BY_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv", ".xlsx", ".parquet", ".jsonl"), "table"),
    **dict.fromkeys((".npy", ".npz"), "arrays"),
    **dict.fromkeys((".txt", ".bin"), "text"),
}


def with_suggestion(error: UnknownKeyError, config: Mapping[str, Any]) -> UnknownKeyError:
    """The error, saying which other option or section has the key, if one does."""
    section, _, name = error.key.rpartition(".")
    if options := _options_with(section, name, config):
        return error.with_hint(f"Use {' or '.join(options)}, to which it belongs. ")
    if any(same_name(name, known) for known in error.known):
        return error
    meant = _key_named(name)
    if not (meant or section or closest(name, error.known)):
        meant = _key_near(name)
    return error.with_hint(f"Did you mean {meant}? ") if meant else error


def unknown_flag(flag: str, words: Sequence[str], flags: Iterable[str] = ()) -> ConfigError:
    """`flag` is one of the command line's `words`, and `flags` are those that the command has."""
    name, _, value = flag.lstrip("-").partition("=")
    following = [*words[words.index(flag) + 1 :], "-"][0]
    value = value or ("..." if following.startswith("-") or "=" in following else following)
    key = _key_named(name.rpartition(".")[2])
    if not key and (near := closest(name, [known[2:] for known in flags if known[1] == "-"])):
        fix = f"Did you mean --{near}?"
    elif key := name if "." in name else key or _key_near(name):
        fix = f"Did you mean {key}={value}? Settings are written key=value."
    else:
        fix = "Settings are written key=value. --help lists them."
    return ConfigError(f"{flag} is not a flag of this command.", fix)


def option_named(word: str) -> str | None:
    """`scheduler=cosine` for `cosine`."""
    return next((f"{group}={word}" for group in PARTS if word in options_of(group)), None)


def _options_with(group: str, name: str, config: Mapping[str, Any]) -> list[str]:
    """The options that have this key, narrowed to those that suit the group's other keys."""
    found = {}
    for option, values in options_of(group).items() if group in PARTS else ():
        target = built_in_target(group, str(values.get(group, values).get("_target_")))
        if target and name in keys_of(target):
            found[option] = len(keys_of(target).keys() & config[group].keys())
    if found and (suited := _DATA_BY_SUFFIX.get(Path(show(config[group].get("path"))).suffix)):
        found = {suited: 1} if suited in found else found
    # Only data has no keys that its default option fills in.
    most = max(found.values(), default=0) if group == "data" else 0
    return [f"{group}={option}" for option, shared in found.items() if shared >= most]


def _key_named(name: str) -> str | None:
    return next((key for last, key in _keys().items() if same_name(name, last)), None)


def _key_near(name: str) -> str | None:
    return _keys().get(closest(name, _keys()) or "")


@cache
def _keys() -> dict[str, str]:
    """The keys that every run has, by their last part. Of two with the same, the first."""
    config = yaml.safe_load((BUILT_IN / "config.yaml").read_bytes())
    del config["defaults"], config["hydra"]
    config |= {"optimizer": ["lr", "weight_decay"], "logger": options_of("logger")["wandb"]}
    keys = {name: name for name in (*PARTS, *config)}
    for section, values in config.items():
        for name in values if isinstance(values, dict | list) else ():
            keys.setdefault(name, f"{section}.{name}")
    return keys

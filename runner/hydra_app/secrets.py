"""Putting stand-ins in place of secrets: in a command line, and for `${oc.env:NAME}`."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from hydra.core.override_parser.types import ChoiceSweep
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from runner.base import secrets
from runner.base.errors import ConfigError, show
from runner.config.overrides import key_of, quote
from runner.config.secrets import keeps_reference
from runner.hydra_app.parse_overrides import normalize_override, parse


def hide_words(words: Sequence[str]) -> list[str]:
    """A command line without its secrets: overrides and flags, then perhaps `--` and a command."""
    secrets.note_environment()
    end = words.index("--") if "--" in words else len(words)
    as_command = secrets.hide(list(words))
    overrides = [
        hidden if secrets.PLACEHOLDER.fullmatch(hidden) else _hide_override(word)
        for word, hidden in zip(words[:end], as_command, strict=False)
    ]
    return [*overrides, *as_command[end:]]


def _hide_override(word: str) -> str:
    if (key := key_of(word)).startswith(("study.", "compare.")) or "=" not in word:
        return word
    try:
        return _with_values(word, lambda value: secrets.hide(value, key))
    except ConfigError:
        # Whoever reads the word reports the mistake, and shows the word.
        return str(secrets.hide(word))


def reveal_override(word: str) -> str:
    return _with_values(word, secrets.reveal) if secrets.PLACEHOLDER.search(word) else word


def _with_values(word: str, change: Callable[[Any], Any]) -> str:
    """The override with `change` applied to its value, or to each value of its sweep."""
    override = parse(normalize_override(word))
    values = [value := override.value()]
    if isinstance(value, float):
        values = [word.partition("=")[2]]  # A password such as 12e34 keeps its spelling.
    elif isinstance(value, ChoiceSweep):
        values = [parse(f"key={text}").value() for text in override.sweep_string_iterator()]
    if (changed := [change(item) for item in values]) == values:
        return word
    return f"{word.partition('=')[0]}={','.join(map(_spell, changed))}"


def _spell(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_spell(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_spell, value))}]"
    if not isinstance(value, str):
        return show(value)
    is_plain = re.fullmatch(r"[\w/:@.+%-]+", value, re.ASCII)
    return value if is_plain and parse(f"k={value}").value() == value else quote(value)


def with_references(config: DictConfig, resolved: dict[str, Any]) -> dict[str, Any]:
    """`resolved`, with `${oc.env:NAME}` back wherever that variable's text was put.

    It resolves `config` again, with each variable standing for its own reference. So this follows
    any chain of `${...}`.
    """

    def reference(name: str, *default: Any) -> Any:
        return secrets.reference_to(name) if name in os.environ else oc.env(name, *default)

    def restore(parent: Any, name: Any, value: Any, key: str) -> Any:
        node = None
        # Another resolver may fail on a reference where it expects a number.
        with suppress(OmegaConfBaseException, LookupError, TypeError):
            node = parent[name]
        if isinstance(value, dict):
            return {k: restore(node, k, item, f"{key}.{k}") for k, item in value.items()}
        if isinstance(value, list):
            return [restore(node, n, item, f"{key}.{n}") for n, item in enumerate(value)]
        if not (isinstance(node, str) and secrets.REFERENCE.search(node)) or node == value:
            return value
        same = secrets.reveal(node) == secrets.reveal(value)
        return node if same and keeps_reference(resolved, key, value, node) else value

    OmegaConf.register_new_resolver("oc.env", reference, replace=True)
    try:
        return {name: restore(config, name, value, name) for name, value in resolved.items()}
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)

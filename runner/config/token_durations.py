"""Durations in tokens (`500Mtok`), which become updates once the data's length is known."""

import math
import re
from fractions import Fraction
from typing import Any

from runner.schedules.units import StepsFromTokens

_TOKENS = re.compile(
    r"(?<![\w.+-])(\d{1,20}\.?\d{0,20}(?:e\+?\d{1,2})?) ?([kmbgt]?) ?tok(?:ens?)?\b", re.IGNORECASE
)
_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
_SECTIONS = ("trainer", "scheduler", "param_groups")
# Keys that count something other than updates.
_NO_DURATIONS = (
    *("batch_size", "gradient_accumulation_steps", "max_epochs", "early_stopping"),
    *("max_eval_batches", "patience", "cooldown", "cycles"),
)


def counts_tokens(config: dict[str, Any]) -> bool:
    return in_updates(config, 1) != config


def in_updates(config: dict[str, Any], per_update: int) -> dict[str, Any]:
    """The config with each duration in tokens as a number of updates, rounded up."""

    def updates(match: re.Match[str]) -> int:
        tokens = Fraction(match[1]) * Fraction(10) ** _POWERS[match[2].lower()]
        return math.ceil(tokens / per_update)

    def convert(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: convert(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [convert(item, key) for item in value]
        if not isinstance(value, str) or key in _NO_DURATIONS:
            return value
        if match := _TOKENS.fullmatch(value.strip()):
            return StepsFromTokens.of(updates(match), value.strip())
        return _TOKENS.sub(lambda match: str(updates(match)), value) if key == "spec" else value

    return config | {name: convert(config[name], name) for name in _SECTIONS if name in config}

"""What study.max_length and study.proxy ask to forecast, and what they refuse."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from runner.analysis.forecast.forecast import require_few_enough
from runner.analysis.study_model.target import Target, counts_training
from runner.base.errors import ConfigError, show
from runner.config.sections import StudyKeys

# Of the longest run. The three lengths of a forecast must be further apart than this allows.
_LONGEST_SHORTEST = 0.4


def whole_share(share: float, full: int) -> float:
    """Rounded down, so that it is a whole number of the unit."""
    return max(1, math.floor(round(share * full, 6))) / full


def length_target(keys: StudyKeys, unit: str, full: int, passes: float | None = None) -> Target:
    target = Target(unit, True, full, round(full * keys.max_length, 6), passes=passes)
    target.require_in_reach("Raise study.max_length, or forecast a shorter run.")
    if keys.min_length >= _LONGEST_SHORTEST:
        raise ConfigError(
            f"study.min_length={keys.min_length:g} leaves the lengths too alike for a trend.",
            "Use 0.25 or less: it is a share of study.max_length.",
        )
    return target


def require_forecastable(targets: Sequence[Target], shortest: Sequence[float]) -> None:
    """`shortest` is the least that each entry can run, as a share of the longest run."""
    for target in targets:
        require_few_enough(len(shortest))
        if target.is_length and max(shortest) >= _LONGEST_SHORTEST:
            raise ConfigError(
                f"study.max_length makes the longest run {target.largest:g} ({target.key}), which "
                "leaves no room for shorter runs that show a trend.",
                "Raise it.",
            )


def size_target(keys: StudyKeys, values: Sequence[Any], varied: Collection[str]) -> Target:
    """`values` are each entry's own value of the proxy's key, and `varied` the keys that vary."""
    assert keys.proxy
    (key, sizes), value = keys.proxy, values[0]
    if counts_training(key):
        raise ConfigError(
            f"study.proxy holds {key}, which is the length of a run.",
            "Use study.max_length, such as 0.1, for shorter runs.",
        )
    if key in ("lr", "seed"):
        raise ConfigError(f"study.proxy holds {key}, which is no size.", "Use one like a width.")
    if key in varied or any(other != value for other in values):
        raise ConfigError(
            f"study.proxy holds {key}, which must have one value: the target's.",
            f"Write {key}=VALUE.",
        )
    if type(value) not in (int, float):
        has = "has no value" if value is None else f"is {show(value)}, not a number"
        raise ConfigError(
            f"study.proxy holds {key}, which {has}.", f"Give the target's value: {key}=NUMBER."
        )
    if sizes[-1] >= value:
        raise ConfigError(
            f"study.proxy holds {sizes[-1]:g}, which is not below {key}={show(value)}.",
            f"Set {key} to the size that you want to forecast, and list only smaller ones.",
        )
    target = Target(key, False, value, sizes[-1], sizes)
    target.require_in_reach("Add a larger value to study.proxy, or forecast a smaller model.")
    return target

"""From overrides with several values to the overrides of each job."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ValueType
from hydra.errors import HydraException

from runner.config.overrides import key_of, tidy
from runner.errors import ConfigError


def expand(
    params: Mapping[str, Any], overrides: Sequence[str], loader: ConfigLoader
) -> list[list[str]]:
    """Every combination. An override replaces the same key of a preset's `params`."""
    parser = OverridesParser.create(config_loader=loader)
    axes: dict[str, list[str]] = {}
    for word in [*(tidy(f"{key}={value}") for key, value in params.items()), *overrides]:
        (override,) = parser.parse_overrides([word])
        key = override.get_key_element()
        if not override.is_sweep_override():
            values = [word]
        elif not override.is_discrete_sweep():
            raise ConfigError(f"{word} has no end of values.", "List them: key=a,b,c.")
        elif key.startswith(("compare.", "sweep.")):
            raise ConfigError(f"{word} sweeps a key of the sweep itself.", "Give it one value.")
        else:
            try:
                values = [f"{key}={value}" for value in override.sweep_string_iterator()]
            except HydraException as error:
                raise ConfigError(f"{word} cannot be expanded: {error}") from None
            if override.value_type == ValueType.GLOB_CHOICE_SWEEP:
                # A place for a user's target, not an option in its own right.
                values = [value for value in values if value != f"{key}=custom"]
        if not values:
            raise ConfigError(f"{word} has no values, so the sweep has no jobs.", "Correct it.")
        axes[key_of(word)] = values
    return [list(job) for job in product(*axes.values())]

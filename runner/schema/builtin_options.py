"""The options in conf/, for a config that names one inside another, as a phase does."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from runner.base.errors import ConfigError, show, suggest

_PACKAGE = Path(__file__).parent.parent
# Inside the package once installed; beside it in a checkout.
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def option_values(group: str, name: str, key: str) -> dict[str, Any]:
    """What `group=name` sets. `key` is where the name was given, for the error."""
    options = options_of(group)
    if name not in options:
        fix = f"{suggest(name, options)}Use one of: {', '.join(options)}."
        raise ConfigError(f"{key}={name} is not a built-in {group}.", fix)
    values = options[name]
    if "defaults" in values:
        return option_values(group, values["defaults"][0], key)
    return {k: v for k, v in values.items() if v != "???" and "${" not in str(v)}


def expand_name(group: str, path: str, values: Any) -> Any:
    """`cosine` or `{name: cosine, warmup: 0}` as the section that `group=cosine` gives."""
    if isinstance(values, str):
        return option_values(group, values, path)
    if isinstance(values, Mapping) and "name" in values and "_target_" not in values:
        keys = dict(values)
        return option_values(group, show(keys.pop("name")), f"{path}.name") | keys
    return values


@cache
def options_of(group: str) -> dict[str, dict[str, Any]]:
    paths = sorted((BUILT_IN / group).glob("*.yaml"))
    return {path.stem: yaml.safe_load(path.read_bytes()) for path in paths if path.stem != "custom"}

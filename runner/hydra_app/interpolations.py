"""Which keys a config's `${...}` refer to."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from runner.base.errors import ConfigError
from runner.config.job import TOP_LEVEL
from runner.config.same_experiment import flatten, within
from runner.schema.yaml_limits import too_large

# `${a.b}`, `${..b}`, or the key that one of OmegaConf's resolvers takes.
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|dict\.\w+):\s*['\"]?)?([\w.-]+)(?![\w.-]*:)")


def references(key: str, value: Any) -> Iterator[str]:
    for name in _REFERENCE.findall(str(value)):
        up = len(name) - len(name.lstrip("."))
        yield ".".join([*(key.split(".")[:-up] if up else []), name.strip(".")])


def user_variables(config: Mapping[str, Any], typed: Iterable[str] = ()) -> set[str]:
    """The user's own top-level keys, such as `paths`, that some `${...}` of ours refers to.

    Refuses an overridden (`typed`) key inside one of them that nothing refers to.
    """
    unknown = config.keys() - {*TOP_LEVEL, "hydra"}
    leaves = dict(flatten(config)) if unknown else {}
    waiting = [key for key in leaves if key.partition(".")[0] not in unknown]
    used: set[str] = set()
    for key in waiting:
        for name in set(references(key, leaves[key])) - used:
            used.add(name)
            waiting += [other for other in leaves if _overlap(other, name)]
    found = unknown & {name.partition(".")[0] for name in used}
    for key in typed:
        if "." in key and within(key, found) and not any(_overlap(key, name) for name in used):
            names = ", ".join(sorted(name for name in used if within(name, found)))
            raise ConfigError(f"Nothing refers to {key}.", f"The config uses: {names}.")
    return found


def require_bounded(config: Mapping[str, Any]) -> None:
    """Refuse references that multiply at each level, which would take for ever to resolve."""
    leaves = dict(flatten({key: value for key, value in config.items() if key != "hydra"}))
    interpolated = {key: value for key, value in leaves.items() if "${" in str(value)}
    open_keys: set[str] = set()

    @cache
    def size(name: str) -> int:
        if name in open_keys:
            return 0  # A cycle, which OmegaConf reports.
        open_keys.add(name)
        own = [key for key in interpolated if _overlap(key, name)]
        return 1 + sum(size(other) for key in own for other in references(key, interpolated[key]))

    most = leaves.get("limits.config_values")
    for key in interpolated:
        # Each takes as long to resolve as ten values do to read.
        if isinstance(most, int | float) and 10 * size(key) > most:
            raise too_large(f"{key}, with all that its ${{...}} refer to,", int(most))


def _overlap(one: str, other: str) -> bool:
    return within(one, [other]) or within(other, [one])

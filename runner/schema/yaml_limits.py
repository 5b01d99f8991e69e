"""Refusing YAML that would take all memory or time, before it is built."""

from pathlib import Path

import yaml

from runner.base.errors import ConfigError

# OmegaConf takes a dozen of Python's 1,000 frames for each level.
MAX_DEPTH = 32

LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def require_within_limits(text: str, source: Path, most: int) -> None:
    """`most` is the number of values, with each alias counted as what it stands for."""
    # For each anchor, its number of values and its depth. None until it is closed.
    anchors: dict[str | None, tuple[int, int] | None] = {}
    # For each open collection, its anchor, the count where it began, and the deepest level in it.
    above: list[tuple[str | None, int, int]] = [(None, 0, 0)]
    count = 0
    for event in yaml.parse(text, LOADER):
        level = len(above) - 1
        if isinstance(event, yaml.CollectionStartEvent):
            above.append((event.anchor, count, level := level + 1))
            anchors[event.anchor], count = None, count + 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start, deepest = above.pop()
            anchors[anchor], level = (count - start, deepest - level + 1), deepest
        elif isinstance(event, yaml.AliasEvent):
            if (size := anchors.get(event.anchor, (1, 0))) is None:
                raise ConfigError(
                    f"{source} uses *{event.anchor} inside &{event.anchor} itself.", "Move it out."
                )
            count, level = count + size[0], level + size[1]
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor], count = (1, 0), count + 1
        above[-1] = (*above[-1][:2], max(level, above[-1][2]))
        if level > MAX_DEPTH:
            raise too_deep(str(source))
        if count > most:
            raise too_large(f"{source}, with its aliases filled in,", most)


def too_deep(what: str) -> ConfigError:
    return ConfigError(f"{what} nests more than {MAX_DEPTH} levels deep.", "Flatten it.")


def too_large(what: str, most: int) -> ConfigError:
    return ConfigError(
        f"{what} is larger than {most:,} values.",
        "Keep data in a file of its own, or raise limits.config_values on the command line.",
    )

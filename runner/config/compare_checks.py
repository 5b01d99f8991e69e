"""Checks on the `compare` keys, made before a sweep trains and again by `compare`."""

from collections.abc import Collection

from runner.base.errors import ConfigError, suggest
from runner.base.metrics import direction, unknown_direction
from runner.config.same_experiment import within
from runner.config.sections import CompareKeys

# In `compare.by`: the number of examples that a run sees.
BUDGET = "examples_seen"


def sign_of(keys: CompareKeys) -> int:
    """1 if a lower value of the metric is better, else -1."""
    mode = keys.mode or direction(keys.metric)
    if mode is None:
        raise unknown_direction("compare.metric", keys.metric, "compare.mode")
    return 1 if mode == "min" else -1


def require_known_keys(keys: CompareKeys, known: Collection[str]) -> None:
    for name, listed in (("tune", keys.tune), ("by", keys.by or ())):
        for key in listed:
            always = key in CompareKeys().tune or (name, key) == ("by", BUDGET)
            if not always and not any(within(other, [key]) for other in known):
                raise ConfigError(
                    f"compare.{name} holds {key}, which is not a key of any run's experiment.",
                    suggest(key, known) or "Use a key like optimizer.weight_decay.",
                )
    if within("seed", keys.tune):
        raise ConfigError("compare.tune holds seed.", "Remove it: seeds are averaged, not chosen.")


def require_metric_among(keys: CompareKeys, names: Collection[str]) -> None:
    """`train/loss` stands in for `val/loss`: it chooses the rate when there is no val split."""
    if keys.metric not in names and keys.metric.replace("val/", "train/", 1) not in names:
        usable = sorted(name for name in names if name.startswith(("val/", "train/")))
        raise ConfigError(
            f"compare.metric={keys.metric} is not a metric of these runs.",
            f"Use one of: {', '.join(usable)}.",
        )

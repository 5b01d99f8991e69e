"""Reading the keys that a study tunes from overrides such as `key=tag(log,interval(0.0001,1))`."""

import math
from collections.abc import Sequence

from runner.analysis.study_model.tuned_key import TunedKey
from runner.base.errors import ConfigError
from runner.config.overrides import key_of
from runner.config.same_experiment import within
from runner.hydra_app.parse_overrides import interval_of

_MOST_KEYS = 4
_NEVER_TUNED = ("study", "compare", "sweep", "limits", "hydra", "seed", "lr_scale", "dir", "length")


def take_intervals(words: Sequence[str], rate_key: str) -> tuple[list[str], tuple[TunedKey, ...]]:
    """The words with each interval's middle in its place, and the keys to tune.

    An interval on the rate becomes `study.lr_range`.
    """
    plain, keys = [], dict[str, TunedKey]()
    for word in words:
        # Of two overrides of one key, the later holds.
        keys.pop(name := key_of(word), None)
        if not (interval := interval_of(word)):
            plain.append(word)
        elif name != rate_key:
            keys[name] = key = _tuned_key(word, *interval)
            plain.append(f"{word.partition('=')[0]}={key.value(0.5)}")
        elif "study.lr_range" in map(key_of, words):
            raise ConfigError(f"{word} and study.lr_range both limit the rate.", "Give only one.")
        else:
            key = _tuned_key(word, *interval[:2], interval[2] | {"log"})
            plain.append(f"study.lr_range=[{key.low},{key.high}]")
    if len(keys) > _MOST_KEYS:
        raise ConfigError(
            f"{len(keys)} keys have an interval ({', '.join(keys)}), and a study tunes at most "
            f"{_MOST_KEYS} beside the rate.",
            "Give one value to those that matter least.",
        )
    return plain, tuple(keys.values())


def _tuned_key(word: str, low: float, high: float, tags: set[str]) -> TunedKey:
    name = key_of(word)
    if within(name, _NEVER_TUNED):
        raise ConfigError(f"{word}: a study cannot tune {name}.", "Give it one value.")
    if unknown := tags - {"log"}:
        raise ConfigError(
            f"{word} has the tag {min(unknown)}, which a study does not know.",
            "For a logarithmic scale, write tag(log,interval(low,high)).",
        )
    if not math.isfinite(high - low):
        raise ConfigError(f"{word} has an end that is not finite.", "Give two numbers.")
    if low > high:
        raise ConfigError(f"{word} has its ends reversed.", f"Write interval({high:g},{low:g}).")
    if low == high:
        raise ConfigError(f"{word} holds only one value.", f"Widen it, or write {name}={low:g}.")
    if "log" in tags and low <= 0:
        raise ConfigError(
            f"{word} starts at {low:g}, but a log scale holds only numbers above zero.",
            "Start it at a small positive number, such as 0.0001.",
        )
    return TunedKey(name, low, high, log="log" in tags, whole=isinstance(low, int))

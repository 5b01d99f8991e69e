"""Made-up problems with tuned keys. Each function takes a key as its place, from 0 to 1."""

import math

from runner.analysis.study_model.tuned_key import TunedKey

from benchmarks.problems import CHANCE, Curve, MadeUp, bowl
from benchmarks.truths import DECAY, WARMUP, WEIGHT_DECAY


def ridge(lowest: float, best_place: float) -> Curve:
    """What counts is rate × weight decay. Along that ridge the loss changes only a little."""
    curve = bowl(lowest)
    return lambda x, length, key: curve(x + 4 * (key - 0.5), length) + 0.3 * (key - best_place) ** 2


def idle(lowest: float, at: float) -> Curve:
    curve = bowl(lowest, at)
    return lambda x, length, key: curve(x, length)


def best_at_an_end(lowest: float, slope: float) -> Curve:
    curve = bowl(lowest)
    return lambda x, length, key: curve(x, length) + max(slope * key, slope * (key - 1))


def diverging(lowest: float, at: float) -> Curve:
    """A high rate needs a long warmup, and a long warmup costs a little."""
    curve = bowl(lowest, at)
    return lambda x, length, key: math.nan if x > key - 2 else curve(x, length) + 0.1 * key


def late(lowest: float, gain: float, at: float) -> Curve:
    """A weight decay near this place gains only at full length, and slows a short run."""
    curve = bowl(lowest + gain)

    def surface(x: float, length: float, key: float) -> float:
        strong = math.exp(-(((key - at) / 0.25) ** 2))
        return curve(x, length) + strong * (0.05 * (1 - length) - gain * length**2)

    return surface


def late_gain(at: float) -> MadeUp:
    """The entry that short runs put last is the best."""
    return MadeUp([late(1.06, 0, at), late(1.08, 0.05, at), late(1, 0.2, at)], box=(WEIGHT_DECAY,))


def four_keys(lowest: float, at: float) -> Curve:
    """The weight decay moves the best rate, the warmup is best at an end, and one key is idle."""
    curve = bowl(lowest, at)

    def surface(x: float, length: float, *keys: float) -> float:
        weight_decay, warmup, decay, _ = keys
        loss = curve(x + weight_decay - 0.5, length) + 0.4 * (weight_decay - 0.7) ** 2
        return min(CHANCE, loss + 0.08 * warmup + 0.5 * (decay - 0.3) ** 2)

    return surface


IDLE = TunedKey("idle", 0, 1)

SURFACES = {
    "a ridge": MadeUp([ridge(1.05, 0.5), ridge(1, 0.8), ridge(1.1, 0.3)], box=(WEIGHT_DECAY,)),
    "a key that does nothing": MadeUp(
        [idle(1 + n / 30, -2 - n / 3) for n in range(3)], box=(IDLE,)
    ),
    "best at an end": MadeUp(
        [best_at_an_end(1.05, 0.1), best_at_an_end(1, -0.25), best_at_an_end(1.1, -0.1)],
        box=(DECAY,),
    ),
    "a region that diverges": MadeUp(
        [diverging(1, -1.3), diverging(1.05, -1.6), diverging(1.12, -2.2)], box=(WARMUP,)
    ),
    "a key that only full runs show": late_gain(0.85),
    "the same, a third of the way": late_gain(1 / 3),
    "the same, at an end": late_gain(0),
    "four keys": MadeUp(
        [four_keys(1.05, -2), four_keys(1, -2.5)], box=(WEIGHT_DECAY, WARMUP, DECAY, IDLE)
    ),
}

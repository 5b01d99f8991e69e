"""Made-up problems, each hard for a study in one way. A curve is a function of log10(rate)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, differential_evolution

from runner.analysis.observations import Trial
from runner.analysis.study_model.tuned_key import TunedKey

from benchmarks.truths import places

CHANCE = 2.3

# From log10(rate), the length as a share of the full length, and the place of each tuned key in its
# interval, to the mean loss.
Curve = Callable[..., float]


def _undertrained(length: float) -> float:
    """What a short run loses: 0.1 at a quarter of the length, and 0.3 at a sixteenth."""
    return 0.1 * (1 / math.sqrt(length) - 1)


def bowl(
    lowest: float, at: float = -2.0, steepness: float = 0.3, moves: float = 1.0, slow: float = 1.0
) -> Curve:
    """At a sixteenth of the length its best rate is `moves` times as high."""

    def curve(x: float, length: float) -> float:
        best = at + math.log10(moves) * math.log(length, 1 / 16)
        return min(CHANCE, lowest + slow * _undertrained(length) + steepness * (x - best) ** 2)

    return curve


def two_valleys(first: float, second: float, steepness: float = 1.5) -> Curve:
    low, high = bowl(first, -3), bowl(second, -0.2, steepness)
    return lambda x, length: min(low(x, length), high(x, length))


def cliff(lowest: float, at: float, past: float = math.nan) -> Curve:
    def curve(x: float, length: float) -> float:
        return min(CHANCE, lowest + _undertrained(length) + 0.3 * (at - x)) if x <= at else past

    return curve


def hump(lowest: float, height: float, at: float = -1.8) -> Curve:
    """A bowl with a hump that grows with the length, a little above the short runs' best rate."""
    base = bowl(lowest, -2, 0.15)
    return lambda x, length: base(x, length) + height * length * math.exp(-2 * (x - at) ** 2)


def saturating(error: float, at: float) -> Curve:
    """Minus an accuracy that is flat near its top."""

    def curve(x: float, length: float) -> float:
        return (
            -1
            + error / math.pow(length, 0.25)
            + (0.9 - error) * (1 - math.exp(-(((x - at) / 2) ** 6)))
        )

    return curve


def diverges(x: float, length: float) -> float:
    return math.nan


@dataclass
class MadeUp:
    curves: list[Curve]
    # The standard deviation of each run's own luck, and of the luck that its seed gives every run.
    own: float = 0.02
    shared: float = 0.0
    # The degrees of freedom of Student's t, for heavy tails.
    tail: float | None = None
    # By entry: a factor on its noise, and the share of its runs that collapse to chance.
    noisier: dict[int, float] = field(default_factory=dict)
    collapses: dict[int, float] = field(default_factory=dict)
    # The share of all runs that crash.
    crashes: float = 0.0
    # The tuned keys, which all the entries have.
    box: tuple[TunedKey, ...] = ()

    @property
    def keys(self) -> list[tuple[TunedKey, ...]]:
        return [self.box] * len(self.curves)

    @cached_property
    def noise(self) -> float:
        spread = math.sqrt(self.tail / (self.tail - 2)) if self.tail else 1.0
        return math.hypot(self.own * spread, self.shared)

    @cached_property
    def best(self) -> list[float]:
        return list(map(self._best_in_box if self.box else self._best, range(len(self.curves))))

    def _best(self, entry: int) -> float:
        return min(self._mean(entry, step / 200, 1.0) for step in range(-1600, 601))

    def _best_in_box(self, entry: int) -> float:
        def loss(at: NDArray[np.float64]) -> float:
            return min(CHANCE, self._mean(entry, at[0], 1.0, *at[1:]))

        ends = Bounds([-5, *[0] * len(self.box)], 1)
        return float(differential_evolution(loss, ends, tol=1e-5, polish=False, seed=0).fun)

    def mean(self, trial: Trial) -> float:
        x = math.log10(trial.rate or 0.01)
        return self._mean(trial.entry, x, trial.length, *places(self.box, trial))

    def _mean(self, entry: int, *at: float) -> float:
        usual, share = self.curves[entry](*at), self.collapses.get(entry, 0.0)
        return math.inf if math.isnan(usual) else usual + share * (CHANCE - usual)

    def run(self, replay: int, trial: Trial) -> float | None:
        entry, seed, length, keys = trial.entry, trial.seed, trial.length, places(self.box, trial)
        x = math.log10(trial.rate or 0.01)
        setting = [int(1e6 * (20 + x)), int(1e3 * length), *(int(1e6 * key) for key in keys)]
        random = np.random.default_rng([replay, entry, seed, *setting])
        if random.random() < self.crashes:
            return None
        luck = random.standard_t(self.tail) if self.tail else random.normal()
        luck *= self.own * self.noisier.get(entry, 1.0)
        if self.shared:
            luck += self.shared * np.random.default_rng([replay, seed]).normal()
        collapsed = random.random() < self.collapses.get(entry, 0.0)
        return luck + (CHANCE if collapsed else self.curves[entry](x, length, *keys))


_TIES = [bowl(1, at) for at in (-2, -2.3, -1.6, -3)]
_WINNER = [bowl(1.1), bowl(1, -2.5), bowl(1.12, -1), bowl(1.5)]
_CLOSE = [bowl(1), bowl(1, -3), bowl(1.05), bowl(1.3)]
_ONE_VALLEY = [two_valleys(1, 9)] * 3

PROBLEMS = {
    "exact ties": MadeUp(_TIES),
    "one clear winner": MadeUp(_WINNER),
    "just over the margin": MadeUp([*(bowl(1.045, at) for at in (-2, -2.5, -1.2)), bowl(1)]),
    "a cliff to NaN": MadeUp([cliff(1, -1), cliff(1, -1.3), bowl(1.05), cliff(1.1, 0)]),
    "a cliff to chance": MadeUp([cliff(1 + n / 30, -1.1 - n / 5, CHANCE) for n in range(3)]),
    "a fine-tune": MadeUp([bowl(0.5 + n / 20, -4.7 + n / 10, 3) for n in range(3)]),
    "a hump that grows with length": MadeUp([hump(1 + n / 30, 0.6 - n / 10) for n in range(4)]),
    "a low hump": MadeUp([hump(1 + n / 30, 0.2) for n in range(4)]),
    "one entry has a second valley": MadeUp([*_ONE_VALLEY, two_valleys(1.05, 0.85)]),
    "a narrow second valley": MadeUp([*_ONE_VALLEY, two_valleys(1.05, 0.85, 8)]),
    "last when short, first when long": MadeUp([*[bowl(1.1)] * 3, bowl(1, -1.8, slow=2.5)]),
    "the best rate moves by 4": MadeUp([bowl(1 + n / 30, -2 - n / 5, moves=4) for n in range(4)]),
    "heavy tails": MadeUp(_CLOSE, own=0.01, tail=2.5),
    "one has five times the noise": MadeUp([*[bowl(1.06)] * 3, bowl(1)], noisier={3: 5}),
    "a collapse on one seed in ten": MadeUp([bowl(0.5), bowl(0.54)], collapses={0: 0.1}),
    "an accuracy that saturates": MadeUp(
        [saturating(0.01 + n / 500, -2.5 + n / 4) for n in range(4)], own=0.001
    ),
    "no noise": MadeUp([bowl(1), bowl(1, -2.4), bowl(1.05), cliff(1, -1)], own=0),
    "twelve entries": MadeUp([bowl(1 + 0.03 * (n // 2), -2 - n / 10) for n in range(12)]),
    "runs that fail at random": MadeUp(_WINNER, crashes=0.15),
    "one always diverges": MadeUp([bowl(1), diverges, bowl(1.2), bowl(1, -3)]),
    "the seed matters more than the entry": MadeUp([*_TIES[:3], bowl(1.1)], own=0.002, shared=0.02),
    "best rates outside the scan": MadeUp([bowl(1, -5.2), bowl(1.1, 1.5)]),
}

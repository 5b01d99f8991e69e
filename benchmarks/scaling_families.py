"""Problems whose truth is known at every length or size, also far beyond a study's runs."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from runner.analysis.observations import Trial

from benchmarks.problems import CHANCE
from benchmarks.truths import Truth


@dataclass
class Family:
    """Three entries with a bowl each, drawn at random. A trial's cost may be above 1.

    The best rate goes as a power of the length or size, and the best loss as E + A / size^a.
    Both bend: their exponents change steadily, and once more at a random size.
    """

    seed: int
    # The range of the best rate's exponent.
    exponents: tuple[float, float]
    keys = ((), (), ())

    def __post_init__(self) -> None:
        random = np.random.default_rng([self.seed, 1])
        self._start = random.uniform(-11, -5) + random.normal(0, 0.5, 3)
        self._exponent = random.uniform(*self.exponents) + random.normal(0, 0.04, 3)
        self._bend, self._knee = random.normal(0, 0.03), random.normal(0, 0.12)
        self._knee_at = random.uniform(-3, 2)
        self._height = random.uniform(0.15, 0.5) * np.exp(random.normal(0, 0.06, 3))
        self._power, self._power_knee = random.uniform(0.2, 0.5), random.normal(0, 0.08)
        self._floor = 1 + random.normal(0, 0.015, 3)
        # What a rate that is off by a factor of 2 loses. Too high a rate loses more.
        self._below = random.uniform(0.006, 0.03)
        self._above = self._below * random.uniform(1, 2.5)
        self.noise = random.uniform(0.1, 0.5) * self._below

    @cached_property
    def best(self) -> list[float]:
        return [self.best_loss(entry, 1.0) for entry in range(3)]

    def best_rate(self, entry: int, size: float) -> float:
        x = math.log2(size)
        bends = self._bend * x**2 / 2 + self._knee * max(0.0, x - self._knee_at)
        return float(2 ** (self._start[entry] + self._exponent[entry] * x + bends))

    def best_loss(self, entry: int, size: float) -> float:
        x = math.log2(size)
        octaves = self._power * x + self._power_knee * max(0.0, x - self._knee_at)
        return float(self._floor[entry] + self._height[entry] * 2**-octaves)

    def mean(self, trial: Trial) -> float:
        off = math.log2((trial.rate or 1.0) / self.best_rate(trial.entry, trial.cost))
        lost = (self._above if off > 0 else self._below) * off**2
        return min(2 * CHANCE, self.best_loss(trial.entry, trial.cost) + lost)

    def run(self, replay: int, trial: Trial) -> float:
        if (trial.rate or 1.0) > 60 * self.best_rate(trial.entry, trial.cost):
            return math.nan
        random = np.random.default_rng([self.seed, replay, trial.seed, trial.entry])
        return self.mean(trial) + self.noise * random.normal()


@dataclass
class Hidden:
    """A table whose larger runs are hidden: a trial of cost 1 is at this share of its largest."""

    table: Truth
    share: float

    def __post_init__(self) -> None:
        self.best, self.noise, self.keys = self.table.best, self.table.noise, self.table.keys

    def best_rate(self, entry: int, size: float) -> float:
        """The vertex of the parabola through the table's three best rates, a factor of 2 apart."""
        rates = np.arange(-14, 1, 0.125)
        losses = [self.mean(Trial(entry, 2**rate, 0, size)) for rate in rates]
        near = rates[np.argmin(losses)] + np.array([-1, 0, 1])
        square, linear, _ = np.polyfit(near, np.interp(near, rates, losses), 2)
        return float(2 ** (-linear / (2 * square)))

    def best_loss(self, entry: int, size: float) -> float:
        return min(self.mean(Trial(entry, 2**rate, 0, size)) for rate in np.arange(-14, 1, 0.125))

    def mean(self, trial: Trial) -> float:
        return self.table.mean(self._in_table(trial))

    def run(self, replay: int, trial: Trial) -> float | None:
        return self.table.run(replay, self._in_table(trial))

    def _in_table(self, trial: Trial) -> Trial:
        return trial._replace(length=trial.cost * self.share, size=1.0)

"""One entry's score against its rate: where its best is, and how much better it might be."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

# Rates of a scan are one rung apart: a factor of √10.
_RUNGS_A_DECADE = 2
# A gap of more rungs than this is one that a full scan would not have left.
_WIDEST_GAP = 1.35
# So many times the score of a model that has hardly trained.
_BLOWN_UP = 3


def rung_of(rate: float) -> float:
    return _RUNGS_A_DECADE * math.log10(rate)


def rate_at(rung: float) -> float:
    return float(f"{10 ** (rung / _RUNGS_A_DECADE):.3g}")


def near(rate: float, others: Sequence[float], rungs: float) -> bool:
    return any(abs(rung_of(rate) - rung_of(other)) < rungs for other in others)


@dataclass(frozen=True)
class Valley:
    """A rate that did better than those beside it."""

    score: float
    # By how much the score might fall further between it and them.
    dip: float
    # Half-way to each, the likelier side first.
    beside: list[float]


class Profile:
    def __init__(
        self,
        runs: Mapping[float, Mapping[int, float]],
        luck: Mapping[int, float],
        noise: float,
        clearance: float,
    ) -> None:
        """`runs` has scores by rate and seed. A seed's `luck` is taken off its scores.

        `noise` is the standard deviation over seeds. A rate at which any seed diverged is not
        eligible, nor is one within `clearance` rungs of it.
        """
        self.rates, self._noise, self._clearance = sorted(runs), noise, clearance
        self.seeds = {rate: len(runs[rate]) for rate in self.rates}
        self._broken = [rate for rate in self.rates if math.inf in runs[rate].values()]
        self.scores = {
            rate: math.inf
            if near(rate, self._broken, clearance)
            else fmean(score - luck.get(seed, 0) for seed, score in runs[rate].items())
            for rate in self.rates
        }
        self._x, self._y = list(map(rung_of, self.rates)), list(self.scores.values())
        self._merit = [self._smoothed(i) for i in range(len(self.rates))]
        # Best first and, among equals, the nearest to the middle.
        finite, middle = [i for i, y in enumerate(self._y) if y < math.inf], median(self._x or [0])
        self._order = sorted(finite, key=lambda i: (self._merit[i], abs(self._x[i] - middle)))
        self.eligible = [self.rates[i] for i in self._order]
        # A score above the ceiling says only that training went wrong: its size means nothing.
        # That is the upper quartile, unless blown-up losses put it far above the ordinary ones.
        scores = [self._y[i] for i in finite] or [0.0]
        ranked, lowest = sorted(scores), min(scores)
        # Most of them may be blown up, but not the one at the lowest rate.
        sane = lowest + _BLOWN_UP * max(abs(scores[0]), abs(lowest))
        ordinary = min(max(*scores[:2], ranked[len(ranked) // 2]), sane)
        self.ceiling = max(ordinary, min(ranked[3 * len(ranked) // 4], 3 * ordinary - 2 * lowest))
        self.height = self.ceiling - lowest
        self.widest_gap = max((b - a for a, b in pairwise(self._x)), default=0)

    @property
    def coarse(self) -> bool:
        """Whether the scan may have stepped over a whole valley."""
        return self.widest_gap > _WIDEST_GAP

    def valleys(self) -> list[Valley]:
        """The best first."""
        x, y, found = self._x, self._y, list[Valley]()
        for i in self._order:
            sides = self._neighbours(i)
            if any(self._merit[j] < self._merit[i] for j in sides) or (
                found and y[i] >= self.ceiling
            ):
                continue
            # The slope that leads down to it might go on. Of its two sides, the gentler is that
            # slope, and the steeper is the wall that ends it.
            slope = min((self._slope(i, [j, 2 * j - i]) for j in sides), default=0)
            width = max((abs(x[j] - x[i]) for j in sides), default=0)
            # Between two slopes the bottom is at most half-way. A cliff may be anywhere.
            cliff = any(y[j] >= self.ceiling for j in sides)
            wide = sorted((j for j in sides if abs(x[j] - x[i]) > width / 3), key=y.__getitem__)
            beside = [rate_at((x[i] + x[j]) / 2) for j in wide]
            found.append(Valley(y[i], slope * width / (1 if cliff else 2), beside))
        return found

    def allowance(self, errors: float) -> float:
        """By how much the entry's true best rate might beat its chosen one. An estimate."""
        best = self._order[0]
        rate, score = self.rates[best], self._y[best]
        noise = errors * self._noise / math.sqrt(self.seeds[rate])
        between = max(valley.dip - max(0, valley.score - score) for valley in self.valleys())
        unseen = self.height * (1 - 1 / self.widest_gap) / 2 if self.coarse else 0
        # What keeping clear of divergence may cost, where the score was still falling.
        below = [j for j in range(best) if self._x[best] - self._x[j] < 2 * self._clearance]
        held_back = near(rate, self._broken, 2 * self._clearance)
        return noise + between + unseen + held_back * self._clearance * self._slope(best, below)

    def _smoothed(self, i: int) -> float:
        """A rate's score, with its neighbours' as half-weight votes, plus its standard error.

        A neighbour's vote is limited to what noise could explain, so a sharp valley survives it.
        """
        y, seeds, limit = self._y[i], self.seeds[self.rates[i]], 3 * self._noise
        votes = [min(max(self._y[j], y - limit), y + limit) for j in self._neighbours(i)]
        weights = [seeds, *(self.seeds[self.rates[j]] ** 0.5 / 2 for j in self._neighbours(i))]
        return fmean([y, *votes], weights) + self._noise / math.sqrt(seeds)

    def _slope(self, i: int, others: Sequence[int]) -> float:
        """The steepest rise from one rate to any of some others, less what noise explains."""
        x, y = self._x, self._y
        rises = {j: min(y[j], self.ceiling) - y[i] for j in others if 0 <= j < len(x)}
        return max([0, *((rise - 2 * self._noise) / abs(x[j] - x[i]) for j, rise in rises.items())])

    def _neighbours(self, i: int) -> list[int]:
        return [j for j in (i - 1, i + 1) if 0 <= j < len(self.rates)]

"""How each entry's best rate and score move along one key: the length, or a size.

The study's Gaussian process is fitted with that key in the place of the length. Each draw from it
has a best rate and a best loss at each size that was run, and their trends go on from there.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from runner.analysis.forecast.cliffs import headroom
from runner.analysis.forecast.trend import Trend, extrapolate, gain_ahead
from runner.analysis.observations import Observation
from runner.analysis.study_model.gaussian_process import Process
from runner.analysis.study_model.grid import GRID_SPACING
from runner.analysis.study_model.kernel import Hyperparameters
from runner.analysis.study_model.question import Question
from runner.analysis.study_model.scores import Floats, Mask, Points, Runs
from runner.analysis.study_model.target import Target

# Of the best rate, in octaves. In public tables of language models it goes as length^(0 ± 0.25),
# as parameters^-0.6, and about as width^-1.
# Under μP it does not move with the width.
_RATE_BY_LENGTH, _RATE_BY_SIZE = Trend(-0.1, 0.3, 0.1, 0.08), Trend(-0.7, 0.55, 0.11, 0.08)
# What an entry adds to the trend that all share: to its best rate, and to its loss. The loss is in
# units of what the last octave gained.
_OWN_RATE, _OWN_LOSS = Trend(0, 0.08, 0.03, 0.08), Trend(0, 0.08, 0.03, 0.08)
# In octaves: how far the best rate is looked for from the best run, at most and at least.
_REACH, _BEYOND = 3.0, 1.5
# In standard deviations over seeds: a run this far behind the best shows where the valley ends,
# unless it is within so many octaves of the best.
CLEARLY_WORSE, _AT = 4, 0.4
# Between sizes that are closer than this many octaves, a slope is mostly noise.
_APART, _MOST_PLACES = 0.3, 6
# Entries whose best rates have slopes this far apart, as with and without μP, get a model each.
_UNLIKE = 0.6
# Where the target repeats its data: the chance that overfitting begins beyond the largest runs.
_LATE_OVERFITTING = 0.3


class _NearTheBest(Runs):
    """Runs that may hold no scan, but only a few rates about the best at each size."""

    @cached_property
    def sensitivity(self) -> float:
        """At least what a parabola through them loses at a rate that is off by a factor of 4."""
        best = self.best_peer
        off = np.abs(self.rate - self.rate[best])
        beside = self.finite & (off > 0.9) & (off <= 2.1)
        losses = (self.loss[beside] - self.loss[best][beside]) * (2 / off[beside]) ** 2
        return max(super().sensitivity, float(np.median(losses)) if len(losses) else 0.0)

    def drift(self) -> float:
        """Of one entry: the slope of its best rate, from parabolas. NaN if that is not seen."""
        best = {}
        for place in np.unique(self.length):
            own = self[(self.length == place) & self.finite]
            own = own[np.abs(own.rate - own.rate[own.loss.argsort()[:1]].sum()) <= 2.1]
            if len(set(own.rate)) > 2:
                square, linear, _ = np.polyfit(own.rate, own.loss, 2)
                if square > 0 and own.rate.min() < -linear / (2 * square) < own.rate.max():
                    best[place] = -linear / (2 * square)
        return np.polyfit(list(best), list(best.values()), 1)[0] if len(best) > 1 else np.nan


class Curves(NamedTuple):
    """An entry's loss against its rate at one size, with a row for each draw."""

    rates: Floats
    losses: Floats


class Optima(NamedTuple):
    """Best rates and their losses, by draw, entry and place."""

    rates: Floats
    losses: Floats


@dataclass(frozen=True)
class Scaling:
    question: Question
    target: Target
    # Their `length` is their place: in octaves, from the largest.
    runs: _NearTheBest
    # Those that are forecast.
    entries: Sequence[int]

    @classmethod
    def of(cls, question: Question, target: Target, log: Sequence[Observation]) -> Self:
        """From the runs that are as large as they may be in every other way."""
        own = [each for each in log if target.share(each.trial)]
        placed = [replace(o, trial=o.trial._replace(length=o.trial.cost)) for o in own]
        runs = _NearTheBest.of(placed, question)
        return cls(question, target, runs, np.unique(runs.entry[runs.finite]).tolist())

    def without_largest(self) -> Self:
        runs = self.runs[self.runs.length <= self.places[-2]]
        return replace(self, runs=replace(runs, length=runs.length - self.places[-2]))

    @cached_property
    def places(self) -> Floats:
        """Those that the trends go through. Runs at any others still inform the model."""
        runs, kept = self.runs, list[float]()
        for place in np.unique(runs.length[runs.finite])[::-1]:
            tuned = len(set(runs.rate[runs.finite & (runs.length == place)])) > 1
            if tuned and (not kept or place <= kept[-1] - _APART):
                kept.append(place)
        return np.array(kept[:_MOST_PLACES][::-1])

    @cached_property
    def was_run(self) -> Mask:
        """By entry and place: whether it has a score there."""
        runs = self.runs[self.runs.finite]
        pairs = set(zip(runs.entry.tolist(), runs.length.tolist(), strict=True))
        return np.array([[(e, place) in pairs for place in self.places] for e in self.entries])

    @cached_property
    def throughout(self) -> Mask:
        """The entries that were run at the most places. They set the trend that all share."""
        counts = self.was_run.sum(axis=1)
        most: Mask = counts == counts.max()
        return most

    @property
    def rate_prior(self) -> Trend:
        return _RATE_BY_LENGTH if self.target.is_length else _RATE_BY_SIZE

    @cached_property
    def process(self) -> Process:
        return self._fit(self.runs)

    def _fit(self, runs: Runs) -> Process:
        drift = self.rate_prior.slope, self.rate_prior.slope_sd
        return Process.fit(runs, Hyperparameters.prior(self.question, drift=drift))

    def keys(self, entry: int) -> Floats:
        """The places of the tuned keys in the best of its largest runs. They are not forecast."""
        good = self.runs[(self.runs.entry == entry) & ~self.runs.bad]
        if not len(good):
            return np.array(self.question.middle)
        largest = good[good.length == good.length.max()]
        places: Floats = largest.keys[self.process.marginals(largest)[0].argmin()]
        return places

    def search(self, entry: int, place: float) -> Points:
        """Where its best rate is looked for."""
        runs = self.runs
        usable = runs.finite & ~runs.broken
        own = runs[usable & ((runs.entry == entry) | ~(usable & (runs.entry == entry)).any())]
        nearest = own.length[np.abs(own.length - place).argmin()]
        own = own[own.length == nearest]
        rates = own.rate + self.process.hyper["drift"] * (place - nearest)
        best = rates[own.loss.argmin()]
        low = max(min(rates.min() - _AT, best - _BEYOND), best - _REACH)
        high = max(rates.max() + _AT, best + _BEYOND)
        broke = runs.rate[(runs.entry == entry) & (runs.length == place) & runs.broken]
        cliff = (rates.max() + broke[broke > rates.max()].min(initial=np.inf)) / 2
        # A curve has one valley, so it ends at runs that are clearly worse.
        worse = rates[own.loss > own.loss.min() + CLEARLY_WORSE * self.process.noise]
        slack = abs(place - nearest) / 2
        low = max(low, worse[worse < best - _AT].max(initial=-np.inf) - slack)
        high = min(high, worse[worse > best + _AT].min(initial=np.inf) + slack)
        high = min(high, best + _REACH, cliff)
        steps = np.linspace(low, high, 2 + int((high - low) / GRID_SPACING))
        return Points.along(entry, steps, self.keys(entry), place)

    def best_rate(self, entry: int, place: float) -> float:
        points = self.search(entry, place)
        return float(points.rate[self.process.marginals(points)[0].argmin()])

    @cached_property
    def curves(self) -> list[list[Curves]]:
        """By entry and place."""
        random, own = (
            np.random.default_rng(0),
            [self.runs[self.runs.entry == e] for e in self.entries],
        )
        drifts = [drift for runs in own if not np.isnan(drift := runs.drift())]
        if not (drifts and np.ptp(drifts) > _UNLIKE and self.was_run.all()):
            return self._draw(self.process, self.entries, random)
        pairs = zip(self.entries, own, strict=True)
        return [self._draw(self._fit(runs), [entry], random)[0] for entry, runs in pairs]

    def _draw(
        self, process: Process, entries: Sequence[int], random: np.random.Generator
    ) -> list[list[Curves]]:
        searches = [[self.search(entry, place) for place in self.places] for entry in entries]
        every = [points for row in searches for points in row]
        values = process.draw(Points.join(*every), random)
        parts = iter(np.split(values, np.cumsum(list(map(len, every))), axis=1))
        return [
            [Curves(each.rate, process.losses(next(parts), each.length[0])) for each in row]
            for row in searches
        ]

    @cached_property
    def optima(self) -> Optima:
        """At each place that was run."""
        random = np.random.default_rng(1)

        def best(each: Curves) -> tuple[Floats, Floats]:
            between = random.uniform(-0.5, 0.5, len(each.losses)) * (each.rates[1] - each.rates[0])
            return each.rates[each.losses.argmin(axis=1)] + between, each.losses.min(axis=1)

        found = np.array([list(map(best, row)) for row in self.curves])
        return Optima(*found.transpose(2, 3, 0, 1))

    @cached_property
    def gains_drawn(self) -> Floats:
        """By draw: what each octave gained between one place and the next, in the mean entry."""
        gains: Floats = -np.diff(self.optima.losses[:, self.throughout].mean(axis=1))
        return gains / np.diff(self.places)

    @property
    def gains(self) -> Floats:
        gains: Floats = np.median(self.gains_drawn, axis=0)
        return gains

    def gains_fall_faster_than(self, slope: float, sureness: float) -> bool:
        """Whether the last gain's logarithm is below the one before, by so much an octave."""
        if len(self.places) < 3:
            return False
        before, last = self.gains_drawn[:, -2:].T
        apart = (self.places[-1] - self.places[-3]) / 2
        return bool(np.mean(last < before * np.exp(slope * apart)) >= sureness)

    def headroom(self, ahead: Floats) -> tuple[Floats, Floats]:
        """By draw and entry: the octaves from the best rate up to a cliff, and their change."""
        random, runs = np.random.default_rng(5 + self.target.is_length), self.runs
        found = [
            headroom(runs, entry, best, self.places, ahead, random)
            for entry, best in zip(self.entries, self.optima.rates.swapaxes(0, 1), strict=True)
        ]
        now, change = (np.stack(each, axis=1) for each in zip(*found, strict=True))
        return now, change

    def change(self, ahead: Floats) -> Optima:
        """From the largest runs to each of these distances beyond them."""
        # The two keys of one forecast must not share their luck.
        random, (rates, losses) = np.random.default_rng(2 + self.target.is_length), self.optima
        places, noise = self.places, self.process.noise

        def own(values: Floats, prior: Trend) -> Floats:
            apart = values - values[:, self.throughout].mean(axis=1, keepdims=True)
            # Entries that are seen to differ, as with and without μP, are allowed to.
            if len(places) > 1:
                slopes = (apart[:, :, -1] - apart[:, :, 0])[:, self.throughout] / np.ptp(places)
                spread = (slopes.mean(axis=0) ** 2 - slopes.var(axis=0)).max()
                prior = prior._replace(slope_sd=max(prior.slope_sd**2, spread) ** 0.5)
            known = self.was_run | (places == 0)
            pairs = zip(apart.swapaxes(0, 1), known, strict=True)
            each = [extrapolate(one[:, at], places[at], ahead, prior, random) for one, at in pairs]
            return np.stack(each, axis=1) * (len(each) > 1)

        shared = rates[:, self.throughout].mean(axis=1)
        moved = extrapolate(shared, places, ahead, self.rate_prior, random)[:, None]
        moved = moved + own(rates, _OWN_RATE)
        if len(places) < 2:
            return Optima(moved, np.full_like(moved, np.nan))
        gain = gain_ahead(self.gains_drawn, places, ahead, noise, random)[:, None]
        if self.target.many_passes:
            begins, share = random.random((2, len(gain), 1, 1))
            fastest = max(self.gains.max(), noise)
            gain -= (begins < _LATE_OVERFITTING) * 2 * share * fastest * ahead
        return Optima(moved, own(losses, _OWN_LOSS.times(max(self.gains[-1], noise))) - gain)

    def beyond(self, ahead: Floats) -> Optima:
        """At each of these distances beyond the largest runs."""
        pairs = zip(self.optima, self.change(ahead), strict=True)
        rates, losses = (seen[:, :, -1:] + change for seen, change in pairs)
        room, change = self.headroom(ahead)
        return Optima(rates + np.minimum(room[:, :, None] + change, 0), losses)

"""Each entry's rate and score at the target, and a bound on the regret of the best there.

In each draw, an entry's curve of the loss against the rate is that of its largest runs, moved by
the trends. The promise is that a 95% band holds the truth in at least 90% of forecasts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from runner.analysis.forecast.checks import (
    Backtest,
    leads,
    why_it_will_overfit,
    why_left_out,
    why_no_trend,
    why_trend_fails,
)
from runner.analysis.forecast.scaling import Curves, Optima, Scaling
from runner.analysis.observations import Observation
from runner.analysis.study_model.question import Question
from runner.analysis.study_model.regret import LEVEL
from runner.analysis.study_model.scores import Floats
from runner.analysis.study_result import Call
from runner.base.errors import ConfigError

Interval = tuple[float, float]

# The draws are of all the entries at once, at a cost that grows as the cube of their number.
_MOST_ENTRIES = 24
# With two keys, the standard deviation of how they interact: a share of the smaller change in the
# loss, and octaves of the rate for an octave of each.
_INTERACTION_LOSS, _INTERACTION_RATE = 0.5, 0.05


def require_few_enough(entries: int) -> None:
    if entries > _MOST_ENTRIES:
        raise ConfigError(
            f"A forecast takes at most {_MOST_ENTRIES} entries, and this has {entries}.",
            "Compare them at one size first, and forecast the best.",
        )


@dataclass(frozen=True)
class Prediction:
    """Of one entry at the target, in the metric's own units and direction."""

    entry: int
    verdict: Call
    # The rate with the best expected score, and a 95% band for the truly best one.
    rate: float
    rate_interval: Interval
    tuned: tuple[tuple[str, float], ...]
    # The mean score at that rate.
    mean: float
    interval: Interval
    # By how much its own best rate, and any entry's, might beat that one.
    allowance: float
    bound: float
    # Its mean minus the best entry's.
    diff: float
    diff_interval: Interval | None


@dataclass(frozen=True)
class Forecast:
    question: Question
    log: Sequence[Observation]
    # Whether the metric is known to end at 100%, as an accuracy does.
    is_share: bool = False

    @cached_property
    def of_every_entry(self) -> list[Scaling]:
        return [Scaling.of(self.question, target, self.log) for target in self.question.targets]

    @cached_property
    def left_out(self) -> dict[int, str]:
        reasons = {e: why_left_out(self.of_every_entry[0], e) for e in self.question.entries}
        return {entry: reason for entry, reason in reasons.items() if reason}

    @cached_property
    def entries(self) -> list[int]:
        return [entry for entry in self.question.entries if entry not in self.left_out]

    @cached_property
    def scalings(self) -> list[Scaling]:
        return [replace(each, entries=self.entries) for each in self.of_every_entry]

    @cached_property
    def has_trend(self) -> bool:
        enough = all(len(each.places) > 1 and each.places[-1] == 0 for each in self.of_every_entry)
        return enough and bool(self.entries)

    @cached_property
    def backtests(self) -> list[Backtest]:
        return [Backtest(scaling) for scaling in self.scalings] if self.has_trend else []

    @cached_property
    def declined(self) -> str | None:
        """Why there is no forecast."""
        if reason := next(filter(None, map(why_no_trend, self.of_every_entry)), None):
            return reason
        if not self.entries:
            return f"each entry {' or '.join(dict.fromkeys(self.left_out.values()))}"
        if ahead := [e for e in self.left_out if leads(self.of_every_entry[0], e, self.entries)]:
            return f"an entry that did better than the others {self.left_out[ahead[0]]}"
        reasons = chain(
            (why_it_will_overfit(scaling, self.log) for scaling in self.scalings),
            map(why_trend_fails, self.backtests),
        )
        return next(filter(None, reasons), None)

    @cached_property
    def _change(self) -> Optima:
        """From the largest runs to the target, by draw and entry."""
        octaves = [math.log2(scaling.target.ratio) for scaling in self.scalings]
        each = [s.change(np.array([far])) for s, far in zip(self.scalings, octaves, strict=True)]
        rates, losses = np.array(each)[..., 0].swapaxes(0, 1)
        if len(each) == 1:
            return Optima(rates[0], losses[0])
        luck = np.random.default_rng(4).standard_normal((2, rates.shape[1], 1))
        return Optima(
            rates.sum(axis=0) + _INTERACTION_RATE * math.prod(octaves) * luck[0],
            losses.sum(axis=0) + _INTERACTION_LOSS * np.abs(losses).min(axis=0) * luck[1],
        )

    @cached_property
    def _cliffs(self) -> Floats:
        """The rate above which runs break down at the target, by draw and entry."""
        each = [s.headroom(np.log2([s.target.ratio])) for s in self.scalings]
        room = np.min([now for now, _ in each], axis=0) + sum(more[..., 0] for _, more in each)
        cliffs: Floats = self.scalings[0].optima.rates[:, :, -1] + self._change.rates + room
        return cliffs

    @cached_property
    def _valleys(self) -> Optima:
        """At the target, by draw and entry, if no cliff were in the way."""
        rates, losses = (seen[:, :, -1] for seen in self.scalings[0].optima)
        return Optima(rates + self._change.rates, losses + self._change.losses)

    @cached_property
    def best(self) -> Optima:
        """At the target, by draw and entry."""
        rates = np.minimum(self._valleys.rates, self._cliffs)
        each = [self._losses(column, own[:, None]) for column, own in enumerate(rates.T)]
        reached = rates == self._valleys.rates
        return Optima(
            rates, np.where(reached, self.possible(self._valleys.losses), np.hstack(each))
        )

    def possible(self, losses: Floats) -> Floats:
        """No accuracy is above 1, or above 100 if it is a percentage."""
        if not self.is_share:
            return losses
        return np.maximum(losses, -1 if self.scalings[0].runs.best_at(0) >= -1 else -100)

    def _losses(self, column: int, rates: Floats) -> Floats:
        """The entry's at each of these rates at the target, by draw."""
        scaling = self.scalings[0]
        curves, at = scaling.curves[column][-1], rates - self._change.rates[:, column, None]
        losses = _interpolate(curves, at) + self._change.losses[:, column, None]
        outside = np.abs(at - np.clip(at, curves.rates[0], curves.rates[-1]))
        losses += outside * scaling.runs.sensitivity / 2
        ruined = np.maximum(losses, scaling.runs.worst)
        return self.possible(np.where(rates > self._cliffs[:, column, None], ruined, losses))

    def _choose_rate(self, column: int) -> float:
        """Where too high a rate loses more than too low a one, this is below the band's middle."""
        options = np.quantile(self.best.rates[:, column], np.linspace(0.01, 0.9, 31))
        best = 2 ** options[self._losses(column, options).mean(axis=0).argmin()]
        low, high = self.question.lr_range or (0, math.inf)
        return min(max(float(f"{best:.3g}"), low), high)

    @cached_property
    def margin(self) -> float:
        question = self.question
        if question.margin is None:
            return 2 * self.scalings[0].process.noise
        score = abs(float(np.median(self.best.losses, axis=0).min()))
        return question.margin * (score if question.relative else 1)

    @cached_property
    def predictions(self) -> list[Prediction]:
        """Best first. There are none if the forecast is declined."""
        if self.declined:
            return []
        sign, best = self.question.sign, self.best
        rates = [self._choose_rate(column) for column in range(len(self.entries))]
        losses = np.hstack([self._losses(c, np.log2([rate])) for c, rate in enumerate(rates)])
        means = np.median(losses, axis=0)
        leader, found = int(means.argmin()), []
        for column in np.argsort(means, kind="stable").tolist():
            entry, own = self.entries[column], losses[:, column]
            low, high = _band(best.rates[:, column])
            found.append(
                Prediction(
                    entry,
                    "best" if column == leader else self._verdict(column, losses[:, leader]),
                    rates[column],
                    (float(f"{2**low:.3g}"), float(f"{2**high:.3g}")),
                    self.question.values(entry, self.scalings[0].keys(entry)),
                    float(sign * means[column]),
                    _band(sign * own),
                    float(np.quantile(own - best.losses[:, column], LEVEL)),
                    float(np.quantile(own - best.losses.min(axis=1), LEVEL)),
                    float(sign * (means[column] - means[leader])),
                    None if column == leader else _band(sign * (own - losses[:, leader])),
                )
            )
        return found

    @property
    def decided(self) -> bool:
        shown = self.predictions and not self.left_out
        return bool(shown and self.predictions[0].bound <= self.margin)

    def _verdict(self, column: int, leader: Floats) -> Call:
        behind, risk = self.best.losses[:, column] - leader, 1 - LEVEL
        if np.quantile(behind, risk / (len(self.entries) - 1)) > self.margin / 4:
            return "worse"
        return "no_better" if -np.quantile(behind, risk) <= self.margin else "inconclusive"


def _interpolate(curves: Curves, rates: Floats) -> Floats:
    """Each draw's loss at its own row of rates, or at the nearest end of its curve."""
    steps = np.interp(rates, curves.rates, np.arange(len(curves.rates)))
    below = np.minimum(steps.astype(int), len(curves.rates) - 2)
    left, right = (np.take_along_axis(curves.losses, below + side, axis=1) for side in (0, 1))
    losses: Floats = left + (steps - below) * (right - left)
    return losses


def _band(draws: Floats) -> Interval:
    low, high = np.quantile(draws, [0.025, 0.975]).tolist()
    return low, high

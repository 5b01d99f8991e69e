"""When the runs cannot bear a forecast, and why."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from runner.analysis.forecast.scaling import CLEARLY_WORSE, Optima, Scaling
from runner.analysis.observations import Observation
from runner.analysis.study_model.scores import KEYS_NEAR, Floats

# The chance that a sound forecast is taken for a miss, by each of the comparisons of its check.
_FALSE_ALARM = 0.03
# Where the runs reach the best rate, the last step towards it gains less than this share of what
# the step before gained. For a parabola, the best is then within one step.
_FLATTENING = 0.5
# Overfitting has begun if the gap between the two losses grows by this share of what val gains.
_PARTING = 0.5
# The slope of a gain's logarithm, for an octave. Under E + A / length^a this would take a = 0.8,
# and language models have 0.2 to 0.5.
_TURNING = -0.55


def why_left_out(scaling: Scaling, entry: int) -> str | None:
    """What keeps this entry from being forecast. It continues a sentence about the entry."""
    runs, largest = scaling.runs, "longest" if scaling.target.is_length else "largest"
    own = runs[(runs.entry == entry) & (runs.length == 0)]
    if len(set(own.rate[own.finite])) < 2:
        return f"has a score at fewer than two rates among the {largest} runs"
    if _still_falling(scaling, entry):
        return f"still improves at the end of the rates that the {largest} runs tried"
    return None


def leads(scaling: Scaling, entry: int, others: Sequence[int]) -> bool:
    """Whether it is clearly ahead of them all, in the largest runs that it shares with any."""
    runs = scaling.runs[scaling.runs.finite]
    own, theirs = runs[runs.entry == entry], runs[np.isin(runs.entry, others)]
    if not len(shared := np.intersect1d(own.length, theirs.length)):
        return False
    gap = theirs.best_at(shared[-1]) - own.best_at(shared[-1])
    return gap > max(CLEARLY_WORSE * scaling.process.noise, scaling.runs.sensitivity / 3)


def _open_side(scaling: Scaling) -> str | None:
    """`high` or `low`, if no entry at any size got worse on that side of its best rate."""
    runs, best = scaling.runs, scaling.runs.best_peer
    worse = runs.loss > runs.loss[best] + 2 * scaling.process.noise
    steps = (runs.rate - runs.rate[best])[worse]
    return "high" if not (steps > 0).any() else "low" if not (steps < 0).any() else None


def _still_falling(scaling: Scaling, entry: int) -> bool:
    runs = scaling.runs[(scaling.runs.entry == entry) & (scaling.runs.length == 0)]
    runs = runs[np.abs(runs.keys - scaling.keys(entry)).max(axis=1, initial=0) <= KEYS_NEAR]
    rates = np.unique(runs.rate)
    means = np.array([runs.loss[runs.rate == rate].mean() for rate in rates])
    for order in (slice(None), slice(None, None, -1)):
        if len(rates) > 1 and means[order].argmin() == 0 and np.isfinite(means[order][1]):
            gains = np.diff(means[order][:3])
            slopes = gains / np.abs(np.diff(rates[order][:3]))
            before = slopes[1] if len(slopes) > 1 else 0.0
            if (
                gains[0] > CLEARLY_WORSE * scaling.process.noise
                and slopes[0] > _FLATTENING * before
            ):
                return True
    return False


@dataclass(frozen=True)
class Backtest:
    """The forecast made again without the largest runs, beside what those showed."""

    scaling: Scaling

    @cached_property
    def forecast(self) -> Optima:
        """By draw and entry. From one size alone, the losses are NaN."""
        rest = self.scaling.without_largest()
        return Optima(*(each[:, :, 0] for each in rest.beyond(-self.scaling.places[-2:-1])))

    @cached_property
    def seen(self) -> Optima:
        return Optima(*(each[:, :, -1] for each in self.scaling.optima))

    @cached_property
    def missed(self) -> str | None:
        """`rate` or `score`."""
        # The two sets of draws come from one seed, and their errors have nothing in common.
        order = np.random.default_rng(0).permutation(len(self.seen.rates))
        for name, forecast, seen in zip(("rate", "score"), self.forecast, self.seen, strict=True):
            errors = (forecast - seen[order])[:, self.scaling.throughout]
            # For the entries together, and for each with Bonferroni's correction.
            if _one_sided(errors.mean(axis=1, keepdims=True)) or _one_sided(errors):
                return name
        return None


def _one_sided(errors: Floats) -> bool:
    risk = _FALSE_ALARM / 2 / errors.shape[1]
    low, high = np.quantile(errors, [risk, 1 - risk], axis=0)
    return bool(((low > 0) | (high < 0)).any())


def why_no_trend(scaling: Scaling) -> str | None:
    """What the runs alone show to be in the way. It ends the sentence "This cannot be forecast"."""
    runs, key = scaling.runs, scaling.target.key
    # Where the best rate is beyond those tried, the rates decide the scores, and not the lengths.
    misled = scaling.target.is_length and runs.finite.any() and runs.short_runs_mislead()
    if misled and not all(_still_falling(scaling, entry) for entry in scaling.entries):
        return "longer runs ended no better than shorter ones, as when a model overfits"
    if len(scaling.places) < 2 or scaling.places[-1] < 0:
        return (
            f"it needs scores at two rates for each of two values of {key}, the largest among them"
        )
    if side := _open_side(scaling):
        return f"no rate was clearly too {side}, so the best may lie beyond the end of the rates"
    if runs.two_valleys():
        return (
            "the score has two valleys along the rate, and the best may move from one to the other"
        )
    if (runs.collapsed & (runs.length == 0)).any():
        return "some runs collapsed at rates where others did well, and no trend says how often"
    return None


def why_it_will_overfit(scaling: Scaling, log: Sequence[Observation]) -> str | None:
    """For a target that repeats its data: whether training and validation are already parting."""
    target = scaling.target
    if not target.many_passes:
        return None
    best = []
    for place in scaling.places[-2:]:
        own = [run.metrics for run in log if math.isclose(target.share(run.trial) or 0, 2**place)]
        pairs = [(each.get("val/loss"), each.get("train/loss")) for each in own]
        if not (known := sorted((val, train) for val, train in pairs if val and train)):
            return None
        best.append(np.mean(known[:3], axis=0))
    (val_before, train_before), (val, train) = best
    # A short run's training loss is a mean over time, and above its final one. That is no gap.
    growth = val - train - max(0.0, val_before - train_before)
    if growth > max(_PARTING * (val_before - val), 0.01 * abs(val)):
        return (
            f"the target makes {target.passes:,.0f} passes over its data, and the training loss "
            "already pulls away from the validation loss, as when a model begins to overfit"
        )
    return None


def why_trend_fails(backtest: Backtest) -> str | None:
    """The same, for what the fitted trend shows."""
    target, losses = backtest.scaling.target, backtest.scaling.optima.losses
    gains = (losses[:, :, -2] - losses[:, :, -1])[:, backtest.scaling.throughout]
    # A longer run must be seen to gain. A larger model need not, if it trains only briefly.
    level = 0.025 if target.is_length else 0.975
    if np.quantile(gains.mean(axis=1), level) < 0 or (np.quantile(gains, 0.99, axis=0) < 0).any():
        how = "stopped improving" if np.median(gains) > 0 else "begun to worsen"
        return f"the best score has {how} with {target.key}, as when a model overfits"
    if target.is_length and backtest.scaling.gains_fall_faster_than(_TURNING, sureness=0.9):
        return "the gain from longer runs is dying away fast, as before a model overfits"
    if backtest.missed:
        largest = "longest" if target.is_length else "largest"
        return f"made again without the {largest} runs, it missed their best {backtest.missed}"
    return None

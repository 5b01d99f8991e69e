"""The model's scores along the rate and along each tuned key, to report and to draw."""

import math
from dataclasses import dataclass

import numpy as np

from runner.analysis.study_model.divergence import breakdowns_in_box
from runner.analysis.study_model.gaussian_process import Process
from runner.analysis.study_model.grid import GRID_SPACING, among_crashes
from runner.analysis.study_model.kernel import Hyperparameters
from runner.analysis.study_model.regret import Fit
from runner.analysis.study_model.scores import Floats, Points
from runner.analysis.study_model.tuned_key_checks import REACH

# A key's curve is at these places in its interval.
_PLACES = np.linspace(0, 1, 21)


@dataclass(frozen=True)
class Curve:
    """An entry's fitted score with a 95% band. What does not vary is at its chosen value."""

    entry: int
    length: float
    # The name of the tuned key that varies, or None for the rate.
    key: str | None
    values: list[float]
    mean: list[float]
    low: list[float]
    high: list[float]


def curves(fit: Fit) -> list[Curve]:
    """For each entry with a rate to tune: at full length, and at each length that it was run at."""
    if not fit.alive:
        return []
    short, found = fit.process, []
    if fit.misled:
        # The verdict leaves them out, but a reader wants to see how they differ.
        prior = Hyperparameters.prior(fit.question)
        short = Process.fit(fit.all_runs[fit.all_runs.length < 0], prior)
    for entry in (entry for entry in fit.alive if fit.tuned[entry]):
        lengths = {o.trial.length for o in fit.observations if o.trial.entry == entry}
        keys = _chosen(fit, entry).keys if entry in fit.choices else fit.question.middle
        for length in sorted(lengths | {1.0}):
            process = fit.process if length == 1 else short
            own = process.fitted_runs[process.fitted_runs.entry == entry]
            if len(own) and (length == 1 or np.log2(length) in own.length):
                # Up to where its runs break.
                low = own.rate.min()
                high = own.rate[own.finite].max(initial=low)
                rates = np.linspace(low, high, 1 + math.ceil(2 * (high - low) / GRID_SPACING))
                marginals = process.marginals(Points.along(entry, rates, keys, np.log2(length)))
                band = _band(process, *marginals, length, fit.question.sign)
                found.append(Curve(entry, length, None, (2**rates).tolist(), *band))
    return found


def key_curves(fit: Fit) -> list[Curve]:
    """For each entry and each of its tuned keys, with the rate at its best for each value."""
    found = []
    for entry in (entry for entry in fit.keyed if entry in fit.choices):
        at, span = _chosen(fit, entry), fit.coverage[entry].span
        rates = np.unique(np.clip(at.rate + GRID_SPACING * np.arange(-36, 37, 1.5), *span))
        for column in np.flatnonzero(fit.question.has(entry)):
            key = fit.question.keys[column]
            places = np.unique([*key.snapped(_PLACES), at.keys[0, column]])
            keys = np.repeat(at.keys, len(places) * len(rates), axis=0)
            keys[:, column] = np.repeat(places, len(rates))
            points = Points.along(entry, np.tile(rates, len(places)), keys)
            mean, sd = fit.process.marginals(points)
            # Where runs break down, the smooth model has nothing to say.
            broken = breakdowns_in_box(fit.runs, entry, points).survival < 0.5
            broken |= among_crashes(points, fit.question, fit.observations)
            best = np.where(broken, np.inf, mean).reshape(len(places), -1).argmin(axis=1)
            best += len(rates) * np.arange(len(places))
            values = [key.value(place) for place in places[~broken[best]]]
            best = best[~broken[best]]
            band = _band(fit.process, mean[best], sd[best], 1, fit.question.sign)
            found.append(Curve(entry, 1.0, key.name, values, *band))
    return found


def sensitivity(fit: Fit, curve: Curve, chosen: float) -> list[float]:
    """The ends of the stretch about a key's chosen value that is within the margin of its score.

    What is unknown must not pass for flat. So the stretch ends near the last value that ran well at
    full length, and each value is judged by its mean plus one standard deviation.
    """
    column = [key.name for key in fit.question.keys].index(str(curve.key))
    runs, values = fit.runs, np.array(curve.values, float)
    if not len(values):
        return [chosen, chosen]
    tried = runs.keys[(runs.entry == curve.entry) & (runs.length == 0) & ~runs.bad, column]
    places = np.array([fit.question.keys[column].place(value) for value in values])
    untried = (places < tried.min() - REACH) | (places > tried.max() + REACH)
    mean, *band = fit.question.sign * np.array([curve.mean, curve.low, curve.high])
    losses = (mean + np.maximum(*band)) / 2
    beyond = values[
        untried | (losses > losses[np.abs(values - chosen).argmin()] + (fit.margin or 0))
    ]
    low = beyond[beyond < chosen].max(initial=-np.inf)
    high = beyond[beyond > chosen].min(initial=np.inf)
    inside = [chosen, *(value for value in curve.values if low < value < high)]
    return [min(inside), max(inside)]


def _chosen(fit: Fit, entry: int) -> Points:
    return fit.grid[fit.contenders[[fit.choices[entry]]]]


def _band(
    process: Process, mean: Floats, sd: Floats, length: float, sign: int
) -> tuple[list[float], list[float], list[float]]:
    middle, *ends = (sign * process.losses(mean + z * sd, np.log2(length)) for z in (0, -2, 2))
    lower, upper = np.sort(ends, axis=0).tolist()
    return middle.tolist(), lower, upper

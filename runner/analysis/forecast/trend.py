"""Going on with a trend. Places are in octaves of the length or the size, and 0 is the largest run.

    change from place 0 = slope × distance + bend + roughness

The bend is a random walk of the slope (Wahba, "Improper Priors, Spline Smoothing and the Problem of
Guarding Against Model Errors in Regression", 1978), so that near runs count for more than far ones,
and the band widens faster than a straight line's. The roughness is a random walk of the value.
"""

import math
from typing import NamedTuple

import numpy as np

from runner.analysis.study_model.scores import Floats

# The priors on the bend and the roughness count for this many observations. The tails of a forecast
# are Student's, and wider where the runs have shown more of either.
_PRIOR_WEIGHT = 6
# The gain in score is summed over this many steps.
_STEPS = 8


class Trend(NamedTuple):
    """What is believed before any run. All are for one octave, and the last three deviations."""

    slope: float
    slope_sd: float
    bend: float
    roughness: float = 0.0

    def times(self, unit: float) -> "Trend":
        return Trend(*(unit * each for each in self))


# Of the logarithm of what an octave gains. E + A / length^a has the slope -a ln 2.
_GAIN = Trend(-0.22, 0.13, 0.05, 0.08)
# A model may run out of capacity, and its gains then fall faster than any trend so far: the chance
# of that, and the mean of what it takes from that slope.
_SATURATION_CHANCE, _SATURATION = 0.4, 0.5


def extrapolate(
    values: Floats, places: Floats, ahead: Floats, prior: Trend, random: np.random.Generator
) -> Floats:
    """Draws of the change from the last place to each distance ahead of it.

    `values` has a row for each draw, and a column for each place. A draw keeps to one side.
    """
    back, count = places[-1] - places[:-1], len(values)
    near, far = np.minimum.outer(back, back), np.maximum.outer(back, back)
    covariance = prior.bend**2 * near**2 * (3 * far - near) / 6 + prior.roughness**2 * near
    covariance += prior.slope_sd**2 * np.outer(back, back)
    surprise = values[:, -1:] - values[:, :-1] - prior.slope * back
    weighted = surprise @ np.linalg.inv(covariance)
    slope = prior.slope + prior.slope_sd**2 * weighted @ back
    doubt = prior.slope_sd**2 * (1 - prior.slope_sd**2 * back @ np.linalg.solve(covariance, back))
    squares = _PRIOR_WEIGHT + (weighted * surprise).sum(axis=1)
    scale = np.sqrt(squares / random.chisquare(_PRIOR_WEIGHT + len(back), count))
    sd = np.sqrt(doubt * ahead**2 + prior.bend**2 * ahead**3 / 3 + prior.roughness**2 * ahead)
    change: Floats = np.outer(slope, ahead) + np.outer(scale * random.standard_normal(count), sd)
    return change


def gain_ahead(
    gains: Floats, places: Floats, ahead: Floats, noise: float, random: np.random.Generator
) -> Floats:
    """Draws of how much lower the loss is at each distance ahead. Each octave gains less.

    `gains` are what an octave gained between each place and the next, by draw.
    """
    middles, count = (places[1:] + places[:-1]) / 2, len(gains)
    # A gain that is lost in the noise has no trend of its own.
    logs = np.log(np.maximum(gains, noise / 2))
    steps = np.outer(ahead, (np.arange(_STEPS) + 0.5) / _STEPS) + places[-1] - middles[-1]
    change = extrapolate(logs, middles, steps.ravel(), _GAIN, random).reshape(-1, *steps.shape)
    saturates = random.random(count) < _SATURATION_CHANCE
    change -= np.multiply.outer(saturates * random.exponential(_SATURATION, count), steps)
    # Gains that still grow are the start of a curve, and do not go on growing.
    factor = np.exp(np.minimum(change, math.log(1.5))).mean(axis=2)
    # A last gain that fell short of its trend may be the start of a turn.
    before = gains[:, -2:][:, 0] * np.exp(_GAIN.slope * np.ptp(middles[-2:]))
    doubt = np.maximum(noise, before - gains[:, -1]) / 2
    unseen = np.outer(doubt * random.standard_normal(count), ahead)
    gain: Floats = gains[:, -1:] * factor * ahead + unseen
    return gain

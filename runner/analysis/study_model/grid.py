"""The full-length settings of an entry that the model compares. The bound is about these."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from runner.analysis.observations import Observation
from runner.analysis.study_model.gaussian_process import Process
from runner.analysis.study_model.question import Question
from runner.analysis.study_model.scores import Floats, Mask, Points, Runs

# In octaves.
GRID_SPACING = 1 / 3
# The moves from a good setting, one thing at a time: in octaves, and in shares of an interval.
_RATE_STEPS = GRID_SPACING * np.array([-6, -3, -2, -1, 1, 2, 3, 6])
_KEY_STEPS = np.array([-1, -0.5, -0.25, -0.1, 0.1, 0.25, 0.5, 1])


def rate_grid(question: Question, runs: Runs, entry: int, span: tuple[float, float]) -> Points:
    """Even steps, the rates that were run in full, and those that bisect a cliff."""
    low, high = span
    full = (runs.entry == entry) & (runs.length == 0)
    tried = np.unique(runs.rate[full])
    broke = np.isin(tried, runs.rate[full & runs.broken])
    cliffs = ~broke[:-1] & broke[1:] & (np.diff(tried) > 0.05) & (np.diff(tried) < 1)
    known = np.concatenate([tried, (tried[:-1] + tried[1:])[cliffs] / 2])
    steps = np.arange(math.ceil(low / GRID_SPACING), math.floor(high / GRID_SPACING) + 1)
    even = steps * GRID_SPACING
    even = even[~(np.abs(even[:, None] - [*known, low, high]) < GRID_SPACING / 3).any(axis=1)]
    ends = [end for end in (low, high) if not (np.abs(known - end) < 0.02).any()]
    return Points.along(entry, np.unique(np.concatenate([known, even, ends])), question.middle)


def box_grid(
    question: Question,
    observations: Sequence[Observation],
    process: Process,
    entry: int,
    span: tuple[float, float],
) -> Points:
    """For an entry with tuned keys: points all over its box, and more about its best settings."""
    runs, size = process.runs, 128 * sum(question.has(entry))
    good = runs[(runs.entry == entry) & ~runs.bad]
    settings = good.at_length(0)
    best = settings[np.argsort(process.marginals(settings)[0], kind="stable")[:3]]
    working = np.clip([good.rate.min() - 1.5, good.rate.max() + 1.5], *span)
    untried = Points.join(
        spread(question, entry, size // 2, span),
        spread(question, entry, size + 64, (working[0], working[1])),
        *(_around(best[[row]]) for row in range(len(best))),
        _towards_cliffs(runs, entry),
    )
    untried = _runnable(question, entry, np.clip(untried.rate, *span), untried.keys)
    untried = untried[~among_crashes(untried, question, observations)]
    tried = runs[(runs.entry == entry) & (runs.length == 0)]
    every = Points.join(tried, untried[untried.distance(tried).min(axis=1, initial=1) > 0.02])
    return every[np.unique(np.c_[every.rate, every.keys], axis=0, return_index=True)[1]]


def spread(question: Question, entry: int, count: int, rates: tuple[float, float]) -> Points:
    """Evenly over these rates and the entry's keys, as any first few of them are too."""
    cube = (_even_sequence(1 + len(question.keys))[:count] + 0.37 * entry) % 1
    # One in ten is at each end of an interval, where the best value often is.
    places = 1.25 * cube[:, 1:] - 0.125
    return _runnable(question, entry, rates[0] + (rates[1] - rates[0]) * cube[:, 0], places)


@cache
def _even_sequence(dimensions: int) -> Floats:
    """Roberts's R_d sequence. scipy.stats.qmc would add half a second to every study's start."""
    ratio = np.roots([1, *[0] * (dimensions - 1), -1, -1]).real.max()
    sequence: Floats = (
        0.5 + np.outer(np.arange(1, 1025), ratio ** -np.arange(1.0, dimensions + 1))
    ) % 1
    return sequence


def _runnable(question: Question, entry: int, rates: Floats, places: Floats) -> Points:
    """With whole values where a key needs them, and the middle for keys that the entry lacks."""
    snapped = np.empty_like(places)
    for column, key in enumerate(question.keys):
        snapped[:, column] = key.snapped(places[:, column])
    return Points.along(entry, rates, np.where(question.has(entry), snapped, question.middle))


def _around(one: Points) -> Points:
    """The setting, steps along each axis from it, and some in all directions."""
    keys = one.keys.shape[1]
    axes = np.eye(1 + keys)
    moves = np.concatenate(
        [
            np.zeros((1, 1 + keys)),
            np.outer(_RATE_STEPS, axes[0]),
            *(np.outer(_KEY_STEPS, axis) for axis in axes[1:]),
            (2 * _even_sequence(1 + keys)[: 12 * keys] - 1) * [1.5, *[0.3] * keys],
        ]
    )
    return Points.along(one.entry[0], one.rate + moves[:, 0], one.keys + moves[:, 1:])


def _towards_cliffs(runs: Runs, entry: int) -> Points:
    """Halfway from each run that broke to the nearest that went well."""
    broken, good = (runs[(runs.entry == entry) & kind] for kind in (runs.broken, ~runs.bad))
    nearest = good[broken.distance(good).argmin(axis=1)]
    return Points.along(entry, (broken.rate + nearest.rate) / 2, (broken.keys + nearest.keys) / 2)


def among_crashes(points: Points, question: Question, observations: Sequence[Observation]) -> Mask:
    """Those whose keys are closer to two runs that crashed or were refused than to any other."""
    own = [each for each in observations if each.trial.entry == points.entry[0]]
    crashed = np.array([each.status in ("failed", "refused") for each in own])
    if crashed.sum() < 2:
        return np.zeros(len(points), dtype=bool)
    apart = points.keys_apart(Points.of_trials([each.trial for each in own], question))
    among: Mask = np.sort(apart[:, crashed])[:, 1] < apart[:, ~crashed].min(axis=1)
    return among

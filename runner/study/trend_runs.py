"""The runs that a forecast needs: at each length or size, some on both sides of the best rate."""

from collections.abc import Iterator

import numpy as np

from runner.analysis.forecast.scaling import CLEARLY_WORSE, Scaling
from runner.analysis.study_model.regret import Fit
from runner.analysis.study_model.scores import KEYS_NEAR, Floats, Points

# In octaves from the best rate: a run that is at it, one that is beside it, and the furthest.
_AT, _BESIDE, _FURTHEST = 0.5, 1.2, 3.5
# Of an entry at one size, since the best rate moves with each run.
_MOST_RUNS = 8
# The slope of a gain's logarithm, for an octave, that is steep for E + A / length^a.
_SUSPECT = -0.33


def trend_runs(fit: Fit, scaling: Scaling) -> Iterator[tuple[Points, float]]:
    """For each entry and size: its settings to run, and that size as a share of the largest."""
    target, asked = scaling.target, [o.trial for o in fit.log if o.stage == "trend"]
    half = target.runnable(0.5)
    # Lengths that are 4 times apart can hide a turn between the last two.
    look_closer = target.is_length and (
        any(trial.length == half for trial in asked)
        or (len(asked) > 0 and scaling.gains_fall_faster_than(_SUSPECT, sureness=0.5))
    )
    for entry in scaling.entries:
        shares = [size / target.largest for size in target.sizes] or fit.coverage[entry].lengths
        for share in dict.fromkeys([*shares, *([half] if look_closer else [])]):
            cell = (share, 1) if target.is_length else (1, share)
            if sum((t.entry, t.length, t.size) == (entry, *cell) for t in asked) < _MOST_RUNS:
                rates = _missing(scaling, entry, float(np.log2(share)))
                low, high = fit.coverage[entry].allowed
                rates = rates[(rates >= low) & (rates <= high)]
                yield Points.along(entry, rates, scaling.keys(entry)), share


def _missing(scaling: Scaling, entry: int, place: float) -> Floats:
    runs, best = scaling.runs, scaling.best_rate(entry, place)
    same_keys = np.abs(runs.keys - scaling.keys(entry)).max(axis=1, initial=0) <= KEYS_NEAR / 2
    own = runs[(runs.entry == entry) & (runs.length == place) & same_keys]
    offsets = [] if (np.abs(own.rate - best) <= _AT).any() else [0.0]
    worse = own.loss > own.loss.min(initial=np.inf) + CLEARLY_WORSE * scaling.process.noise
    for side in (1, -1):
        steps = side * (own.rate - best)
        near = (steps > 0) & (steps <= _FURTHEST)
        if not ((steps > _AT) & (steps <= _BESIDE + _AT)).any():
            # Past a cliff, one more run would only diverge too.
            if not (near & (steps <= _AT) & ~own.finite).any():
                offsets.append(side * _BESIDE)
        elif not (near & worse).any() and (further := steps[near].max() + _BESIDE) <= _FURTHEST:
            offsets.append(side * further)
    return np.array([best + offset for offset in offsets])

"""The full-length runs that test an entry's tuned keys before the model's word on them is taken.

A key such as the weight decay may do nothing in short runs, and much in full ones. So each key is
tried at both ends of its interval and in the middle. If it has an effect that could make its entry
the best, it is also tried at its best value and on each side. One run can serve for several keys.
"""

import numpy as np

from runner.analysis.study_model.gaussian_process import Process
from runner.analysis.study_model.scores import Floats, Mask, Points

# Stretches of an interval: its ends and its middle, then the best value and each side of it.
END_ZONE = 0.17
_ZONES = np.array([(0, END_ZONE), (0.33, 0.67), (1 - END_ZONE, 1)])
_SIDES = np.array([(-0.3, -0.08), (-0.08, 0.08), (0.08, 0.3)])
# In units of `sensitivity`: a setting that is expected this far behind is not worth a run.
_HOPELESS = 1.5
# In the model's units: what counts as an effect, how far behind a zone's best setting a run may be
# and still speak for it, and how much worse a run may be if it serves one more zone.
_EFFECT, _SPEAKS_FOR, _TRADE = 0.6, 1.0, 0.3


def probes(process: Process, entry: int, grid: Points, mean: Floats, done: Points) -> list[int]:
    """Rows of the grid. `mean` is the model's at each, or infinite where runs break down."""
    hopeless = process.losses(mean.min()) + _HOPELESS * process.runs.sensitivity
    rows = np.flatnonzero((grid.entry == entry) & (process.losses(mean) < hopeless))
    if not (len(rows) and len(done)):
        return []
    behind = mean[rows].min() - mean.min()
    places, mean = grid.keys[rows], mean[rows]
    done_mean, missing = process.marginals(done)[0], []
    for key in np.flatnonzero(process.hyper.has[entry]):
        zones = _ZONES
        lowest = [mean[_inside(places[:, key], zone)].min(initial=np.inf) for zone in zones]
        if max(lowest) > mean.min() + max(_EFFECT, 2 * behind):
            zones = np.concatenate([zones, places[mean.argmin(), key] + _SIDES])
        for zone in zones:
            inside = _inside(places[:, key], zone)
            best = mean[inside].min(initial=np.inf)
            if (
                inside.any()
                and not (done_mean[_inside(done.keys[:, key], zone)] <= best + _SPEAKS_FOR).any()
            ):
                missing.append(inside & (mean <= best + _SPEAKS_FOR / 2))
    chosen = []
    while missing:
        served = np.sum(missing, axis=0)
        chosen.append(row := np.where(served, mean - _TRADE * served, np.inf).argmin())
        missing = [inside for inside in missing if not inside[row]]
    return list(rows[chosen])


def _inside(places: Floats, zone: Floats) -> Mask:
    inside: Mask = (places >= zone[0]) & (places <= zone[1])
    return inside

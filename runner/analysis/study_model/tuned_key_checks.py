"""The full-length runs that test an entry's tuned keys before the model's word on them is taken.

A key such as the weight decay may do nothing in short runs, and much in full ones. So each key is
tried at the centre of each third of its interval, which leaves no value far from a run. If it has
an effect that could make its entry the best, it is also tried at its best value and on each side.
One run can serve for several keys.
"""

import numpy as np

from runner.analysis.study_model.gaussian_process import Process
from runner.analysis.study_model.scores import Floats, Mask, Points

# Stretches of an interval: the centres of its thirds, then the best value and each side of it.
CENTRES = np.array([1, 3, 5]) / 6
# How far from a centre a run may be. With several keys it is more, so that one run serves several.
_NEAR, _NEAR_IF_SEVERAL = 0.03, 0.06
# Once each of those has a run, no value is further than this from one.
REACH = 0.23
_SIDES = np.array([(-0.25, -0.08), (-0.08, 0.08), (0.08, 0.25)])
# In units of `sensitivity`: a setting that is expected this far behind is not worth a run.
_HOPELESS = 1.5
# In the model's units: what counts as an effect, how far behind a zone's best setting a run may be
# and still speak for it, and how much worse a run may be if it serves one more zone.
_EFFECT, _SPEAKS_FOR, _TRADE = 0.6, 1.0, 0.3
# In standard deviations over seeds.
_SURPRISE = 3


def probes(process: Process, entry: int, grid: Points, mean: Floats, done: Points) -> list[int]:
    """Rows of the grid. `mean` is the model's at each, or infinite where runs break down."""
    hopeless = process.losses(mean.min()) + _HOPELESS * process.runs.sensitivity
    rows = np.flatnonzero((grid.entry == entry) & (process.losses(mean) < hopeless))
    if not (len(rows) and len(done)):
        return []
    behind = mean[rows].min() - mean.min()
    places, mean = grid.keys[rows], mean[rows]
    done_mean, missing = process.marginals(done)[0], []
    keys = np.flatnonzero(process.hyper.has[entry])
    near = _NEAR_IF_SEVERAL if len(keys) > 1 else _NEAR
    surprising = _surprises(process, entry, mean.min() - behind)
    for key in keys:
        zones = CENTRES[:, None] + [-near, near]
        lowest = [mean[_inside(places[:, key], zone)].min(initial=np.inf) for zone in zones]
        if surprising or max(lowest) > mean.min() + max(_EFFECT, behind):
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


def _surprises(process: Process, entry: int, leader: float) -> bool:
    """Whether its full runs gain on its short ones so unevenly that as much again would win.

    The model takes much of that for luck while there are only a few such runs.
    """
    runs = process.runs[(process.runs.entry == entry) & ~process.runs.bad]
    full, short = runs[runs.length == 0], runs.length[runs.length < 0]
    if not (len(short) and len(full)):
        return False
    expected = process.losses(process.marginals(full.at_length(short.max()))[0], short.max())
    near = expected <= expected.min() + _SPEAKS_FOR * process.unit
    spread = np.ptp((full.loss - expected)[near])
    behind = full.loss.min() - process.losses(np.array(leader))
    return bool(spread > max(_SURPRISE * process.noise, behind))


def _inside(places: Floats, zone: Floats) -> Mask:
    inside: Mask = (places >= zone[0]) & (places <= zone[1])
    return inside

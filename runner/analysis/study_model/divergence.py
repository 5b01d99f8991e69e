"""Where an entry's training breaks down, which no smooth curve can describe.

A change-point model: every run above some rate breaks (a cliff), and below it a share of the runs
may collapse, at all rates or only near the cliff. The posterior is found by enumeration. With tuned
keys, a cliff lies somewhere between each run that broke and the nearest that did not.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.special import expit

from runner.analysis.study_model.scores import KEYS_NEAR, Floats, Points, Runs

_SHARES = (0.02, 0.05, 0.1, 0.2, 0.4)
# For how many octaves below the cliff runs collapse, and the prior chance of that.
_REACHES = {0.5: 0.05, 1.0: 0.05, 2.0: 0.05, 4.0: 0.05, 8.0: 0.02, np.inf: 0.05}
# The share, the reach and the prior of each kind of collapse. The first is none.
_KINDS = np.array(
    [
        (0.0, 0.0, 1 - sum(_REACHES.values())),
        *((s, reach, _REACHES[reach] / len(_SHARES)) for s, reach in product(_SHARES, _REACHES)),
    ]
)
# In octaves: how far a short run's cliff may be from that of a full one.
_SHORT_BLUR = 0.5
# So that no run is impossible under every hypothesis.
_FLUKE = 1e-4


@dataclass(frozen=True)
class Breakdowns:
    """The hypotheses about one entry, a row each, at each of some settings."""

    probability: Floats
    # The chance that a full-length run breaks.
    hazard: Floats
    # The same, if the cliff is just short of the next rate. It is the most that a rival can hope.
    least_hazard: Floats
    # The mean loss of a run that breaks.
    loss: float

    @property
    def survival(self) -> Floats:
        """The chance that a new run at each setting does not break."""
        return 1 - self.probability @ self.hazard


def breakdowns(runs: Runs, entry: int, rates: Floats) -> Breakdowns:
    """`rates` are sorted, and hold those of the entry's full-length runs."""
    own = (runs.entry == entry) & (runs.broken | ~runs.bad)
    broken, rate, full = runs.broken[own], runs.rate[own], runs.length[own] == 0
    if not broken.any():
        none = np.zeros((1, len(rates)))
        return Breakdowns(np.ones(1), none, none, runs.worst)

    # The cliff is between two rates, or beyond either end.
    edges = np.concatenate([[rates[0] - 2], rates, [rates[-1] + 8]])
    cliffs = (edges[:-1] + edges[1:]) / 2
    past = rate - cliffs[:, None]
    over = np.where(full, past > 0, expit(past / _SHORT_BLUR))
    share, reach, prior = (column[:, None, None] for column in _KINDS.T)
    hazard = np.clip(over + (1 - over) * share * (past > -reach), _FLUKE, 1 - _FLUKE)
    log_likelihood = np.log(np.where(broken, hazard, 1 - hazard)).sum(axis=2)
    weight = np.exp(log_likelihood - log_likelihood.max()) * prior[:, :, 0] * np.diff(edges)
    # No affordable study rules out collapses that it never saw. The answer says so instead.
    seen = broken & (full | runs.collapsed[own]) & (past < 0) & (past > -reach)
    weight[1:] *= seen.any(axis=2)[1:]
    kind, cliff = np.nonzero(weight > 1e-4 * weight.max())

    beyond = rates - cliffs[cliff, None]
    collapsing = _KINDS[kind, :1] * (beyond > -_KINDS[kind, 1:2])
    counted = (runs.entry == entry) & runs.collapsed & (runs.length == 0)
    return Breakdowns(
        weight[kind, cliff] / weight[kind, cliff].sum(),
        np.where(beyond > 0, 1.0, collapsing),
        np.where(rates > edges[cliff + 1, None], 1.0, collapsing),
        float(np.minimum(runs.loss[counted], runs.worst).mean()) if counted.any() else runs.worst,
    )


def breakdowns_in_box(runs: Runs, entry: int, points: Points) -> Breakdowns:
    """For an entry with tuned keys."""
    own = runs.entry == entry
    good, past_cliff = runs[own & ~runs.bad], runs[own & runs.broken & ~runs.collapsed]
    diverged = runs[own & ~runs.finite]
    passed = (diverged.keys_apart(good) <= KEYS_NEAR / 2) & (diverged.rate[:, None] <= good.rate)
    diverged = diverged[np.flatnonzero(~passed.any(axis=1))]
    # A divergence speaks for all higher rates at its keys, unless one of them ran well.
    above = np.where(points.rate[:, None] >= diverged.rate, points.key_distance(diverged), np.inf)

    def nearest(distances: Floats, some: Runs, far: float = np.inf) -> Floats:
        # A short run's cliff may be elsewhere, so it counts as further away.
        least: Floats = (distances + 0.2 * (some.length < 0)).min(axis=1, initial=far)
        return least

    to_good = nearest(points.distance(good), good, far=1.0)
    to_broken = np.minimum(
        nearest(points.distance(past_cliff), past_cliff), nearest(above, diverged)
    )
    # Each hypothesis puts the cliff this share of the way from the good run to the broken one.
    shares = np.linspace(0.35, 0.95, 8)
    hazard = (to_good > shares[:, None] * (to_good + to_broken)).astype(float)
    full = own & (runs.length == 0)
    collapsed = full & runs.collapsed
    if not collapsed.any():
        return Breakdowns(np.full(8, 1 / 8), hazard, hazard, runs.worst)
    # The share of runs that collapsed: of all the entry's, or of those nearby if that is more.
    near = (points.distance(runs) <= 0.3) & full
    nearby = (near & collapsed).sum(axis=1) / (near.sum(axis=1) + 1)
    hazard = np.maximum(hazard, np.maximum(nearby, collapsed.sum() / (full.sum() + 1)))
    loss = float(np.minimum(runs.loss[collapsed], runs.worst).mean())
    return Breakdowns(np.full(8, 1 / 8), hazard, hazard, loss)

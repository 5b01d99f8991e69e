"""Which runs would teach the most: short ones to find good keys, full ones to narrow the bound."""

from collections.abc import Sequence

import numpy as np

from runner.analysis.study_model.regret import LIKELY_TO_SURVIVE, Fit
from runner.analysis.study_model.required_runs import CRASHES
from runner.analysis.study_model.scores import KEYS_NEAR, Floats, Ints, Mask, Points

# Every entry gets this many full-length runs, however poor it looks.
_LEAST_RUNS = 2
# How many of the settings that might beat the leader are looked at.
_RIVALS = 30
# A round has this share of the runs that a decision is likely to need: the next will know better.
_ROUND_SHARE = 0.25
# In margins: once the bound over a box is this small, the leader is likely to stay.
_NEARLY_DECIDED = 1.5
# An untried rate gets its turn if it seems to beat the leader by this share of the margin.
_WORTH_TRYING = 0.15
# A short run goes where the model's mean less so many standard deviations is lowest.
_OPTIMISM = 2.5
# In steps of a scan: untried settings of a box that are this close get one run in a round.
_PART = 0.4


def most_promising(fit: Fit, entry: int, length: float, count: int) -> Points:
    """The entry's settings with the lowest confidence bounds at this length, in octaves.

    Each choice allows for what those before it will teach (Desautels, Krause and Burdick,
    "Parallelizing Exploration-Exploitation Tradeoffs in Gaussian Process Bandit Optimization",
    2014).
    """
    own = fit.grid.entry == entry
    points = fit.grid[
        own & (fit.survival >= min(LIKELY_TO_SURVIVE, fit.survival[own].max()))
    ].at_length(length)
    mean, sd = fit.process.marginals(points)
    points = points[np.argsort(mean - _OPTIMISM * sd, kind="stable")[:200]]
    mean, covariance = fit.process.predict(points)
    scatter, chosen = fit.process.scatter(points, mean) + 1e-7, list[int]()
    for _ in range(count):
        variance = np.maximum(covariance.diagonal(), 0)
        chosen.append(best := int((mean - _OPTIMISM * np.sqrt(variance)).argmin()))
        told = covariance[best]
        covariance = covariance - np.outer(told, told) / (variance[best] + scatter[best])
    return points[chosen]


def most_informative(fit: Fit, most: int) -> Points:
    """Runs at the fit's contenders that cost up to `most`. None if more runs are of no use."""
    points = fit.grid[fit.contenders]
    if fit.margin is None:
        return points[:0]
    runnable = ~_crashing(fit)
    safe = runnable & (fit.survival[fit.contenders] >= LIKELY_TO_SURVIVE)
    runnable[fit.leader] = safe[fit.leader] = True
    regrets = fit.draws[:, fit.leader] - fit.draws[:, runnable].min(axis=1)
    bound = fit.bound_of(regrets)
    if bound <= fit.margin:
        return points[_checks(fit, safe, fit.margin)[:most]]

    # The last runs go to either side of the leader, without which its bound stays wide.
    flanks = [column for column in fit.flanks if safe[column]]
    if most <= 2 and 0 < len(flanks) <= most:
        return points[flanks]

    needed = fit.useful_runs * ((bound / fit.margin) ** 2 - 1) if fit.margin else np.inf
    wanted = min(_ROUND_SHARE * needed, len(fit.observations) / 12, most / 2)
    if fit.keyed:
        # A box has few full runs for its size, so each changes where the next should go.
        wanted = min(wanted, (fit.runs.length == 0).sum() / 20)
    size = min(most, max(1 if fit.keyed else 2, round(wanted), fit.question.workers))
    # How often each setting is the best of a draw, and by how much it then beats the leader.
    winners = np.flatnonzero(runnable)[fit.draws[:, runnable].argmin(axis=1)]
    threats = np.bincount(winners, np.minimum(regrets, bound) ** 2, len(runnable)).astype(float)
    # These are due before a decision, and help more the sooner they are run. A tight budget
    # is better spent on the leader's rivals.
    owed = _second_runs(fit, safe) if most >= 3 * len(fit.alive) else []
    if fit.keyed and most >= 3 * len(fit.alive) and bound <= _NEARLY_DECIDED * fit.margin:
        owed += flanks
    size = max(size, len(owed))
    favourite = int(np.where(safe, np.median(fit.draws, axis=0), np.inf).argmin())
    lead = np.median(fit.draws[:, fit.leader] - fit.draws[:, favourite])
    if lead > _WORTH_TRYING * fit.margin and not fit.good_runs[fit.contenders[favourite]]:
        first = list(dict.fromkeys([favourite, *owed]))
        return _narrow_gaps(fit, favourite, threats, runnable, first, size)
    return _narrow_gaps(fit, fit.leader, threats, runnable, owed, size)


def _narrow_gaps(
    fit: Fit, leader: int, threats: Floats, runnable: Mask, first: Sequence[int], size: int
) -> Points:
    """Greedily, the runs that remove most of the variance of the leader's gaps, for their cost.

    Each gap to a rival counts by that rival's threat. What a run will teach does not depend on its
    score, so each choice can allow for those before it (Cohn, "Neural Network Exploration Using
    Optimal Experiment Design", 1996).
    """
    points, columns = _candidates(fit, runnable)
    survival, runnable = fit.survival[fit.contenders][columns], runnable[columns]
    mean, covariance = fit.process.predict(points)
    scatter = fit.process.scatter(points, mean) + 1e-7
    rivals, chosen = np.argsort(-threats, kind="stable")[:_RIVALS], list[int]()
    # A run that may or may not break down also settles whether the rates above it are rivals.
    full = points[: len(threats)]
    above = (full.entry[:, None] == full.entry) & (full.rate[:, None] <= full.rate)
    above &= full.keys_apart(full) <= KEYS_NEAR / 2
    settles = survival * (1 - survival) * (above @ threats)[columns]
    new = np.isin(points.entry, fit.keyed) & (fit.good_runs[fit.contenders][columns] == 0)
    costs = np.exp2(points.length)
    while len(chosen) < len(first) or costs[chosen].sum() < size:
        doubt = covariance.diagonal() + scatter
        if len(chosen) < len(first):
            run = first[len(chosen)]
        else:
            with_gaps = covariance[leader] - covariance[rivals]
            variances = with_gaps[:, leader] - with_gaps[np.arange(len(rivals)), rivals]
            gain = threats[rivals] / np.maximum(variances, 1e-9) @ with_gaps**2 / doubt
            gain = np.where(runnable, gain * survival / costs + settles, -1)
            run = int(gain.argmax()) if gain.max() > 0 else leader
        chosen.append(run)
        covariance = covariance - np.outer(covariance[run], covariance[run]) / doubt[run]
        same_entry = points.entry == points.entry[run]
        settles[same_entry] = 0
        if new[run]:
            # One run may show that this part of the box is poor, or breaks. Others can wait for it.
            runnable &= ~(new & same_entry & (points.distance(points[[run]])[:, 0] <= _PART))
    return points[chosen]


def _candidates(fit: Fit, runnable: Mask) -> tuple[Points, Ints]:
    """The contenders, then those in a box at each shorter length. And the column of each."""
    points = fit.grid[fit.contenders]
    parts, columns = [points], [np.arange(len(points))]
    for entry in fit.keyed:
        for length in fit.coverage[entry].lengths[:-1]:
            columns.append(np.flatnonzero(runnable & (points.entry == entry)))
            parts.append(points[columns[-1]].at_length(np.log2(length)))
    return Points.join(*parts), np.concatenate(columns)


def _second_runs(fit: Fit, safe: Mask) -> list[int]:
    """The most promising setting of each entry that has too few full-length runs."""
    points, full, chosen = fit.grid[fit.contenders], fit.runs[fit.runs.length == 0], []
    for entry in fit.alive:
        own = safe & (points.entry == entry)
        if own.any() and (full.entry == entry).sum() < _LEAST_RUNS:
            chosen.append(int(np.where(own, fit.expected, np.inf).argmin()))
    return chosen


def _checks(fit: Fit, safe: Mask, margin: float) -> list[int]:
    """What is run before the model's word is taken."""
    points, at = fit.grid[fit.contenders], fit.recommended
    chosen = _second_runs(fit, safe) + [column for column in fit.flanks if safe[column]]
    # Enough runs near it that they could show a difference of one margin without any model.
    nearby = fit.nearby.sum()
    needed = nearby * (fit.resolutions[fit.leader] / margin) ** 2 if margin else np.inf
    repeats = int(np.ceil(min(needed - nearby - (points.entry[chosen] == at.entry).sum(), nearby)))
    if fit.question.seeded and fit.leader not in chosen:
        repeats = max(repeats, 2 - fit.good_runs[fit.contenders[fit.leader]])
    rivals = [c for c, size in fit.resolutions.items() if size > margin and c != fit.leader]
    return chosen + [fit.leader] * repeats + [c for c in rivals if c not in chosen]


def _crashing(fit: Fit) -> Mask:
    """The contenders that lie beyond several crashes, with no run in between that ended."""
    points = fit.grid[fit.contenders]
    blocked = np.zeros(len(points), dtype=bool)
    for entry in fit.alive:
        own = [each for each in fit.observations if each.trial.entry == entry]
        for group in (own, [each for each in own if each.trial.length == 1]):
            rates = np.log2([each.trial.rate or 1.0 for each in group])
            crashed = np.array([each.status in ("failed", "refused") for each in group], dtype=bool)
            for side in (-1, 1):
                last = (side * rates[~crashed]).max(initial=-np.inf)
                beyond = np.sort(side * rates[crashed & (side * rates > last)])
                if len(beyond) >= CRASHES:
                    blocked |= (points.entry == entry) & (side * points.rate > beyond[0] - 0.02)
    return blocked

"""The next runs of a study, from its observations alone.

It keeps nothing between rounds, so it can go on from any log, under any budget and margin.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, repeat
from typing import NamedTuple

import numpy as np

from runner.analysis.observations import Trial
from runner.analysis.study_model.regret import Fit
from runner.analysis.study_model.scores import SCAN_SPACING, Floats, Points
from runner.study.acquisition import most_informative

# A scan at full length may spend the budget up to this share.
_SCAN_SHARE = 0.65
# In octaves from an entry's best rate so far, the most useful first.
_AROUND = (0.0, -1.2, 0.8)
# After so many crashes, an entry that has no full-length score is left without one.
_ATTEMPTS = 3
# Sums of lengths such as 0.1 are not exact.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Round:
    # `scan`, `refine` (both mostly short runs) or `confirm` (full-length runs).
    stage: str
    trials: list[Trial]


class _Setting(NamedTuple):
    entry: int
    # In octaves.
    rate: float
    length: float = 1.0


def plan(fit: Fit) -> Round | None:
    """The runs to train next, or None when the study is over."""
    for stage, settings in _stages(fit):
        if trials := _trials(fit, settings):
            return Round(stage, trials)
    return None


def _stages(fit: Fit) -> Iterator[tuple[str, list[_Setting]]]:
    """In order. The first that has a run to offer is the next round."""
    yield "scan", _scan(fit, _SCAN_SHARE)
    yield "refine", _refine(fit)
    yield "confirm", _first_full_runs(fit)
    yield "confirm", _follow_leads(fit)
    yield "confirm", _narrow(fit)
    yield "scan", _scan(fit, 1.0)


def _left(fit: Fit) -> float:
    return fit.question.budget - math.fsum(each.cost for each in fit.observations) + _ROUNDING


def _without_full_run(fit: Fit) -> list[int]:
    def waiting(entry: int) -> bool:
        own = [o for o in fit.observations if o.trial.entry == entry and o.trial.length == 1]
        crashes = sum(each.status in ("failed", "refused") for each in own)
        ran = ((fit.runs.entry == entry) & (fit.runs.length == 0)).any()
        return not ran and crashes < _ATTEMPTS

    return [entry for entry in fit.question.entries if waiting(entry)]


def _scan(fit: Fit, share: float) -> list[_Setting]:
    """The steps that are missing, or else those beside dips: as many as the budget allows."""
    wanted = [each.missing for each in fit.coverage]
    if not any(map(len, wanted)):
        wanted = [each.beside_dips for each in fit.coverage]
    lengths = [each.lengths[0] for each in fit.coverage]
    costs = [len(rates) * length for rates, length in zip(wanted, lengths, strict=True)]
    if not any(costs):
        return []
    allowed = _left(fit) - len(_without_full_run(fit))
    if any(cost and length == 1 for cost, length in zip(costs, lengths, strict=True)):
        allowed = min(allowed, _left(fit) - (1 - share) * fit.question.budget)
    part = float(np.clip(allowed / sum(costs), 0, 1))
    return [
        _Setting(entry, rate, lengths[entry])
        for entry in fit.question.entries
        for rate in _thinned(fit, entry, wanted[entry], int(part * len(wanted[entry])))
    ]


def _thinned(fit: Fit, entry: int, rates: Floats, keep: int) -> Floats:
    """So many of the rates, evenly spread about the start, and staggered between the entries."""
    if keep in (0, len(rates)):
        return rates[:keep]
    distance = np.abs(rates - math.log2(fit.question.starts[entry] or 1.0))
    nearest = np.sort(rates[np.argsort(distance, kind="stable")[: 4 * keep]])
    places = (np.arange(keep) + (entry + 0.5) / len(fit.coverage)) * len(nearest) / keep
    return nearest.take(places.astype(int))


def _refine(fit: Fit) -> list[_Setting]:
    """Runs of the middle length about each entry's best rate in the scan."""
    tried = {(each.trial.entry, each.trial.length) for each in fit.observations}
    waiting = _without_full_run(fit)
    middles = {
        entry: length
        for entry in waiting
        for length in fit.coverage[entry].lengths[1:-1]
        if entry in fit.alive and (entry, length) not in tried
    }
    if not middles:
        return []
    each = max(0, int((_left(fit) - len(waiting)) / sum(middles.values())))
    best = {entry: _best_rate(fit, entry) for entry in middles}
    return [_Setting(e, best[e] + step, middles[e]) for step in _AROUND[:each] for e in middles]


def _first_full_runs(fit: Fit) -> list[_Setting]:
    best = {entry: _best_rate(fit, entry) for entry in _without_full_run(fit)}
    if not best:
        return []
    each = max(1, int(min(fit.question.workers, _left(fit) / 2) / len(best)))
    return [_Setting(entry, best[entry] + step / 2) for step in _AROUND[:each] for entry in best]


def _best_rate(fit: Fit, entry: int) -> float:
    """The model's best rate at the entry's longest length so far, within 2× of its best run."""
    if entry not in fit.alive or not fit.tuned[entry]:
        return math.log2(fit.question.starts[entry] or 1.0)
    good = fit.runs[(fit.runs.entry == entry) & ~fit.runs.bad]
    longest = good[good.length == good.length.max()]
    rates = longest.rate[longest.loss.argmin()] + np.linspace(-1, 1, 11)
    rates = np.minimum(rates, good.rate.max())
    mean, _ = fit.process.marginals(Points.along(entry, rates, longest.length[0]))
    return float(rates[mean.argmin()])


def _follow_leads(fit: Fit) -> list[_Setting]:
    if not fit.choices:
        return []
    return list(map(_Setting, fit.leads.entry.tolist(), fit.leads.rate.tolist()))


def _narrow(fit: Fit) -> list[_Setting]:
    if _left(fit) < 1:
        return []
    if not fit.choices:
        return _retreat(fit)
    chosen = fit.grid[fit.contenders[most_informative(fit, int(_left(fit)))]]
    return list(map(_Setting, chosen.entry.tolist(), chosen.rate.tolist()))


def _retreat(fit: Fit) -> list[_Setting]:
    """While every full-length run has diverged: a lower rate for each entry."""
    full, settings = fit.runs[fit.runs.length == 0], []
    for entry in set(full.entry.tolist()) & set(fit.alive):
        rates = full.rate[full.entry == entry]
        if len(rates) < 2 * _ATTEMPTS and rates.min() > fit.coverage[entry].allowed[0] + 0.1:
            settings.append(_Setting(entry, rates.min() - SCAN_SPACING))
    return settings


def _trials(fit: Fit, settings: list[_Setting]) -> list[Trial]:
    """Those that the budget allows, each on a new seed, so that their luck is independent."""
    question, left, trials = fit.question, _left(fit), list[Trial]()
    seen = {each.trial for each in fit.observations}
    seeds: Iterator[int] = count(max([question.seed + 1, *(trial.seed + 1 for trial in seen)]))
    if not question.seeded:
        seeds = repeat(question.seed)
    elif not seen:
        # A third of the first runs share a seed, which shows up a script that ignores its rate.
        seeds = chain.from_iterable(zip(repeat(question.seed), seeds, seeds, strict=False))
    taken = set() if question.seeded else {(t.entry, t.rate, t.length) for t in seen}
    for entry, octaves, length in settings:
        free = [rate for rate in _rates(fit, entry, octaves) if (entry, rate, length) not in taken]
        if free and length <= left:
            trials.append(Trial(entry, free[0], next(seeds), length))
            left -= length
            if not question.seeded:
                taken.add((entry, free[0], length))
    return trials


def _rates(fit: Fit, entry: int, octaves: float) -> list[float | None]:
    """The rate to 3 significant digits. With no seed to vary, rates a few percent off follow."""
    if not fit.tuned[entry]:
        return [None]
    steps = [0] if fit.question.seeded else sorted(range(-10, 11), key=abs)
    low, high = fit.question.lr_range or (0.0, math.inf)
    rates = (2 ** np.clip(octaves + step / 50, *fit.coverage[entry].allowed) for step in steps)
    return [min(max(float(f"{rate:.3g}"), low), high) for rate in rates]

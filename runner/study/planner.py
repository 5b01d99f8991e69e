"""The next runs of a study, from its observations alone.

It keeps nothing between rounds, so it can go on from any log, under any budget and margin.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count, repeat, zip_longest
from typing import NamedTuple

import numpy as np

from runner.analysis.forecast.forecast import Forecast
from runner.analysis.forecast.scaling import Scaling
from runner.analysis.observations import Trial
from runner.analysis.study_model.regret import Fit
from runner.analysis.study_model.scores import SCAN_SPACING, Floats, Points
from runner.analysis.study_model.tuned_key_checks import CENTRES
from runner.study.acquisition import most_informative, most_promising
from runner.study.trend_runs import trend_runs

# A scan at full length may spend the budget up to this share.
_SCAN_SHARE = 0.65
# And short runs that search the tuned keys up to this one.
_SEARCH_SHARE = 0.5
# In octaves from an entry's best rate so far, the most useful first.
_AROUND = (0.0, -1.2, 0.8)
# In the model's units.
_AS_GOOD = 0.3
# After so many crashes, an entry that has no full-length score is left without one.
_ATTEMPTS = 3
# Sums of lengths such as 0.1 are not exact.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Round:
    # `scan`, `refine` (both mostly short runs), `confirm` (full-length runs) or `trend`.
    stage: str
    trials: list[Trial]


class _Setting(NamedTuple):
    entry: int
    # In octaves.
    rate: float
    length: float = 1.0
    # The places of the tuned keys. None is the middle of each.
    keys: Iterable[float] | None = None
    size: float = 1.0


def _settings(points: Points, length: float = 1.0) -> list[_Setting]:
    rows = zip(points.entry.tolist(), points.rate.tolist(), points.keys, strict=True)
    return [_Setting(entry, rate, length, keys) for entry, rate, keys in rows]


def _at_their_lengths(fit: Fit, points: Points) -> list[_Setting]:
    """Each length is looked up, since 2 ** log2(0.1) is not 0.1."""
    known = [each.trial.length for each in fit.observations]
    known += [length for each in fit.coverage for length in each.lengths]
    nearest = np.abs(points.length[:, None] - np.log2(known)).argmin(axis=1)
    pairs = zip(_settings(points), nearest.tolist(), strict=True)
    return [setting._replace(length=known[index]) for setting, index in pairs]


def plan(fit: Fit) -> Round | None:
    """The runs to train next, or None when the study is over."""
    # A forecast will be declined, whatever more runs show.
    if any(target.is_length for target in fit.question.targets) and fit.misled:
        return None
    for stage, settings in _stages(fit):
        if trials := _trials(fit, settings):
            return Round(stage, trials)
    return None


def _stages(fit: Fit) -> Iterator[tuple[str, list[_Setting]]]:
    """In order. The first that has a run to offer is the next round."""
    yield "scan", _scan(fit, _SCAN_SHARE)
    yield "scan", _fill(fit, _SCAN_SHARE)
    yield "refine", _search_keys(fit)
    yield "refine", _refine(fit)
    yield "confirm", _first_full_runs(fit)
    yield "confirm", _settings(fit.leads) if fit.choices else []
    yield "confirm", _at_their_lengths(fit, fit.repeats) if fit.choices else []
    yield "confirm", _probe(fit)
    yield "trend", _trend(fit)
    yield "confirm", _narrow(fit)
    yield "scan", _scan(fit, 1.0)
    yield "scan", _fill(fit, 1.0)


def budget_left(fit: Fit) -> float:
    return fit.question.budget - math.fsum(each.cost for each in fit.log) + _ROUNDING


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
    return [
        _Setting(entry, rate, fit.coverage[entry].lengths[0])
        for entry, keep in enumerate(_affordable(fit, list(map(len, wanted)), share))
        for rate in _thinned(fit, entry, wanted[entry], keep)
    ]


def _fill(fit: Fit, share: float) -> list[_Setting]:
    """Runs of the scan's length, spread over the tuned keys' intervals."""
    counts = _affordable(fit, [len(each.unfilled) for each in fit.coverage], share)
    return [
        setting
        for each, keep in zip(fit.coverage, counts, strict=True)
        for setting in _settings(each.unfilled, each.lengths[0])[:keep]
    ]


def _affordable(fit: Fit, counts: list[int], share: float) -> list[int]:
    """How many of each entry's runs of the scan's length leave enough for the later stages."""
    lengths = np.array([each.lengths[0] for each in fit.coverage])
    if not any(counts):
        return counts
    allowed = budget_left(fit) - len(_without_full_run(fit))
    if (counts * (lengths == 1)).any():
        allowed = min(allowed, budget_left(fit) - (1 - share) * fit.question.budget)
    part = float(np.clip(allowed / (counts @ lengths), 0, 1))
    return [int(part * count) for count in counts]


def _thinned(fit: Fit, entry: int, rates: Floats, keep: int) -> Floats:
    """So many of the rates, evenly spread about the start, and staggered between the entries."""
    if keep in (0, len(rates)):
        return rates[:keep]
    distance = np.abs(rates - math.log2(fit.question.starts[entry] or 1.0))
    nearest = np.sort(rates[np.argsort(distance, kind="stable")[: 4 * keep]])
    places = (np.arange(keep) + (entry + 0.5) / len(fit.coverage)) * len(nearest) / keep
    return nearest.take(places.astype(int))


def _search_keys(fit: Fit) -> list[_Setting]:
    """For entries with tuned keys: short runs where the model is hopeful."""
    waiting = _without_full_run(fit)
    room = budget_left(fit) - max(len(waiting), (1 - _SEARCH_SHARE) * fit.question.budget)
    entries = [entry for entry in fit.keyed if entry in waiting]
    for length in sorted({length for e in entries for length in fit.coverage[e].lengths[:-1]}):
        settings = []
        for entry in (entry for entry in entries if length in fit.coverage[entry].lengths):
            own = [
                o for o in fit.observations if (o.trial.entry, o.trial.length) == (entry, length)
            ]
            keys = sum(fit.question.has(entry))
            batch = keys + (2 if length < 0.25 else 1)
            left = min(keys, 2) * batch - sum(each.stage == "refine" for each in own)
            if (count := min(batch, left, int(room / length / len(entries)))) > 0:
                settings += _settings(most_promising(fit, entry, math.log2(length), count), length)
        if settings:
            return settings
    return []


def _refine(fit: Fit) -> list[_Setting]:
    """Runs of the middle length about each entry's best rate in the scan."""
    tried = {(each.trial.entry, each.trial.length) for each in fit.observations}
    waiting = _without_full_run(fit)
    middles = {
        entry: length
        for entry in waiting
        for length in fit.coverage[entry].lengths[1:-1]
        if entry in fit.alive and entry not in fit.keyed and (entry, length) not in tried
    }
    if not middles:
        return []
    each = max(0, int((budget_left(fit) - len(waiting)) / sum(middles.values())))
    best = {entry: _best(fit, entry).rate for entry in middles}
    return [_Setting(e, best[e] + step, middles[e]) for step in _AROUND[:each] for e in middles]


def _first_full_runs(fit: Fit) -> list[_Setting]:
    best = [_best(fit, entry) for entry in _without_full_run(fit)]
    if not best:
        return []
    each = max(1, int(min(fit.question.workers, budget_left(fit) / 2) / len(best)))
    return [one._replace(rate=one.rate + step / 2) for step in _AROUND[:each] for one in best]


def _best(fit: Fit, entry: int) -> _Setting:
    """The model's best rate at the entry's longest length so far, within 2× of its best run."""
    if entry not in fit.alive or not (fit.tuned[entry] or entry in fit.keyed):
        return _Setting(entry, math.log2(fit.question.starts[entry] or 1.0))
    good = fit.runs[(fit.runs.entry == entry) & ~fit.runs.bad]
    longest = good[good.length == good.length.max()]
    best = longest[[int(longest.loss.argmin())]]
    rates = np.minimum(best.rate + np.linspace(-1, 1, 11), good.rate.max())
    mean, _ = fit.process.marginals(Points.along(entry, rates, best.keys, best.length[0]))
    keys = best.keys[0]
    if entry in fit.keyed:
        # If it is about as good there, the run also serves as one of the keys' checks.
        centres = CENTRES[np.abs(keys[:, None] - CENTRES).argmin(axis=1)]
        centres = np.where(fit.question.has(entry), centres, keys)
        there, _ = fit.process.marginals(Points.along(entry, rates, centres, best.length[0]))
        if there.min() < mean.min() + _AS_GOOD:
            mean, keys = there, centres
    return _Setting(entry, float(rates[mean.argmin()]), keys=keys)


def _probe(fit: Fit) -> list[_Setting]:
    """As few at once as the workers allow: each moves the best setting, which places the next."""
    if not fit.choices:
        return []
    probes, most = _settings(fit.probes), math.ceil(fit.question.workers / len(fit.alive))
    return [p for e in fit.keyed for p in [each for each in probes if each.entry == e][:most]]


def _trend(fit: Fit) -> list[_Setting]:
    """In turns, so that a tight budget leaves no entry or size without a run."""
    rows = []
    for target in fit.question.targets if fit.choices else ():
        for points, share in trend_runs(fit, Scaling.of(fit.question, target, fit.log)):
            length, size = (share, 1.0) if target.is_length else (1.0, share)
            # The largest runs serve both keys.
            if share < 1 or target == fit.question.targets[0]:
                rows.append([each._replace(size=size) for each in _settings(points, length)])
    return [setting for turn in zip_longest(*rows) for setting in turn if setting]


def _narrow(fit: Fit) -> list[_Setting]:
    if budget_left(fit) < 1:
        return []
    if not fit.choices:
        return _retreat(fit)
    if fit.question.targets and not _helps_the_forecast(fit):
        return []
    return _at_their_lengths(fit, most_informative(fit, int(budget_left(fit))))


def _helps_the_forecast(fit: Fit) -> bool:
    """Most of a forecast's doubt is about the trend, and more of the largest runs leave that."""
    if fit.decided:
        return False
    forecast = Forecast(fit.question, fit.log)
    if not forecast.predictions or forecast.decided:
        return False
    return fit.bound is None or fit.bound > forecast.predictions[0].bound / 2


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
    question, left, trials = fit.question, budget_left(fit), list[Trial]()
    seen = {each.trial for each in fit.log}
    seeds: Iterator[int] = count(max([question.seed + 1, *(trial.seed + 1 for trial in seen)]))
    if not question.seeded:
        seeds = repeat(question.seed)
    elif not seen:
        # A third of the first runs share a seed, which shows up a script that ignores its rate.
        seeds = chain.from_iterable(zip(repeat(question.seed), seeds, seeds, strict=False))
    taken = set() if question.seeded else set(seen)
    for entry, octaves, length, keys, size in settings:
        tuned = question.values(entry, question.middle if keys is None else keys)
        rates = _rates(fit, entry, octaves)
        options = [Trial(entry, rate, question.seed, length, tuned, size) for rate in rates]
        free = [trial for trial in options if trial not in taken]
        if free and free[0].cost <= left:
            trials.append(free[0]._replace(seed=next(seeds)))
            left -= free[0].cost
            if not question.seeded:
                taken.add(free[0])
    return trials


def _rates(fit: Fit, entry: int, octaves: float) -> list[float | None]:
    """The rate to 3 significant digits. With no seed to vary, rates a few percent off follow."""
    if not fit.tuned[entry]:
        return [None]
    steps = [0] if fit.question.seeded else sorted(range(-10, 11), key=abs)
    low, high = fit.question.lr_range or (0.0, math.inf)
    rates = (2 ** np.clip(octaves + step / 50, *fit.coverage[entry].allowed) for step in steps)
    return [min(max(float(f"{rate:.3g}"), low), high) for rate in rates]

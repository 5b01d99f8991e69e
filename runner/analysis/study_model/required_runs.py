"""Which settings an entry must have been tried at before a model of its scores is believed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from runner.analysis.observations import Observation
from runner.analysis.study_model.grid import spread
from runner.analysis.study_model.question import Question
from runner.analysis.study_model.scores import SCAN_SPACING, Floats, Points, Runs, room_to_improve

# Every scan covers this. While the best may be past an end it goes further, up to the limits.
_COVERED, _LIMITS = np.log2([1e-4, 10.0]), np.log2([1e-9, 1e4])
# If every run diverges, lower rates than this will not help.
_HOPELESS = math.log2(1e-7)
# So many crashes beyond the last rate that worked, and no more runs are tried there.
CRASHES = 3


@dataclass(frozen=True)
class Coverage:
    """Of one entry. Rates are in octaves."""

    # The lengths that it can be run at and that are trusted. It is scanned at the first.
    lengths: list[float]
    # The rates that may be tried.
    allowed: tuple[float, float]
    # The rates that the bound is about.
    span: tuple[float, float]
    # The steps of its scan that have not been run.
    missing: Floats
    # Rates beside a dip in its scan, which may be the side of a deep and narrow valley.
    beside_dips: Floats
    # Whether its best rate may lie beyond all that were tried.
    open_ended: bool
    # The settings that spread over its tuned keys' intervals, and have not been run.
    unfilled: Points

    @property
    def runs_left(self) -> int:
        return len(self.missing) + len(self.unfilled)


def coverage(
    question: Question, observations: Sequence[Observation], runs: Runs, short: Runs, misled: bool
) -> list[Coverage]:
    """If the `short` runs misled, `runs` are without them."""
    own = [[o for o in observations if o.trial.entry == entry] for entry in question.entries]
    lengths = [[1.0] if misled else _lengths(question, e, own[e]) for e in question.entries]
    tuned = [entry for entry in question.entries if question.starts[entry] is not None]
    in_middle = runs[(runs.keys == question.middle).all(axis=1)]
    scans = {entry: _scan(in_middle, entry, lengths[entry][0]) for entry in tuned}
    allowed = {e: _short_of_crashes(_allowed(question, own[e]), own[e], runs, e) for e in tuned}
    starts = {entry: math.log2(question.starts[entry] or 1.0) for entry in tuned}
    if question.lr_range:
        low, high = np.log2(question.lr_range)
    else:
        low, high = min([_COVERED[0], *starts.values()]), max([_COVERED[1], *starts.values()])
    spacing = min(SCAN_SPACING, (high - low) / 4) or SCAN_SPACING
    promising = _promising(runs[np.isin(runs.entry, tuned)], runs)
    flat = _flat(list(scans.values()))

    none = np.empty(0)
    found = {
        entry: Coverage(
            [1.0],
            (0, 0),
            (0, 0),
            none,
            none,
            False,
            _unfilled(question, entry, own[entry], 1, (0, 0)),
        )
        for entry in question.entries
        if entry not in tuned
    }
    for place, entry in enumerate(tuned):
        scan, (least, most) = scans[entry], allowed[entry]
        good = np.concatenate([promising, _promising(runs[runs.entry == entry], runs)])
        near_good = [*(good - 1.2 * spacing), *(good + 1.2 * spacing)]
        screened = short[(short.entry == entry) & short.keyed & short.finite]
        worth = np.clip([low, high], *_worth_full_runs(screened, short)).tolist() + near_good
        ends = worth.copy() if misled else [low, high, *near_good]
        if len(scan) and not scan.finite.any():
            ends.append(_HOPELESS)
        elif len(scan) and flat:
            lower = scan.rate[0] - spacing > least
            ends.append(scan.rate[0] - 2.2 * spacing if lower else scan.rate[-1] + 2.2 * spacing)
        first, last = np.clip([min(ends), max(ends)], least, most)
        # Staggered, so that together the entries scan more finely than each does.
        origin = starts[entry] + spacing * place / len(tuned)
        scanned = [o for o in own[entry] if question.places(o.trial) == question.middle]
        settled = _settled(scanned, lengths[entry][0])
        missing = _missing(origin, spacing, first, last, settled)
        open_ended = _open_ended(runs, entry, own[entry], missing, flat)
        dips = _beside_dips(runs, scan, spacing, settled)
        window = (first, last)
        if scan.finite.any():
            reach = 2 + max([0, *(key.octaves / 5 for key in question.keys)])
            best = scan.rate[scan.loss.argmin()]
            if misled and len(screened):
                # Where short runs did best, full ones overfit. A key may be the cure for that.
                best, reach = screened.best_rates[entry], SCAN_SPACING
            window = (max(least, best - reach), min(most, best + reach))
        unfilled = _unfilled(question, entry, own[entry], lengths[entry][0], window)
        span = np.clip([min(worth), max(worth)], first, last) if len(screened) else (first, last)
        found[entry] = Coverage(
            lengths[entry], (least, most), (span[0], span[1]), missing, dips, open_ended, unfilled
        )
    return [found[entry] for entry in question.entries]


def _worth_full_runs(own: Runs, short: Runs) -> tuple[float, float]:
    """The rates that an entry's completed short runs do not rule out, even if they mislead.

    A run that is n times as long gets about as far at 1/n of the rate. So below that share of the
    lowest rate that did well, at any keys, a full run is too slow. And a rate at which all short
    runs diverge is too high for long ones.
    """
    if not len(own):
        return -np.inf, np.inf
    well = own.loss <= own.own_best + short.sensitivity
    return (own.rate + own.length)[well].min(), own.rate.max() + SCAN_SPACING


def _unfilled(
    question: Question,
    entry: int,
    own: list[Observation],
    length: float,
    rates: tuple[float, float],
) -> Points:
    """What is left of an even spread of runs over these rates and the entry's keys."""
    keys = sum(question.has(entry))
    wanted = keys and (2 + 6 * keys if length < 0.25 else 2 + 3 * keys)
    long_enough = [o.trial for o in own if o.trial.length >= length]
    done = sum(question.places(trial) != question.middle for trial in long_enough)
    # A key with few whole values is often in the middle, which the scan has covered.
    points = spread(question, entry, 4 * wanted, rates)
    return points[
        np.flatnonzero((np.abs(points.keys - question.middle) > 0.01).any(axis=1))[done:wanted]
    ]


def _open_ended(
    runs: Runs, entry: int, own: list[Observation], missing: Floats, flat: bool
) -> bool:
    """Whether the entry may be at its best among rates that were left out, or that crashed."""
    ended = runs[runs.entry == entry]
    if not len(ended):
        return True
    good = _promising(ended, runs)
    crashed = np.log2([each.trial.rate or 1.0 for each in own if each.status == "failed"])
    for side, end in ((-1, ended.rate.min()), (1, ended.rate.max())):
        if (side * (missing - end) > 0).any() and (flat or end in good or not len(good)):
            return True
        at_best = ended.finite.any() and abs(end - runs.best_rates[entry]) < SCAN_SPACING / 2
        if at_best and (side * (crashed - end) > 0).any():
            return True
    return False


def _promising(some: Runs, runs: Runs) -> Floats:
    """The rates of those that are close to the best of them at their length."""
    if not some.finite.any():
        return np.empty(0)
    return some.rate[some.gap <= runs.sensitivity / 2]


def _lengths(question: Question, entry: int, own: list[Observation]) -> list[float]:
    """Without the short lengths at which its config refused every rate."""

    def refused(length: float) -> bool:
        return {o.status for o in own if o.trial.length == length} == {"refused"}

    return [length for length in question.lengths(entry) if length == 1 or not refused(length)]


def _scan(runs: Runs, entry: int, length: float) -> Runs:
    own = runs[(runs.entry == entry) & (runs.length == np.log2(length))]
    return own[np.argsort(own.rate, kind="stable")]


def _allowed(question: Question, own: list[Observation]) -> tuple[float, float]:
    """The range that was asked for, up to any rates that the config refused on either side."""
    low, high = np.log2(question.lr_range) if question.lr_range else _LIMITS
    taken = [o.trial for o in own if o.status != "refused" and o.trial.rate]
    if not taken:
        return low, high
    rates, lengths = np.log2([t.rate or 1.0 for t in taken]), {t.length for t in taken}
    for each in own:
        if each.status == "refused" and each.trial.length in lengths:
            rate = math.log2(each.trial.rate or 1.0)
            if rate < rates.min():
                low = max(low, min(rate + 0.3, rates.min()))
            elif rate > rates.max():
                high = min(high, max(rate - 0.3, rates.max()))
    return low, high


def _short_of_crashes(
    allowed: tuple[float, float], own: list[Observation], runs: Runs, entry: int
) -> tuple[float, float]:
    """Without the rates where every run crashes, if the scores were already poor before them."""
    ended, ends = runs.entry == entry, list(allowed)
    if not (ended & runs.finite).any():
        return allowed
    crashed = np.log2([each.trial.rate or 1.0 for each in own if each.status == "failed"])
    for index, side in enumerate((-1, 1)):
        last = np.where(ended, side * runs.rate, -np.inf).argmax()
        poor = runs.loss[last] > runs.own_best[last] + runs.sensitivity / 2
        if poor and (side * (crashed - runs.rate[last]) > 0).sum() >= CRASHES:
            ends[index] = runs.rate[last]
    return ends[0], ends[1]


def _settled(own: list[Observation], length: float) -> Floats:
    """The rates that a scan need not try again. One that crashed gets a second chance."""
    long_enough = [o for o in own if o.trial.length >= length and o.trial.rate]
    rates = np.log2([o.trial.rate or 1.0 for o in long_enough])
    failed = np.array([o.status == "failed" for o in long_enough], dtype=bool)
    twice = (np.abs(rates[:, None] - rates[failed]) < 0.2).sum(axis=1) >= 2
    settled: Floats = rates[~failed | twice]
    return settled


def _missing(origin: float, spacing: float, low: float, high: float, settled: Floats) -> Floats:
    first, last = math.ceil((low - origin) / spacing), math.floor((high - origin) / spacing)
    steps = origin + spacing * np.arange(first, last + 1) if first <= last else np.array([low])
    missing: Floats = steps[~(np.abs(steps[:, None] - settled) <= 0.51 * spacing).any(axis=1)]
    return missing


def _flat(scans: list[Runs]) -> bool:
    """Whether the lowest rates did about as well as any, for all that the scatter can tell."""
    losses = [scan.loss[scan.finite] for scan in scans if scan.finite.sum() >= 3]
    if not losses:
        return False
    # The lower quartile of the difference of two normal draws is 0.45 standard deviations.
    scatter = np.quantile(np.abs(np.concatenate([np.diff(each) for each in losses])), 0.25) / 0.45
    size = np.median([room_to_improve(each[0]) for each in losses])
    rise = np.median([each[0] - each.min() for each in losses])
    return bool(rise <= min(5 * scatter, 0.05 * size))


def _beside_dips(runs: Runs, scan: Runs, spacing: float, settled: Floats) -> Floats:
    if not scan.finite.any():
        return np.empty(0)
    loss, rates = np.minimum(scan.loss, runs.worst), scan.rate
    inner = np.arange(1, len(scan) - 1)
    sides = np.array([loss[inner - 1], loss[inner + 1]]) - loss[inner]
    wide = np.minimum(np.diff(rates)[:-1], np.diff(rates)[1:]) > 0.6 * spacing
    behind = loss[inner] - runs.best_at(scan.length[0])
    depth = sides.max(axis=0)
    dip = (sides.min(axis=0) >= 0) & (depth > runs.sensitivity) & (behind < 2 * depth)
    best = loss[inner] == loss.min()
    # At full length the model refines the best valley, and only where that is worth its cost.
    wanted = wide & (dip & ~best if scan.length[0] == 0 else dip | best)
    beside = np.concatenate([rates[inner[wanted]] + side * spacing / 2 for side in (-1, 1)])
    untried: Floats = beside[~(np.abs(beside[:, None] - settled) <= 0.4 * spacing).any(axis=1)]
    return untried

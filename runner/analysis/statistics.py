"""Intervals over seeds, and the paired test behind a verdict."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal

import numpy as np
from scipy.special import nctdtr, stdtr, stdtrit

ALPHA = 0.05
POWER = 0.8
MOST_SEEDS = 1000

Interval = tuple[float, float]
Verdict = Literal["best", "worse", "inconclusive", "unknown"]


@dataclass(frozen=True)
class Gap:
    """An entry's scores minus the best entry's, over the seeds that they share."""

    verdict: Verdict
    seeds: int = 0
    diff: float | None = None
    interval: Interval | None = None
    p_value: float | None = None
    # The size of the difference, in standard deviations of the differences.
    effect: float | None = None


def interval(values: Sequence[float], alpha: float = ALPHA) -> Interval | None:
    """Student's t interval for the mean."""
    n = len(values)
    if n < 2:
        return None
    half = -float(stdtrit(n - 1, alpha / 2)) * stdev(values) / math.sqrt(n)
    return fmean(values) - half, fmean(values) + half


def judge(scores: Sequence[Mapping[int, float]], sign: int) -> list[tuple[int, Gap]]:
    """Each entry's index and gap, best first. Scores are by seed; `sign` is 1 if low is good."""
    order = sorted(
        range(len(scores)),
        key=lambda i: sign * fmean(scores[i].values()) if scores[i] else math.inf,
    )
    gaps = [_gap(scores[i], scores[order[0]], pairs(scores), sign) for i in order]
    if scores[order[0]]:
        gaps[0] = Gap("best", len(scores[order[0]]))
    return list(zip(order, gaps, strict=True))


def pairs(scores: Sequence[Mapping[int, float]]) -> int:
    """The best entry is picked from the same numbers, so any pair could have been tested."""
    return math.comb(sum(map(bool, scores)), 2)


def _gap(ours: Mapping[int, float], best: Mapping[int, float], tests: int, sign: int) -> Gap:
    shared = sorted(ours.keys() & best.keys())
    differences = [ours[seed] - best[seed] for seed in shared]
    n = len(shared)
    if n < 2:
        return Gap("unknown", n, differences[0] if n else None)
    mean, spread = fmean(differences), stdev(differences)
    # Accuracies that differ by one example on every seed still differ in their last bits.
    if spread <= 1e-12 * max(abs(best[seed]) + abs(ours[seed]) for seed in shared):
        return Gap("inconclusive", n, mean)
    effect = abs(mean) / spread
    p_value = min(1.0, tests * 2 * float(stdtr(n - 1, -effect * math.sqrt(n))))
    verdict: Verdict = "worse" if p_value < ALPHA and sign * mean > 0 else "inconclusive"
    return Gap(verdict, n, mean, interval(differences, ALPHA / tests), p_value, effect)


def seeds_needed(effect: float, tests: int, have: int) -> int | None:
    """The fewest seeds that show a true gap of this size 80% of the time; None if over 1,000."""
    n = np.arange(have + 1, max(MOST_SEEDS, have + 1) + 1)
    critical = -stdtrit(n - 1, ALPHA / tests / 2)
    # Far in its tail, the chance of a miss comes out as NaN, which is no miss.
    enough = n[~(nctdtr(n - 1, effect * np.sqrt(n), critical) > 1 - POWER)]
    return int(enough[0]) if len(enough) else None

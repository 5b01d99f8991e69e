"""Intervals over seeds, and the tests behind a verdict."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev, variance
from typing import Literal

from scipy.special import stdtr, stdtrit

from runner.base.metrics import is_share

ALPHA = 0.05

Interval = tuple[float, float]
Verdict = Literal["best", "worse", "inconclusive", "unknown"]


@dataclass(frozen=True)
class Gap:
    """An entry's scores minus the best entry's, over the seeds that they share, if any."""

    verdict: Verdict
    seeds: int = 0
    diff: float | None = None
    interval: Interval | None = None
    p_value: float | None = None
    paired: bool = True


def interval(values: Sequence[float], alpha: float = ALPHA) -> Interval | None:
    """Student's t interval for the mean."""
    n = len(values)
    if n < 2:
        return None
    half = -float(stdtrit(n - 1, alpha / 2)) * stdev(values) / math.sqrt(n)
    return fmean(values) - half, fmean(values) + half


def score_interval(metric: str, values: Sequence[float], alpha: float = ALPHA) -> Interval | None:
    """The same, but never past the ends of a metric that runs from 0 to 1."""
    ends = interval(values, alpha)
    if ends and is_share(metric) and all(0 <= value <= 1 for value in values):
        return max(0.0, ends[0]), min(1.0, ends[1])
    return ends


def judge(scores: Sequence[Mapping[int, float]], sign: int) -> list[tuple[int, Gap]]:
    """Each entry's index and gap, best first. Scores are by seed; `sign` is 1 if low is good."""
    order = _order(scores, sign)
    gaps = [_gap(scores[i], scores[order[0]], pairs(scores), sign) for i in order]
    if scores[order[0]]:
        gaps[0] = Gap("best", len(scores[order[0]]))
    return list(zip(order, gaps, strict=True))


def _order(scores: Sequence[Mapping[int, float]], sign: int) -> list[int]:
    """By how many others beat each on the seeds that the two share: some seeds are harder."""
    holders = Counter(seed for own in scores for seed in own)
    means = [
        sign * fmean([v for seed, v in own.items() if holders[seed] > 1] or own.values())
        if own
        else math.inf
        for own in scores
    ]

    def loses(i: int, j: int) -> bool:
        if shared := scores[i].keys() & scores[j].keys():
            return (
                sign * (fmean(scores[i][s] for s in shared) - fmean(scores[j][s] for s in shared))
                > 0
            )
        return means[i] > means[j]

    everyone = range(len(scores))
    # Where all have the same seeds, the means say the same.
    alike = len({frozenset(own) for own in scores if own}) == 1
    return sorted(everyone, key=lambda i: (alike or sum(loses(i, j) for j in everyone), means[i]))


def pairs(scores: Sequence[Mapping[int, float]]) -> int:
    """The best entry is picked from the same numbers, so any pair could have been tested."""
    return math.comb(sum(map(bool, scores)), 2)


def _gap(ours: Mapping[int, float], best: Mapping[int, float], tests: int, sign: int) -> Gap:
    shared = sorted(ours.keys() & best.keys())
    differences = [ours[seed] - best[seed] for seed in shared]
    n = len(shared)
    if n >= 2:
        mean, error, freedom = fmean(differences), stdev(differences) / math.sqrt(n), n - 1.0
    elif not n and min(len(ours), len(best)) >= 2:
        mean, error, freedom = _welch(list(ours.values()), list(best.values()))
    else:
        return Gap("unknown", n, differences[0] if n else None)
    # Accuracies that differ by one example on every seed still differ in their last bits.
    if error <= 1e-12 * max(abs(scores[s]) for scores in (ours, best) for s in shared or scores):
        return Gap("inconclusive", n, mean, paired=bool(n))
    p_value = min(1.0, tests * 2 * float(stdtr(freedom, -abs(mean) / error)))
    verdict: Verdict = "worse" if p_value < ALPHA and sign * mean > 0 else "inconclusive"
    half = -float(stdtrit(freedom, ALPHA / tests / 2)) * error
    return Gap(verdict, n, mean, (mean - half, mean + half), p_value, paired=bool(n))


def _welch(ours: Sequence[float], best: Sequence[float]) -> tuple[float, float, float]:
    """The difference of two means, its standard error, and Satterthwaite's degrees of freedom."""
    shares = [(variance(scores) / len(scores), len(scores) - 1) for scores in (ours, best)]
    total = sum(share for share, _ in shares)
    freedom = 1 / sum((share / total) ** 2 / n for share, n in shares) if total else 1.0
    return fmean(ours) - fmean(best), math.sqrt(total), freedom

"""Intervals over seeds, and the t-tests behind a sweep's verdict."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal

from runner.base.metrics import is_share

ALPHA = 0.05

Interval = tuple[float, float]
# Only a study can show `no_better`, since only a study has a margin.
Call = Literal["best", "worse", "no_better", "inconclusive", "unknown"]


@dataclass(frozen=True)
class Gap:
    """An entry's score minus the best entry's, over the seeds that they share, if any."""

    verdict: Call
    seeds: int = 0
    diff: float | None = None
    interval: Interval | None = None
    p_value: float | None = None
    paired: bool = True


def interval(values: Sequence[float], alpha: float = ALPHA) -> Interval | None:
    """Student's t interval for the mean."""
    if (n := len(values)) < 2:
        return None
    return _t_interval(fmean(values), stdev(values) / math.sqrt(n), n - 1, alpha)


def _t_interval(centre: float, error: float, freedom: float, alpha: float) -> Interval:
    # Not scipy.stats, which takes most of a second to import.
    from scipy.special import stdtrit

    half = -float(stdtrit(freedom, alpha / 2)) * error
    return centre - half, centre + half


def score_interval(metric: str, values: Sequence[float], alpha: float = ALPHA) -> Interval | None:
    """The same, but never past the ends of a metric that runs from 0 to 1."""
    ends = interval(values, alpha)
    if ends and is_share(metric) and all(0 <= value <= 1 for value in values):
        return max(0.0, ends[0]), min(1.0, ends[1])
    return ends


def compare_with_best(scores: Sequence[Mapping[int, float]], sign: int) -> list[tuple[int, Gap]]:
    """Each entry's index and gap, best first. Scores are by seed; `sign` is 1 if low is good.

    The best entry is picked from the same numbers, so any pair could have been tested. The tests
    are Bonferroni-corrected over all pairs: the chance of any false `worse` is at most 5%.
    """
    order, pairs = _order(scores, sign), math.comb(sum(map(bool, scores)), 2)
    best = scores[order[0]]
    gaps = [_t_test(scores[index], best, pairs, sign) for index in order]
    if best:
        gaps[0] = Gap("best", len(best))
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
            ours, theirs = (fmean(scores[k][seed] for seed in shared) for k in (i, j))
            return sign * (ours - theirs) > 0
        return means[i] > means[j]

    everyone = range(len(scores))
    if len({frozenset(own) for own in scores if own}) == 1:
        return sorted(everyone, key=means.__getitem__)
    return sorted(everyone, key=lambda i: (sum(loses(i, j) for j in everyone), means[i]))


def _t_test(ours: Mapping[int, float], best: Mapping[int, float], pairs: int, sign: int) -> Gap:
    """Paired by seed or, with no seed in common, Welch's."""
    shared = sorted(ours.keys() & best.keys())
    a, b = ([scores[seed] for seed in shared or scores] for scores in (ours, best))
    if min(len(a), len(b)) < 2:
        return Gap("unknown", len(shared), a[0] - b[0] if shared else None)
    samples = [[x - y for x, y in zip(a, b, strict=True)]] if shared else [a, b]
    diff = fmean(samples[0]) if shared else fmean(a) - fmean(b)
    # Accuracies that differ by one example on every seed still differ in their last bits.
    if max(map(stdev, samples)) <= 1e-12 * max(map(abs, a + b)):
        return Gap("inconclusive", len(shared), diff, paired=bool(shared))

    from scipy.special import stdtr

    errors = [stdev(each) / math.sqrt(len(each)) for each in samples]
    error = math.hypot(*errors)
    # Welch and Satterthwaite's degrees of freedom, which are n − 1 for one sample.
    freedom = 1 / sum((e / error) ** 4 / (len(s) - 1) for e, s in zip(errors, samples, strict=True))
    p_value = min(1.0, pairs * 2 * float(stdtr(freedom, -abs(diff) / error)))
    ends = _t_interval(diff, error, freedom, ALPHA / pairs)
    verdict: Call = "worse" if p_value < ALPHA and sign * diff > 0 else "inconclusive"
    return Gap(verdict, len(shared), diff, ends, p_value, bool(shared))

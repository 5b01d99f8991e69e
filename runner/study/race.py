"""Comparing the tuned entries on fresh seeds, at planned looks.

Each entry is compared with the leader by a paired t interval. The 5% is split among the looks
(alpha spending; Lan and DeMets 1983) and among the k − 1 entries that the truly best one could
wrongly trail (comparisons with the best; Hsu 1984). So however long the race goes on, the chance
that any interval understates the best entry is at most 5%, if the differences are normal.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from runner.analysis.statistics import ALPHA, Interval, interval
from runner.analysis.study_result import Call

# The numbers of seeds at which we look, and the share of ALPHA that each look spends.
LOOKS = {6: 0.3, 8: 0.2, 11: 0.15, 15: 0.1, 20: 0.07, 27: 0.05, 36: 0.04, 50: 0.03}
LOOKS |= {70: 0.02, 100: 0.02, 140: 0.01, 200: 0.01}
# An entry that seems far behind gets up to this many seeds to show it.
_SEEDS_TO_CONFIRM = 15


@dataclass(frozen=True)
class Comparand:
    """An entry as it enters the race."""

    scores: Sequence[float]
    # By how much better tuning might improve it.
    allowance: float
    # Whether its scan leaves it open to the call `worse`.
    bracketed: bool


@dataclass(frozen=True)
class Lag:
    """An entry's scores minus the leader's, over the seeds that they share."""

    mean: float
    interval: Interval
    # The most by which it might beat the leader, at its best rate.
    threat: float
    call: Call
    wants_seeds: bool


def lags(field: Mapping[int, Comparand], leader: int, margin: float) -> dict[int, Lag]:
    found = {}
    for index, entry in field.items():
        if index == leader:
            continue
        differences = [a - b for a, b in zip(entry.scores, field[leader].scores, strict=False)]
        seeds, mean = len(differences), fmean(differences)
        # A first look that the budget cut short spends the first look's share.
        level = ALPHA * LOOKS[max(seeds, min(LOOKS))] / (len(field) - 1)
        low, high = interval(differences, 2 * level) or (-math.inf, math.inf)
        threat = entry.allowance - low
        call: Call = "no_better" if threat <= margin else "inconclusive"
        if low > entry.allowance + margin / 4 and entry.bracketed:
            call = "worse"
        seems_worse = mean > entry.allowance + margin and entry.bracketed
        unsettled = call == "inconclusive" or (
            call == "no_better" and seems_worse and seeds < _SEEDS_TO_CONFIRM
        )
        found[index] = Lag(mean, (low, high), threat, call, unsettled and high > low)
    return found

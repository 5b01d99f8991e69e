"""Choosing the rows that are held out of the training data for val and test."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.intp]


def held_out_size(fraction: float, rows: int) -> int:
    """Rounded up, in exact arithmetic: 0.07 of 100 is 7."""
    return math.ceil(Fraction(str(fraction)) * rows)


def hold_out(
    order: Rows, fractions: Mapping[str, float], strata: NDArray[Any] | None = None
) -> dict[str, Rows]:
    """The sorted rows of `train`, and of each split in `fractions`.

    Each split in turn takes its share of every stratum from the front of `order`, but never a
    stratum's last row. `strata` has an element for each row.
    """
    queues = [order]
    if strata is not None:
        order = order[np.argsort(strata[order], kind="stable")]
        queues = np.split(order, np.flatnonzero(np.diff(strata[order])) + 1)
    taken: dict[str, list[Rows]] = {name: [] for name in (*fractions, "train")}
    for queue in queues:
        start = 0
        for name, fraction in fractions.items():
            end = min(start + held_out_size(fraction, len(queue)), len(queue) - 1)
            taken[name].append(queue[start:end])
            start = end
        taken["train"].append(queue[start:])
    return {name: np.sort(np.concatenate(parts)) for name, parts in taken.items()}

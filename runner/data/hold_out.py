"""Choosing the rows that are held out of the training data for val and test."""

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.intp]

# With fewer distinct examples, holding out whole groups would leave too little on either side.
_MIN_GROUPS = 10
# A row is no copy if chance alone would put it in the data so many times.
_COMMON_BY_CHANCE = 10


def held_out_size(fraction: float, rows: int) -> int:
    """Rounded up, in exact arithmetic: 0.07 of 100 is 7."""
    return math.ceil(Fraction(str(fraction)) * rows)


def duplicate_groups(hashes: NDArray[Any], columns: Iterable[NDArray[Any]] = ()) -> Rows | None:
    """For each row, the first row that it is a copy of. None if rows are to be split singly.

    Rows of a few categories are equal by chance, and holding out all of a kind would test the
    model on combinations that it never saw. `columns` are the inputs, from which that is judged.
    """
    _, first, places, sizes = np.unique(
        hashes, return_index=True, return_inverse=True, return_counts=True
    )
    if len(first) == len(hashes):
        return None
    groups, shares = first[places], []
    large = first[sizes >= _COMMON_BY_CHANCE / 2]
    for column in columns if len(large) else ():
        _, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
        shares.append(counts[codes[large]] / len(hashes))
    if shares:
        # Data that was repeated whole has only so many rows that could be equal by chance.
        originals = len(hashes) // (np.gcd.reduce(sizes) if np.ptp(sizes) else 1)
        common = large[originals * np.prod(shares, axis=0) >= _COMMON_BY_CHANCE]
        groups = np.where(np.isin(groups, common), np.arange(len(hashes)), groups)
    return groups if len(np.unique(groups)) >= _MIN_GROUPS else None


def hold_out(
    order: Rows,
    fractions: Mapping[str, float],
    strata: NDArray[Any] | None = None,
    groups: Rows | None = None,
) -> dict[str, Rows]:
    """The sorted rows of `train`, and of each split in `fractions`.

    Each split in turn takes its share of every stratum from the front of `order`. A group of
    copies goes to one split, and a stratum's last row or group stays in train. `strata` and
    `groups` have an element for each row.
    """
    queues = [order]
    if strata is not None:
        order = order[np.argsort(strata[order], kind="stable")]
        queues = np.split(order, np.flatnonzero(np.diff(strata[order])) + 1)
    taken: dict[str, list[Rows]] = {name: [] for name in (*fractions, "train")}
    for queue in queues:
        wanted = [held_out_size(fraction, len(queue)) for fraction in fractions.values()]
        # The places where the queue may be cut.
        starts = np.arange(len(queue))
        if groups is not None:
            queue = _with_groups_together(queue, groups, min(wanted, default=0))
            starts = np.flatnonzero(np.diff(groups[queue], prepend=-1))
        start = 0
        for name, size in zip(fractions, wanted, strict=True):
            end = starts[min(int(np.searchsorted(starts, start + size)), len(starts) - 1)]
            taken[name].append(queue[start:end])
            start = end
        taken["train"].append(queue[start:])
    return {name: np.sort(np.concatenate(parts)) for name, parts in taken.items()}


def _with_groups_together(queue: Rows, groups: Rows, largest: int) -> Rows:
    """A group stands where its lowest row stood, so its size does not move it forward. Groups of
    more than `largest` rows go last."""
    by_row = np.argsort(queue)
    _, first, places, sizes = np.unique(
        groups[queue[by_row]], return_index=True, return_inverse=True, return_counts=True
    )
    position = by_row[first] + np.where(sizes > largest, len(queue), 0)
    return queue[by_row[np.argsort(position[places], kind="stable")]]

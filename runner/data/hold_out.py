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


def possible_copies(hashes: NDArray[np.uint64]) -> Rows:
    """All rows whose hash another row has, and some others. Empty if all hashes differ."""
    ordered = np.sort(hashes)
    if not len(twice := ordered[1:][ordered[1:] == ordered[:-1]]):
        return np.empty(0, np.intp)
    # Looking up the last bits in a table is many times faster than searching for each hash.
    marked = np.zeros(2**20, bool)
    marked[twice.view(np.int64) & (len(marked) - 1)] = True
    return np.flatnonzero(marked[hashes.view(np.int64) & (len(marked) - 1)])


def duplicate_groups(
    hashes: NDArray[np.uint64], suspects: Rows, columns: Iterable[NDArray[Any]]
) -> Rows | None:
    """For each row, the first row that it is a copy of. None if rows are to be split singly.

    Rows of a few categories are equal by chance, and holding out all of a kind would test the
    model on combinations that it never saw. `columns` are the inputs, from which that is judged.
    `suspects` are from `possible_copies`.
    """
    if not len(suspects):
        return None
    _, first, places, sizes = np.unique(
        hashes[suspects], return_index=True, return_inverse=True, return_counts=True
    )
    first, shares = suspects[first], []
    large = np.flatnonzero(sizes >= _COMMON_BY_CHANCE / 2)
    for column in columns if len(large) else ():
        ordered, values = np.sort(column), column[first[large]]
        counts = ordered.searchsorted(values, "right") - ordered.searchsorted(values)
        shares.append(counts / len(hashes))
    common = np.zeros(len(first), bool)
    if shares:
        # Data that was repeated whole has only so many rows that could be equal by chance.
        whole = len(suspects) == len(hashes) and np.ptp(sizes)
        originals = len(hashes) // (np.gcd.reduce(sizes) if whole else 1)
        common[large] = originals * np.prod(shares, axis=0) >= _COMMON_BY_CHANCE
    groups = np.arange(len(hashes))
    groups[suspects] = np.where(common[places], suspects, first[places])
    return groups if len(hashes) - (sizes - 1)[~common].sum() >= _MIN_GROUPS else None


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
    # For each row, its split's place in `fractions`. Train comes last.
    split_of = np.full(len(order), len(fractions), np.uint8)
    has_copies = np.zeros(len(order), bool)
    if groups is not None:
        later = np.flatnonzero(groups != np.arange(len(groups)))
        has_copies[later] = has_copies[groups[later]] = True
    for queue in queues:
        wanted = [held_out_size(fraction, len(queue)) for fraction in fractions.values()]
        if groups is not None:
            queue = _with_groups_together(queue, groups, has_copies, min(wanted, default=0))
        start = 0
        for number, size in enumerate(wanted):
            end = min(start + size, len(queue) - 1)
            if groups is not None:
                end = _nearest_cut(queue, groups, end)
            split_of[queue[start:end]] = number
            start = end
    return {name: np.flatnonzero(split_of == n) for n, name in enumerate((*fractions, "train"))}


def _nearest_cut(queue: Rows, groups: Rows, place: int) -> int:
    """The first place from this one on where a group starts, or else the start of the last."""
    step = -1 if groups[queue[place]] == groups[queue[-1]] else 1
    while place and groups[queue[place]] == groups[queue[place - 1]]:
        place += step
    return place


def _with_groups_together(
    queue: Rows, groups: Rows, has_copies: NDArray[np.bool_], largest: int
) -> Rows:
    """A group stands where its lowest row stood, so its size does not move it forward. Groups of
    more than `largest` rows go last."""
    stood = np.flatnonzero(has_copies[queue])
    by_row = stood[np.argsort(queue[stood])]
    _, first, places, sizes = np.unique(
        groups[queue[by_row]], return_index=True, return_inverse=True, return_counts=True
    )
    position = (by_row[first] + np.where(sizes > largest, len(queue), 0))[places]
    order = np.argsort(position, kind="stable")
    position = np.minimum(position[order], len(queue))
    singles_before = position - np.searchsorted(stood, position)
    return np.insert(np.delete(queue, stood), singles_before, queue[by_row[order]])

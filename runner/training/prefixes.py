"""How far runs that differ only in their schedules make the very same updates."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from runner.schedules.bundle import Schedules

T = TypeVar("T")


def shared_until(schedules: Sequence[Schedules], origin: int, limit: int | None = None) -> int:
    """The last step through which they all agree, given that they start together at `origin`."""
    first, *others = schedules
    end = min(each.main.end for each in schedules)
    end = end if limit is None else min(end, limit)
    for t in range(origin, end if others else 0):
        settings = first.at(t)
        if any(other.at(t) != settings for other in others):
            return t
    return end


def alike_through(
    items: Sequence[T], schedules_of: Callable[[T], Schedules], origin: int, step: int
) -> list[list[T]]:
    """Sort items into the groups that agree from `origin` up to and including `step`."""
    groups: list[list[T]] = []
    for item in items:
        for group in groups:
            if shared_until([schedules_of(group[0]), schedules_of(item)], origin, step) == step:
                group.append(item)
                break
        else:
            groups.append([item])
    return groups


def updates_needed(schedules: Sequence[Schedules], origin: int) -> int:
    """The updates to compute if each shared stretch is computed once."""
    total = 0
    for group in alike_through(schedules, lambda each: each, origin, origin + 1):
        fork = shared_until(group, origin)
        total += fork - origin + updates_needed([s for s in group if s.main.end > fork], fork)
    return total

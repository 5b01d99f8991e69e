"""The first updates that runs have in common, when they differ only in their schedules.

Training compares the schedules at every step. Planning compares a `sample` of the steps, and so may
overestimate what is shared.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TypeVar

from runner.schedules.group_schedules import Schedules

T = TypeVar("T")

_SAMPLED = 256


def sample(steps: range) -> list[int]:
    """The first 256 steps, the last one, and about 256 that are evenly spread."""
    return sorted({*steps[:_SAMPLED], *steps[:: 1 + len(steps) // _SAMPLED], *steps[-1:]})


def shared_until(
    schedules: Sequence[Schedules], origin: int, limit: int | None = None, sampled: bool = False
) -> int:
    """The last step up to which all schedules agree, if they start together at `origin`."""
    first, *others = schedules
    end = min(each.main.end for each in schedules)
    end = end if limit is None else min(end, limit)

    def differ(t: int) -> bool:
        settings = first.at(t)
        return any(other.at(t) != settings for other in others)

    steps, agreed = range(origin, end if others else 0), origin
    # Most differ at once.
    for t in sample(steps) if sampled and steps and not differ(origin) else steps:
        if differ(t):
            return agreed + bisect_left(range(agreed, t), True, key=differ)
        agreed = t + 1
    return end


def group_by_prefix(
    items: Sequence[T],
    schedules_of: Callable[[T], Schedules],
    origin: int,
    step: int,
    sampled: bool = False,
) -> list[list[T]]:
    """Sort items into the groups that agree from `origin` up to and including `step`."""
    # Only those that agree at the last of these steps need be compared.
    candidates: dict[object, list[list[T]]] = {}
    groups: list[list[T]] = []
    for item in items:
        own = schedules_of(item)
        last = tuple(own.at(step - 1).items()) if len(items) > 1 else None
        for group in candidates.setdefault(last, []):
            if shared_until([schedules_of(group[0]), own], origin, step, sampled) == step:
                group.append(item)
                break
        else:
            groups.append([item])
            candidates[last].append(groups[-1])
    return groups


def updates_needed(schedules: Sequence[Schedules], origin: int) -> int:
    """About how many updates to compute if each shared stretch is computed once."""
    total = 0
    for group in group_by_prefix(schedules, lambda each: each, origin, origin + 1):
        fork = shared_until(group, origin, sampled=True)
        total += fork - origin + updates_needed([s for s in group if s.main.end > fork], fork)
    return total

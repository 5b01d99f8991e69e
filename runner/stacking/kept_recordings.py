"""The recordings that a worker keeps from one stack to the next.

A study's last rounds are many narrow stacks of one model. A recording is tied to the memory of its
stack's tensors, so a later stack that uses it moves its own tensors there.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from runner.stacking.replay import Replay

# By the shapes of an update's batches: its replay, and the names of its sums.
Replays = dict[Any, tuple[Replay, list[str]]]

# Wider stacks seldom come again, and hold more memory.
_MOST_ROWS, _MOST_KEPT, _MOST_BYTES = 4, 4, 8 * 2**20


class _Kept(NamedTuple):
    kind: Any
    tensors: Sequence[Tensor]
    is_stale: Callable[[], bool]
    replays: Replays


@dataclass
class KeptRecordings:
    """For stacks that train one after another."""

    _kept: list[_Kept] = field(default_factory=list)

    def replays_for(
        self, kind: Any, tensors: Sequence[Tensor], is_stale: Callable[[], bool]
    ) -> Replays:
        """Those of the last stack of an equal `kind`, if any. New ones are added to the result.

        `kind` is all that decides the program, and `tensors` are all that it reads which may
        differ between such stacks. The first has a row for each run. `is_stale` says whether a
        Python value that the model reads has changed since now.
        """
        small = len(tensors[0]) <= _MOST_ROWS and sum(t.nbytes for t in tensors) <= _MOST_BYTES
        if not (small and tensors[0].is_cpu):
            return {}
        usable = [each for each in self._kept if not each.is_stale()]
        if found := next((each for each in usable if each.kind == kind), None):
            for ours, theirs in zip(tensors, found.tensors, strict=True):
                ours.data = theirs.copy_(ours)
        latest = found or _Kept(kind, tensors, is_stale, {})
        self._kept = [latest, *(each for each in usable if each is not found)][:_MOST_KEPT]
        return latest.replays

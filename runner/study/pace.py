"""How long a task's runs take, and so how many fit in the time that is left."""

import math
import time
from collections.abc import Sequence

from runner.analysis.observations import Observation


class Pace:
    """Measured on the runs that this command has trained.

    A short run's fixed costs count as if they grew with its length, so until there are full-length
    runs the estimates are too long rather than too short.
    """

    def __init__(self, limit: float | None, workers: int) -> None:
        """`limit` is in seconds from now."""
        self._deadline, self.workers = time.monotonic() + (limit or math.inf), workers
        # By the time that a round began: its longest length, its seconds and its cost.
        self._rounds: dict[float, tuple[float, float, float]] = {}

    def record(self, began: float, ended: Sequence[Observation]) -> None:
        """Of the runs that have ended so far, in the round that `began` at that time."""
        # A crash says nothing of how long a run takes.
        if trained := [run for run in ended if run.cost and run.status != "failed"]:
            # With fewer runs than workers, the idle ones could have trained more in that time.
            seconds = (time.monotonic() - began) * min(1.0, len(trained) / self.workers)
            longest, cost = max(run.trial.cost for run in trained), sum(r.cost for r in trained)
            self._rounds[began] = longest, seconds, cost

    def record_one(self, run: Observation, seconds: float | None) -> None:
        """In place of `record`, where runs overlap. Those of one size count as one round."""
        if seconds and run.status != "failed":
            size = run.trial.cost
            _, before, cost = self._rounds.get(-size, (size, 0.0, 0.0))
            self._rounds[-size] = size, before + seconds / self.workers, cost + run.cost

    def seconds(self, cost: float) -> float | None:
        """For so many full-length runs, with every worker busy. None before any has been timed."""
        if not self._rounds:
            return None
        longest = [each for each in self._rounds.values() if each[0] == self._longest]
        return cost * sum(each[1] for each in longest) / sum(each[2] for each in longest)

    def budget(self, spent: float, entries: int, share: float) -> float:
        """The cost that a task will have reached when its share of the time left is up."""
        # The shortest runs may be mostly start-up. Time a longer one before giving up on an answer.
        if self._longest < 0.25 and self._room < 2 * entries:
            return math.inf
        return spent + share * self._room

    def next_batch(self, lengths: Sequence[float]) -> int:
        """How many of these runs to start now. 0 if they are not expected to end in time."""
        if self._deadline == math.inf:
            return len(lengths)
        if not self._rounds:
            return self.workers if time.monotonic() < self._deadline else 0
        if max(lengths) * self.workers > self._room:
            return 0
        # Half of what seems to fit, since these runs will time the next.
        return max(self.workers, int(self._room / 2 / max(lengths)))

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def out_of_time(self) -> bool:
        return self._room < self.workers or time.monotonic() > self._deadline

    @property
    def _longest(self) -> float:
        return max((length for length, _, _ in self._rounds.values()), default=0.0)

    @property
    def _room(self) -> float:
        """How many full-length runs there is time for."""
        left, each = self.seconds_left, self.seconds(1)
        return max(0.0, left / each) if each else math.inf

"""Communication among the processes of one run. This is the case of a single process."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from runner.base.metrics import Totals

T = TypeVar("T")


class Processes:
    """torchrun.py overrides this. Every process must make the same calls in the same order."""

    rank, size = 0, 1

    def all_gather(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        return [value]

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """What `work` returns on rank 0, which alone calls it."""
        result: Any = work() if self.rank == 0 else None
        return self.all_gather(result)[0]  # type: ignore[no-any-return]

    def load_on_rank_zero(self, work: Callable[[], T]) -> T:
        """Like `on_rank_zero`, but tensors are broadcast, not pickled, which saves memory."""
        return work()

    def total(self, totals: Totals) -> Totals:
        """Sum the totals of all processes. They must be plain numbers."""
        whole = Totals()
        for each in self.all_gather(totals):
            whole.add(each)
        return whole

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """Give every process rank 0's values."""

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """An exception in any process becomes one in all of them."""
        yield

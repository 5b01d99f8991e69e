"""What the eager engine and the loop need from the processes that share a run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from runner.base.metrics import Totals

T = TypeVar("T")


class Processes:
    """One process on its own. Every process must make the same calls in the same order."""

    rank, size = 0, 1

    def exchange(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        return [value]

    def lead(self, work: Callable[[], T]) -> T:
        """What `work` returns on rank 0, which alone calls it."""
        result: Any = work() if self.rank == 0 else None
        return self.exchange(result)[0]  # type: ignore[no-any-return]

    def combine(
        self, totals: Totals, parameters: Sequence[torch.Tensor], device: torch.device
    ) -> Totals:
        """Sum the totals, and make each gradient the mean over every process's counted items."""
        return totals

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """Give every process rank 0's values."""

    @contextmanager
    def together(self) -> Iterator[None]:
        """An exception in any process becomes one in all of them."""
        yield

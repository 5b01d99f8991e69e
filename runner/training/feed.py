"""The batches of each update and each evaluation, as a function of the seed and the step."""

import signal
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from runner.config.sections import TrainerKeys
from runner.data.splits import Data, Split
from runner.seeding import permutation
from runner.signals import SIGNALS
from runner.timeline import Timeline
from runner.training.processes import Processes


class Feed:
    def __init__(
        self, data: Data, timeline: Timeline, trainer: TrainerKeys, seed: int, processes: Processes
    ) -> None:
        self.data, self.timeline = data, timeline
        self._trainer, self._seed, self._processes = trainer, seed, processes
        self._order: tuple[int, torch.Tensor] | None = None

    def updates(self, steps: range) -> Generator[list[Any]]:
        """The batches of each of these steps."""
        return self._load(self._update, steps)

    def held_out(self, split: Split) -> Generator[Any]:
        positions = self._batches(torch.arange(len(split)))
        return self._load(partial(_held_out_batch, split), positions)

    def _update(self, step: int) -> list[Any]:
        epoch = self.timeline.epoch(step)
        if self._order is None or self._order[0] != epoch:
            size = self.timeline.examples
            shuffled = self._trainer.shuffle
            order = (
                permutation(size, "order", self._seed, epoch) if shuffled else torch.arange(size)
            )
            self._order = epoch, order
        positions = self._batches(self._order[1][self.timeline.window(step)])
        return [self.data.train.batch(p, "augment", self._seed, epoch) for p in positions]

    def _batches(self, positions: torch.Tensor) -> Sequence[torch.Tensor]:
        mine = self._processes.share(positions)
        return mine.split(self._trainer.batch_size) if len(mine) else ()

    def _load(self, make: Callable[[Any], Any], requests: Sequence[Any]) -> Generator[Any]:
        if not self._trainer.num_workers:
            yield from map(make, requests)
            return
        yield from DataLoader(
            _Requests(make, requests),
            batch_size=None,
            num_workers=self._trainer.num_workers,
            collate_fn=_unchanged,
            worker_init_fn=_leave_signals_to_parent,
        )


class _Requests(Dataset[Any]):
    def __init__(self, make: Callable[[Any], Any], requests: Sequence[Any]) -> None:
        self._make, self._requests = make, requests

    def __len__(self) -> int:
        return len(self._requests)

    def __getitem__(self, index: int) -> Any:
        return self._make(self._requests[index])


def _held_out_batch(split: Split, positions: torch.Tensor) -> Any:
    return split.batch(positions, "held out")


def _unchanged(batch: Any) -> Any:
    return batch


def _leave_signals_to_parent(worker: int) -> None:
    # Ctrl-C and SLURM signal every process, and the parent needs its workers to finish the update.
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)

"""The batches of each update and each evaluation, as a function of the seed and the step."""

from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

from runner.base.seeding import draws, permutation
from runner.base.signals import PREEMPTION, SIGNALS, serve_parent
from runner.config.job import Job
from runner.data.array_datasets import BatchedDataset
from runner.data.splits import Data, Split
from runner.data.stream_reader import StreamReader


class BatchLoader:
    def __init__(self, job: Job, data: Data, rank: int, device: torch.device) -> None:
        """It gives the process `rank` its share of each batch, which will be moved to `device`."""
        self._job, self._trainer, self._rank = job, job.trainer, rank
        self.data, self.timeline, self._pinned = data, job.timeline, device.type == "cuda"
        self._order: tuple[int, torch.Tensor] | None = None
        self._sampling_weights = _sampling_weights(job, data)
        per_update = self.timeline.examples_per_update
        self._reader = StreamReader(data.stream, job.seed, per_update) if data.stream else None

    @property
    def warnings(self) -> list[str]:
        """Those about the data that were given during training."""
        return self._reader.warnings if self._reader else []

    def updates(self, steps: range) -> Generator[list[Any]]:
        """The batches of each of these steps."""
        if self._reader:
            return (self._streamed(self._reader.items(step), step) for step in steps)
        return self._load(self._update, steps, self.data.train)

    def bookmark(self, step: int) -> dict[str, Any]:
        """The state to save in a checkpoint. Only a stream has any."""
        return {"stream": self._reader.bookmark(step)} if self._reader else {}

    def go_to(self, checkpoint: Mapping[str, Any]) -> None:
        if self._reader:
            self._reader.go_to(checkpoint["stream"])

    def held_out(self, split: Split, capped: bool = False) -> Generator[Any]:
        """`capped` obeys trainer.max_eval_batches, with the same examples every time."""
        rows, most = split.rows, self._trainer.max_eval_batches
        size = (most or 0) * self._trainer.batch_size * self._job.processes
        if capped and 0 < size < len(rows):
            # Evenly spread, since data is often sorted by class.
            rows = rows[torch.arange(size, device=rows.device) * len(rows) // size]
        return self._load(partial(_held_out_batch, split), self._batches(rows), split)

    def _update(self, step: int) -> list[Any]:
        return [self._batch(rows, self._job.seed, step) for rows in self._rows(step)]

    def _rows(self, step: int) -> Sequence[torch.Tensor]:
        """The rows of the training data in each of this step's batches."""
        epoch, rows = self.timeline.epoch(step), self.data.train.rows
        if self._order is None or self._order[0] != epoch:
            order = self._order_of(epoch)
            if not rows.is_cpu:
                order = order.pin_memory().to(rows.device, non_blocking=True)
            self._order = epoch, rows[order]
        return self._batches(self._order[1][..., self.timeline.window(step)])

    def _batch(self, rows: torch.Tensor, seed: int, step: int) -> Any:
        epoch = self.timeline.epoch(step)
        # A sampler draws an example several times an epoch, and each should look different.
        key = (epoch, step) if self._trainer.sampler else (epoch,)
        return self.data.train.batch(rows, "augment", seed, *key)

    def _order_of(self, epoch: int) -> torch.Tensor:
        return self._shuffled(self._job.seed, epoch)

    def _shuffled(self, seed: int, epoch: int) -> torch.Tensor:
        place, size = ("order", seed, epoch), len(self.data.train)
        if self._sampling_weights is not None:
            return draws(self._sampling_weights, *place)
        return permutation(size, *place) if self._trainer.shuffle else torch.arange(size)

    def _streamed(self, items: list[Any], step: int) -> list[Any]:
        """Every process reads the whole update, and keeps its share."""
        split = Split(items, torch.arange(len(items)), self.data.train.collate)
        return [
            split.batch(rows, "collate", self._job.seed, step) for rows in self._batches(split.rows)
        ]

    def _batches(self, rows: torch.Tensor) -> Sequence[torch.Tensor]:
        processes = self._job.processes
        mine = rows.tensor_split(processes)[self._rank] if processes > 1 else rows
        if (size := mine.shape[-1]) <= self._trainer.batch_size:
            return [mine] if size else []
        return list(mine.split(self._trainer.batch_size, dim=-1))

    def _load(
        self, make: Callable[[Any], Any], requests: Sequence[Any], split: Split
    ) -> Generator[Any]:
        if not self._trainer.num_workers or not split.rows.is_cpu:
            yield from map(make, requests)
            return
        loader: DataLoader[Any] = DataLoader(
            requests,  # type: ignore[arg-type]
            batch_size=None,
            num_workers=self._trainer.num_workers,
            collate_fn=make,
            pin_memory=self._pinned,
            worker_init_fn=_leave_signals_to_parent,
        )
        batches: Any = iter(loader)
        try:
            yield from batches
        finally:
            # torch does this when `batches` is freed, which a traceback can put off until the exit.
            # Python would then wait for the workers forever, since they ignore its SIGTERM.
            batches._shutdown_workers()
            for worker in batches._workers:
                worker.kill()


class MultiSeedBatchLoader(BatchLoader):
    """For a stack: each tensor of a training batch has an extra first dimension, for the seeds."""

    def __init__(
        self, job: Job, data: Data, rank: int, device: torch.device, seeds: Sequence[int]
    ) -> None:
        super().__init__(job, data, rank, device)
        self._seeds = seeds

    def keep(self, seeds: Sequence[int]) -> None:
        """Call this between two calls of `updates`."""
        self._seeds, self._order = seeds, None

    def _order_of(self, epoch: int) -> torch.Tensor:
        return torch.stack([self._shuffled(seed, epoch) for seed in self._seeds])

    def _update(self, step: int) -> list[Any]:
        return [self._for_each_seed(rows, step) for rows in self._rows(step)]

    def _for_each_seed(self, rows: torch.Tensor, step: int) -> Any:
        if isinstance(dataset := self.data.train.dataset, BatchedDataset):
            return [tensor.unflatten(0, rows.shape) for tensor in dataset.take(rows.flatten())]
        pairs = zip(rows, self._seeds, strict=True)
        batches = [self._batch(own, seed, step) for own, seed in pairs]
        return tree_map(lambda *each: torch.stack(each), *batches)


def _sampling_weights(job: Job, data: Data) -> torch.Tensor | None:
    if job.trainer.sampler != "balanced":
        return data.weights if job.trainer.sampler else None
    _, classes, counts = data.train.targets.unique(return_inverse=True, return_counts=True)
    return (data.train.targets != job.ignored_target).double() / counts[classes]  # type: ignore[no-any-return]


def _held_out_batch(split: Split, rows: torch.Tensor) -> Any:
    return split.batch(rows, "held out")


def _leave_signals_to_parent(worker: int) -> None:
    # Ctrl-C and SLURM signal every process, and the parent needs its workers to finish the update.
    serve_parent(*SIGNALS, *PREEMPTION)

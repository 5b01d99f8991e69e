"""Having a sweep's work items trained: in this process, on workers, or on SLURM."""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import torch

from runner.base.errors import FailFast
from runner.config.sections import SweepKeys
from runner.stacking.kept_recordings import KeptRecordings
from runner.store.sweep_manifest import Manifest
from runner.sweep.launch_context import LaunchContext
from runner.sweep.prober import gpu_workers
from runner.sweep.slurm import SlurmQueue
from runner.sweep.work_item import Outcomes, WorkItem
from runner.sweep.worker_pool import WorkerPool
from runner.training.shared_services import Services


class Overlap(NamedTuple):
    """For a caller that chooses more work while some is still training."""

    # Training returns to the caller once fewer items than this are left.
    workers: int = 0
    # Called when there is nothing to do until an item ends.
    while_waiting: Callable[[], object] = lambda: None


class Dispatcher:
    """Its workers stay, with their data and recordings, until `close`."""

    def __init__(self, context: LaunchContext, services: Services) -> None:
        self._context, self._services, self._keys = context, services, SweepKeys()
        self._waiting: list[WorkItem] = []
        # For each item that waits or trains, its runs that have not been reported.
        self._unended: list[set[int]] = []
        self._pool: WorkerPool | None = None
        self._kept = KeptRecordings()
        self._under_way: Generator[Outcomes] | None = None
        self._cores = torch.get_num_threads()

    @property
    def busy(self) -> int:
        """How many items wait or train."""
        return len(self._unended)

    def cpu_workers(self, manifest: Manifest) -> int:
        """As many as were planned, unless the sweep was resumed on a smaller machine."""
        return min(manifest.workers, max(1, self._cores // (manifest.threads or self._cores)))

    def add(self, items: Sequence[WorkItem], keys: SweepKeys) -> None:
        self._keys = keys
        self._waiting += items
        self._unended += [set(item.jobs) for item in items]

    def train(self, manifest: Manifest, overlap: Overlap) -> Generator[Outcomes]:
        """Yields as each item ends. If it returns for `overlap`, the next call goes on."""
        stop, failed = self._services.stop, False
        units, self._under_way = self._under_way or self._start(manifest, overlap), None
        with ExitStack() as cleanup:
            for outcomes in cleanup.enter_context(closing(units)):
                self._unended = [rest for own in self._unended if (rest := own - outcomes.keys())]
                yield outcomes
                if None in outcomes.values() and self._keys.fail_fast:
                    failed = True
                    self._waiting.clear()
                if 0 < self.busy < overlap.workers and not (failed or stop.requested):
                    self._under_way = units
                    cleanup.pop_all()
                    return
        self._unended.clear()
        stop.raise_if_requested()
        if failed:
            raise FailFast

    def close(self) -> None:
        if self._under_way:
            self._under_way.close()
        if self._pool:
            self._pool.close()

    def _start(self, manifest: Manifest, overlap: Overlap) -> Generator[Outcomes]:
        context, services, waiting = self._context, self._services, self._waiting
        if context.slurm:
            queue = SlurmQueue(context.slurm, context.folder)
            yield from queue.train(waiting, overlap.while_waiting)
            return
        if not waiting:
            return
        first, available = waiting[0].first, self._cores
        # The threads that the plan gave each run, since their number decides the rounding.
        threads = manifest.threads or available
        count = self._keys.workers or gpu_workers(first) or self.cpu_workers(manifest)
        busy = min(count, len(waiting))
        if busy > 1 and not (self._pool or manifest.in_process or services.processes.size > 1):
            services.wandb.load(first.logger)
            self._pool = WorkerPool(count, min(threads, max(1, available // busy)), services)
        fewer_threads = not self._pool and threads != available
        if fewer_threads:
            torch.set_num_threads(threads)
        try:
            while waiting and not (self._pool or services.stopping()):
                outcomes, leftover = waiting.pop(0).train(services, self._kept)
                if leftover is not None:
                    waiting[:0] = leftover
                    self._pool = WorkerPool(1, threads, services)
                yield outcomes
        finally:
            if fewer_threads:
                torch.set_num_threads(available)
        if self._pool:
            yield from self._pool.train(waiting, overlap.while_waiting)

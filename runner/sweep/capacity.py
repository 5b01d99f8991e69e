"""What the machine that trains a sweep has room for: how many workers, and how large a stack."""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch

from runner.config.job import Job
from runner.data.files import free_memory
from runner.stacking.probe import Probe
from runner.training.devices import Placement, gpu_count, place
from runner.training.shared_services import Services

MB = 2**20
# A CPU gains nothing from a stack that is much larger than its cache, and loses once every update
# has to fault its pages in anew.
_CACHE, _KEPT_BY_MALLOC = 32 * MB, 256 * MB
# Without the faster layers, a stack shares only overhead, which a larger run has little of.
_LARGEST_WITHOUT_FAST_LAYERS = 4 * MB


class Node(NamedTuple):
    """What a cluster gives a job."""

    gpu: bool
    memory: int


class Capacity:
    def __init__(self, job: Job, services: Services, node: Node | None) -> None:
        """`job` is any of the sweep's. With a `node`, models are tried on this machine's CPU."""
        self._job, self._services, self.node = job, services, node

    def placement(self, job: Job) -> Placement:
        trainer = replace(job.trainer, device="cpu") if self.node else job.trainer
        return place(trainer, self._services.gpu)

    @cached_property
    def on_gpu(self) -> bool:
        return self.node.gpu if self.node else self.placement(self._job).device.type == "cuda"

    @cached_property
    def max_workers(self) -> int:
        """The workers that there may be."""
        usual = 1 if self.node else gpu_count() if self.on_gpu else torch.get_num_threads()
        return self._job.sweep.workers or usual

    @cached_property
    def memory_per_worker(self) -> int:
        """In bytes, rounded down to a power of two, so that other programs seldom change a plan."""
        free, sharing = free_memory(), self.max_workers
        if self.node:
            free, sharing = self.node.memory, 1
        elif self.on_gpu:
            free, sharing = (
                self.placement(self._job).free_memory(),
                math.ceil(sharing / gpu_count()),
            )
        # A run's size leaves out what its backward pass takes.
        return 1 << max(1, free // 3 // sharing).bit_length() - 1

    @property
    def largest(self) -> int:
        """The size from which a run is not stacked."""
        return (
            min(self.memory_per_worker, _KEPT_BY_MALLOC)
            if self._limited_by_cache
            else self.memory_per_worker
        ) // 2

    def too_large(self, trial: Probe) -> bool:
        """Whether a stack of such runs would not fit, or not gain."""
        # Matrix products that large are as fast alone. Only convolutions still gain.
        limit = math.inf if trial.has_convolutions else _CACHE // 2
        if not trial.fast_layers:
            limit = _LARGEST_WITHOUT_FAST_LAYERS
        slow = self._limited_by_cache and trial.size >= limit
        return slow or trial.size >= self.largest

    def rows(self, trial: Probe) -> int:
        """How many such runs one stack has room for."""
        memory_per_worker = (
            min(self.memory_per_worker, _CACHE)
            if self._limited_by_cache
            else self.memory_per_worker
        )
        return memory_per_worker // max(1, trial.size)

    @property
    def _limited_by_cache(self) -> bool:
        return not (self.on_gpu or self._job.sweep.stack)

"""What the machine that trains a sweep has room for: how many workers, and how large a stack."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from runner.config.job import Job
from runner.data.files import free_memory
from runner.stacking.probe import Probe
from runner.sweep.prober import Prober
from runner.training.devices import Placement, gpu_count, place
from runner.training.shared_services import Services

MB = 2**20
# A CPU gains nothing from a stack that is much larger than its cache, and loses once every update
# has to fault its pages in anew.
_CACHE, _KEPT_BY_MALLOC = 32 * MB, 256 * MB
# A run of this size keeps its device busy: its kernels take longer than the Python between them.
_FILLS_A_CORE, _FILLS_A_GPU = 4 * MB, 256 * MB
# A share of the weights. A vision transformer's patch embedding has less.
_FEW_CONVOLUTIONS = 0.1
# What a cluster's GPU, or a job that names no mem_gb, is taken to have.
_GIGABYTES = 12


@dataclass
class Capacity:
    # Any of the sweep's jobs.
    job: Job
    services: Services
    # The launcher's keys, if the runs train on SLURM. Models are then tried on this machine's CPU.
    slurm: Mapping[str, Any] | None
    prober: Prober

    def placement(self, job: Job) -> Placement:
        trainer = replace(job.trainer, device="cpu") if self.slurm else job.trainer
        return place(trainer, self.services.gpu)

    @cached_property
    def on_gpu(self) -> bool:
        device, keys = self.job.trainer.device, self.slurm
        if keys and device == "auto":
            return any(
                (keys["gpus_per_node"], keys["gpus_per_task"], "gpu" in (keys["gres"] or ""))
            )
        return device != "cpu" if keys else self.placement(self.job).device.type == "cuda"

    @cached_property
    def max_workers(self) -> int:
        usual = 1 if self.slurm else gpu_count() if self.on_gpu else torch.get_num_threads()
        return self.job.sweep.workers or usual

    @cached_property
    def memory_per_worker(self) -> int:
        """In bytes, rounded down to a power of two, so that other programs seldom change a plan."""
        if self.slurm:
            free = int((_GIGABYTES if self.on_gpu else self.slurm["mem_gb"] or _GIGABYTES) * 2**30)
        elif self.on_gpu:
            workers_per_gpu = math.ceil(self.max_workers / gpu_count())
            free = self.prober.free_memory(self.placement(self.job)) // workers_per_gpu
        else:
            free = free_memory() // self.max_workers
        # A run's size leaves out what its backward pass takes.
        return 1 << (max(1, free // 3).bit_length() - 1)

    @property
    def largest(self) -> int:
        """The size from which a run is not stacked."""
        return min(self.memory_per_worker, self._cpu_limit(_KEPT_BY_MALLOC)) // 2

    def too_large(self, trial: Probe) -> bool:
        """Whether a stack of such runs would not fit, or not gain."""
        if trial.size >= self.largest:
            return True
        if self.job.sweep.stack or self.gains_alone(trial):
            return False
        if self.on_gpu:
            # A stack's grouped convolutions are slower there than one convolution for each run.
            return trial.convolution_share > _FEW_CONVOLUTIONS
        # Matrix products beyond the cache are as fast alone. Only convolutions still gain.
        return not (trial.fast_layers and (trial.has_convolutions or trial.size < _CACHE // 2))

    def gains_alone(self, trial: Probe) -> bool:
        """Whether even one run gains from a recording, which saves only the Python."""
        return trial.size < (_FILLS_A_GPU if self.on_gpu else _FILLS_A_CORE)

    def rows(self, trial: Probe) -> int:
        """How many such runs one stack has room for."""
        return min(self.memory_per_worker, self._cpu_limit(_CACHE)) // max(1, trial.size)

    def _cpu_limit(self, size: int) -> int:
        """A limit that is there for a CPU's speed. A GPU, or `sweep.stack=true`, lifts it."""
        return self.memory_per_worker if self.on_gpu or self.job.sweep.stack else size

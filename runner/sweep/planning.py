"""Planning a sweep. With several GPU workers a subprocess does it, to leave no CUDA context."""

import multiprocessing
from collections.abc import Collection, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from runner.base.signals import SIGNALS, serve_parent
from runner.config.job import Job
from runner.sweep.packing import Packer, Plan, Probes
from runner.training.data_cache import DataCache
from runner.training.devices import gpu_count
from runner.training.shared_services import Services


def plan(
    jobs: Mapping[int, Job],
    numbers: Collection[int],
    services: Services,
    in_process: str | None,
    slurm: Mapping[str, Any] | None,
    spread: bool,
    probes: Probes,
) -> Plan:
    if slurm or in_process or not _has_gpu_workers(next(iter(jobs.values()))):
        return Packer(jobs, services, in_process, slurm, probes).plan(numbers, spread)
    # A process keeps its CUDA context, with its memory, until it ends.
    start = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, start, serve_parent, SIGNALS) as helper:
        planned = helper.submit(_plan_in_subprocess, jobs, numbers, services.data_cache, spread)
        return planned.result()


def _plan_in_subprocess(
    jobs: Mapping[int, Job], numbers: Collection[int], data_cache: DataCache, spread: bool
) -> Plan:
    return Packer(jobs, Services(data_cache=data_cache)).plan(numbers, spread)


def _has_gpu_workers(job: Job) -> bool:
    found = 0 if job.trainer.device == "cpu" or job.processes > 1 else gpu_count()
    usual = 1 if ":" in job.trainer.device else found
    return bool(found) and (job.sweep.workers or usual) > 1

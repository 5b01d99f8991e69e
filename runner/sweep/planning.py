"""Planning a sweep. With several GPU workers a subprocess does it, to leave no CUDA context."""

import multiprocessing
from collections.abc import Collection, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

from runner.base.signals import SIGNALS, serve_parent
from runner.config.job import Job
from runner.store.sweep_manifest import Unit
from runner.sweep.capacity import Node
from runner.sweep.packing import Packer
from runner.training.data_cache import DataCache
from runner.training.devices import gpu_count
from runner.training.shared_services import Services

# What a cluster's GPU, or a job that names no mem_gb, is taken to have.
_GIGABYTES = 12


class Plan(NamedTuple):
    units: list[Unit]
    workers: int
    lines: list[str]
    notes: list[str]


def plan(
    jobs: Mapping[int, Job],
    numbers: Collection[int],
    services: Services,
    in_process: str | None,
    slurm: Mapping[str, Any] | None,
    spread: bool,
) -> Plan:
    """For the jobs with these `numbers`. `spread` splits stacks so that no worker is idle."""
    first = next(iter(jobs.values()))
    if slurm or in_process or not _has_gpu_workers(first):
        return _plan(Packer(jobs, services, in_process, _node(first, slurm)), numbers, spread)
    # A process keeps its CUDA context, with its memory, until it ends.
    start = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, start, serve_parent, SIGNALS) as helper:
        return helper.submit(
            _plan_in_subprocess, jobs, numbers, services.data_cache, spread
        ).result()


def _plan(packer: Packer, numbers: Collection[int], spread: bool) -> Plan:
    units = packer.units(numbers)
    if spread or (units and packer.workers(packer.spread(units)) > 1):
        units = packer.spread(units)
    return Plan(units, packer.workers(units), packer.describe(units), packer.notes)


def _plan_in_subprocess(
    jobs: Mapping[int, Job], numbers: Collection[int], data_cache: DataCache, spread: bool
) -> Plan:
    return _plan(Packer(jobs, Services(data_cache=data_cache), None), numbers, spread)


def _has_gpu_workers(job: Job) -> bool:
    found = 0 if job.trainer.device == "cpu" or job.processes > 1 else gpu_count()
    usual = 1 if ":" in job.trainer.device else found
    return bool(found) and (job.sweep.workers or usual) > 1


def _node(job: Job, slurm: Mapping[str, Any] | None) -> Node | None:
    if not slurm:
        return None
    asked = slurm["gpus_per_node"] or slurm["gpus_per_task"] or "gpu" in (slurm["gres"] or "")
    gpu = bool(asked) if job.trainer.device == "auto" else job.trainer.device != "cpu"
    return Node(gpu, int((_GIGABYTES if gpu else slurm["mem_gb"] or _GIGABYTES) * 2**30))

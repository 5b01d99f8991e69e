"""What must be tried on the device before runs are packed. Each thing is tried once a sweep."""

import json
import multiprocessing
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from runner.base.signals import SIGNALS, serve_parent
from runner.config.job import Job
from runner.config.same_experiment import within
from runner.stacking.probe import Probe, probe
from runner.training.data_cache import DataCache
from runner.training.devices import Placement, gpu_count

T = TypeVar("T")

_KEYS_OF_A_PROBE = ("data", "model", "task", "trainer.precision")
# In the subprocess, which loads a data set once for all its probes.
_helpers_data = DataCache()


class Prober:
    def __init__(self, data_cache: DataCache) -> None:
        self._data_cache = data_cache
        # By model and data: the size below which stacks were tried, and what was found.
        self._probes: dict[str, tuple[float, Probe]] = {}
        self._free_memory: int | None = None
        self._helper: ProcessPoolExecutor | None = None

    @contextmanager
    def in_subprocess(self) -> Iterator[None]:
        """A process keeps its CUDA context, with its memory, until it ends. This one starts only
        if there is something new to try."""
        start = multiprocessing.get_context("spawn")
        try:
            with ProcessPoolExecutor(1, start, _start_helper, (self._data_cache,)) as self._helper:
                yield
        finally:
            self._helper = None

    def probe(
        self,
        job: Job,
        resolved: Mapping[str, Any],
        place: Callable[[Job], Placement],
        stack_below: float,
    ) -> Probe:
        own = {key: value for key, value in resolved.items() if within(key, _KEYS_OF_A_PROBE)}
        key = json.dumps([own, job.trainer.batch_size])
        if key not in self._probes or self._probes[key][0] < stack_below:
            try:
                data_cache = None if self._helper else self._data_cache
                found = self._call(partial(_probe, job, data_cache, place(job), stack_below))
            except Exception as error:
                # The run itself will report it.
                found = Probe(2**62, f"a trial batch raised {type(error).__name__}")
            self._probes[key] = stack_below, found
        return self._probes[key][1]

    def free_memory(self, placement: Placement) -> int:
        """A GPU's, as it was before the sweep's own runs took any."""
        if self._free_memory is None:
            self._free_memory = self._call(placement.free_memory)
        return self._free_memory

    def _call(self, work: Callable[[], T]) -> T:
        return self._helper.submit(work).result() if self._helper else work()


def _start_helper(data_cache: DataCache) -> None:
    global _helpers_data
    serve_parent(*SIGNALS)
    _helpers_data = data_cache


def _probe(job: Job, cache: DataCache | None, placement: Placement, stack_below: float) -> Probe:
    return probe(job, (cache or _helpers_data).data(job), placement, stack_below)


def gpu_workers(job: Job) -> int:
    """How many workers its sweep has on this machine's GPUs. 0 if it trains on none of them."""
    found = 0 if job.trainer.device == "cpu" or job.processes > 1 else gpu_count()
    return found and (job.sweep.workers or (1 if ":" in job.trainer.device else found))

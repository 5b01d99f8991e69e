"""Worker processes that train a sweep's work items as they become free.

A SIGTERM is passed on and its worker still saves and answers, a worker keeps one GPU, and one that
dies or breaks CUDA is replaced while the others go on. A `ProcessPoolExecutor` fails all its work
when one worker dies. One executor for each worker would hide the exit code, and fork with threads.
"""

import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import torch

from runner.base import console, idle_imports
from runner.base.errors import RunnerError, Stopped
from runner.base.signals import HANGUP, PREEMPTION, Stop, serve_parent
from runner.stacking.kept_recordings import KeptRecordings
from runner.sweep.work_item import Outcomes, WorkItem
from runner.training.data_cache import DataCache
from runner.training.devices import gpu_count
from runner.training.shared_services import Services


class _Worker(NamedTuple):
    process: BaseProcess
    pipe: Connection


class WorkerPool:
    """A worker starts when there is first work for it, and stays, with its data, until `close`."""

    def __init__(self, count: int, threads: int, services: Services) -> None:
        self._count, self._threads, self._services = count, threads, services
        # By index, which chooses the GPU.
        self._workers: dict[int, _Worker] = {}

    def train(
        self, waiting: list[WorkItem], while_waiting: Callable[[], object] = lambda: None
    ) -> Iterator[Outcomes]:
        """Takes from `waiting` until it is empty. The caller may add to that list, or clear it."""
        stop, error = self._services.stop, None
        busy: dict[int, WorkItem] = {}
        try:
            with stop.deferring():
                while True:
                    for index in range(self._count):
                        if waiting and index not in busy and not (stop.requested or error):
                            pipe = self._worker(index).pipe
                            busy[index] = waiting.pop(0)
                            with suppress(OSError):
                                pipe.send(busy[index])
                    if not busy:
                        break
                    if stop.requested or error:
                        for index in busy:
                            self._workers[index].process.terminate()
                    ready = wait([self._workers[index].pipe for index in busy], timeout=0.1)
                    if not (ready or stop.requested):
                        while_waiting()
                        idle_imports.import_next()
                    for index in [i for i in busy if self._workers[i].pipe in ready]:
                        reply = self._receive(index, busy.pop(index))
                        if isinstance(reply, Exception):
                            error = error or reply
                        elif reply:
                            outcomes, leftover, stopped_by = reply
                            if leftover is not None:
                                self._workers.pop(index).process.join()
                                waiting[:0] = leftover
                            if not error:
                                stop.signal = stop.signal or stopped_by
                            yield outcomes
        finally:
            for index in busy:
                self._workers[index].process.kill()
        if error:
            raise error

    def close(self) -> None:
        for worker in self._workers.values():
            with suppress(OSError):
                worker.pipe.send(None)
        for worker in self._workers.values():
            worker.process.join()

    def _receive(self, index: int, item: WorkItem) -> Any:
        """What `_work` sent. If the worker died, its runs have failed, unless we stopped it."""
        with suppress(EOFError, OSError):
            return self._workers[index].pipe.recv()
        process = self._workers.pop(index).process
        process.join()
        if self._services.stop.requested:
            return None
        problem = f"A worker died with exit code {process.exitcode}."
        console.report(RunnerError(problem, "If memory ran out, lower sweep.workers."))
        return dict.fromkeys(item.jobs), None, None

    def _worker(self, index: int) -> _Worker:
        if index not in self._workers:
            # A fork skips the imports and shares the data, but is safe only without CUDA and
            # threads.
            forks = sys.platform == "linux" and self._threads == 1 and not gpu_count()
            context: Any = multiprocessing.get_context("fork" if forks else "spawn")
            ours, theirs = context.Pipe()
            shared = self._services if forks else self._services.data_cache
            arguments = theirs, index, self._threads, shared
            (process := context.Process(target=_work, args=arguments)).start()
            theirs.close()
            self._workers[index] = _Worker(process, ours)
        return self._workers[index]


def _work(pipe: Connection, index: int, threads: int, shared: Services | DataCache) -> None:
    # Ctrl-C reaches every process. The parent counts the presses, and passes on a SIGTERM.
    serve_parent(signal.SIGINT, *HANGUP, *PREEMPTION)
    console.ignore_closed_pipes()
    torch.set_num_threads(threads)
    stop = Stop([signal.SIGTERM], worker=True)
    services = shared if isinstance(shared, Services) else Services(data_cache=shared)
    services = replace(services, stop=stop, gpu=index % max(1, gpu_count()))
    kept = KeptRecordings()
    with stop.deferring():
        while item := pipe.recv():
            try:
                outcomes, leftover = item.train(services, kept)
                pipe.send((outcomes, leftover, stop.signal))
                if leftover is not None:
                    return
            except Stopped:
                pipe.send(({}, None, stop.signal))
            except Exception as error:
                pipe.send(error)

"""Worker processes that take a sweep's units as they become free."""

import multiprocessing
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from runner.base import console
from runner.base.errors import RunnerError, Stopped
from runner.base.signals import HANGUP, PREEMPTION, Stop, serve_parent
from runner.sweep.work_item import Outcomes, WorkItem
from runner.training.devices import gpu_count
from runner.training.shared_services import Services


class Workers:
    """Each is started when there is first work for it, and stays, with its data, until `close`."""

    def __init__(self, count: int, threads: int, services: Services) -> None:
        self._count, self._threads, self._services = count, threads, services
        # By index, which chooses the GPU.
        self._hired: dict[int, tuple[Any, Connection]] = {}

    def perform(self, waiting: list[WorkItem]) -> Iterator[Outcomes]:
        """Takes from `waiting` until it is empty, so clearing that list starts nothing more."""
        stop, failure = self._services.stop, None
        busy: dict[Connection, tuple[int, WorkItem]] = {}

        def assign(index: int) -> None:
            if waiting and not (stop.requested or failure):
                pipe = self._pipe_to(index)
                busy[pipe] = index, waiting.pop(0)
                with suppress(OSError):
                    pipe.send(busy[pipe][1])

        try:
            with stop.deferring():
                for index in range(self._count):
                    assign(index)
                while busy:
                    for index, _ in busy.values() if stop.requested or failure else ():
                        self._hired[index][0].terminate()
                    ready: Any = wait(list(busy), timeout=0.1)
                    for pipe in ready:
                        index, assignment = busy.pop(pipe)
                        try:
                            message = pipe.recv()
                        except (EOFError, OSError):
                            process, _ = self._hired.pop(index)
                            process.join()
                            if stop.requested:
                                continue
                            console.report(_death(process.exitcode))
                            message = dict.fromkeys(assignment.jobs), None, None
                        if isinstance(message, Exception):
                            failure = failure or message
                        else:
                            endings, rest, stopped_by = message
                            if rest is not None:
                                self._hired.pop(index)[0].join()
                                waiting[:0] = rest
                            stop.signal = stop.signal or (None if failure else stopped_by)
                            yield endings
                        assign(index)
        finally:
            for index, _ in busy.values():
                self._hired[index][0].kill()
        if failure:
            raise failure

    def close(self) -> None:
        for _, pipe in self._hired.values():
            with suppress(OSError):
                pipe.send(None)
        for process, _ in self._hired.values():
            process.join()

    def _pipe_to(self, index: int) -> Connection:
        if index not in self._hired:
            # A fork skips the imports and shares the data, but is safe only without CUDA and
            # threads.
            forks = sys.platform == "linux" and self._threads == 1 and not gpu_count()
            start: Any = multiprocessing.get_context("fork" if forks else "spawn")
            ours, theirs = start.Pipe()
            arguments = theirs, index, self._threads, self._services if forks else None
            (process := start.Process(target=_work, args=arguments)).start()
            theirs.close()
            self._hired[index] = process, ours
        return self._hired[index][1]


def _death(code: int) -> RunnerError:
    return RunnerError(
        f"A worker died with exit code {code}.", "If memory ran out, lower sweep.workers."
    )


def _work(pipe: Connection, index: int, threads: int, inherited: Services | None) -> None:
    # Ctrl-C reaches every process. The parent counts the presses, and passes on a SIGTERM.
    serve_parent(signal.SIGINT, *HANGUP, *PREEMPTION)
    console.ignore_closed_pipes()
    torch.set_num_threads(threads)
    stop = Stop([signal.SIGTERM], worker=True)
    services = replace(inherited or Services(), stop=stop, gpu=index % max(1, gpu_count()))
    with stop.deferring():
        while assignment := pipe.recv():
            try:
                endings, rest = assignment.perform(services)
                pipe.send((endings, rest, stop.signal))
                if rest is not None:
                    return
            except Stopped:
                pipe.send(({}, None, stop.signal))
            except Exception as error:
                pipe.send(error)

"""Worker processes that take a sweep's units as they become free."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from hydra import version
from hydra.core.utils import setup_globals
from hydra.types import HydraContext

from runner import console
from runner.errors import RunnerError
from runner.signals import Stop
from runner.sweep.tasks import Results, Task, perform
from runner.training.devices import gpus
from runner.training.plan import Services


def in_workers(
    tasks: list[Task], count: int, threads: int, services: Services, context: HydraContext | None
) -> Iterator[Results]:
    """Takes from `tasks` until it is empty, so clearing that list starts nothing more."""
    # A fork skips the imports and shares the data, but is safe only without CUDA and threads.
    forks = sys.platform == "linux" and threads == 1 and not gpus()
    start: Any = multiprocessing.get_context("fork" if forks else "spawn")
    busy: dict[Connection, tuple[Any, int, Task]] = {}
    processes, failure = [], None

    def hire(index: int) -> None:
        ours, theirs = start.Pipe()
        arguments = theirs, index, threads, services if forks else None, context, os.getpid()
        processes.append(process := start.Process(target=_work, args=arguments))
        process.start()
        theirs.close()
        assign(ours, process, index)

    def assign(pipe: Connection, process: Any, index: int) -> None:
        task = tasks.pop(0) if tasks and not services.stop.requested and not failure else None
        with suppress(OSError):
            pipe.send(task)
        if task:
            busy[pipe] = process, index, task

    try:
        with services.stop.deferring():
            for index in range(min(count, len(tasks))):
                hire(index)
            while busy:
                if services.stop.requested or failure:
                    for process, _, _ in busy.values():
                        process.terminate()
                ready: Any = wait(list(busy), timeout=0.1)
                for pipe in ready:
                    process, index, task = busy.pop(pipe)
                    try:
                        message = pipe.recv()
                    except (EOFError, OSError):
                        process.join()
                        if not services.stop.requested:
                            console.report(_death(process.exitcode))
                            yield dict.fromkeys(task.jobs)
                            if tasks:
                                hire(index)
                        continue
                    if isinstance(message, Exception):
                        failure = failure or message
                    else:
                        results, stopped_by = message
                        services.stop.signal = services.stop.signal or (
                            None if failure else stopped_by
                        )
                        yield results
                    assign(pipe, process, index)
    finally:
        for process, _, _ in busy.values():
            process.kill()
        for process in processes:
            process.join()
    if failure:
        raise failure


def _death(code: int) -> RunnerError:
    return RunnerError(
        f"A worker died with exit code {code}.", "If memory ran out, lower sweep.workers."
    )


def _work(
    pipe: Connection,
    index: int,
    threads: int,
    inherited: Services | None,
    context: HydraContext | None,
    parent: int,
) -> None:
    # Ctrl-C reaches every process. The parent counts the presses, and passes on a SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    torch.set_num_threads(threads)
    version.setbase("1.3")
    setup_globals()
    stop = Stop([signal.SIGTERM], quiet=True)
    services = replace(inherited or Services(), stop=stop, gpu=index % max(1, gpus()))
    with stop.deferring():
        while task := pipe.recv():
            try:
                pipe.send((perform(task, services, context), stop.signal))
            except Exception as error:
                pipe.send(error)


def _die_with(parent: int) -> None:
    """An orphan would hold its runs' locks."""
    while os.getppid() == parent:
        time.sleep(0.05)
    os._exit(1)

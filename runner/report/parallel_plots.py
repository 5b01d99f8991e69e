"""Drawing on several cores. matplotlib holds Python's lock, so that takes several processes."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import TypeVar

from runner.base.signals import SIGNALS, serve_parent

T = TypeVar("T")

_MOST_PROCESSES = 4


def in_parallel(drawings: Sequence[Callable[[], T]]) -> list[T]:
    """The results of up to 256 drawings. A process that is free takes the next one."""
    # Only a fork has the figures' data already, and it is safe only without other threads.
    forks = sys.platform == "linux" and threading.active_count() == 1
    processes = min(len(os.sched_getaffinity(0)) if forks else 1, len(drawings), _MOST_PROCESSES)
    with ExitStack() as cleanup:
        # A pipe gives each byte to one reader, and needs no lock that a killed one could keep.
        numbers, writer = os.pipe()
        cleanup.callback(os.close, numbers)
        os.write(writer, bytes(range(len(drawings))))
        os.close(writer)

        def draw() -> dict[int, T]:
            return {n: drawings[n]() for (n,) in iter(lambda: os.read(numbers, 1), b"")}

        helpers = [_fork(draw, cleanup) for _ in range(processes - 1)]
        done = draw()
        for helper in helpers:
            with suppress(EOFError):
                done |= helper.recv()
    # Those of a helper that failed are drawn again, so that its error is raised here.
    return [done[n] if n in done else drawing() for n, drawing in enumerate(drawings)]


def _fork(work: Callable[[], object], cleanup: ExitStack) -> Connection:
    """Start `work`. Its result comes through the connection, unless it fails."""
    fork = multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe(duplex=False)

    def send() -> None:
        serve_parent(*SIGNALS)
        try:
            theirs.send(work())
        finally:
            os._exit(0)

    (process := fork.Process(target=send)).start()
    theirs.close()
    cleanup.callback(process.join)
    cleanup.callback(process.kill)
    return ours

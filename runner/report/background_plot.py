"""Drawing on a second core. matplotlib holds Python's lock, so that takes a second process."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from runner.base.signals import SIGNALS, serve_parent

T = TypeVar("T")


@contextmanager
def in_background(work: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Starts `work`, and gives a function that waits for its result."""
    # Only a fork has the figures' data already, and it is safe only without other threads.
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2 or threading.active_count() > 1:
        yield work
        return
    fork = multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe(duplex=False)

    def send() -> None:
        serve_parent(*SIGNALS)
        try:
            theirs.send(work())
        finally:
            os._exit(0)

    def result() -> T:
        try:
            return ours.recv()  # type: ignore[no-any-return]
        except EOFError:
            # Here, so that its error is raised here.
            return work()

    (process := fork.Process(target=send)).start()
    theirs.close()
    try:
        yield result
    finally:
        process.kill()
        process.join()

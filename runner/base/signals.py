"""SIGINT and SIGTERM: stop between two updates, where there is a whole state to save."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from runner.base import console
from runner.base.errors import Stopped

SIGNALS = (signal.SIGINT, signal.SIGTERM)
# What submitit has SLURM send before it takes a node away.
PREEMPTION = (signal.SIGUSR2,) if hasattr(signal, "SIGUSR2") else ()


class Stop:
    """Holds the first signal until the work can act on it. A second SIGINT exits at once."""

    def __init__(self, numbers: Sequence[int] = SIGNALS, quiet: bool = False) -> None:
        self.signal: int | None = None
        self._numbers, self._quiet = numbers, quiet
        self._process = os.getpid()

    @property
    def requested(self) -> bool:
        return self.signal is not None

    def raise_if_requested(self) -> None:
        if self.signal is not None:
            raise Stopped(self.signal)

    @contextmanager
    def deferring(self) -> Iterator[None]:
        with _handling(self._numbers, self._note):
            yield

    def _note(self, number: int, frame: Any) -> None:
        if os.getpid() != self._process:
            return  # A loader worker, just forked.
        if self.signal is not None and number == signal.SIGINT:
            os._exit(128 + number)
        if self.signal is None:
            self.signal = number
            if not (self._quiet or console.muted):
                # Not print: the signal may have arrived in the middle of one.
                os.write(2, b"\nStopping after this update. Press Ctrl-C again to quit at once.\n")


@contextmanager
def raising() -> Iterator[None]:
    """While nothing is being trained, a signal ends the work where it is."""

    def stop(number: int, frame: Any) -> None:
        raise Stopped(number)

    with _handling(SIGNALS, stop):
        yield


@contextmanager
def _handling(numbers: Sequence[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    # Only the main thread may set handlers.
    numbers = numbers if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)

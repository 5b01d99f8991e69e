"""SIGINT, SIGTERM and SIGHUP: stop between two updates, where there is a whole state to save."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from runner.base import console, ranks
from runner.base.errors import Stopped

HANGUP = (signal.SIGHUP,) if hasattr(signal, "SIGHUP") else ()
SIGNALS = (signal.SIGINT, signal.SIGTERM, *HANGUP)
# What submitit has SLURM send before it takes a node away.
PREEMPTION = (signal.SIGUSR2,) if hasattr(signal, "SIGUSR2") else ()

# One stop often arrives twice: sent to a whole group, and passed on by a wrapper.
_SECONDS_OF_DUPLICATES = 0.2
_STOPPING = b"\nStopping after this update. Press Ctrl-C again to quit at once.\n"

# True under `python -m runner`, and False where someone's program calls us as a library.
_is_command = False


class Stop:
    """Holds the first signal until the work can act on it. A second one quits at once."""

    def __init__(self, numbers: Sequence[int] = SIGNALS, worker: bool = False) -> None:
        """A `worker` prints nothing and ignores a second SIGTERM: its parent does the quitting."""
        self.signal: int | None = None
        self._numbers, self._worker = numbers, worker
        self._process, self._first_at = os.getpid(), 0.0
        self._preemption: int | None = None

    @classmethod
    def under_launcher(cls) -> "Stop":
        """submitit ignores the SIGTERM of `scontrol requeue`, and requeues a job from its handler
        of SLURM's warning. The run must be saved at either, and before that handler is called."""
        warnings = [number for number in PREEMPTION if callable(signal.getsignal(number))]
        return cls([*SIGNALS, *warnings], worker=True) if warnings else cls()

    def pass_on_warning(self) -> None:
        """Give SLURM's warning, if one came, to submitit, which then requeues the job."""
        if self._preemption:
            signal.raise_signal(self._preemption)

    @property
    def requested(self) -> bool:
        return self.signal is not None

    def raise_if_requested(self) -> None:
        if self.signal is not None:
            raise Stopped(self.signal)

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Around training: a signal only sets `requested`."""
        with _handling(self._numbers, self._note):
            yield

    @contextmanager
    def obeying(self) -> Iterator[None]:
        """Around long work that leaves nothing to save: a signal ends it where it is."""

        def stop(number: int, frame: Any) -> None:
            self.signal, self._preemption = number, number if number in PREEMPTION else None
            raise Stopped(number)

        with _handling(self._numbers, stop):
            self.raise_if_requested()
            yield

    def _note(self, number: int, frame: Any) -> None:
        if os.getpid() != self._process:
            return  # A loader worker, just forked.
        if number in PREEMPTION:
            self._preemption = number
        if self.signal is None:
            self.signal, self._first_at = number, time.monotonic()
            if not (self._worker or console.muted):
                # Not print: the signal may have arrived in the middle of one.
                with suppress(OSError):
                    os.write(2, _STOPPING)
        elif number == signal.SIGINT or (number == signal.SIGTERM and self._is_second_sigterm()):
            if _is_command:
                for child in multiprocessing.active_children():
                    child.kill()
                os._exit(128 + number)
            raise Stopped(number)

    def _is_second_sigterm(self) -> bool:
        # torchrun repeats a SIGTERM that its ranks have had, and kills them itself if they hang.
        passed_on = self._worker or ranks.world_size() > 1
        return not passed_on and time.monotonic() - self._first_at > _SECONDS_OF_DUPLICATES


@contextmanager
def raising() -> Iterator[None]:
    """Around our command. While nothing is being trained, a signal ends the work where it is."""
    global _is_command

    def stop(number: int, frame: Any) -> None:
        raise Stopped(number)

    before, _is_command = _is_command, True
    try:
        with _handling(SIGNALS, stop):
            yield
    finally:
        _is_command = before


def serve_parent(*ignored: int) -> None:
    """In a child process: leave these signals to the parent, and never outlive it."""
    parent = multiprocessing.parent_process()
    assert parent
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)

    def watch(first: int) -> None:
        while os.getppid() == first and parent.is_alive():
            time.sleep(0.05)
        os._exit(1)

    threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()


@contextmanager
def _handling(numbers: Sequence[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    # Only the main thread may set handlers.
    numbers = numbers if threading.current_thread() is threading.main_thread() else ()
    # Under nohup, a hangup stays ignored.
    numbers = [n for n in numbers if n not in HANGUP or signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)

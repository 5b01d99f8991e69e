"""Ends every process that a study's commands started, however deep and in whatever session.

They are known by a variable in their environment. As a program, this waits for its input to
close, which it does even when the study is killed, and ends them unless it was told not to.
"""

import sys
import time
from contextlib import suppress

import psutil

SECONDS_TO_SAVE = 3.0


def reap(variable: str, value: str | None = None, seconds: float = SECONDS_TO_SAVE) -> None:
    """SIGTERM, and `seconds` later SIGKILL. With a `value`, only the processes of that run."""
    processes: set[psutil.Process] = set()
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        # Again, since more may have been started meanwhile.
        processes |= _marked(variable, value)
        for process in processes:
            with suppress(psutil.Error):
                stop(process)
        deadline = time.monotonic() + seconds
        while any(map(_is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(0.02)


def _marked(variable: str, value: str | None) -> set[psutil.Process]:
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if (own := process.environ().get(variable)) and value in (None, own):
                # A child may have been given another environment.
                found |= {process, *process.children(recursive=True)}
    return found


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__" and not sys.stdin.read():
    reap(sys.argv[1])

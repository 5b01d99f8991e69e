"""Redraws a running study's report.html, in a process of its own and at the lowest priority.

As a program it imports nothing of ours until it first draws, which a short study never asks of it.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Before the first page, and at least between two.
_SECONDS = 20.0
# It rests for so many times the processor time that a page took.
_REST = 10
_NICENESS = 19


@contextmanager
def redrawing(result: Path) -> Iterator[None]:
    """Whenever this file, the study's study.json, has changed."""
    process = subprocess.Popen(
        [sys.executable, "-P", __file__, str(result), str(os.getpid()), str(_SECONDS)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        # What goes wrong here goes wrong for the last report too, and is shown then.
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        os.setpriority(os.PRIO_PROCESS, process.pid, max(_NICENESS, os.nice(0)))
        yield
    finally:
        process.terminate()
        process.wait()


def _serve(result: Path, parent: int, seconds: float) -> None:
    drawn, due = None, time.monotonic() + seconds
    while os.getppid() == parent:
        time.sleep(min(seconds, 1))
        with suppress(Exception):
            if time.monotonic() > due and (changed := result.stat().st_mtime_ns) != drawn:
                drawn, began = changed, time.process_time()
                _draw(result.parent, parent)
                _free_the_figures()
                due = time.monotonic() + max(seconds, _REST * (time.process_time() - began))


def _draw(folder: Path, parent: int) -> None:
    from runner.report import page
    from runner.store.overwrite_guard import write_report_files
    from runner.study.verdict import read_verdict

    html = page.render_page_only(read_verdict(folder))
    # A page without its digest would be taken for one that the user has edited.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        # Another command may have the folder by now.
        if os.getppid() == parent:
            write_report_files(folder, {"report.html": html})
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _free_the_figures() -> None:
    from runner.base.malloc_tuning import release_freed_memory

    release_freed_memory()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))

"""One run on every core, when they are idle and when another program keeps each one busy."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks.measure import table
from benchmarks.speed import time_once

_THREADS = {
    "runner": {},
    "libgomp's own spinning": {"GOMP_SPINCOUNT": "300000"},
    "one thread": {"OMP_NUM_THREADS": "1"},
}


def _updates(steps: int) -> list[str]:
    """The milliseconds that one takes, for each way to run the threads."""
    work = f"model=cnn logger=none steps={steps} trainer.eval_every={steps}"
    timings = [time_once("runner", work, environment, 1) for environment in _THREADS.values()]
    return [f"{timing.loops / steps * 1000:.3g}" for timing in timings]


def compare(folder: Path) -> None:
    idle = _updates(1000)
    with ExitStack() as others:
        for _ in os.sched_getaffinity(0):
            other = others.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            others.callback(other.kill)
        busy = _updates(30)
    table(["shared-cores: ms an update", *_THREADS], [["idle", *idle], ["busy", *busy]])

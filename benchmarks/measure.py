"""The time and memory of one whole command."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
RESULT = "result of a run: "

_ENVIRONMENT = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")])),
}


@dataclass(frozen=True)
class Measured:
    seconds: float
    megabytes: float
    output: str


def measure(
    module: str,
    words: Sequence[str],
    folder: Path,
    memory: bool = False,
    environment: Mapping[str, str] = {},
    processes: int = 1,
) -> Measured:
    """`memory` samples what the command's processes hold that is not a mapped file."""
    command, peak = [sys.executable, *_torchrun(processes), "-m", module, *words], 0
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, **_ENVIRONMENT, **environment},
            stdout=log,
            stderr=log,
        )
        while memory and process.poll() is None:
            with suppress(psutil.Error):
                parent = psutil.Process(process.pid)
                held = [each.memory_info() for each in (parent, *parent.children(recursive=True))]
                peak = max(peak, sum(info.rss - info.shared for info in held))
            time.sleep(0.1)
        status, seconds = process.wait(), time.perf_counter() - start
        log.seek(0)
        output = log.read()
    if status:
        raise SystemExit(f"{output[-3000:]}\n{' '.join(command)} exited with {status}.")
    return Measured(seconds, peak / 1e6, output)


def _torchrun(processes: int) -> list[str]:
    if processes == 1:
        return []
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", *place]


def report(accuracy: float, seconds: float) -> None:
    """A run's test accuracy, and the seconds from its first update to its last evaluation."""
    print(RESULT + json.dumps([accuracy, seconds]), flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for cells in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(cells)} |", flush=True)
    print(flush=True)

"""Running a user's commands, several at once, with no shell."""

import math
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from runner.base.files import writing_to
from runner.base.secrets import redact, reveal
from runner.study.backends import kill_processes

OUTPUT = "output.log"
_SECONDS_BETWEEN_COPIES = 0.25
_CHUNK = 2**20


class Exit(NamedTuple):
    folder: Path
    # What went wrong, as the end of a sentence about the command.
    problem: str | None
    # When it started, by the clock of the folder's file system.
    started: float


class OutputLog:
    """What a command prints, without secrets. It writes to a nameless file, which `update` copies.

    Unlike a pipe, that never blocks the command, and needs no end that its children could hold up.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._copied = path, 0
        path.write_bytes(b"")
        self.raw = tempfile.TemporaryFile("a+b", buffering=0, dir=path.parent)  # noqa: SIM115

    def update(self, last: bool = False) -> None:
        """Copy whole lines, so that no secret is cut in two."""
        if last and not self._path.exists():
            # The command has cleared or deleted its folder.
            self._path.parent.mkdir(exist_ok=True)
            self._path.touch()
            self._copied = 0
        while chunk := os.pread(self.raw.fileno(), _CHUNK, self._copied):
            end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
            if not (end or last or len(chunk) == _CHUNK):
                break
            chunk = chunk[: end or None]
            with self._path.open("ab") as log:
                log.write(os.fsencode(redact(os.fsdecode(chunk))))
            self._copied += len(chunk)


class Commands:
    """Close it, and nothing that it started is left running."""

    def __init__(self, workers: int | None, timeout: float | None) -> None:
        gpus = _gpus()
        count, self._timeout = workers or len(gpus) or 1, timeout
        # What each idle worker adds to its environment. One alone gets the whole machine.
        self.idle: list[dict[str, str]] = [{} for _ in range(count)]
        threads = str(max(1, (os.cpu_count() or 1) // count))
        for index, own in enumerate(self.idle if count > 1 else ()):
            own["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", threads)
            if gpus:
                own["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)]
        self.busy: dict[Path, dict[str, str]] = {}
        self._exits: SimpleQueue[Exit] = SimpleQueue()
        self._variable = f"RUNNER_STUDY_{secrets.token_hex(8)}"
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", kill_processes.__file__, self._variable],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    def start(self, words: list[str], folder: Path) -> None:
        words = list(map(str, reveal(words)))
        self.busy[folder] = own = self.idle.pop(0)
        environment = {"PYTHONUNBUFFERED": "1", **os.environ, **own, self._variable: folder.name}
        with writing_to(folder):
            log = OutputLog(folder / OUTPUT)
        started = (folder / OUTPUT).stat().st_mtime
        try:
            # In a session of its own: a Ctrl-C that reached it would look like a crash.
            process = subprocess.Popen(
                words,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log.raw,
                stderr=log.raw,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            log.raw.close()
            self._exits.put(Exit(folder, f"could not be started: {error}", started))
        else:
            watched = process, log, folder, started
            threading.Thread(target=self._watch, args=watched, daemon=True).start()

    def next_exit(self) -> Exit:
        ended = self._exits.get()
        self.idle.append(self.busy.pop(ended.folder))
        return ended

    def close(self) -> None:
        if self.busy:
            kill_processes.reap(self._variable)
        self._reaper.communicate(b"All have ended.")

    def _watch(
        self, process: "subprocess.Popen[bytes]", log: OutputLog, folder: Path, started: float
    ) -> None:
        # Not `wait(timeout)`, which polls, and so notices an exit up to 50 ms late.
        waiting = threading.Thread(target=process.wait, daemon=True)
        waiting.start()
        deadline = time.monotonic() + (self._timeout or math.inf)
        while waiting.is_alive() and (left := deadline - time.monotonic()) > 0:
            with suppress(OSError):
                log.update()
            waiting.join(min(left, _SECONDS_BETWEEN_COPIES))
        status, problem = process.returncode, None
        if status is None:
            problem = f"hung: it ran past study.timeout={self._timeout:g} seconds, and was killed"
        elif status < 0:
            problem = f"crashed: it was killed by {signal.strsignal(-status)!r} (signal {-status})"
        elif status:
            problem = f"crashed with exit status {status}"
        if problem:
            # Its loader workers may still hold a GPU.
            kill_processes.reap(self._variable, folder.name)
            process.kill()
        try:
            with log.raw:
                log.update(last=True)
        except OSError as error:
            problem = f"ran, but its {OUTPUT} could not be written: {error.strerror}"
        self._exits.put(Exit(folder, problem, started))


def _gpus() -> list[str]:
    """Without importing torch."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in map(str.strip, visible.split(",")) if name not in ("", "-1")]
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True, stderr=subprocess.DEVNULL).split()
    return []

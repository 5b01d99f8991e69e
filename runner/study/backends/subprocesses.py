"""Running a user's commands, several at once, with no shell."""

import json
import math
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple, Self

from runner.analysis.observations import Trial
from runner.base.errors import WriteError
from runner.base.files import write_json, writing_to
from runner.base.secrets import reveal
from runner.study.backends import kill_processes
from runner.study.backends.output_log import OUTPUT, OutputLog

# Says how a run's command ended, until its score has been read. So it need not train again.
UNREAD = ".unread.json"
_SECONDS_BETWEEN_COPIES = 0.05


class Exit(NamedTuple):
    folder: Path
    # What went wrong, as the end of a sentence about the command.
    problem: str | None
    # When it started, by the clock of the folder's file system.
    started: float

    def write(self, trial: Trial) -> None:
        record = {"trial": trial, "started": self.started, "problem": self.problem}
        write_json(self.folder / UNREAD, record)

    @classmethod
    def read(cls, folder: Path, trial: Trial | None = None) -> Self | None:
        """If a trial is given, the record of any other is deleted."""
        with suppress(FileNotFoundError):
            record = json.loads((folder / UNREAD).read_bytes())
            if not trial or json.dumps(record["trial"]) == json.dumps(trial):
                return cls(folder, record.get("problem"), record["started"])
            (folder / UNREAD).unlink()
        return None


class Commands:
    """Close it, and nothing that it started is left running."""

    def __init__(
        self,
        workers: int | None,
        timeout: float | None,
        seconds_to_save: float = kill_processes.SECONDS_TO_SAVE,
    ) -> None:
        gpus, self._timeout, self._seconds_to_save = _gpus(), timeout, seconds_to_save
        self.workers = count = workers or len(gpus) or 1
        # What each idle worker adds to its environment. One alone gets the whole machine.
        self.idle: list[dict[str, str]] = [{} for _ in range(count)]
        threads = str(max(1, (os.cpu_count() or 1) // count))
        for index, own in enumerate(self.idle if count > 1 else ()):
            own["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", threads)
            if gpus:
                own["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)]
        self.busy: dict[Path, dict[str, str]] = {}
        self._exits: SimpleQueue[Exit] = SimpleQueue()
        self._closing = False
        self._variable = f"RUNNER_STUDY_{secrets.token_hex(8)}"
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", kill_processes.__file__, self._variable],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    def start(self, words: list[str], folder: Path, trial: Trial | None = None) -> None:
        """With a trial, a good end is recorded at once, while the study may be busy planning."""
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
                stdout=log.write_end,
                stderr=log.write_end,
                # Then it can still print, and so save its work, after the study has been killed.
                pass_fds=[log.read_end],
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            log.close()
            self._exits.put(Exit(folder, f"could not be started: {error}", started))
        else:
            watched = process, log, folder, started, trial
            threading.Thread(target=self._watch, args=watched, daemon=True).start()

    def has_exit(self, within: float = 0) -> bool:
        if within and self._exits.empty():
            with suppress(Empty):
                self._exits.put(self._exits.get(timeout=within))
        return not self._exits.empty()

    def next_exit(self) -> Exit:
        ended = self._exits.get()
        self.idle.append(self.busy.pop(ended.folder))
        return ended

    def close(self) -> None:
        self._closing = True
        if self.busy:
            kill_processes.reap(self._variable, seconds=self._seconds_to_save)
        self._reaper.communicate(b"All have ended.")

    def _watch(
        self,
        process: "subprocess.Popen[bytes]",
        log: OutputLog,
        folder: Path,
        started: float,
        trial: Trial | None,
    ) -> None:
        # Not `wait(timeout)`, which polls, and so notices an exit up to 50 ms late.
        waiting = threading.Thread(target=process.wait, daemon=True)
        waiting.start()
        deadline = time.monotonic() + (self._timeout or math.inf)
        while waiting.is_alive() and (left := deadline - time.monotonic()) > 0:
            if not log.update():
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
            log.finish()
        except OSError as error:
            problem = f"ran, but its {OUTPUT} could not be written: {error.strerror}"
        ended = Exit(folder, problem, started)
        # A command that we have told to stop has not ended, whatever it returns.
        if trial and not (problem or self._closing):
            with suppress(WriteError):
                ended.write(trial)
        self._exits.put(ended)
        log.close()


def _gpus() -> list[str]:
    """Without importing torch."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in map(str.strip, visible.split(",")) if name not in ("", "-1")]
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True, stderr=subprocess.DEVNULL).split()
    return []

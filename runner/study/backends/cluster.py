"""A study's runs as SLURM jobs, each of which runs the user's command once.

A job leaves a file in its run's folder that says how the command ended. So the study only submits
and reads, and a later one can take over its jobs.
"""

import shutil
import signal
import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from runner.analysis.observations import Trial
from runner.base import console
from runner.base.code_fingerprint import Fingerprint, changed_files, fingerprint_files
from runner.base.errors import ConfigError, FailFast, Stopped
from runner.base.secrets import note_environment
from runner.base.signals import Stop
from runner.config.overrides import key_of
from runner.hydra_app.slurm_keys import slurm_keys_of
from runner.store.secrets_file import load_secrets
from runner.study.backends.base import TrainFunction
from runner.study.backends.command import CommandBackend, launcher_words
from runner.study.backends.output_log import OUTPUT
from runner.study.backends.subprocesses import Commands, Exit
from runner.study.store import LoggedRun, read_plan
from runner.sweep.slurm_jobs import (
    ArrayTask,
    Requeueable,
    SlurmJobs,
    jobs_of_a_study,
    require_one_process,
    seconds_between_polls,
)


class ClusterBackend(CommandBackend):
    @staticmethod
    def accepts(words: Sequence[str], train: TrainFunction | None) -> bool:
        own = launcher_words(words) if "--" in words else []
        named = [word.partition("=")[2] for word in own if key_of(word) == "hydra/launcher"]
        return bool(own) and named[-1:] != ["runner"]

    def __init__(self, words: Sequence[str], train: TrainFunction | None = None) -> None:
        super().__init__(words, train)
        self._keys = slurm_keys_of(launcher_words(words), self.space.folder)
        require_one_process(self._keys)
        if not shutil.which("sbatch"):
            raise ConfigError(
                "This study trains on SLURM, and cannot submit its jobs from here.",
                "Run it on a login node. To train on this machine, add hydra/launcher=runner.",
            )
        self._watched: dict[Path, ArrayTask] = {}
        self._exits: deque[Exit] = deque()
        self._began = self._polled = time.monotonic()

    @property
    def workers(self) -> int:
        return jobs_of_a_study(self._keys, self.space.sweep.workers)

    def _open_workers(self) -> None:
        self._jobs = SlurmJobs(self._keys, self.space.folder)
        self.push(self._leave)
        alive = self._jobs.alive()
        # Those that check edited code, or were cancelled, have nothing for us but may still write.
        ending = self._jobs.alive("--states=COMPLETING")
        self._cancel_and_wait([task for task, runs in alive.items() if not runs or task in ending])
        self._earlier = {runs[0]: task for task, runs in self._jobs.alive().items() if runs}
        if self._earlier:
            console.say(f"Found {console.count(len(self._earlier), 'job')} in SLURM's queue.")

    def _leave(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Only Ctrl-C says that the jobs are not wanted. A hangup or a requeue does not."""
        interrupted = isinstance(error, Stopped) and error.exit_status == 128 + signal.SIGINT
        if not (interrupted or isinstance(error, KeyboardInterrupt | FailFast)):
            self._jobs.leave(self._watched.values())
        elif alive := self._jobs.alive():
            self._jobs.cancel(alive)
            console.say(f"Cancelled {console.count(len(alive), 'SLURM job')}.")

    def _move_aside(self, runs: Sequence[LoggedRun]) -> None:
        numbers = self._earlier.keys() & {run.number for run in runs}
        self._cancel_and_wait(list(map(self._earlier.pop, numbers)))
        super()._move_aside(runs)

    def _cancel_and_wait(self, tasks: Sequence[ArrayTask]) -> None:
        self._jobs.cancel(tasks)
        while tasks and self._jobs.alive().keys() & tasks:
            time.sleep(1)

    def _start(self, run: LoggedRun, folder: Path) -> None:
        if not run.finished and run.number in self._earlier:
            self._watched[folder] = self._earlier.pop(run.number)
            # Its start was not seen, so it says nothing of the pace.
            del self._started[folder]
            return
        # A finished run is trained again only to check edited code.
        code = {} if run.finished else read_plan(self.space.folder).code
        job = _CommandJob(
            self._words(run, folder),
            folder,
            run.trial,
            code={name: digest for name, digest in code.items() if self._must_not_change(name)},
            timeout=self.space.keys.timeout,
            seconds_to_save=0.75 * self._keys["signal_delay_s"],
        )
        (self._watched[folder],) = self._jobs.submit([job], [[] if run.finished else [run.number]])

    def _has_exit(self, within: float = 0) -> bool:
        now, gone = time.monotonic(), set[ArrayTask]()
        # Read the queue before the folders: a job that has left it has finished writing.
        if now - self._polled > seconds_between_polls(now - self._began):
            self._polled, gone = now, set(self._watched.values()) - self._jobs.alive().keys()
        for folder, task in list(self._watched.items()):
            with suppress(OSError):
                # Listing it makes NFS drop what it has cached of it.
                list(folder.iterdir())
            if not (ended := Exit.read(folder)) and task in gone:
                folder.mkdir(exist_ok=True)
                (folder / OUTPUT).touch()
                logs = f"The job's logs are in {self._jobs.logs(task)}"
                ended = Exit(folder, f"was cut off: its SLURM job ended first. {logs}", 0.0)
            if ended:
                self._exits.append(ended)
                del self._watched[folder]
        return bool(self._exits)

    def _next_exit(self) -> Exit:
        while not self._has_exit():
            time.sleep(seconds_between_polls(time.monotonic() - self._began) / 10)
        return self._exits.popleft()


@dataclass(frozen=True)
class _CommandJob(Requeueable):
    # With placeholders for its secrets, since submitit stores the job in a file.
    words: list[str]
    folder: Path
    trial: Trial
    # The job may wait in the queue for hours, and must not run what was edited meanwhile.
    code: Fingerprint
    timeout: float | None
    seconds_to_save: float

    def __call__(self) -> None:
        note_environment()
        load_secrets(self.folder)
        stop, commands = Stop.under_launcher(), Commands(1, self.timeout, self.seconds_to_save)
        # A command that SLURM stopped has not ended, whatever it prints and returns.
        with closing(commands), suppress(Stopped), stop.obeying():
            self._run(commands).write(self.trial)
        stop.pass_on_warning()

    def _run(self, commands: Commands) -> Exit:
        if changed := changed_files(self.code, fingerprint_files(map(Path, self.code))):
            (self.folder / OUTPUT).write_bytes(b"")
            return Exit(self.folder, f"was not started: {', '.join(changed)} had changed", 0.0)
        commands.start(self.words, self.folder)
        if (ended := commands.next_exit()).problem:
            # SLURM's signal may have reached the command first.
            time.sleep(1)
        return ended

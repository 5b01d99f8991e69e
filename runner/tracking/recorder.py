"""Keeps one run's files and its wandb run up to date."""

import time
from dataclasses import replace
from operator import attrgetter
from typing import Any

from runner.base.errors import WriteError
from runner.base.files import writing_to
from runner.config.job import Job
from runner.config.key_roles import Role, keys_with
from runner.store.code_changes import changed_since
from runner.store.history import History, Row, read_history
from runner.store.run_folder import stored_job, write_config
from runner.store.summary import Status, Summary, git_commit, now, versions
from runner.tracking.wandb_logger import Wandb, WandbRun

# Rows are written in bursts: one at a time, they slow a small model's updates.
_SECONDS_BETWEEN_WRITES = 0.25
# A study's short run goes to wandb only once it has trained this long. Nobody watches one that is
# over sooner, and opening it there would take a good part of its time.
_SECONDS_WORTH_WATCHING = 30


class Recorder:
    def __init__(
        self, job: Job, previous: Summary | None, writes: bool = True, **facts: Any
    ) -> None:
        """`facts` are the summary's fields that are known before training. Only rank 0 `writes`."""
        self._job, self.writes = job, writes
        self.opened = self.is_open = False
        self._examples, self._seconds = 0, 0.0
        self._history: History | None = None
        self._wandb_run = WandbRun(None, previous.wandb if previous else None)
        # Set while a short run has yet to be opened there.
        self._postponed: Wandb | None = None
        self._last: Row | None = None
        self._unsent: list[Row] = []
        self._write_at = 0.0
        start = previous or Summary(
            seed=job.seed,
            origin=job.origin,
            timing={"started": now(), "finished": None, "seconds": 0.0},
        )
        self.summary = replace(
            start,
            status="running",
            error=None,
            versions=versions(),
            git_commit=git_commit(job.origin.working_folder or "."),
            **facts,
        )
        self.note_warnings(start.warnings)
        self.last_step = self.summary.steps
        if previous and writes:
            self._note_changes(previous)
        self._clock = time.monotonic() - self.summary.timing["seconds"]

    def open(self, wandb: Wandb) -> None:
        """Begin the files after `summary.steps`. Rows beyond that step are dropped."""
        job = self._job
        self.opened = self.is_open = True
        if not self.writes:
            return
        with writing_to(job.folder):
            write_config(job.folder, job.config)
            self.save()
            self._history = History(job.folder, self.summary.steps)
        if job.short and not self.summary.wandb:
            self._postponed = wandb
        else:
            self._open_in_wandb(wandb)

    def _open_in_wandb(self, wandb: Wandb) -> None:
        job, self._postponed = self._job, None
        self._wandb_run = wandb.open(
            job.logger,
            job.folder,
            name=job.name or _name(job),
            group=job.wandb_group,
            config={**job.config, "choices": job.origin.choices},
            earlier=self.summary.wandb,
            stands_alone=not job.wandb_group,
        )
        if self._wandb_run.active:
            self.save()
            # The rows so far: also a parent's, or those that a kill took from wandb's buffer.
            for row in read_history(job.folder):
                self._last = row
                if self._goes_to_wandb(row):
                    self._wandb_run.log(row, row["step"])

    def append(self, row: Row) -> None:
        self.last_step = row["step"]
        if self._history:
            self._history.append(row)
            self._last = row
            if self._goes_to_wandb(row):
                self._unsent.append(row)
            if time.monotonic() >= self._write_at:
                self._write()
                if self._postponed and time.monotonic() - self._clock > _SECONDS_WORTH_WATCHING:
                    self._open_in_wandb(self._postponed)

    def note_warnings(self, warnings: list[str]) -> None:
        self.summary.warnings = list(dict.fromkeys([*self.summary.warnings, *warnings]))

    def note_pace(self, examples: int, seconds: float) -> None:
        self._examples, self._seconds = self._examples + examples, self._seconds + seconds
        if self._examples:
            self.summary.examples_per_second = round(self._examples / self._seconds, 1)

    def save(self) -> None:
        self.summary.timing["seconds"] = round(time.monotonic() - self._clock, 3)
        self.summary.wandb = self._wandb_run.record
        if self.writes:
            self.summary.write(self._job.folder)

    def sync(self) -> None:
        """Put the history on the disk, as it must be before a checkpoint that relies on it."""
        if self._history:
            with writing_to(self._job.folder):
                self._history.sync()

    def close(self, status: Status, error: str | None = None) -> None:
        try:
            # The rows must be written before a summary that counts them.
            self._write()
        except WriteError:
            # A full disk may be why it failed, and the summary should still say so.
            if status != "failed":
                raise
        summary = self.summary
        summary.status, summary.error, self.is_open = status, error, False
        summary.timing["finished"] = now()
        try:
            # Before wandb, which may be slow to close.
            self.save()
        finally:
            if self._history:
                self._history.close()
                # A run that diverges is closed again, with its pace, when its stack ends.
                self._history = None
            if self._last:
                self._wandb_run.log(self._last, self._last["step"])
            results = {**summary.metrics, "status": status}
            self._wandb_run.close(results, exit_code=0 if status == "completed" else 1)

    def settle(self) -> None:
        """After `close`: wait for wandb, and note how much of the run it has."""
        if self._wandb_run.settle():
            self.summary.write(self._job.folder)

    def _goes_to_wandb(self, row: Row) -> bool:
        step: int = row["step"]
        return step == 1 or step % self._job.logger.every == 0 or "val/loss" in row

    def _write(self) -> None:
        rows, self._unsent = self._unsent, []
        for row in rows:
            self._wandb_run.log(row, row["step"])
        if self._history:
            self._history.flush()
        self._write_at = time.monotonic() + _SECONDS_BETWEEN_WRITES

    def _note_changes(self, previous: Summary) -> None:
        both = stored_job(self._job.folder, previous), self._job
        pairs = {key: tuple(map(attrgetter(key), both)) for key in keys_with(Role.ROUNDING)}
        pairs["trainer.device"] = (previous.device, self.summary.device)
        pairs["processes"] = (previous.processes, self.summary.processes)
        pairs["threads"] = (previous.threads, self.summary.threads)
        pairs["sweep.stack"] = (bool(previous.stack), bool(self.summary.stack))
        step, code = self.summary.steps, self.summary.code
        changes = [{"key": key, "from": a, "to": b} for key, (a, b) in pairs.items() if a != b]
        if step:
            changes += [
                {"key": "code", "file": name, "from": previous.code[name], "to": code.get(name)}
                for name in changed_since(previous, code)
            ]
        self.summary.changes = previous.changes + [{"after_step": step, **c} for c in changes]


def _name(job: Job) -> str:
    rate = "" if job.peak is None else f" lr={job.peak:g}"
    return f"{job.option(job.scheduler.part)}{rate} seed={job.seed}"

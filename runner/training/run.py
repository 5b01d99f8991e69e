"""One run as the loop sees it: its schedule, its running metrics and its records."""

import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from runner import console
from runner.metrics import Totals
from runner.records.history import Row
from runner.records.recorder import Recorder
from runner.training import checkpoints
from runner.training.callbacks import name_clash
from runner.training.engine import Engine, Outcome
from runner.training.plan import Plan

_SECONDS_BETWEEN_CHECKPOINTS = 180


class Run:
    def __init__(self, plan: Plan, recorder: Recorder, slot: int) -> None:
        self.plan, self.recorder, self.slot = plan, recorder, slot
        self.step = 0
        self.row: Row = {}
        # Why it diverged, if it has.
        self.divergence: str | None = None
        self._epoch, self._skipped = Totals(), 0
        self._latest: Row = {}

        trainer, timeline = plan.job.settings.trainer, plan.timeline
        self._eval_every = timeline.between_evaluations(trainer.eval_every)
        self._save_every = trainer.checkpoint_every and timeline.steps(trainer.checkpoint_every)
        self._kept = {timeline.steps(duration) for duration in trainer.keep_checkpoints}
        self._saved_step, self._saved_at, self._savable = 0, time.monotonic(), True

    @property
    def goes_on(self) -> bool:
        return not self.divergence and self.step < self.plan.schedule.end

    @property
    def evaluation_due(self) -> bool:
        due = self.step % self._eval_every == 0 or self.step == self.plan.schedule.end
        return due and not self.divergence

    def next_rate(self) -> float:
        schedule = self.plan.schedule
        if schedule.announces(self.step):
            console.say(f"lr is {schedule(self.step):g} from step {self.step + 1:,}")
        return schedule(self.step)

    def begin_row(self, rate: float, outcome: Outcome) -> None:
        self.step += 1
        timeline = self.plan.timeline
        if timeline.ends_epoch(self.step - 1):
            self._epoch = Totals()
        self._epoch.add(outcome.totals)
        self._skipped += outcome.skipped
        self.row = {
            "step": self.step,
            "epoch": timeline.epoch(self.step),
            "lr": rate,
            **outcome.totals.means("train/cur_"),
            **self._epoch.means("train/"),
            "train/grad_norm": outcome.grad_norm,
        }
        if self.plan.placement.precision == "fp16":
            self.row["train/skipped"] = self._skipped
        self.add(outcome.logged)
        if outcome.diverged:
            self._diverge("the gradient" if outcome.totals.finite else "the loss")

    def add(self, values: Mapping[str, float]) -> None:
        for name in values.keys() & self.row.keys():
            raise name_clash(name)
        self.row.update(values)

    def add_validation(self, totals: Totals) -> None:
        self.add(totals.means("val/"))
        if not totals.finite:
            self._diverge("val/loss")

    def end_row(self) -> None:
        self._latest.update(
            (name, value) for name, value in self.row.items() if name.startswith(("train/", "val/"))
        )
        if self.evaluation_due:
            self.plan.schedule.observe(self.step, {**self._latest, **self.row})
        self.recorder.append(self.row)
        self._note_position()

    def add_test(self, totals: Totals) -> None:
        self.recorder.summary.metrics = {**self._latest, **totals.means("test/")}
        if not totals.finite:
            self._diverge("test/loss")

    def save_if_due(self, engine: Engine) -> None:
        if self._save_every:
            due = self.step % self._save_every == 0
        else:
            due = time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS
        if (due or self.step in self._kept) and not self.divergence:
            self.save(engine)

    def save(self, engine: Engine) -> None:
        if self.step == self._saved_step or not self._savable:
            return
        folder = self.plan.job.folder
        self.recorder.sync()
        try:
            checkpoints.save(folder, self.export(engine))
        except checkpoints.Unsavable as error:
            self._savable = False
            console.warn(f"{error}\nTraining goes on, with no further checkpoints.")
            return
        kept = self.recorder.summary.kept_checkpoints
        if self.step in self._kept and self.step not in kept:
            # Remembered, since a resume may come without trainer.keep_checkpoints.
            kept.append(self.step)
        # The one before stays too, in case the disk damages this one.
        self.prune(also_keep=self._saved_step)
        self._saved_step, self._saved_at = self.step, time.monotonic()
        self.recorder.save()

    def prune(self, also_keep: int = 0) -> None:
        if self._savable:
            kept = {self.step, also_keep, *self._kept, *self.recorder.summary.kept_checkpoints}
            checkpoints.prune(self.plan.job.folder, kept)

    def export(self, engine: Engine) -> dict[str, Any]:
        run = {
            "epoch": asdict(self._epoch),
            "skipped": self._skipped,
            "latest": self._latest,
            "schedule": self.plan.schedule.state_dict(),
        }
        return {"step": self.step, "run": run, "engine": engine.export(self.slot)}

    def load(self, engine: Engine, state: Mapping[str, Any], own: bool) -> None:
        """Take up a state: the run's `own`, or else a parent's, which is not in its folder yet."""
        engine.load(self.slot, state["engine"])
        run = state["run"]
        self.step, self._saved_step = state["step"], state["step"] if own else 0
        self._epoch, self._skipped = Totals(**run["epoch"]), run["skipped"]
        self._latest = dict(run["latest"])
        self.plan.schedule.load_state_dict(run["schedule"])
        self._note_position()

    def _note_position(self) -> None:
        summary = self.recorder.summary
        summary.steps, summary.metrics = self.step, self._latest
        summary.examples_seen = self.plan.timeline.examples_seen(self.step)

    def _diverge(self, what: str) -> None:
        self.divergence = f"{what} was not finite at step {self.step:,}"

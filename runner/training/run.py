"""One run as the loop sees it: its schedules, its running metrics and its records."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from runner.base import console
from runner.base.metrics import Totals
from runner.config.job import Job
from runner.data.batch_loader import BatchLoader
from runner.schedules.group_schedules import Rates, Schedules
from runner.store.history import Row
from runner.tracking.recorder import Recorder
from runner.training.callbacks import name_clash
from runner.training.checkpoint import files
from runner.training.checkpoint.branch import Parent
from runner.training.dead_run import DeadRunDetector
from runner.training.distributed.process_group import Processes
from runner.training.early_stopping import BestEvaluation
from runner.training.engine import Engine, Outcome

_SECONDS_BETWEEN_CHECKPOINTS = 180


def leaves_after(job: Job, last_step: int) -> int:
    """The step after which a run that has ended at `last_step` gives up its slot in a stack.

    That is its next evaluation. A block of updates always ends there, whereas its other ends depend
    on the clock, and the width of a stack affects its rounding.
    """
    every = job.timeline.between_evaluations(job.trainer.eval_every)
    return min(last_step + -last_step % every, job.timeline.total_steps)


def validates_only_at_its_end(job: Job, schedules: Schedules) -> bool:
    """A short run is trained for its last scores, so it takes others only if they steer it."""
    return job.short and not (job.trainer.watches or schedules.monitors)


class Run:
    def __init__(
        self, job: Job, schedules: Schedules, recorder: Recorder, processes: Processes
    ) -> None:
        self.job, self.schedules, self.recorder = job, schedules, recorder
        self._timeline, self._processes = job.timeline, processes
        # Whether to print a line when the schedule cuts the rate.
        self.announces = False
        self.slot = self.step = self.first_step = 0
        # Set for a branch that has no checkpoint of its own yet.
        self.parent: Parent | None = None
        self.row: Row = {}
        # Why it diverged, if it has.
        self.divergence: str | None = None
        self._epoch, self._skipped = Totals(), 0
        self._latest: Row = {}
        self._best = BestEvaluation()
        self._dead_run = DeadRunDetector()

        trainer, timeline = job.trainer, self._timeline
        self.end = schedules.main.end
        self._eval_every = timeline.between_evaluations(trainer.eval_every)
        self._only_at_its_end = validates_only_at_its_end(job, schedules)
        self._save_every = trainer.checkpoint_every and timeline.steps(trainer.checkpoint_every)
        self._kept = {timeline.steps(duration) for duration in trainer.keep_checkpoints}
        # The step of its newest checkpoint, or 0.
        self.saved_step = 0
        self._saved_at, self._savable = time.monotonic(), recorder.writes or job.sharded

    @property
    def continues(self) -> bool:
        return not self.divergence and self.step < self.end

    def evaluates_after(self, step: int) -> bool:
        return step % self._eval_every == 0 or step == self.end

    def validates_after(self, step: int) -> bool:
        return step == self.end if self._only_at_its_end else self.evaluates_after(step)

    def needs_results_after(self, step: int) -> bool:
        return self.evaluates_after(step) or self._saves_after(step)

    def rates_for(self, step: int) -> Rates:
        if self.announces and self.schedules.main.announces(step - 1):
            console.say(f"lr is {self.schedules.main(step - 1):g} from step {step:,}")
        return self.schedules.at(step - 1)

    def record(self, outcomes: Sequence[Outcome]) -> None:
        """Log the outcomes of a block of updates, up to the first that diverged.

        The last row stays open, so that an evaluation can add to it before `end_row`.
        """
        self._begin_row(outcomes[0])
        for outcome in outcomes[1:]:
            if not self.divergence:
                self.end_row()
                self._begin_row(outcome)

    def _begin_row(self, outcome: Outcome) -> None:
        timeline = self._timeline
        # A stream has no epochs, so its running means start again after each evaluation.
        if timeline.ends_epoch(self.step) or (self.job.streams and self.evaluates_after(self.step)):
            self._epoch = Totals()
        self.step += 1
        self._epoch.add(outcome.totals)
        self.row = {
            "step": self.step,
            "epoch": timeline.epoch(self.step),
            **outcome.rates,
            **outcome.totals.means("train/cur_"),
            **self._epoch.means("train/"),
            "train/grad_norm": outcome.grad_norm if outcome.totals.count else 0.0,
        }
        if self.job.trainer.precision == "fp16":
            self._skipped += outcome.skipped
            self.row["train/skipped"] = self._skipped
        if outcome.logged:
            self.add(outcome.logged)
        if not outcome.finite and not outcome.skipped:
            self._diverge("the gradient" if outcome.totals.finite else "the loss")
        elif self.job.trainer.stop_if_dead and outcome.totals.count and not outcome.skipped:
            self._stop_if_dead(outcome.nonzero_share)

    def _stop_if_dead(self, nonzero_share: float) -> None:
        in_warmup = any(self.step <= each.params.warmup for each in self.schedules.all)
        loss, lr = self.row["train/cur_loss"], self.row["lr"] or 0.0
        dead = self._dead_run.see(loss, nonzero_share, lr, in_warmup, self.end)
        if dead and self.step < self.end:
            self.divergence = (
                f"the run was dead at step {self.step:,}: its loss was no better than at its "
                "start, and most of its gradient was zero (trainer.stop_if_dead)"
            )

    def add(self, values: Mapping[str, float]) -> None:
        if taken := values.keys() & self.row.keys():
            raise name_clash(min(taken))
        self.row.update(values)

    def add_validation(self, totals: Totals) -> None:
        self.add(totals.means("val/"))
        if not totals.finite:
            self._diverge("val/loss")

    def end_row(self) -> None:
        self._latest.update(self.row)
        if self.schedules.monitors and self.evaluates_after(self.step) and not self.divergence:
            # Use rank 0's values, in case a callback logs a different value on each rank.
            self.schedules.observe(self.step, self._processes.on_rank_zero(lambda: self._latest))
        self.recorder.append(self.row)
        if self.divergence and self.recorder.is_open:
            # Close it at once. If it were still open after a kill, the rest of its stack would go
            # back to its last checkpoint.
            self.update_summary()
            self.recorder.close("diverged", self.divergence)

    def track_best(self, engine: Engine) -> None:
        """Remember the best evaluation so far, and stop early once patience runs out."""
        keys = self.job.trainer
        if keys.watches and self.evaluates_after(self.step) and not self.divergence:
            row = self._processes.on_rank_zero(lambda: self._latest)
            self._best.see(keys, row, lambda: engine.weights(self.slot))
            self._stop_early_if_due()

    def _stop_early_if_due(self) -> None:
        if self._best.out_of_patience(self.job.trainer):
            self.end = self.step

    def restore_best(self, engine: Engine) -> None:
        """Under `trainer.select=best`, load the best weights. The slot cannot train after this."""
        if self._best.weights is not None:
            engine.load_weights(self.slot, self._best.weights)
            self._latest = dict(self._best.row)
            self.recorder.summary.selected_step = self._latest["step"]
            self.update_summary()

    def add_test(self, totals: Totals) -> None:
        self._latest.update(totals.means("test/"))
        if not totals.finite:
            self._diverge("test/loss")

    def checkpoint_due(self) -> bool:
        waited = time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS
        if self.job.sharded and not self._save_every:
            # All ranks must save at the same step, so rank 0's clock decides.
            waited = self._processes.all_gather(waited)[0]
        return self._saves_after(self.step) or (waited and not self._save_every)

    def _saves_after(self, step: int) -> bool:
        return step in self._kept or bool(self._save_every and step % self._save_every == 0)

    def save(self, engine: Engine, loader: BatchLoader) -> None:
        self._saved_at = time.monotonic()
        if self.step == self.saved_step or self.divergence or not self._savable:
            return
        self.recorder.sync()
        # Nothing goes on from the end of a short run.
        if self.job.short and self.step == self.end:
            return
        try:
            engine.strategy.write(
                self.job.folder, self._export(engine) | loader.bookmark(self.step)
            )
        except files.UnsavableState as error:
            self._savable = False
            console.warn(f"{error}\nTraining goes on, with no further checkpoints.")
            return
        kept = self.recorder.summary.kept_checkpoints
        if self.step in self._kept and self.step not in kept:
            # Remembered, since a resume may come without trainer.keep_checkpoints.
            kept.append(self.step)
        # Keep the previous checkpoint too, in case this one gets corrupted.
        self.prune(also_keep=self.saved_step)
        self.saved_step = self.step
        self.update_summary()
        self.recorder.save()

    def prune(self, also_keep: int = 0) -> None:
        if self._savable and self.recorder.writes:
            kept = {self.step, also_keep, *self._kept, *self.recorder.summary.kept_checkpoints}
            files.prune(self.job.folder, kept)

    def _export(self, engine: Engine) -> dict[str, Any]:
        run = {
            "epoch": asdict(self._epoch),
            "skipped": self._skipped,
            "latest": self._latest,
            "schedules": self.schedules.seen,
        }
        if self.job.trainer.watches:
            run["watch"] = vars(self._best)
        if self.job.trainer.stop_if_dead:
            run["dead_run"] = asdict(self._dead_run)
        return {"step": self.step, "run": run, "engine": engine.export(self.slot)}

    def load(self, state: Mapping[str, Any]) -> None:
        """Load the run's part of a checkpoint. The engine loads the weights and optimizers."""
        run = state["run"]
        self.step, self._latest = state["step"], dict(run["latest"])
        self._epoch, self._skipped = Totals(**run["epoch"]), run["skipped"]
        self._dead_run = DeadRunDetector(**run.get("dead_run", {}))
        self.schedules.replay(run["schedules"])
        # A branch is judged on its own evaluations.
        if self.parent:
            self._latest = {k: v for k, v in self._latest.items() if not k.startswith("val/")}
        else:
            self._best = BestEvaluation(**run.get("watch", {}))
            self._stop_early_if_due()

    def update_summary(self) -> None:
        summary, splits = self.recorder.summary, ("train/", "val/", "test/")
        summary.steps = self.step
        summary.examples_seen = self._timeline.examples_seen(self.step)
        summary.metrics = {k: value for k, value in self._latest.items() if k.startswith(splits)}

    def _diverge(self, what: str) -> None:
        self.divergence = f"{what} was not finite at step {self.step:,}"

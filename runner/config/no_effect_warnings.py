"""Warnings about settings that can have no effect."""

from collections.abc import Collection

from runner.config.job import Job, Notice
from runner.config.overrides import key_of
from runner.schedules.group_schedules import Schedules
from runner.schedules.reduce_on_plateau import Plateau


def notices(job: Job, schedules: Schedules, given_splits: Collection[str]) -> list[Notice]:
    schedule, timeline = schedules.main, job.timeline
    trainer, params = job.trainer, schedule.params
    every = timeline.between_evaluations(trainer.eval_every)
    kind = job.scheduler.kind
    # Only typed keys get a warning: a default or a preset may well set one that has no effect.
    reasons = {
        "scheduler.start_lr": not params.warmup and "there is no warmup",
        "scheduler.min_lr": kind == "constant" and "the rate never decays",
        "optimizer.lr": job.scheduler.has_own_rates and "the schedule sets its own rates",
        "lr_scale": kind == "adafactor" and "Adafactor chooses the rate",
        "trainer.max_epochs": trainer.max_steps and "trainer.max_steps replaces it",
        "trainer.monitor": not trainer.watches
        and "only trainer.select=best and early_stopping use it",
        "trainer.shuffle": (job.streams or trainer.sampler) and "the order is not the trainer's",
        "trainer.num_workers": job.streams and "a stream is read by the process that trains",
        "trainer.eval_every": every > schedule.end and "it is longer than the run",
    }
    for split in given_splits:
        if getattr(trainer, f"{split}_fraction"):
            reasons[f"trainer.{split}_fraction"] = f"the data has its own {split} split"
    for split in {"val", "test"} - {*given_splits} if job.streams else ():
        reasons[f"trainer.{split}_fraction"] = "nothing is held out of a stream"
    typed = {key_of(override): override.lstrip("+") for override in job.origin.overrides}
    found = [Notice(warning) for each in schedules.all for warning in each.params.warnings]
    for key, why in reasons.items():
        if why and key in typed:
            found.append(Notice(f"{typed[key]} has no effect: {why}.", idle=typed[key]))
    for duration in trainer.keep_checkpoints:
        if timeline.steps(duration) > schedule.end:
            why = f"which has no effect: the run ends after update {schedule.end:,}."
            found.append(Notice(f"trainer.keep_checkpoints holds {duration}, {why}"))
    evaluations = -(-schedule.end // every)
    # The first evaluation sets the best value, and a cut after the last comes too late.
    if isinstance(schedule.shape, Plateau) and schedule.shape.patience + 3 > evaluations:
        never = f"scheduler.patience={schedule.shape.patience} can never cut the rate in this run's"
        found.append(Notice(f"{never} {evaluations} evaluations. Lower it, or trainer.eval_every."))
    return found

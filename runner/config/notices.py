"""Warnings about settings that can have no effect."""

from collections.abc import Collection

from runner import schedules
from runner.config.job import Job
from runner.config.overrides import key_of
from runner.schedules.schedule import Schedule
from runner.timeline import Timeline


def notices(
    job: Job, timeline: Timeline, schedule: Schedule, given_splits: Collection[str]
) -> list[str]:
    settings, trainer, span = job.settings, job.settings.trainer, schedule.span
    every = timeline.between_evaluations(trainer.eval_every)
    shape = settings.scheduler.part.built_in
    # Said only of keys that were typed: a default or a preset may well carry an idle one.
    idle = {
        "scheduler.start_lr": not span.warmup and "there is no warmup",
        "scheduler.min_lr": shape is schedules.constant and "the rate never decays",
        "optimizer.lr": settings.scheduler.has_own_rates and "the schedule brings its own rates",
        "trainer.max_epochs": trainer.max_steps and "trainer.max_steps replaces it",
        "trainer.eval_every": every > schedule.end and "it is longer than the run",
    }
    for split in given_splits:
        if getattr(trainer, f"{split}_fraction"):
            idle[f"trainer.{split}_fraction"] = f"the data has its own {split} split"
    typed = {key_of(override): override.lstrip("+") for override in job.origin.overrides}
    found = [f"{typed[k]} has no effect: {why}." for k, why in idle.items() if why and k in typed]
    for duration in trainer.keep_checkpoints:
        if timeline.steps(duration) > schedule.end:
            found.append(
                f"trainer.keep_checkpoints holds {duration}, which has no effect: "
                f"the run ends after update {schedule.end:,}."
            )
    evaluations = -(-schedule.end // every)
    # The first evaluation sets the best value, and a cut after the last comes too late.
    if schedule.plateau and schedule.plateau.patience + 3 > evaluations:
        found.append(
            f"scheduler.patience={schedule.plateau.patience} can never cut the rate in this "
            f"run's {evaluations} evaluations. Lower it, or trainer.eval_every."
        )
    return span.warnings + found

"""The plan that a single run prints before it trains."""

from runner.base import console
from runner.config.job import Job
from runner.data.splits import Data
from runner.schedules.group_schedules import Schedules
from runner.schedules.schedule import Schedule
from runner.schedules.sequential import Phases
from runner.schedules.units import Duration
from runner.training.devices import Placement


def startup_message(job: Job, schedules: Schedules, data: Data, placement: Placement) -> str:
    timeline, end = job.timeline, schedules.main.end
    splits = {"train": data.train, "val": data.val, "test": data.test}
    parts = (job.model, job.data, job.scheduler.part, job.optimizer)
    sizes = {name: f"{len(split):,} {name}" for name, split in splits.items() if split}
    if job.streams:
        sizes["train"] = "a stream"
    pace = "" if job.streams else f"{timeline.steps_per_epoch:,} an epoch, "
    if job.tokens:
        pace += f"{job.tokens * timeline.examples_per_update:,} tokens in "
    updates = f"{end:,} ({pace}{console.count(timeline.examples_per_update, 'example')} each)"
    if end < timeline.total_steps:
        updates += f"; scheduler.spec ends the run there, before its {timeline.total_steps:,}"
    rows = {
        "examples": ", ".join(sizes.values()),
        "updates": updates,
        "peak lr": ", ".join(
            f"{'chosen by Adafactor' if peak is None else format(peak, 'g')} {name}".strip()
            for name, peak in schedules.peaks().items()
        ),
        "durations": durations(job, schedules.main, data),
    }
    title = "{} on {}: {}, {}".format(*map(job.option, parts))
    title += f", seed {job.seed}, {placement.name}, {placement.precision}"
    if job.processes > 1:
        title += f", {job.processes} processes"
    return "\n".join([title, *(f"  {name:<10}{text}" for name, text in rows.items())])


def durations(job: Job, schedule: Schedule, data: Data) -> str:
    """A line that gives each duration of the config in steps."""
    params, timeline = schedule.params, job.timeline
    found = []
    for key, value in job.scheduler.keys.items():
        for item in value if isinstance(value, tuple) else [value]:
            duration = getattr(item, "until", item)
            if isinstance(duration, Duration):
                steps = params.length if key == "length" else params.steps(duration)
                if key != "length" or steps != timeline.total_steps:
                    found.append(_in_steps(key, duration, steps))
    if isinstance(shape := schedule.shape, Phases):
        for start, phase in zip(shape.starts, shape.schedules, strict=True):
            warmup = f" (warmup {phase.params.warmup:,})" if phase.params.warmup else ""
            found.append(f"phase {start + 1:,}-{start + phase.params.length:,}{warmup}")
    every = timeline.between_evaluations(job.trainer.eval_every)
    if data.val:
        found.append(_in_steps("eval_every", job.trainer.eval_every, every))
    if given := job.trainer.checkpoint_every:
        found.append(_in_steps("checkpoint_every", given, timeline.steps(given)))
    for kept in job.trainer.keep_checkpoints:
        found.append(_in_steps("keep_checkpoints", kept, timeline.steps(kept)))
    return ", ".join(found)


def _in_steps(key: str, given: Duration | None, steps: int) -> str:
    converted = given and (given.unit != "step" or "tok" in given.text.lower())
    return f"{key} {given} = {steps:,}" if converted else f"{key} {steps:,}"

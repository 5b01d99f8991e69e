"""The overrides that make a job shorter while keeping its whole schedule, warmup and decay too."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from runner.config.job import Job
from runner.schedules.config import SchedulerConfig
from runner.schedules.units import Duration

# With fewer, a warmup of 5% is not even one update.
_FEWEST_UPDATES = 20


def why_not_shorter(job: Job) -> str | None:
    """What keeps the job from being drawn over fewer updates, if anything does."""
    for scheduler in job.schedulers:
        if scheduler.has_own_rates:
            return f"{scheduler.part} brings its own rates"
        if scheduler.kind == "torch":
            return f"the arguments of {scheduler.part} may count updates"
    if job.updates < 2 * _FEWEST_UPDATES:
        return f"a full run has only {job.updates} updates"
    return None


def shortest_share(job: Job) -> float:
    """The least share of its length that the job can run at."""
    if why_not_shorter(job):
        return 1.0
    share = _FEWEST_UPDATES / job.updates
    # A patience counts evaluations, so a short run needs as many as a full one.
    if _counts_evaluations(job):
        share = max(share, 1 / job.timeline.between_evaluations(job.trainer.eval_every))
    return share


def shorten(job: Job, share: float) -> dict[str, Any]:
    """The keys to set, with their values. A duration that is a share of the run needs none."""
    timeline, trainer = job.timeline, job.trainer

    def scaled(value: Any) -> Any:
        if isinstance(value, tuple):
            return list(map(scaled, value))
        if isinstance(value, Duration):
            return str(value) if value.unit == "share" else scaled(timeline.steps(value))
        return value and max(1, math.floor(value * share + 1e-9))

    keys = {"trainer.max_steps": scaled(timeline.total_steps)}
    if trainer.eval_every or _counts_evaluations(job):
        keys["trainer.eval_every"] = scaled(timeline.between_evaluations(trainer.eval_every))
    if trainer.keep_checkpoints:
        keys["trainer.keep_checkpoints"] = []
    for scheduler in job.schedulers:
        for path, own in _sections(scheduler):
            for name, value in own.items():
                items = value if isinstance(value, tuple) else (value,)
                if any(isinstance(i, Duration) and i.unit != "share" and i.amount for i in items):
                    keys[f"{path}.{name}"] = scaled(value)
            # A short run may have only an epoch or two.
            if own.get("interval") == "epoch":
                keys[f"{path}.interval"] = "step"
        # These two have defaults that depend on the length of the run.
        path, own = scheduler.part.path, scheduler.keys
        if scheduler.kind == "cosine_with_restarts" and not own["cycles"]:
            params = scheduler.bind(job.lr, timeline.total_steps, timeline.steps_per_epoch).params
            epochs = (params.length - params.warmup) / timeline.steps_per_epoch
            keys[f"{path}.cycles"] = math.ceil(math.sqrt(epochs))
        if scheduler.kind == "inverse_sqrt" and not (own["timescale"] or own["warmup"].amount):
            keys[f"{path}.timescale"] = scaled(10_000)
    return keys


def _sections(scheduler: SchedulerConfig) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """A schedule's keys, and those of each of its phases, with their paths."""
    yield scheduler.part.path, scheduler.keys
    for index, phase in enumerate(scheduler.keys["phases"] if scheduler.kind == "sequence" else ()):
        yield f"{scheduler.part.path}.phases.{index}", {**phase.keys, "length": phase.length}


def _counts_evaluations(job: Job) -> bool:
    sections = (keys for scheduler in job.schedulers for _, keys in _sections(scheduler))
    return bool(job.trainer.early_stopping) or any("patience" in keys for keys in sections)

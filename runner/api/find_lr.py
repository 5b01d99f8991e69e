"""`python -m runner find-lr [key=value ...]`: loss against rate, and a rate to try."""

import math

from runner.base import console, ranks
from runner.base.errors import ConfigError
from runner.base.files import display_path
from runner.config.job import Job
from runner.config.overrides import command, key_of, without
from runner.config.same_experiment import within
from runner.hydra_app.command_line import CommandLine
from runner.store.overwrite_guard import require_safe_to_write


def find_lr(words: list[str], start: float, end: float, steps: int) -> int:
    if not 0 < start < end < math.inf or steps < 20:
        raise ConfigError(
            f"--start {start:g} --end {end:g} --steps {steps} is no range.",
            "Use 0 < start < end, and at least 20 steps.",
        )
    request = CommandLine(words)
    job = request.job("" if "hydra.run.dir" in request.keys else "_find-lr")
    if job.scheduler.kind == "adafactor":
        raise ConfigError("scheduler=adafactor has no rate to find.", "Leave that key out.")
    require_safe_to_write(job.folder, "find-lr")

    from runner.training.range_test import range_test

    rates, losses = range_test(job, start, end, steps)
    if ranks.rank():
        return 0

    from runner.report.range_test import read_range, save

    reading = read_range(rates, losses)
    save(reading, job.folder)
    ending = "where the loss blew up" if len(rates) < steps else "the end of the range"
    console.say(f"Tried {len(rates):,} rates from {rates[0]:.2g} to {rates[-1]:.2g}, {ending}.")
    console.say(f"Picture: {display_path(job.folder / 'find_lr.png')}")
    if reading.suggestion is None:
        console.say("The loss never fell. Try a lower --start, more --steps or a larger batch.")
        return 1
    console.say(f"Suggested rate: optimizer.lr={reading.suggestion:.2g}\nTo sweep around it:")
    words = _sweep_around(reading.suggestion, job)
    console.say("  " + command(["-m", *job.origin.flags, *words]))
    return 0


def _sweep_around(rate: float, job: Job) -> list[str]:
    # A branch keeps its parent's seed.
    seeds = [] if job.branch_from else ["seed=0,1,2"]
    kept = without(job.origin.overrides, "lr_scale", *map(key_of, seeds))
    if job.scheduler.has_own_rates:
        kept = [word for word in kept if not within(key_of(word), ["scheduler"])]
    if "scheduler" not in map(key_of, kept) and job.scheduler.kind:
        kept.append("scheduler=one_cycle,cosine,wsd")
    # The test raised every group's rate together, as only lr_scale does.
    key, middle = "optimizer.lr", rate
    if any(g.keys.lr or g.optimizer for g in job.param_groups.values()) and job.lr:
        key, middle = "lr_scale", rate / job.lr
    grid = ",".join(f"{middle * factor:.2g}" for factor in (1 / 3, 1, 3))
    return [*without(kept, key), f"{key}={grid}", *seeds]

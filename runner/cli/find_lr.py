"""`python -m runner find-lr [key=value ...]`: loss against rate, and a rate to try."""

import argparse
import math

from hydra.types import RunMode

from runner import console, ranks
from runner.cli.arguments import read_request
from runner.config.compose import folder_at, make_job
from runner.config.experiment import within
from runner.config.job import Job
from runner.config.loader import Loader, check_sweeps
from runner.config.overrides import command, key_of, parse, without
from runner.errors import ConfigError
from runner.files import shown


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m runner find-lr",
        description="Raise the rate exponentially until the loss blows up. Takes overrides.",
        allow_abbrev=False,
    )
    parser.add_argument("--start", type=float, default=1e-6, help="the first rate (1e-6)")
    parser.add_argument("--end", type=float, default=100, help="the last rate (100)")
    parser.add_argument("--steps", type=int, default=400, help="the most updates (400)")
    limits, words = parser.parse_known_args(words)
    if not 0 < limits.start < limits.end < math.inf or limits.steps < 20:
        raise ConfigError(
            f"--start {limits.start:g} --end {limits.end:g} --steps {limits.steps} is no range.",
            "Use 0 < start < end, and at least 20 steps.",
        )
    request = read_request(words)
    check_sweeps(list(map(parse, request.overrides)), RunMode.RUN)
    config, loader = request.compose(), request.hydra.config_loader
    assert isinstance(loader, Loader)
    folder = folder_at(config, "hydra.run.dir")
    if "hydra.run.dir" not in map(key_of, request.overrides):
        folder = folder.with_name(f"{folder.name}_find-lr")
    job = make_job(config, loader.flags, folder)
    if job.settings.scheduler.kind == "adafactor":
        raise ConfigError("scheduler=adafactor has no rate to find.", "Leave that key out.")

    from runner.training.range_test import range_test

    rates, losses = range_test(job, limits.start, limits.end, limits.steps)
    if ranks.rank():
        return 0

    from runner.report.range_test import read_range, save

    reading = read_range(rates, losses)
    save(reading, folder)
    ending = "where the loss blew up" if len(rates) < limits.steps else "the end of the range"
    console.say(f"Tried {len(rates):,} rates from {rates[0]:.2g} to {rates[-1]:.2g}, {ending}.")
    console.say(f"Picture: {shown(folder / 'find_lr.png')}")
    if reading.suggestion is None:
        console.say("The loss never fell. Try a lower --start, more --steps or a larger batch.")
        return 1
    console.say(f"Suggested rate: optimizer.lr={reading.suggestion:.2g}\nTo sweep around it:")
    words = _sweep_around(reading.suggestion, job, request.overrides)
    console.say("  " + command(["-m", *loader.flags, *words]))
    return 0


def _sweep_around(rate: float, job: Job, overrides: list[str]) -> list[str]:
    settings = job.settings
    kept = without([w for w in overrides if not parse(w).is_hydra_override()], "lr_scale", "seed")
    if settings.scheduler.has_own_rates:
        kept = [word for word in kept if not within(key_of(word), ["scheduler"])]
    if "scheduler" not in map(key_of, kept) and settings.scheduler.kind:
        kept.append("scheduler=one_cycle,cosine,wsd")
    # The test raised every group's rate together, as only lr_scale does.
    key, middle = "optimizer.lr", rate
    if any(g.keys.lr or g.optimizer for g in settings.param_groups.values()) and settings.lr:
        key, middle = "lr_scale", rate / settings.lr
    grid = ",".join(f"{middle * factor:.2g}" for factor in (1 / 3, 1, 3))
    return [*without(kept, key), f"{key}={grid}", "seed=0,1,2"]

"""`python -m runner find-lr [key=value ...]`: loss against rate, and a rate to try."""

import argparse
import math

from hydra.types import RunMode

from runner import console, ranks
from runner.cli.arguments import read_request
from runner.config.compose import folder_at, make_job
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
    grid = ",".join(f"{reading.suggestion * factor:.2g}" for factor in (1 / 3, 1, 3))
    kept = [word for word in request.overrides if not parse(word).is_hydra_override()]
    kept = without(kept, "optimizer.lr", "lr_scale", "seed")
    if "scheduler" not in map(key_of, kept):
        kept.append("scheduler=one_cycle,cosine,wsd")
    console.say(f"Suggested rate: optimizer.lr={reading.suggestion:.2g}\nTo sweep around it:")
    console.say("  " + command(["-m", *loader.flags, *kept, f"optimizer.lr={grid}", "seed=0,1,2"]))
    return 0

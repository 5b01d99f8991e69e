"""`python -m runner compare DIR...`."""

import argparse
import os
from datetime import datetime
from pathlib import Path

from runner.config.overrides import parse
from runner.config.sections import CompareKeys
from runner.config.settings import read_section
from runner.errors import ConfigError
from runner.files import shown
from runner.report.collect import collect


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m runner compare",
        description="Compare runs and sweeps on disk. This runs no code from them.",
        epilog="The keys compare.mode=, compare.tune= and compare.by= may be given too.",
    )
    parser.add_argument("folders", nargs="+", metavar="DIR", help="a run, a sweep, or many")
    parser.add_argument("--out", metavar="DIR", help="by default a new folder in outputs/")
    parser.add_argument("--metric", help="such as val/acc; by default the sweep's own")
    arguments = parser.parse_intermixed_args(words)
    names = [w for w in arguments.folders if not (w.startswith("compare.") and "=" in w)]
    overrides = [parse(word) for word in arguments.folders if word not in names]
    for override in overrides:
        if override.is_sweep_override():
            raise ConfigError(f"{override.input_line} holds several values.", "Use [a,b].")
    given = {o.key_or_group.removeprefix("compare."): o.value() for o in overrides}
    if arguments.metric:
        given["metric"] = arguments.metric
    read_section(CompareKeys, {"compare": given}, "compare")

    found = collect([_absolute(name) for name in names])
    if not any(run.status == "completed" for run in found.runs):
        reasons = [f"  {shown(run.folder)} {run.status}: {run.reason}" for run in found.excluded]
        raise ConfigError(
            "\n".join(["There is no completed run to compare.", *reasons[:20]]),
            "Name the folders of runs or sweeps, such as outputs/RUN.",
        )
    stored = vars(found.runs[0].job.settings.compare).copy()
    if given.get("metric", stored["metric"]) != stored["metric"]:
        stored["mode"] = None
    keys = read_section(CompareKeys, {"compare": stored | given}, "compare")
    out = _absolute(arguments.out or f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}_comparison")
    if out.exists() and not out.is_dir():
        raise ConfigError(f"--out {arguments.out} is a file.", "Name a folder.")

    from runner.report.publish import publish

    publish(found, keys, out, ["compare", *words])
    return 0


def _absolute(name: str) -> Path:
    return Path(os.path.normpath(Path(name).expanduser().absolute()))

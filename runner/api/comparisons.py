"""`python -m runner compare DIR...`."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from runner.base.errors import ConfigError
from runner.base.files import absolute, shown
from runner.config.job import read_section
from runner.config.sections import CompareKeys
from runner.records.results import collect


def compare_folders(
    names: Sequence[str | Path], given: Mapping[str, Any], out: str | None, words: Sequence[str]
) -> Path:
    """`given` replace the runs' own `compare` keys. Returns the folder of the report."""
    read_section(CompareKeys, {"compare": given}, "compare")
    found = collect(list(map(absolute, names)))
    if not any(run.status == "completed" for run in found.runs):
        reasons = [f"  {shown(run.folder)} {run.status}: {run.reason}" for run in found.excluded]
        raise ConfigError(
            "\n".join(["There is no completed run to compare.", *reasons[:20]]),
            "Name the folders of runs or sweeps, such as outputs/RUN.",
        )
    stored = vars(found.runs[0].job.compare).copy()
    if given.get("metric", stored["metric"]) != stored["metric"]:
        stored["mode"] = None
    keys = read_section(CompareKeys, {"compare": {**stored, **given}}, "compare")
    folder = absolute(out or f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}_comparison")
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"--out {out} is a file.", "Name a folder.")

    from runner.report.publish import publish

    publish(found, keys, folder, ["compare", *words])
    return folder

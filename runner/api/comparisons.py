"""`python -m runner compare DIR...`."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from runner.analysis.findings import FORMAT, Findings
from runner.base import console
from runner.base.errors import ConfigError
from runner.base.files import absolute, read_record, shown
from runner.config.job import read_section
from runner.config.sections import CompareKeys
from runner.records.charter import read_charter
from runner.records.folder import STUDY
from runner.records.results import collect


def compare_folders(
    names: Sequence[str | Path], given: Mapping[str, Any], out: str | None, words: Sequence[str]
) -> Path:
    """`given` replace the runs' own `compare` keys. Returns the folder of the report."""
    read_section(CompareKeys, {"compare": given}, "compare")
    sources = list(dict.fromkeys(map(absolute, names)))
    folder = absolute(out or f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}_comparison")
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"--out {out} is a file.", "Name a folder.")
    if len(sources) == 1 and (sources[0] / STUDY).is_file():
        _repeat_study(sources[0], given, folder)
        return folder
    found = collect(sources)
    if any(words[:1] == ["study"] for words in found.commands):
        console.warn(
            "Among other runs, a study's are ranked as a grid. Alone, it gives its verdict."
        )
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

    from runner.report.publish import publish

    publish(found, keys, folder, ["compare", *words])
    return folder


def _repeat_study(source: Path, given: Mapping[str, Any], out: Path) -> None:
    from runner.report.study_publish import publish_study

    try:
        findings = Findings.of(read_record(source / STUDY, FORMAT))
    except (TypeError, KeyError):
        raise ConfigError(f"{source / STUDY} is not a study's result.") from None
    for key, value in given.items():
        if value != {"metric": findings.metric, "mode": findings.mode}.get(key):
            raise ConfigError(
                f"{shown(source)} is a study, whose runs were chosen for {findings.metric}.",
                f'For compare.{key}={value}, make a new one with "study.reuse=[{shown(source)}]".',
            )
    publish_study(findings, out, read_charter(source), True, source=source)

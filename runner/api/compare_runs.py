"""`python -m runner compare PATH...`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from runner.analysis.findings import FORMAT, Findings
from runner.base import console
from runner.base.errors import ConfigError
from runner.base.files import absolute, display_path, read_record
from runner.config.job import read_section
from runner.config.sections import CompareKeys, TuningMetric
from runner.importers.column_names import matching_names
from runner.importers.external_runs import add_external_runs
from runner.importers.guess_columns import ImportOptions
from runner.schema.keys import read_value
from runner.store.results import collect, ours
from runner.store.run_folder import STUDY
from runner.study.store import read_charter


def compare_folders(
    names: Sequence[str | Path],
    given: Mapping[str, Any],
    out: str | None,
    words: Sequence[str],
    hints: ImportOptions,
) -> Path:
    """`given` replace the runs' own `compare` keys. Returns the folder of the report."""
    given = dict(given)
    metric = given.pop("metric", hints.metric)
    asked = read_section(CompareKeys, {"compare": given}, "compare")
    sources = list(dict.fromkeys(map(absolute, names)))
    folder = absolute(out or f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}_comparison")
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"--out {out} is a file.", "Name a folder.")
    if len(sources) == 1 and (sources[0] / STUDY).is_file():
        _repeat_study(sources[0], given | ({"metric": metric} if metric else {}), folder)
        return folder
    found = collect(sources)
    own = ours(found.runs)
    stored = own[0].job.compare if own else CompareKeys()
    # Beside ours, others' runs are judged as ours are.
    metric = metric and str(metric)
    hints = replace(hints, metric=metric or (stored.metric if own else None), by=asked.by)
    theirs = add_external_runs(found, replace(hints, tune=asked.tune if "tune" in given else ()))
    if any(words[:1] == ["study"] for words in found.commands):
        console.warn(
            "Among other runs, a study's are ranked as a grid. Alone, it gives its verdict."
        )
    if not any(run.status == "completed" for run in found.runs):
        reasons = [
            f"  {display_path(run.folder)} {run.status}: {run.reason}" for run in found.excluded
        ]
        raise ConfigError(
            "\n".join(["There is no completed run to compare.", *reasons[:20]]),
            "Name the folders of runs, sweeps or other trainers' logs, or a table of runs.",
        )
    if own and not theirs:
        read_value(TuningMetric, metric or stored.metric, "compare.metric")
    metric = theirs or metric or stored.metric
    changed = {key: getattr(asked, key) for key in given}
    keys = replace(stored, metric=metric, mode=stored.mode if metric == stored.metric else None)
    keys = replace(keys, **changed)
    if theirs and "tune" in given:
        spelt = {key for run in found.runs for key in run.experiment.resolved}
        also = (name for key in asked.tune for name in matching_names(key, spelt))
        keys = replace(keys, tune=tuple({*CompareKeys.tune, *also}))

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
                f"{display_path(source)} is a study, whose runs were chosen for {findings.metric}.",
                f"For compare.{key}={value}, make a new one with "
                f'"study.reuse=[{display_path(source)}]".',
            )
    publish_study(findings, out, read_charter(source), True, source=source)

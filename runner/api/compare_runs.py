"""`python -m runner compare PATH...`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import reduce
from pathlib import Path
from typing import Any

from runner.analysis.ranking import compare
from runner.analysis.verdict import Verdict
from runner.base.errors import ConfigError
from runner.base.files import absolute, display_path
from runner.config.job import read_section
from runner.config.sections import CompareKeys, TuningMetric
from runner.importers.column_names import matching_names
from runner.importers.external_runs import add_external_runs
from runner.importers.guess_columns import ImportOptions
from runner.report.write_report import publish
from runner.schema.keys import read_value
from runner.store.overwrite_guard import require_safe_to_write
from runner.store.results import Found, collect, ours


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
    targets = {}
    if (forecast := given.pop("forecast", None)) is not None:
        from runner.study.forecast_of_runs import read_targets

        targets = read_targets(forecast)
    sources = list(dict.fromkeys(map(absolute, names)))
    folder = absolute(out or f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}_comparison")
    require_safe_to_write(folder, "compare")
    found = collect(sources)
    wanted = given | {key: v for key, v in (("metric", metric), ("forecast", targets)) if v}
    studies = [_study_verdict(study, wanted) for study in dict.fromkeys(found.studies)]
    grid = _grid_verdict(found, given, metric, replace(hints, forecast=targets))
    verdict = reduce(Verdict.beside, [grid, *studies] if grid else studies)
    publish(replace(verdict, commands=[*verdict.commands, ["compare", *words]]), folder)
    return folder


def _grid_verdict(
    found: Found, given: Mapping[str, Any], metric: Any, hints: ImportOptions
) -> Verdict | None:
    """Of all runs but the studies'. None if there are only studies."""
    asked = read_section(CompareKeys, {"compare": given}, "compare")
    own = ours(found.runs)
    stored = own[0].job.compare if own else CompareKeys()
    # Beside ours, others' runs are judged as ours are.
    metric = metric and str(metric)
    wanted, tune = metric or (stored.metric if own else None), asked.tune if "tune" in given else ()
    theirs = add_external_runs(found, replace(hints, metric=wanted, by=asked.by, tune=tune))
    if found.studies and not (found.runs or found.excluded):
        return None
    if not (found.studies or any(run.status == "completed" for run in found.runs)):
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
    if hints.forecast:
        from runner.study.forecast_of_runs import forecast_of_runs

        return forecast_of_runs(found, keys, hints.forecast)
    return compare(found, keys)


def _study_verdict(folder: Path, given: Mapping[str, Any]) -> Verdict:
    """Its own: a study's runs are no grid, since it chose each by the results so far."""
    from runner.study.verdict import read_verdict

    verdict, name = read_verdict(folder), display_path(folder)
    for key, value in given.items():
        if key not in ("metric", "mode"):
            raise ConfigError(
                f"{name} is a study, whose verdict compare.{key} cannot change.",
                "Leave out that key, or the study.",
            )
        if value != getattr(verdict.keys, key):
            raise ConfigError(
                f"{name} is a study, whose runs were chosen for {verdict.keys.metric}.",
                f'For compare.{key}={value}, make a new one with "study.reuse=[{name}]".',
            )
    return verdict

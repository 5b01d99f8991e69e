"""Adding other trainers' runs to a comparison, each run once."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path

from runner.base.errors import ConfigError, show
from runner.base.files import display_path
from runner.base.secrets import hide
from runner.importers.convert_runs import RunConverter
from runner.importers.find_logs import find_logs, is_log
from runner.importers.guess_columns import ImportOptions, guess_columns
from runner.importers.imported_runs import RunTable
from runner.importers.path_pattern import add_pattern_keys
from runner.importers.table_file import read_table_file
from runner.store.results import Excluded, FinishedRun, Found
from runner.tabular.parse_numbers import NumberFormat


def add_external_runs(found: Found, options: ImportOptions) -> str | None:
    """Add the logs and tables in `found.sources`. Returns their metric's name, if there are any."""
    metrics, unpaired_seeds, spellings = set(), count(-1, -1), dict[str, str]()
    runs: dict[str, FinishedRun] = {}
    for table in _read_sources(found, options):
        for log in table.runs:
            log.config = hide(log.config)
        if options.pattern:
            add_pattern_keys(table, options.pattern)
        converter = RunConverter(table, guess_columns(table, options), spellings, unpaired_seeds)
        metrics.add(converter.metric)
        for run in converter.runs():
            if isinstance(run, Excluded):
                found.excluded.append(run)
            elif run.status == "failed":
                found.failed.append(run)
                found.excluded.append(_excluded(run, "failed", "its log says so"))
            elif (twin := runs.setdefault(run.experiment.identity, run)) is not run:
                runs[run.experiment.identity], duplicate = _merge(twin, run, converter.metric)
                found.excluded.append(duplicate)
    if len(metrics) > 1:
        raise ConfigError(
            f"These runs are scored on different things: {', '.join(sorted(metrics))}.",
            "Give --metric one that all have, on one scale.",
        )
    metric = next(iter(metrics), "")
    scored = [run for run in runs.values() if run.value(metric) is not None]
    if runs and not scored:
        raise ConfigError(f"No run has a finite {metric}.", "Give --metric another.")
    # A metric that only some runs have is dropped: people often test only their winner.
    names = {name for run in runs.values() for name in run.metrics}
    shared = [name for name in names if all(run.value(name) is not None for run in scored)]
    for run in runs.values():
        found.runs.append(replace(run, metrics={name: run.value(name) for name in shared}))
        if run.status == "diverged":
            found.excluded.append(_excluded(run, "diverged", f"its {metric} is not finite"))
    return metric or None


def _read_sources(found: Found, options: ImportOptions) -> Iterator[RunTable]:
    files = [path for path in found.sources if path.is_file() and not is_log(path)]
    others = [path for path in found.sources if path.exists() and path not in files]
    logs, damaged = find_logs(path if path.is_dir() else path.parent for path in others)

    # The search for our own runs has listed these places as skipped.
    read = {*files, *damaged, *(log.path for log in logs)}
    above = {parent for path in read for parent in path.parents}

    def was_read(path: Path) -> bool:
        return path in above or not read.isdisjoint([path, *path.parents])

    found.excluded = [r for r in found.excluded if r.status != "skipped" or not was_read(r.folder)]
    found.excluded += [Excluded(folder, "skipped", why) for folder, why in damaged.items()]
    for path in files:
        yield read_table_file(path, options)
    for trainer in dict.fromkeys(log.trainer for log in logs):
        own = [log for log in logs if log.trainer == trainer]
        cells = (cell for log in own for cell in log.metrics.values())
        yield RunTable(f"the {trainer} logs", own, NumberFormat.detect(cells, options.decimal))


def _merge(a: FinishedRun, b: FinishedRun, metric: str) -> tuple[FinishedRun, Excluded]:
    """Two records of one run: a second log, a separate test, or a try that gave no score."""
    scored = [run for run in (a, b) if run.value(metric) is not None or run.status == "diverged"]
    values = [run.value(metric) or 0.0 for run in scored]
    if scored[1:] and (a.status != b.status or not math.isclose(*values, rel_tol=1e-5)):
        raise ConfigError(
            f"{display_path(a.folder)} and {display_path(b.folder)} have one entry, rate and seed, "
            f"but {metric} {show(a.value(metric))} and {show(b.value(metric))}.",
            "If something else sets them apart, add it to --entry. If they are repeats, add "
            "--seed none. If one is out of date, or not a run's last row, leave it out.",
        )
    kept, spare = (b, a) if scored == [b] else (a, b)
    scores = dict(spare.metrics) | {name: v for name, v in kept.metrics.items() if v is not None}
    why = f"the same entry, rate and seed as {display_path(kept.folder)}"
    return replace(kept, metrics=scores), _excluded(spare, "duplicate", why)


def _excluded(run: FinishedRun, status: str, reason: str) -> Excluded:
    return Excluded(run.folder, status, reason, run.option("scheduler"))

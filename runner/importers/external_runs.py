"""Other trainers' runs, in the form that is ranked."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from runner.base.errors import ConfigError, show
from runner.base.files import display_path
from runner.base.metrics import is_share
from runner.config.experiment import Experiment
from runner.importers import column_names
from runner.importers.column_names import called, plain_metric, spelt_like
from runner.importers.columns import Columns, Hints, Ledger, choose
from runner.importers.sources import gather
from runner.store.results import Excluded, FinishedRun, Found
from runner.tabular.parse_numbers import NumberFormat, is_missing, looks_numeric

MOST_ENTRIES = 200
# A run that got less far than this share of the longest has stopped short.
_WHOLE = 0.99


def add_external_runs(found: Found, hints: Hints) -> str | None:
    """Add what `found.sources` hold of others' runs. Returns the name of their metric, if any."""
    metrics, unpaired, labels = set(), count(-1, -1), dict[str, str]()
    first: dict[str, FinishedRun] = {}
    for ledger in gather(found, hints):
        reader = _Reader(ledger, choose(ledger, hints), labels, unpaired)
        metrics.add(reader.metric)
        for run in reader.runs():
            if isinstance(run, Excluded):
                found.excluded.append(run)
            elif run.status == "failed":
                found.failed.append(run)
                found.excluded.append(
                    Excluded(run.folder, "failed", "its log says so", run.option("scheduler"))
                )
            elif (twin := first.setdefault(run.experiment.identity, run)) is not run:
                first[run.experiment.identity], spare = _as_one(twin, run, reader.metric)
                found.excluded.append(spare)
    if len(metrics) > 1:
        raise ConfigError(
            f"These runs are scored on different things: {', '.join(sorted(metrics))}.",
            "Give --metric one that all have, on one scale.",
        )
    metric = next(iter(metrics), "")
    for run in first.values():
        if run.status == "diverged":
            why = f"its {metric} is not finite"
            found.excluded.append(Excluded(run.folder, "diverged", why, run.option("scheduler")))
    found.runs += _on_one_split(list(first.values()), metric)
    return metric or None


def _as_one(a: FinishedRun, b: FinishedRun, metric: str) -> tuple[FinishedRun, Excluded]:
    """Two records of one run: a second log, a separate test, or a try that gave no score."""
    scored = [run for run in (a, b) if run.value(metric) is not None or run.status == "diverged"]
    values = [run.value(metric) or 0.0 for run in scored]
    if scored[1:] and (a.status != b.status or not math.isclose(*values, rel_tol=1e-5)):
        raise ConfigError(
            f"{display_path(a.folder)} and {display_path(b.folder)} have one entry, "
            "rate and seed, but "
            f"{metric} {show(a.value(metric))} and {show(b.value(metric))}.",
            "If something else sets them apart, add it to --entry. If they are repeats, add "
            "--seed none. If one is out of date, or not a run's last row, leave it out.",
        )
    kept, spare = (b, a) if scored == [b] else (a, b)
    why = f"the same entry, rate and seed as {display_path(kept.folder)}"
    scores = dict(spare.metrics) | {name: v for name, v in kept.metrics.items() if v is not None}
    return replace(kept, metrics=scores), Excluded(
        spare.folder, "duplicate", why, spare.option("scheduler")
    )


def _on_one_split(runs: list[FinishedRun], metric: str) -> list[FinishedRun]:
    """Without the scores that only some have: people often test only their winner."""
    scored = [run for run in runs if run.value(metric) is not None]
    whole = {
        name
        for name in {name for run in runs for name in run.metrics}
        if all(run.value(name) is not None for run in scored)
    }
    if runs and not scored:
        raise ConfigError(f"No run has a finite {metric}.", "Give --metric another.")
    return [replace(run, metrics={name: run.value(name) for name in whole}) for run in runs]


class _Reader:
    def __init__(
        self, ledger: Ledger, columns: Columns, labels: dict[str, str], unpaired: Iterator[int]
    ) -> None:
        """`labels` has the first spelling of each, and `unpaired` numbers runs with no seed."""
        self._ledger, self._columns, self._unpaired = ledger, columns, unpaired
        self._named_seeds: dict[str, int] = defaultdict(unpaired.__next__)
        self._labels = [labels.setdefault(text.casefold(), text) for text in self._entries()]
        if len(labels) > MOST_ENTRIES:
            raise ConfigError(
                f"{','.join(columns.entry)} makes {len(labels):,} entries, and the limit is "
                f"{MOST_ENTRIES}.",
                "Give --entry a column that the runs of one entry share.",
            )
        self.metric = plain_metric(columns.metric)
        # Its twin on the test split, and what the report shows beside it.
        wanted = [f"{split}/{name}" for split in ("val", "test") for name in ("loss", "acc")]
        wanted.append(self.metric.replace("val/", "test/", 1))
        found = {name: called(name, ledger.result_names) for name in wanted}
        own = {name: spelt[0] for name, spelt in found.items() if len(spelt) == 1}
        self._scores = {}
        for name, spelt in (own | {self.metric: columns.metric}).items():
            values = self._numbers(spelt)
            if name == self.metric:
                self._require_one_scale(spelt, values)
            if name.rpartition("/")[2] == "acc" and any(1 < (v or 0) < math.inf for v in values):
                # Ours runs from 0 to 1, and is shown as a percentage.
                self.metric = f"{name}uracy" if name == self.metric else self.metric
                name = f"{name}uracy"
            self._scores[name] = values

    def _entries(self) -> list[str]:
        ledger, words = self._ledger, []
        for name in self._columns.entry:
            spelt: dict[str, Counter[str]] = defaultdict(Counter)
            for text, keys in zip(ledger.column(name), ledger.keys, strict=True):
                spelt[text][" ".join(show(keys.get(name)).split())] += 1
            label = {"": ""}
            for text, times in spelt.items():
                word = text if looks_numeric(text) else times.most_common(1)[0][0]
                bare = text not in ("true", "false") and not looks_numeric(text)
                label.setdefault(text, word if bare else f"{name}={word}")
            words.append([label[text] for text in ledger.column(name)])
        joined = [" ".join(filter(None, row)) for row in zip(*words, strict=True)]
        alone = ledger.places[0].name if len(ledger.places) == 1 else "all runs"
        return joined or [alone] * len(ledger.keys)

    def _numbers(self, name: str) -> list[float | None]:
        return [self._ledger.notation.parse(row.get(name)) for row in self._ledger.results]

    def _require_one_scale(self, name: str, values: list[float | None]) -> None:
        ledger, highest = self._ledger, defaultdict[str, float](float)
        cells = [row.get(name) for row in ledger.results]
        marked = any(str(cell).strip().endswith("%") for cell in cells)
        for row, (cell, value) in enumerate(zip(cells, values, strict=True)):
            has = f"{ledger.places[row].name} has {name} {show(cell)}"
            if value is None and not is_missing(cell) and not self._unreadable(row):
                raise ConfigError(f"{has}, which is no number.", "Write one, NaN, or nothing.")
            if value is not None and math.isfinite(value):
                if marked and value > 1 and not str(cell).strip().endswith("%"):
                    raise ConfigError(f"{has}, where others have a % sign.", "Write all alike.")
                highest[self._labels[row]] = max(highest[self._labels[row]], value)
        low = [label for label, value in highest.items() if 0.2 < value <= 1]
        if is_share(self.metric) and low and max(highest.values()) > 2:
            raise ConfigError(
                f"The {name} of {low[0]} is at most 1, and that of others seems a percentage.",
                "Write all as fractions, or all with a % sign.",
            )

    def runs(self) -> Iterator[FinishedRun | Excluded]:
        ledger, columns = self._ledger, self._columns
        sizes = [*columns.setting, *spelt_like(column_names.BATCH, ledger.key_names)]
        # Runs with other budgets or batches take other numbers of steps.
        alike = list(zip(*map(ledger.column, sizes), strict=True)) or [()] * len(ledger.keys)
        longest: dict[tuple[str, ...], float] = defaultdict(float)
        for group, steps in zip(alike, ledger.steps, strict=True):
            longest[group] = max(longest[group], steps.get(columns.metric, 0))
        for row, place in enumerate(ledger.places):
            run = self._run(row)
            step, most = ledger.steps[row].get(columns.metric, math.inf), longest[alike[row]]
            if why := self._unreadable(row):
                yield Excluded(place, "skipped", why)
            elif run.status != "completed":
                yield run
            elif ledger.endings[row] or step < _WHOLE * most:
                why = ledger.endings[row] or f"stopped short, at {step:,g} of the others' {most:,g}"
                yield Excluded(place, "unfinished", why, run.option("scheduler"))
            else:
                yield run

    def _unreadable(self, row: int) -> str | None:
        ledger, columns = self._ledger, self._columns
        if ledger.preferred and not ledger.keys[row].keys() >= set(ledger.preferred):
            return "does not fit --pattern"
        if columns.seed and re.fullmatch(column_names.SUMMARY, ledger.column(columns.seed)[row]):
            return "sums up other rows"
        if not self._labels[row]:
            return f"has no {columns.entry[0]}"
        if columns.lr and ((rate := self._rate(row)) is None or not 0 <= rate < math.inf):
            return f"has no number for {columns.lr}"
        return None

    def _rate(self, row: int) -> float | None:
        """From the text, which is the same for a rate that was stored in single precision."""
        text = self._ledger.column(self._columns.lr)[row] if self._columns.lr else ""
        return NumberFormat().parse(text)

    def _run(self, row: int) -> FinishedRun:
        ledger, columns, label = self._ledger, self._columns, self._labels[row]
        scores = {name: values[row] for name, values in self._scores.items()}
        score, ending = scores[self.metric], ledger.endings[row]
        if score is not None and not math.isfinite(score):
            ending = "diverged"
        finite = {k: v if v is None or math.isfinite(v) else None for k, v in scores.items()}
        text = ledger.column(columns.seed)[row] if columns.seed else ""
        seed = (
            int(text)
            if text.isdecimal()
            else self._named_seeds[text]
            if text
            else next(self._unpaired)
        )
        apart = {name: ledger.column(name)[row] for name in columns.setting}
        keys = {name: ledger.column(name)[row] for name in columns.tuned} | apart
        rate = self._rate(row)
        keys |= {"scheduler._target_": label, "optimizer.lr": show(rate), "seed": str(seed)}
        status = ending if ending in ("diverged", "failed") else "completed"
        place, experiment = ledger.places[row], Experiment(keys, keys)
        return FinishedRun(
            place, status, seed, finite, rate, experiment, {"scheduler": label}, apart
        )

"""Turning imported runs into the `FinishedRun`s that are ranked, and excluding unfinished ones."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from runner.base.errors import ConfigError, show
from runner.base.metrics import is_accuracy, is_share
from runner.config.same_experiment import Experiment
from runner.importers import column_names
from runner.importers.column_names import matching_names, names_ending_in, standard_name
from runner.importers.guess_columns import Columns
from runner.importers.imported_runs import RunTable
from runner.importers.run_log import FULL_LENGTH
from runner.store.results import Excluded, FinishedRun
from runner.tabular.parse_numbers import NumberFormat, is_missing, looks_numeric

MAX_ENTRIES = 200


class RunConverter:
    def __init__(
        self,
        table: RunTable,
        columns: Columns,
        spellings: dict[str, str],
        unpaired_seeds: Iterator[int],
    ) -> None:
        """All tables share the first spelling of each entry, and the numbers for missing seeds."""
        self._table, self._columns, self._unpaired_seeds = table, columns, unpaired_seeds
        self._named_seeds: dict[str, int] = defaultdict(unpaired_seeds.__next__)
        self._labels = [spellings.setdefault(t.casefold(), t) for t in self._entry_labels()]
        if len(spellings) > MAX_ENTRIES:
            raise ConfigError(
                f"{','.join(columns.entry)} makes {len(spellings):,} entries, and the limit is "
                f"{MAX_ENTRIES}.",
                "Give --entry a column that the runs of one entry share.",
            )
        self.metric, self._scores = standard_name(columns.metric), {}
        for name, column in self._score_columns().items():
            values = [table.numbers.parse(run.metrics.get(column)) for run in table.runs]
            if name == self.metric:
                self._require_one_scale(column, values)
            if is_accuracy(name) and any(1 < (value or 0) < math.inf for value in values):
                # A metric named `acc` is shown as a percentage, and this one is one already.
                self.metric = f"{name}uracy" if name == self.metric else self.metric
                name = f"{name}uracy"
            self._scores[name] = values

    def runs(self) -> Iterator[FinishedRun | Excluded]:
        table, metric = self._table, self._columns.metric
        # Runs with other budgets or batch sizes take other numbers of steps.
        batch = names_ending_in(column_names.BATCH, table.key_names())
        groups = table.groups([*self._columns.setting, *batch])
        longest: dict[tuple[str, ...], float] = defaultdict(float)
        furthest = longest.copy()
        reached = [max(log.steps.values(), default=0) for log in table.runs]
        for group, log, end in zip(groups, table.runs, reached, strict=True):
            furthest[group] = max(furthest[group], end)
            longest[group] = max(longest[group], log.steps.get(metric, 0))
        for row, log in enumerate(table.runs):
            run, why = self._run(row), log.ending
            step, most = log.steps.get(metric, math.inf), longest[groups[row]]
            if self._awaits_its_first_score(row):
                step, most = reached[row], furthest[groups[row]]
            if not why and step < FULL_LENGTH * most:
                why = f"stopped short, at {step:,g} of the others' {most:,g}"
            if skipped := self._why_skipped(row):
                yield Excluded(log.path, "skipped", skipped)
            elif why and run.status == "completed":
                yield Excluded(log.path, "unfinished", why, self._labels[row])
            else:
                yield run

    def _awaits_its_first_score(self, row: int) -> bool:
        """A log with a NaN in it is of a run that will never have one."""
        if self._table.is_file or any(values[row] is not None for values in self._scores.values()):
            return False
        logged = map(self._table.numbers.parse, self._table.runs[row].metrics.values())
        return all(math.isfinite(value or 0) for value in logged)

    def _score_columns(self) -> dict[str, str]:
        """The report also shows the metric on the test split, and loss and accuracy."""
        names, on_test = self._table.metric_names(), self.metric.replace("val/", "test/", 1)
        wanted = ["val/loss", "val/acc", "test/loss", "test/acc", on_test]
        found = {name: own[0] for name in wanted if len(own := matching_names(name, names)) == 1}
        return found | {self.metric: self._columns.metric}

    def _entry_labels(self) -> list[str]:
        """`cosine warmup=100`: a word stands alone, in its commonest spelling."""
        table, words = self._table, []
        for name in self._columns.entry:
            spellings: dict[str, Counter[str]] = defaultdict(Counter)
            for text, run in zip(table.column(name), table.runs, strict=True):
                spellings[text][" ".join(show(run.config.get(name)).split())] += 1
            label = {"": ""}
            for text, counts in spellings.items():
                word = text if looks_numeric(text) else counts.most_common(1)[0][0]
                needs_key = text in ("true", "false") or looks_numeric(text)
                label.setdefault(text, f"{name}={word}" if needs_key else word)
            words.append([label[text] for text in table.column(name)])
        labels = [" ".join(filter(None, row)) for row in zip(*words, strict=True)]
        only = table.runs[0].path.name if len(table.runs) == 1 else "all runs"
        return labels or [only] * len(table.runs)

    def _require_one_scale(self, column: str, values: list[float | None]) -> None:
        cells = [run.metrics.get(column) for run in self._table.runs]
        highest: dict[str, float] = defaultdict(float)
        has_percent = [str(cell).strip().endswith("%") for cell in cells]
        any_percent = any(has_percent)
        for row, (cell, value) in enumerate(zip(cells, values, strict=True)):
            has = f"{self._table.runs[row].path.name} has {column} {show(cell)}"
            if value is None and not is_missing(cell) and not self._why_skipped(row):
                raise ConfigError(f"{has}, which is no number.", "Write one, NaN, or nothing.")
            if value is not None and math.isfinite(value):
                if any_percent and value > 1 and not has_percent[row]:
                    raise ConfigError(f"{has}, where others have a % sign.", "Write all alike.")
                highest[self._labels[row]] = max(highest[self._labels[row]], value)
        low = [label for label, value in highest.items() if 0.2 < value <= 1]
        if is_share(self.metric) and low and max(highest.values()) > 2:
            raise ConfigError(
                f"The {column} of {low[0]} is at most 1, and that of others seems a percentage.",
                "Write all as fractions, or all with a % sign.",
            )

    def _why_skipped(self, row: int) -> str | None:
        table, columns = self._table, self._columns
        if not table.runs[row].config.keys() >= set(table.pattern_keys):
            return "does not fit --pattern"
        if re.fullmatch(column_names.SUMMARY, self._text(columns.seed, row)):
            return "sums up other rows"
        if not self._labels[row]:
            return f"has no {columns.entry[0]}"
        rate = NumberFormat().parse(self._text(columns.lr, row))
        if columns.lr and (rate is None or not 0 <= rate < math.inf):
            return f"has no number for {columns.lr}"
        return None

    def _text(self, key: str | None, row: int) -> str:
        return self._table.column(key)[row] if key else ""

    def _run(self, row: int) -> FinishedRun:
        log, columns, label = self._table.runs[row], self._columns, self._labels[row]
        scores = {name: values[row] for name, values in self._scores.items()}
        status = log.ending if log.ending in ("diverged", "failed") else "completed"
        if not math.isfinite(scores[self.metric] or 0):
            status = "diverged"
        finite = {name: v if math.isfinite(v or 0) else None for name, v in scores.items()}
        if (text := self._text(columns.seed, row)).isdecimal():
            seed = int(text)
        else:
            seed = self._named_seeds[text] if text else next(self._unpaired_seeds)
        rate = NumberFormat().parse(self._text(columns.lr, row))
        setting = {name: self._text(name, row) for name in columns.setting}
        keys = {name: self._text(name, row) for name in columns.tuned} | setting
        keys |= {"scheduler._target_": label, "optimizer.lr": show(rate), "seed": str(seed)}
        experiment, options = Experiment(keys, keys), {"scheduler": label}
        run = FinishedRun(log.path, status, seed, finite, rate, experiment, options, setting)
        return replace(run, scored_at=log.scored_at(columns.metric))

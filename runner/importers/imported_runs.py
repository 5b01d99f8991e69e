"""Runs whose keys and metrics are named alike: one table's rows, or one trainer's logs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from runner.base.errors import show
from runner.importers.run_log import RunLog
from runner.tabular.parse_numbers import NumberFormat, is_missing
from runner.tabular.read_table import normalized


@dataclass
class RunTable:
    name: str
    runs: list[RunLog]
    numbers: NumberFormat
    # In a table file, any column may be a key or a metric. Logs keep the two apart.
    is_file: bool = False
    # The keys that --pattern gave.
    pattern_keys: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.column = cache(self._column)
        self._normalized = cache(self._normalize)

    def key_names(self) -> list[str]:
        return _filled_names(run.config for run in self.runs)

    def metric_names(self) -> list[str]:
        return _filled_names(run.metrics for run in self.runs)

    def varies(self, name: str) -> bool:
        return len(set(self.column(name)) - {""}) > 1

    def groups(self, names: Sequence[str]) -> list[tuple[str, ...]]:
        """Each run's values of these keys."""
        return list(zip(*map(self.column, names), strict=True)) or [()] * len(self.runs)

    def _column(self, name: str) -> list[str]:
        """Each run's value of a key, as texts that are equal if they mean the same: 1e-3, 0.001."""
        cells = (run.config.get(name) for run in self.runs)
        return ["" if cell is None else self._normalized(normalized(show(cell))) for cell in cells]

    def _normalize(self, cell: str) -> str:
        number = self.numbers.parse(cell)
        if number is None or (cell.isdigit() and len(cell) > 7):
            return " ".join(cell.split()).casefold().removesuffix(".")
        # Seven digits, since a log may hold the number in single precision.
        return f"{number:.7g}" if number % 1 else f"{number:.15g}"


def _filled_names(rows: Iterable[dict[str, Any]]) -> list[str]:
    found: dict[str, None] = {}
    for row in rows:
        found.update((n, None) for n in row if n not in found and not is_missing(row[n]))
    return list(found)

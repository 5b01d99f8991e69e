"""A log that is a CSV file with a row for each step or epoch."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from runner.base.read_text import read_text
from runner.importers.column_names import ENTRY, SEED, names_ending_in
from runner.importers.run_log import RunLog
from runner.tabular.parse_numbers import NumberFormat
from runner.tabular.read_table import warn_half_written


class CsvLog(NamedTuple):
    trainer: str
    file: str
    # The first of these that the file has gives each row's step.
    step_columns: tuple[str, ...]
    config_file: str

    def is_log(self, path: Path) -> bool:
        if path.name != self.file or not path.is_file():
            return False
        if path.with_name(self.config_file).is_file():
            return True
        # A table with a row for each run may have the same file name.
        header = next(_rows(read_text(path)), [])
        names_runs = names_ending_in(f"{SEED}|{ENTRY}", header)
        return self._step_column(header) is not None and not names_runs

    def read(self, folder: Path) -> RunLog | None:
        if not self.is_log(path := folder / self.file):
            return None
        rows = list(_rows(text := read_text(path)))
        if rows[1:] and not text.endswith("\n") and len(rows[-1]) < len(rows[-2]):
            warn_half_written(path)
            rows.pop()
        # Beside decimal commas, step 1.500 is fifteen hundred.
        found = NumberFormat.detect((cell for row in rows[:200] for cell in row), None)
        numbers = found if found.marks else NumberFormat()
        log, names, step_column = RunLog(folder, self.trainer), [], 0
        for number, row in enumerate(rows, start=1):
            # A resumed run writes its header again, perhaps with other columns.
            if (column := self._step_column(row)) is not None:
                names, step_column = row, column
            elif names and len(row) > len(names):
                cells = f"{len(row)} cells under {len(names)} names"
                raise ValueError(f"in {self.file}, line {number:,} has {cells}")
            elif names and row[step_column:] and row[step_column]:
                if (step := numbers.parse(row[step_column])) is None:
                    raise ValueError(f"in {self.file}, line {number:,} has no number for its step")
                log.add_metrics(dict(zip(names, row, strict=False)), step)
        return log

    def _step_column(self, row: list[str]) -> int | None:
        """None unless the row is a header."""
        cells = [cell.casefold() for cell in row]
        return next((cells.index(name) for name in self.step_columns if name in cells), None)


def _rows(text: str) -> Iterator[list[str]]:
    separator = max(",;\t|", key=text[:2000].count)
    for row in csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True):
        yield [cell.strip() for cell in row]

"""Reading a CSV, Excel, Parquet or JSON lines file into a DataFrame, as people really save it."""

import csv
import io
import json
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unicodedata import normalize

from runner.base import console
from runner.base.errors import ConfigError, first_line
from runner.base.extras import optional_module
from runner.base.files import display_path
from runner.base.read_text import read_text
from runner.config.same_experiment import flatten
from runner.tabular.parse_numbers import is_missing, looks_numeric

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_COLUMNS, MAX_BYTES = 2_000, 100 * 2**20
_MAX_TITLE_ROWS = 50
# Reading merged cells is slow, so a workbook larger than this is read without them.
_MAX_BYTES_WITH_MERGES = 2**20
_UNSUPPORTED = (".xls", ".ods", ".numbers", ".pkl", ".pt", ".bin", ".zip")
_SUMMARY_LABEL = r"(grand )?total:?|sum:?|mean:?|average:?"


def read_table(
    path: Path,
    max_rows: int = 100_000,
    if_too_large: str = (
        "Keep a row for each run, with its final values, and the columns that matter."
    ),
    known_column: str | None = None,
    min_cells: int = 2,
) -> "DataFrame":
    """Cells as the file holds them, and None where it has none. The index is the line, from 1.

    `if_too_large` is the fix that the error offers. `known_column`, in lower case, is a name that
    the header is known to have. A line with under `min_cells` filled cells is taken for a remark.
    """
    try:
        table = _Reader(path, max_rows, if_too_large, known_column, min_cells).read()
    except ConfigError:
        raise
    except Exception as error:
        # Each library has its own errors for a damaged file.
        raise ConfigError(
            f"{display_path(path)} is not a readable table: {first_line(error)}",
            "Save it again as CSV, TSV, .xlsx, Parquet or JSON lines.",
        ) from None
    if not table.empty and _ends_with_summary(table):
        row = f"Row {table.index[-1]:,} of {display_path(path)}"
        console.warn(f"{row} sums up the others, and is left out.")
        table = table.iloc[:-1]
    if table.empty:
        raise ConfigError(
            f"{display_path(path)} holds no table.", "Give it a header, and rows below that."
        )
    return table


def warn_half_written(path: Path) -> None:
    console.warn(f"The end of {display_path(path)} is half written, and is left out.")


def _ends_with_summary(table: "DataFrame") -> bool:
    """Whether the last row has a label such as `Total`, which no other row has."""
    last = table.iloc[-1]
    labels = last[last.map(str).str.fullmatch(_SUMMARY_LABEL, case=False)]
    return any((table[name] == label).sum() == 1 for name, label in labels.items())


@dataclass(frozen=True)
class _Reader:
    path: Path
    max_rows: int
    if_too_large: str
    known_column: str | None
    min_cells: int

    def read(self) -> "DataFrame":
        self._check_limits(size=self.path.stat().st_size)
        match self.path.suffix.lower():
            case ".xlsx" | ".xlsm":
                return self._excel()
            case ".parquet" | ".pq":
                return self._from_records(self._parquet())
            case ".jsonl" | ".ndjson" | ".json":
                return self._from_records(self._json_lines())
            case suffix if suffix in _UNSUPPORTED:
                raise ValueError(f"{suffix} files are not read.")
        return self._csv()

    def _check_limits(self, size: int = 0, rows: int = 0, columns: int = 0) -> None:
        if size > MAX_BYTES or rows > self.max_rows or columns > MAX_COLUMNS:
            raise ConfigError(
                f"{display_path(self.path)} is past a table's limits: {self.max_rows:,} rows, "
                f"{MAX_COLUMNS:,} columns and {MAX_BYTES // 2**20} MB, unpacked.",
                self.if_too_large,
            )

    def _csv(self) -> "DataFrame":
        text = read_text(self.path)

        # Not pandas.read_csv, which must be told where the header is and how wide the rows are.
        def split(separator: str) -> Iterator[list[str]]:
            return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)

        def rows_of_one_width(separator: str) -> tuple[int, int]:
            widths = Counter(len(row) for row in islice(split(separator), 200) if len(row) > 1)
            return max(((times, width) for width, times in widths.items()), default=(0, 0))

        # Two lines in three may be empty.
        lines = list(islice(split(max(",;\t|", key=rows_of_one_width)), 3 * self.max_rows))
        self._check_limits(rows=len(lines) // 3 + 1)
        if len(lines) > 2 and not text.endswith("\n") and 1 < len(lines[-1]) < len(lines[-2]):
            warn_half_written(self.path)
            lines.pop()
        return self._from_lines(lines)

    def _excel(self) -> "DataFrame":
        openpyxl = optional_module("openpyxl", self.path)
        with zipfile.ZipFile(self.path) as archive:
            self._check_limits(size := sum(member.file_size for member in archive.infolist()))
        tables, large = {}, size > _MAX_BYTES_WITH_MERGES
        with closing(openpyxl.load_workbook(self.path, read_only=large, data_only=True)) as book:
            for sheet in (each for each in book.worksheets if each.sheet_state == "visible"):
                if large:
                    # Some programs state a wrong size.
                    sheet.reset_dimensions()
                rows = islice(sheet.iter_rows(values_only=True), 3 * self.max_rows)
                lines = list(map(list, rows))
                # A cell that is merged downwards holds for each of its rows.
                for merged in () if large else sheet.merged_cells.ranges:
                    spanned, column = lines[merged.min_row - 1 : merged.max_row], merged.min_col - 1
                    for line in spanned:
                        line[column] = spanned[0][column]
                tables[sheet.title] = self._from_lines(lines, allow_extra_cells=True)
        titles = [title for title, table in tables.items() if not table.empty]
        if len(titles) > 1:
            name = display_path(self.path)
            console.warn(f"{name} has several tables. Only the sheet {titles[0]} is read.")
        return tables[titles[0]] if titles else self._frame({}, [])

    def _parquet(self) -> Iterable[tuple[int, Any]]:
        file = optional_module("pyarrow.parquet", self.path).ParquetFile(self.path)
        facts = file.metadata
        size = sum(facts.row_group(n).total_byte_size for n in range(facts.num_row_groups))
        self._check_limits(size, facts.num_rows, facts.num_columns)
        return enumerate(file.read().to_pylist(), start=1)

    def _json_lines(self) -> Iterator[tuple[int, Any]]:
        text = read_text(self.path)
        if text.lstrip().startswith("["):
            yield from enumerate(json.loads(text), start=1)
            return
        for number, line in enumerate(io.StringIO(text), start=1):
            try:
                if line.strip():
                    yield number, json.loads(line)
            except ValueError:
                if line.endswith("\n"):
                    raise ValueError(
                        f"line {number:,} is not a JSON object. Each row needs a line."
                    ) from None
                warn_half_written(self.path)

    def _from_records(self, records: Iterable[tuple[int, Any]]) -> "DataFrame":
        rows = {n: dict(flatten(record)) for n, record in islice(records, self.max_rows + 1)}
        names = list(dict.fromkeys(name for row in rows.values() for name in row))
        self._check_limits(columns=len(names))
        cells = {n: [normalized(row.get(name)) for name in names] for n, row in rows.items()}
        return self._frame(cells, names)

    def _from_lines(self, lines: list[list[Any]], allow_extra_cells: bool = False) -> "DataFrame":
        if (top := _find_header(lines[:_MAX_TITLE_ROWS], self.known_column)) is None:
            return self._frame({}, [])
        header = ["" if cell is None else normalized(str(cell)).strip() for cell in lines[top]]
        self._check_limits(columns=(width := _count_filled(header)))
        named, file = {n: name for n, name in enumerate(header) if name}, display_path(self.path)
        for name, times in Counter(named.values()).items():
            if times > 1:
                raise ConfigError(f"{file} has {times} columns named {name}.", "Rename them.")
        rows = {}
        for number, line in enumerate(lines[top + 1 :], start=top + 2):
            # Empty rows, remarks, and the header again where two files were joined.
            written = sum(cell is not None and bool(str(cell).strip()) for cell in line)
            if written < min(self.min_cells, width - 1) or line == lines[top]:
                continue
            if _count_filled(line[len(header) :]) and not allow_extra_cells:
                raise ConfigError(
                    f"{file}, line {number:,}, has {len(line)} cells under {len(header)} names.",
                    "Put quotes around a cell that holds the separator.",
                )
            rows[number] = [normalized(line[n]) if n < len(line) else None for n in named]
        return self._frame(rows, list(named.values()))

    def _frame(self, rows: Mapping[int, list[Any]], names: list[str]) -> "DataFrame":
        from pandas import DataFrame

        self._check_limits(rows=len(rows))
        return DataFrame(list(rows.values()), list(rows), names, dtype=object)


def _find_header(lines: Sequence[Sequence[Any]], known_column: str | None) -> int | None:
    """The line that has `known_column`, or else the fullest above the first line of numbers."""
    widest = max(map(_count_filled, lines), default=0)
    for index, line in enumerate(lines if known_column else ()):
        names = [str(cell).strip().casefold() for cell in line]
        if 2 * _count_filled(line) > widest and known_column in names:
            return index
    best, best_width = None, 0
    for index, line in enumerate(lines):
        if any(map(looks_numeric, line)):
            if 2 * best_width > widest:
                break
        elif (width := _count_filled(line)) >= 2 and best_width <= min(width, widest - 1):
            best, best_width = index, width
    return best


def _count_filled(cells: Iterable[Any]) -> int:
    return sum(not is_missing(cell) for cell in cells)


def normalized(cell: Any) -> Any:
    """Without full-width forms, or the padding of fixed-width exports."""
    return normalize("NFKC", cell).strip("\0") if isinstance(cell, str) else cell

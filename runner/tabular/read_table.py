"""A table as people really save it, as rows of named cells."""

import csv
import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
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
from runner.base.text import read_text
from runner.config.experiment import flatten
from runner.tabular.parse_numbers import is_missing, looks_numeric

if TYPE_CHECKING:
    import pandas as pd

MOST_COLUMNS, MOST_BYTES = 2_000, 100 * 2**20
_TITLE_ROWS = 50
# Only a workbook up to this size is read with its merged cells, which is slow.
_MADE_BY_HAND = 2**20

# By their line or row in the file, from 1.
Sheet = dict[int, dict[str, Any]]


@dataclass(frozen=True)
class Expected:
    most_rows: int = 100_000
    # What to do about a table that is too large.
    shrink: str = "Keep a row for each run, with its final values, and the columns that matter."
    # One of its columns, in lower case, if that is known. The header is then the row that has it.
    column: str | None = None


def read_table(path: Path, expected: Expected = Expected()) -> "pd.DataFrame":
    """Cells as the file holds them, None where it has none. The index is the line, from 1."""
    import pandas as pd

    rows = read_sheet(path, expected)
    frame = pd.DataFrame(list(rows.values()), list(rows), dtype=object)
    absent = [[name not in row for name in frame.columns] for row in rows.values()]
    return frame.mask(pd.DataFrame(absent, frame.index, frame.columns), None)


def read_sheet(path: Path, expected: Expected) -> Sheet:
    _require_small(path, expected, path.stat().st_size)
    reader = _READERS.get(path.suffix.lower(), _delimited)
    try:
        rows = dict(islice(reader(path, expected), expected.most_rows + 1))
    except ConfigError:
        raise
    except Exception as error:
        # Each library has its own errors for a damaged file.
        raise ConfigError(
            f"{display_path(path)} is not a readable table: {first_line(error)}",
            "Save it again as CSV, TSV, .xlsx, Parquet or JSON lines.",
        ) from None
    _require_small(path, expected, rows=len(rows))
    if last := _sum_row(rows):
        console.warn(f"Row {last:,} of {display_path(path)} sums up the others, and is left out.")
        del rows[last]
    if not rows:
        raise ConfigError(
            f"{display_path(path)} holds no table.", "Give it a header, and rows below that."
        )
    return rows


def _sum_row(rows: Sheet) -> int | None:
    *others, last = rows or [0]
    for name, cell in rows.get(last, {}).items():
        named = re.fullmatch(r"(grand )?total:?|sum:?|mean:?|average:?", str(cell).casefold())
        if named and all(rows[other].get(name) != cell for other in others):
            return last
    return None


def _plain(cell: Any) -> Any:
    """Without full-width forms, or the padding of fixed-width exports."""
    return normalize("NFKC", cell).strip("\0") if isinstance(cell, str) else cell


def warn_half_written(path: Path) -> None:
    console.warn(f"The end of {display_path(path)} is half written, and is left out.")


def _require_small(
    path: Path, expected: Expected, size: int = 0, rows: int = 0, columns: int = 0
) -> None:
    if size > MOST_BYTES or rows > expected.most_rows or columns > MOST_COLUMNS:
        raise ConfigError(
            f"{display_path(path)} is past a table's limits: {expected.most_rows:,} rows, "
            f"{MOST_COLUMNS:,} columns and {MOST_BYTES // 2**20} MB, unpacked.",
            expected.shrink,
        )


def _delimited(path: Path, expected: Expected) -> Iterator[tuple[int, dict[str, Any]]]:
    text = read_text(path)

    def split(separator: str) -> Iterator[list[str]]:
        return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)

    def evenness(separator: str) -> tuple[int, int]:
        widths = Counter(len(row) for row in islice(split(separator), 200) if len(row) > 1)
        return max(((times, width) for width, times in widths.items()), default=(0, 0))

    lines = list(islice(split(max(",;\t|", key=evenness)), 3 * expected.most_rows))
    _require_small(path, expected, rows=len(lines) // 3 + 1)
    if len(lines) > 2 and not text.endswith("\n") and 1 < len(lines[-1]) < len(lines[-2]):
        warn_half_written(path)
        lines.pop()
    return _named(path, expected, lines)


def _excel(path: Path, expected: Expected) -> Iterator[tuple[int, dict[str, Any]]]:
    openpyxl = optional_module("openpyxl", path)
    with zipfile.ZipFile(path) as archive:
        _require_small(
            path, expected, size := sum(member.file_size for member in archive.infolist())
        )
    found = {}
    large = size > _MADE_BY_HAND
    with closing(openpyxl.load_workbook(path, read_only=large, data_only=True)) as book:
        for sheet in book.worksheets:
            if large:
                # Some programs state a wrong size.
                sheet.reset_dimensions()
            lines = list(
                map(list, islice(sheet.iter_rows(values_only=True), 3 * expected.most_rows))
            )
            # A cell that is merged downwards holds for each of its rows.
            for merged in () if large else sheet.merged_cells.ranges:
                own, column = lines[merged.min_row - 1 : merged.max_row], merged.min_col - 1
                for line in own:
                    line[column] = own[0][column]
            if sheet.sheet_state == "visible" and (
                rows := list(_named(path, expected, lines, ragged=True))
            ):
                found[sheet.title] = rows
    if len(found) > 1:
        console.warn(
            f"{display_path(path)} has several tables. Only the sheet {next(iter(found))} is read."
        )
    return iter(next(iter(found.values()), []))


def _parquet(path: Path, expected: Expected) -> Iterator[tuple[int, dict[str, Any]]]:
    file = optional_module("pyarrow.parquet", path).ParquetFile(path)
    facts = file.metadata
    size = sum(facts.row_group(n).total_byte_size for n in range(facts.num_row_groups))
    _require_small(path, expected, size, facts.num_rows, facts.num_columns)
    return enumerate((dict(flatten(row)) for row in file.read().to_pylist()), start=1)


def _json_lines(path: Path, expected: Expected) -> Iterator[tuple[int, dict[str, Any]]]:
    text = read_text(path)
    if text.lstrip().startswith("["):
        yield from enumerate((dict(flatten(row)) for row in json.loads(text)), start=1)
        return
    for number, line in enumerate(io.StringIO(text), start=1):
        try:
            if line.strip():
                yield number, dict(flatten(json.loads(line)))
        except ValueError:
            if line.endswith("\n"):
                raise ValueError(
                    f"line {number:,} is not a JSON object. Each run needs a line."
                ) from None
            warn_half_written(path)


def _unread(path: Path, expected: Expected) -> Iterator[tuple[int, dict[str, Any]]]:
    raise ValueError(f"{path.suffix} files are not read.")


def _named(
    path: Path, expected: Expected, lines: Sequence[Sequence[Any]], ragged: bool = False
) -> Iterator[tuple[int, dict[str, Any]]]:
    if (top := _header(lines[:_TITLE_ROWS], expected.column)) is None:
        return
    names = ["" if cell is None else _plain(str(cell)).strip() for cell in lines[top]]
    _require_small(path, expected, columns=_filled(names))
    for name, times in Counter(filter(None, names)).items():
        if times > 1:
            raise ConfigError(
                f"{display_path(path)} has {times} columns named {name}.", "Rename them."
            )
    for number, line in enumerate(lines[top + 1 :], start=top + 2):
        # Empty rows, remarks, and the header again where two files were joined.
        written = sum(cell is not None and bool(str(cell).strip()) for cell in line)
        if written < min(2, _filled(names) - 1) or line == lines[top]:
            continue
        if _filled(line[len(names) :]) and not ragged:
            raise ConfigError(
                f"{display_path(path)}, line {number:,}, has {len(line)} cells "
                f"under {len(names)} names.",
                "Put quotes around a cell that holds the separator.",
            )
        yield number, {name: _plain(cell) for name, cell in zip(names, line, strict=False) if name}


def _header(lines: Sequence[Sequence[Any]], column: str | None) -> int | None:
    """The row that names `column`, or else the fullest above the first row of numbers."""
    widest = max(map(_filled, lines), default=0)
    for index, line in enumerate(lines if column else ()):
        if 2 * _filled(line) > widest and column in [str(c).strip().casefold() for c in line]:
            return index
    best = None
    for index, line in enumerate(lines):
        if any(map(looks_numeric, line)):
            if best is not None and 2 * _filled(lines[best]) > widest:
                break
        elif _filled(line) >= 2 and (
            best is None or _filled(lines[best]) <= min(_filled(line), widest - 1)
        ):
            best = index
    return best


def _filled(cells: Iterable[Any]) -> int:
    return sum(not is_missing(cell) for cell in cells)


_READERS = dict.fromkeys((".xls", ".ods", ".numbers", ".pkl", ".pt", ".bin", ".zip"), _unread)
_READERS |= dict.fromkeys((".jsonl", ".ndjson", ".json"), _json_lines)
_READERS |= {".xlsx": _excel, ".xlsm": _excel, ".parquet": _parquet, ".pq": _parquet}

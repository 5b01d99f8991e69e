"""A table's column, with each cell read as a number, a category or a missing value."""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from runner.data.hold_out import Rows
from runner.tabular.parse_numbers import NumberFormat, is_missing

# A column is numeric if this share of its filled cells are numbers. The others count as missing.
_NUMERIC_SHARE = 0.9
_CURRENCY = re.compile("[$€£¥]")
_ZERO_PADDED = re.compile(r"'?(0\d+)")


def name_key(name: str) -> str:
    """Equal for two spellings of a column's name."""
    return name.strip().casefold()


def means_missing(text: str) -> bool:
    """In a column of numbers, where `NA` or `?` cannot be a value."""
    return is_missing(text.strip("?.")) or text in ("nan", "inf", "-inf", "infinity", "-infinity")


class Column:
    """Each of its arrays has an element for each row. `version` is the key `data.version`."""

    def __init__(
        self, name: str, cells: Iterable[Any], number_format: NumberFormat, version: int
    ) -> None:
        plain = [c if type(c) in (str, int, float) else "" if c is None else str(c) for c in cells]
        places, distinct = pd.factorize(np.array(plain, object), use_na_sentinel=False)
        read = [_read_cell(cell, number_format, version) for cell in distinct]
        texts, numbers, padded = zip(*read, strict=True)
        self.name, self.version = name, version
        self.cells = distinct[places]
        # Equal for cells that mean the same, such as `1` and `1.0`, or `Oslo` and `OSLO`.
        self.texts = np.array(texts, object)[places]
        self.codes = pd.factorize(self.texts)[0]
        # NaN where the cell is no number.
        self.numbers = np.array(numbers)[places]
        self.filled = np.array([not means_missing(text) for text in texts])[places]
        self.zero_padded = np.array(padded)[places]

    def is_numeric(self, rows: Rows) -> bool:
        numbers = np.isfinite(self.numbers[rows]).sum()
        mostly = numbers and numbers >= _NUMERIC_SHARE * self.filled[rows].sum()
        return bool(mostly) and not self.holds_codes(rows)

    def holds_codes(self, rows: Rows) -> bool:
        """Whether it holds codes such as `00501`, and not numbers with a stray `05` among them."""
        if not (padded := self.zero_padded[rows]).any() or (self.numbers[rows] % 1 > 0).any():
            return False
        widths = pd.Series(self.texts[rows][self.filled[rows]]).str.len()
        same_width = (widths == len(self.texts[rows][padded][0])).mean()
        return bool(same_width >= _NUMERIC_SHARE or padded.sum() >= len(widths) / 5)

    def categories(self) -> Any:
        """Each row's category, which is the empty text for a missing value."""
        return self.texts if self.version > 1 else np.where(self.filled, self.texts, "")


def _read_cell(cell: Any, number_format: NumberFormat, version: int) -> tuple[str, float, bool]:
    """Its text, its number, and whether it is written with leading zeros."""
    number = number_format.parse(_CURRENCY.sub("", cell) if isinstance(cell, str) else cell)
    written = isinstance(cell, str) and version > 1
    if number is None or (written and not math.isfinite(number)):
        return " ".join(str(cell).split()).casefold().removesuffix("."), math.nan, False
    if not math.isfinite(number):
        return "", math.nan, False
    if written and (code := _ZERO_PADDED.fullmatch(cell.strip())):
        return code[1], number, True
    return repr(number).removesuffix(".0"), number, False

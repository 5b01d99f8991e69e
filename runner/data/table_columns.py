"""A table's column, with each cell read as a number, a category or a missing value."""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from runner.tabular.parse_numbers import NumberFormat, is_missing

Rows = NDArray[np.intp]

# A column is numeric if this share of its filled cells are numbers. The others count as missing.
_NUMERIC_SHARE = 0.9
_CURRENCY = re.compile("[$€£¥]")


def name_key(name: str) -> str:
    """Equal for two spellings of a column's name."""
    return name.strip().casefold()


def means_missing(text: str) -> bool:
    return is_missing(text.strip("?.")) or text == "nan"


class Column:
    """Each of its arrays has an element for each row."""

    def __init__(self, name: str, cells: Iterable[Any], number_format: NumberFormat) -> None:
        plain = [cell if type(cell) in (str, int, float) else str(cell) for cell in cells]
        places, distinct = pd.factorize(np.array(plain, object), use_na_sentinel=False)
        texts, numbers = zip(*(_read_cell(cell, number_format) for cell in distinct), strict=True)
        self.name = name
        # Equal for cells that mean the same, such as `1` and `1.0`, or `Oslo` and `OSLO`.
        self.texts = np.array(texts, object)[places]
        self.codes = pd.factorize(self.texts)[0]
        # NaN where the cell is no number.
        self.numbers = np.array(numbers)[places]
        self.filled = np.array([not means_missing(text) for text in texts])[places]

    def is_numeric(self, rows: Rows) -> bool:
        numbers = np.isfinite(self.numbers[rows]).sum()
        return bool(numbers and numbers >= _NUMERIC_SHARE * self.filled[rows].sum())


def _read_cell(cell: Any, number_format: NumberFormat) -> tuple[str, float]:
    number = number_format.parse(_CURRENCY.sub("", cell) if isinstance(cell, str) else cell)
    if number is None:
        return " ".join(str(cell).split()).casefold().removesuffix("."), math.nan
    return (repr(number).removesuffix(".0"), number) if math.isfinite(number) else ("", math.nan)

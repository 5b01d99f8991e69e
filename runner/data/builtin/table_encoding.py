"""A table's columns as a model's inputs. Everything is fitted on the training rows alone."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.tabular.parse_numbers import NumberFormat, is_missing

# A column is of numbers if this share of its filled cells is. The rest are missing.
_NUMERIC = 0.9
_MOST_CATEGORIES = 100
_CURRENCY = re.compile("[$€£¥]")
_NAMES_A_ROW = re.compile(r"(?i:(^|[\W_])(id|uuid|index|key|row)$|^unnamed)|[a-z]I[dD]$")


def is_blank(text: str) -> bool:
    return is_missing(text.strip("?.")) or text == "nan"


class Column:
    """Each row is one of its `kinds`: cells that mean the same, like `1` and `1.0`, are one."""

    def __init__(self, name: str, cells: Sequence[Any], notation: NumberFormat) -> None:
        kinds: dict[str, int] = {}
        values: dict[int, float] = {}
        seen: dict[Any, int] = {}
        cells = [cell if type(cell) in (str, int, float) else str(cell) for cell in cells]
        for cell in dict.fromkeys(cells):
            number = notation.parse(_CURRENCY.sub("", cell) if isinstance(cell, str) else cell)
            if number is None:
                text = " ".join(str(cell).split()).casefold().removesuffix(".")
            else:
                text = repr(number).removesuffix(".0") if math.isfinite(number) else ""
            seen[cell] = kind = kinds.setdefault(text, len(kinds))
            values[kind] = number if text and number is not None else math.nan
        self.name, self.texts = name, list(kinds)
        self.kinds = np.array([seen[cell] for cell in cells])
        self.numbers = np.array(list(values.values()))[self.kinds]
        self.filled = np.array([not is_blank(text) for text in self.texts])[self.kinds]

    def is_numeric(self, train: NDArray[Any]) -> bool:
        numbers = np.isfinite(self.numbers[train]).sum()
        return bool(numbers and numbers >= _NUMERIC * self.filled[train].sum())


def encode(column: Column, train: NDArray[Any]) -> NDArray[np.float64]:
    """Numbers get mean 0 and spread 1, and a flag where missing. Categories get a column each."""
    if column.is_numeric(train):
        known = column.numbers[train][np.isfinite(column.numbers[train])]
        scaled = (column.numbers - known.mean()) / (known.std() or 1)
        flags = [np.isnan(scaled)] * (len(known) < len(train))
        return np.stack([np.nan_to_num(scaled), *flags], axis=1)
    kinds = np.where(column.filled, column.kinds, -1)
    # In the order of their counts and then of their first rows, whatever their spelling.
    common = Counter(kinds[train].tolist()).most_common(_MOST_CATEGORIES)
    kept = np.array([kind for kind, count in common if count > 1 and common[1:]], dtype=int)
    return np.asarray(np.equal.outer(kinds, kept), np.float64)


def cautions(
    column: Column, encoded: NDArray[Any], targets: Sequence[Column], train: NDArray[Any]
) -> Iterator[str]:
    kinds, numbers = column.kinds[train], column.numbers[train]
    distinct, numeric = len(np.unique(kinds)), column.is_numeric(train)
    fix = f"If so, add 'data.drop=[{column.name}]'."
    if distinct > 0.95 * len(train) > 10:
        # Whole numbers that count up, with gaps where rows were held out.
        counting = numeric and not (numbers % 1).any() and np.ptp(numbers) < 4 * len(train)
        if counting or not numeric or _NAMES_A_ROW.search(column.name):
            yield f"The column {column.name} looks like an id: its rows all differ.\n{fix}"
            return
    for target in targets:
        pairs = len(set(zip(kinds.tolist(), target.kinds[train].tolist(), strict=True)))
        copies = 1 < pairs == distinct <= len(train) / 4
        theirs = target.numbers[train]
        if numeric and distinct > 1 and np.isfinite([numbers, theirs]).all() and theirs.std():
            copies |= abs(np.corrcoef(numbers, theirs)[0, 1]) > 0.9999
        if copies:
            yield f"The column {column.name} gives {target.name} away: is it a copy?\n{fix}"
    if numeric and (odd := column.filled[train] & np.isnan(numbers)).any():
        example = column.texts[kinds[odd][0]]
        yield f"In {column.name}, cells that are no number, like {example}, count as missing."
    if not numeric and distinct > 2 and 2 * encoded[train].sum() < len(train):
        yield (
            f"The column {column.name} is read as categories, and most of its rows have a rare one."
            "\nIf it holds numbers or dates, write them as plain numbers."
        )
    elif not numeric and 2 * np.isfinite(numbers).sum() > column.filled[train].sum():
        yield f"The column {column.name} is read as categories, though most cells are numbers."

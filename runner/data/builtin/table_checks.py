"""Columns of a training table that leak the target, or that were probably misread."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.data.table_columns import Column, Rows

_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|index|key|row)$|^unnamed)|[a-z]I[dD]$")


def column_warnings(
    column: Column, encoded: NDArray[Any], targets: Sequence[Column], train: Rows
) -> Iterator[str]:
    codes, numbers = column.codes[train], column.numbers[train]
    distinct, numeric = len(np.unique(codes)), column.is_numeric(train)
    fix = f"If so, add 'data.drop=[{column.name}]'."
    if distinct > 0.95 * len(train) > 10:
        # Whole numbers that count up, with gaps where rows were held out.
        counting = numeric and not (numbers % 1).any() and np.ptp(numbers) < 4 * len(train)
        if counting or not numeric or _ID_NAME.search(column.name):
            yield f"The column {column.name} looks like an id: its rows all differ.\n{fix}"
            return
    for target in targets:
        pairs = len(set(zip(codes.tolist(), target.codes[train].tolist(), strict=True)))
        copies = 1 < pairs == distinct <= len(train) / 4
        theirs = target.numbers[train]
        if numeric and distinct > 1 and np.isfinite([numbers, theirs]).all() and theirs.std():
            copies |= abs(np.corrcoef(numbers, theirs)[0, 1]) > 0.9999
        if copies:
            yield f"The column {column.name} gives {target.name} away: is it a copy?\n{fix}"
    if numeric and (odd := column.filled[train] & np.isnan(numbers)).any():
        example = column.texts[train][odd][0]
        yield f"In {column.name}, cells that are no number, like {example}, count as missing."
    if not numeric and distinct > 2 and 2 * encoded[train].sum() < len(train):
        yield (
            f"The column {column.name} is read as categories, and most of its rows have a rare one."
            "\nIf it holds numbers or dates, write them as plain numbers."
        )
    elif not numeric and 2 * np.isfinite(numbers).sum() > column.filled[train].sum():
        yield f"The column {column.name} is read as categories, though most cells are numbers."

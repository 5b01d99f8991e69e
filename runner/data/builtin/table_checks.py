"""Columns of a training table that leak the target, or that were probably misread."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from runner.base import console
from runner.base.errors import ConfigError
from runner.base.seeding import permutation
from runner.data.array_hashing import combine
from runner.data.hold_out import Rows
from runner.data.table_columns import Column

_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|index|key|row)$|^unnamed)|[a-z]I[dD]$")
_TIME_NAME = re.compile(r"(?i:timestamp|datetime|(^|[\W_])(date|ts|created|updated)($|[\W_]))")
_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d|\d:\d\d|\d{4}-\d\d|[a-z]{3}[a-z]*.{1,6}\b\d{4}\b")
_DECORATED_NUMBER = re.compile(
    # Not a date such as 31.12.2024.
    r"(?!\d\d?\.\d\d?\.\d)"
    # A number with a few other characters (`0.52 CR`, `<5`), or a decimal with a word (`EUR 0.5`).
    r"(\W{0,2}\d[\d.,' ]*\D{0,4}|([^\W\d]{1,8} )?\W{0,2}\d[\d,' ]*[.,]\d+( \D{1,16})?)"
)
# 2001 to 2039, in seconds since 1970.
_UNIX_TIMES = 1e9, 2.2e9
# With fewer distinct values than this, a column is not taken for an id or a time stamp.
_MIN_DISTINCT = 12


def usable_columns(
    inputs: Sequence[Column],
    targets: Sequence[Column],
    rows: Rows,
    keep: Sequence[str],
    classify: bool,
) -> list[Column]:
    """Without those that number the rows. Refuses a copy of the target, and unreadable numbers.

    `rows` are those of the training file. Columns named in `keep` are not checked.
    """
    hashes = combine(*(column.codes[rows] for column in (*inputs, *targets)))
    distinct_rows = rows[np.sort(np.unique(hashes, return_index=True)[1])]
    sorted_by = [target for target in targets if _is_sorted_by(target, distinct_rows, classify)]
    usable = []
    for column in inputs:
        to_keep = f"'data.keep=[{column.name}]'"
        if column.name not in keep:
            _refuse_unreadable_numbers(column, rows, to_keep)
            is_id = _numbers_the_rows(column, distinct_rows, sorted_by, classify)
            for target in () if is_id else targets:
                if _is_copy(column, target, rows, len(distinct_rows), classify):
                    raise ConfigError(
                        f"The column {column.name} gives {target.name} away, as a copy would.",
                        f"Leave it out with 'data.drop=[{column.name}]'. If it will be known when "
                        f"the model is used, add {to_keep}.",
                    )
            if is_id or _is_batch_number(column, distinct_rows, sorted_by):
                console.warn(
                    f"The column {column.name} is left out: it only numbers the rows, as an id, a "
                    f"batch number or a time stamp does.\nIf it is a real input, add {to_keep}."
                )
                continue
        usable.append(column)
    return usable


def _refuse_unreadable_numbers(column: Column, rows: Rows, to_keep: str) -> None:
    filled = rows[column.filled[rows]]
    others = filled[np.isnan(column.numbers[filled])]
    decorated = others[[bool(_DECORATED_NUMBER.fullmatch(text)) for text in column.texts[others]]]
    mostly_numbers = len(others) - len(decorated) <= len(filled) / 10
    # A few values, such as 0, 1, 2 and 3+, are good categories.
    many = len(np.unique(column.codes[filled])) > min(100, max(20, len(filled) / 4))
    if len(decorated) and mostly_numbers and (many or column.is_numeric(rows)):
        raise ConfigError(
            f"The column {column.name} holds numbers, but `{column.cells[decorated[0]]}` cannot be "
            "read as one.",
            f"Write such cells as plain numbers, or add 'data.drop=[{column.name}]'. To train "
            f"without their values, add {to_keep}.",
        )


def _is_sorted_by(target: Column, rows: Rows, classify: bool) -> bool:
    """Whether a row's position tells its target."""
    if not classify:
        return _is_monotonic(target.numbers[rows], 0.98)
    codes = target.codes[rows]
    if_shuffled = len(rows) * (1 - ((np.bincount(codes) / len(rows)) ** 2).sum())
    return bool(np.count_nonzero(np.diff(codes)) < if_shuffled / 4)


def _is_monotonic(values: NDArray[Any], share: float) -> bool:
    """Whether this share of its changes go in one direction."""
    steps = np.diff(values)
    up, down = (steps > 0).sum(), (steps < 0).sum()
    return bool(up + down and max(up, down) >= share * (up + down))


def _numbers_the_rows(
    column: Column, rows: Rows, sorted_by: Sequence[Column], classify: bool
) -> bool:
    """`sorted_by` are the targets that the table is sorted by."""
    all_rows, rows = len(rows), rows[column.filled[rows]]
    distinct = len(np.unique(column.codes[rows]))
    if distinct < _MIN_DISTINCT:
        return False
    all_differ = distinct > 0.95 * len(rows) and 2 * len(rows) > all_rows
    if not column.is_numeric(rows):
        in_blocks = np.count_nonzero(np.diff(column.codes[rows])) < 1.05 * distinct
        is_date = all(map(_DATE.search, column.texts[rows[:20]]))
        is_id = _ID_NAME.search(column.name) or column.holds_codes(rows)
        return all_differ or bool(in_blocks and (is_date or (is_id and sorted_by)))
    rows = rows[np.isfinite(column.numbers[rows])]
    numbers = column.numbers[rows]
    whole = not (numbers % 1).any() and abs(numbers).max() < 2**62
    named = _TIME_NAME.search(column.name) or (whole and _ID_NAME.search(column.name))
    if all_differ and (named or _are_unix_times(numbers) or (whole and _are_serial(numbers))):
        return True
    in_order = _is_monotonic(numbers, 0.9)
    if classify and sorted_by and not in_order:
        in_order = abs(np.corrcoef(rows, numbers)[0, 1]) > 0.99
    # A real input that the table is also sorted by leaves the targets mixed.
    by_value = rows[np.lexsort([permutation(len(rows), "ties").numpy(), numbers])]
    return in_order and bool(named or any(_is_sorted_by(t, by_value, classify) for t in sorted_by))


def _is_batch_number(column: Column, rows: Rows, sorted_by: Sequence[Column]) -> bool:
    """Whether each of its values fills one block of rows, as each of the target's does.

    Sorting by a real input leaves the target a little mixed, and sorting by the target mixes it.
    """
    if not any(_count_blocks(target.codes[rows]) for target in sorted_by):
        return False
    blocks = _count_blocks(column.codes[rows[column.filled[rows]]])
    # A real flag makes two blocks, if only one class has it and the table is sorted by both.
    fewest = 2 if "batch" in column.name.casefold() else 3
    return fewest <= blocks <= len(rows) / 5


def _count_blocks(codes: NDArray[Any]) -> int:
    """The stretches of equal values, or 0 if a value has several."""
    blocks = np.count_nonzero(np.diff(codes)) + 1
    return int(blocks) if blocks == len(np.unique(codes)) else 0


def _are_unix_times(numbers: NDArray[Any]) -> bool:
    first, last = _UNIX_TIMES
    units = (1, 1e3, 1e6, 1e9)
    return any(first * unit < numbers.min() and numbers.max() < last * unit for unit in units)


def _are_serial(numbers: NDArray[Any]) -> bool:
    """Whether whole numbers repeat far less often than they would by chance in their range."""
    distinct = np.unique(numbers).astype(np.int64)
    slots = np.ptp(distinct) // np.gcd.reduce(np.diff(distinct)) + 1
    by_chance = len(numbers) - slots * -np.expm1(-len(numbers) / slots)
    return bool(slots < 1.2 * len(numbers) or by_chance >= 8 + 5 * (len(numbers) - len(distinct)))


def _is_copy(
    column: Column, target: Column, rows: Rows, distinct_rows: int, classify: bool
) -> bool:
    if column.is_numeric(rows) and _follows_closely(column, target, rows, classify):
        return True
    filled = rows[column.filled[rows]]
    # As it is, where it is filled, and by whether it is filled.
    views = [(column.codes, rows), (column.codes, filled), (column.filled, rows)]
    for values, own in views if classify or len(np.unique(target.codes)) <= 10 else ():
        counts = pd.DataFrame({"value": values[own], "label": target.codes[own]}).value_counts()
        by_value, by_label = counts.groupby("value"), counts.groupby("label")
        if not 1 < by_value.ngroups <= len(own) / 2 or 4 * len(own) < len(rows):
            continue
        # How many rows are guessed wrong: the label from nothing, from the value, and the reverse.
        blind = len(own) - by_label.sum().max()
        errors, reverse = len(own) - by_value.max().sum(), len(own) - by_label.max().sum()
        if blind < 8:
            continue
        if max(errors, reverse) <= max(min(3, blind // 4), blind / 10):
            return True
        # Finer classes. Numbers that decide the label by a threshold are an ordinary input.
        finer = by_value.ngroups <= distinct_rows / 4 and not column.is_numeric(rows)
        if finer and errors <= min(blind // 10, max(3, blind // 100)):
            return True
        if by_value.ngroups == 2 and _marks_one_class(counts.unstack(fill_value=0).to_numpy()):
            return True
    return False


def _marks_one_class(counts: NDArray[Any]) -> bool:
    """Whether a column of two values is one of a one-hot target. `counts` are value by label."""
    sizes = counts.sum(axis=0)
    errors = (sizes - counts) + (counts.sum(axis=1, keepdims=True) - counts)
    rarer = np.minimum(sizes, sizes.sum() - sizes)
    return bool(((rarer >= 8) & (errors <= np.minimum(3, rarer // 8))).any())


def _follows_closely(column: Column, target: Column, rows: Rows, classify: bool) -> bool:
    """Whether it is the target with a little noise, or in other units."""
    both = pd.DataFrame({"x": column.numbers[rows], "y": target.numbers[rows]}).dropna()
    both = both.drop_duplicates("x").sort_values("x")
    if len(both) < _MIN_DISTINCT or both.y.nunique() < 2:
        return False
    in_step = not classify and both.y.nunique() >= 30 and _is_monotonic(both.y.to_numpy(), 0.9)
    return in_step or bool(abs(both.x.corr(both.y)) > 0.9999)


def reading_warnings(column: Column, encoded: NDArray[Any], train: Rows) -> Iterator[str]:
    numbers, filled = column.numbers[train], column.filled[train]
    if column.is_numeric(train):
        if (odd := filled & np.isnan(numbers)).any():
            example = column.texts[train][odd][0]
            yield f"In {column.name}, cells that are no number, like {example}, count as missing."
    elif len(np.unique(column.codes[train])) > 2 and 2 * encoded[train].sum() < len(train):
        yield (
            f"The column {column.name} is read as categories, and most of its rows have a rare one."
            "\nIf it holds numbers or dates, write them as plain numbers, with no leading zeros."
        )
    elif 2 * np.isfinite(numbers).sum() > filled.sum() and not column.holds_codes(train):
        yield f"The column {column.name} is read as categories, though most cells are numbers."

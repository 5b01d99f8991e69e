"""`data=table`: a table's rows become splits, and its target classes or numbers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from runner.base import console
from runner.base.errors import ConfigError
from runner.base.seeding import permutation
from runner.data.array_datasets import array_dataset
from runner.data.builtin.table_checks import column_warnings
from runner.data.files import existing_path, splits_by_name, unknown_column, visible_children
from runner.data.hold_out import hold_out
from runner.data.labels import (
    POSITIVE_WORDS,
    USE_REGRESSION,
    class_numbers,
    class_order,
    warn_of_many_classes,
)
from runner.data.table_columns import Column, Rows, means_missing, name_key
from runner.data.table_encoding import fit_input
from runner.tabular.parse_numbers import NumberFormat
from runner.tabular.read_table import read_table
from runner.tasks import IGNORED_TARGET

_MAX_ROWS = 1_000_000


def load(
    path: str,
    targets: Sequence[str],
    drop: Sequence[str],
    decimal: str | None,
    classify: bool,
    fractions: tuple[float, float],
    ignored: int,
) -> dict[str, Any]:
    if not targets or (classify and targets[1:]):
        raise ConfigError(
            "data.target must name one column of classes.",
            "For several columns, use task=multilabel or task=regression.",
        )
    tables = {
        split: read_table(
            file, _MAX_ROWS, "Save it as arrays, for data=arrays.", name_key(targets[0])
        )
        for split, file in _files(path).items()
    }
    names = {name_key(name): name for name in tables["train"]}
    drop = _find_columns("drop", drop, names, path)
    targets = _find_columns("target", targets, names, path)
    used = [name for name in names.values() if name in targets or name not in drop]
    table = pd.concat({s: _labelled_rows(each, s, used, targets) for s, each in tables.items()})
    number_format = NumberFormat.detect(_first_cells(table), decimal)
    outputs = [Column(name, table[name], number_format) for name in targets]
    splits = _split(table, outputs[0].codes if classify else None, fractions)
    y: NDArray[Any]
    if classify:
        y = _classes(outputs[0], splits, ignored)
    else:
        y = np.stack(list(map(_numbers, outputs)), axis=1)
    parts = [np.empty((len(table), 0))]
    for column in (Column(n, table[n], number_format) for n in used if n not in targets):
        parts.append(fit_input(column, splits["train"]).encode(column))
        for warning in column_warnings(column, parts[-1], outputs, splits["train"]):
            console.warn(warning)
    x = np.hstack(parts)
    if not x.shape[1]:
        raise ConfigError(f"data.path={path} has no column to learn from.", "Add one.")
    return {split: array_dataset(x[rows], y[rows]) for split, rows in splits.items()}


def _files(given: str) -> dict[str, Path]:
    """Each split's file, with train first."""
    if not (path := existing_path(given)).is_dir():
        return {"train": path}
    found = splits_by_name(visible_children(path))
    named = [(split, file) for file, split in found.items() if split]
    if "train" not in dict(named) or len(dict(named)) < len(named):
        raise ConfigError(
            f"data.path={given} is a folder without exactly one table for each split.",
            "Name a table, or a folder with train.csv, and perhaps val.csv and test.csv.",
        )
    return dict(sorted(named, key=lambda pair: pair[0] != "train"))


def _find_columns(key: str, asked: Sequence[str], names: dict[str, str], path: str) -> list[str]:
    for name in asked:
        if name_key(name) not in names:
            raise unknown_column(key, name, list(names.values()), path)
    return [names[name_key(name)] for name in asked]


def _first_cells(table: pd.DataFrame) -> list[Any]:
    return list(table.head(1000).to_numpy().flat)


def _labelled_rows(
    table: pd.DataFrame, split: str, used: list[str], targets: list[str]
) -> pd.DataFrame | None:
    """The rows that have a target, under the training table's names."""
    own = {name_key(name): name for name in table}
    if split == "test" and name_key(targets[0]) not in own:
        console.warn(f"The test table has no {targets[0]}, so it is left out.")
        return None
    if lacking := [name for name in used if name_key(name) not in own]:
        raise ConfigError(
            f"The {split} table lacks the column {lacking[0]}.", "Add it, or name it in data.drop."
        )
    table = table[[own[name_key(name)] for name in used]].set_axis(used, axis="columns")
    cells = table[targets].map(lambda cell: "" if cell is None else name_key(str(cell)))
    texts = set(cells.to_numpy().flat)
    classes = {"none", "-"} if "+" in texts else {"none"}
    kept = table[~cells.isin(list(filter(means_missing, texts - classes))).any(axis="columns")]
    if kept.empty and split != "test":
        raise ConfigError(f"No {split} row has a {targets[0]}.", "Choose another data.target.")
    if lost := len(table) - len(kept):
        console.warn(f"Left out {console.count(lost, f'{split} row')} with no {targets[0]}.")
    return kept


def _split(
    table: pd.DataFrame, classes: NDArray[Any] | None, fractions: tuple[float, float]
) -> dict[str, Rows]:
    """Each file's rows. A split with no file is held out of train, stratified by class."""
    files = table.index.get_level_values(0)
    splits = {name: np.flatnonzero(files == name) for name in files.unique()}
    # Test first, so that it does not depend on the size of val.
    wanted = {"test": fractions[1], "val": fractions[0]}
    wanted = {name: share for name, share in wanted.items() if share and name not in splits}
    order = permutation(len(splits["train"]), "held out").numpy()
    splits |= hold_out(order, wanted, classes)
    for name in wanted:
        if not len(splits[name]):
            count = 1 if classes is None else len(set(classes[order]))
            raise ConfigError(
                f"With {count:,} classes in {len(order):,} rows, none is left for {name}.",
                USE_REGRESSION,
            )
    return splits


def _numbers(column: Column) -> NDArray[np.float64]:
    truths = dict.fromkeys(POSITIVE_WORDS, 1.0) | dict.fromkeys(("no", "n", "false", "f"), 0.0)
    numbers = np.array(column.numbers, np.float64)
    for row in np.flatnonzero(np.isnan(numbers)):
        if (text := column.texts[row]) not in truths:
            raise ConfigError(
                f"data.target={column.name} holds {text}, which is no number.",
                "Correct it or, for classes, use task=classification.",
            )
        numbers[row] = truths[text]
    return numbers


def _classes(column: Column, splits: dict[str, Rows], ignored: int) -> NDArray[np.int64]:
    numbers = column.numbers
    if len(fractions := numbers[numbers % 1 > 0]):
        raise ConfigError(
            f"data.target={column.name} holds {fractions[0]:g}, which is no class.", USE_REGRESSION
        )
    labels = numbers.astype(int) if np.isfinite(numbers).all() else column.texts
    by_split = {split: labels[rows].tolist() for split, rows in splits.items()}
    order = class_order(by_split, {IGNORED_TARGET, ignored})
    warn_of_many_classes(column.name, len(order), len(labels))
    numbered = dict(zip(order, class_numbers(len(order), ignored), strict=True))
    return np.array([numbered.get(label, label) for label in labels.tolist()], np.int64)

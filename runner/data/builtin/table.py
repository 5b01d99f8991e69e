"""`data=table`: a table's rows become splits, and its target classes or numbers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from runner.base import console
from runner.base.errors import ConfigError
from runner.base.seeding import permutation
from runner.data.array_datasets import InMemoryDataset
from runner.data.array_hashing import combine
from runner.data.builtin.table_checks import reading_warnings, usable_columns
from runner.data.files import existing_path, splits_by_name, unknown_column, visible_children
from runner.data.hold_out import Rows, duplicate_groups, hold_out, possible_copies
from runner.data.labels import POSITIVE_WORDS, USE_REGRESSION, class_numbers, class_order
from runner.data.table_columns import Column, means_missing, name_key
from runner.data.table_encoding import MAX_ROWS, TableEncoding, fit_input
from runner.tabular.parse_numbers import NumberFormat, looks_numeric
from runner.tabular.read_table import read_table
from runner.tasks import IGNORED_TARGET


class TableDataset(InMemoryDataset):
    def __init__(self, x: NDArray[Any], y: NDArray[Any], encoding: TableEncoding) -> None:
        super().__init__([torch.from_numpy(x), torch.from_numpy(y)])
        self.table_encoding = encoding


def load(
    path: str,
    targets: Sequence[str],
    *,
    drop: Sequence[str],
    keep: Sequence[str],
    decimal: str | None,
    version: int,
    classify: bool,
    fractions: tuple[float, float],
    ignored: int,
    void_is_class: bool,
    group_duplicates: bool,
) -> dict[str, Any]:
    if not targets or (classify and targets[1:]):
        raise ConfigError(
            "data.target must name one column of classes.",
            "For several columns, use task=multilabel or task=regression.",
        )
    known, fix = name_key(targets[0]), "Save it as arrays, for data=arrays."
    tables = {split: read_table(file, MAX_ROWS, fix, known) for split, file in _files(path).items()}
    names = {name_key(name): name for name in tables["train"]}
    for name in tables["train"]:
        if version > 1 and (other := names[name_key(name)]) != name:
            raise ConfigError(
                f"data.path={path} has the columns {name} and {other}, which differ only in case.",
                "Rename one.",
            )
    drop = _find_columns("drop", drop, names, path)
    keep = _find_columns("keep", keep, names, path)
    targets = _find_columns("target", targets, names, path)
    used = [name for name in names.values() if name in targets or name not in drop]
    table = pd.concat(_labelled_rows(tables, used, targets, classify and version > 1))
    number_format = NumberFormat.detect(table.head(1000).to_numpy().flat, decimal, version > 1)
    columns = {name: Column(name, table[name], number_format, version) for name in used}
    outputs = [columns[name] for name in targets]
    inputs = [column for name, column in columns.items() if name not in targets]
    files = table.index.get_level_values(0)
    splits = {name: np.flatnonzero(files == name) for name in files.unique()}
    if version > 1:
        inputs = usable_columns(inputs, outputs, splits["train"], keep, classify)

    groups = _duplicate_groups(inputs, splits["train"]) if group_duplicates and inputs else None
    splits = _split(splits, outputs[0].codes if classify else None, groups, fractions)
    y: NDArray[Any]
    if classify:
        y, classes = _classes(outputs[0], splits, ignored, void_is_class)
    else:
        y, classes = np.stack(list(map(_numbers, outputs)), axis=1), []
    fitted, parts = [fit_input(column, splits["train"]) for column in inputs], []
    for column, each in zip(inputs, fitted, strict=True):
        parts.append(each.encode(column) if each.width else np.empty((len(table), 0)))
        for warning in reading_warnings(column, parts[-1], splits["train"]):
            console.warn(warning)
    if not (fitted := [each for each in fitted if each.width]):
        raise ConfigError(
            f"data.path={path} has no column to learn from.", "Add one, or name one in data.keep."
        )
    marks = "".join(sorted(number_format.marks))
    x, encoding = np.hstack(parts), TableEncoding(fitted, targets, classes, marks, version)
    return {split: TableDataset(x[rows], y[rows], encoding) for split, rows in splits.items()}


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


def _labelled_rows(
    tables: dict[str, pd.DataFrame], used: list[str], targets: list[str], may_be_words: bool
) -> dict[str, pd.DataFrame]:
    """Each table's rows that have a target, under the training table's names."""
    kept, all_numbers = {}, True
    for split, table in tables.items():
        own = {name_key(name): name for name in table}
        if split == "test" and name_key(targets[0]) not in own:
            console.warn(f"The test table has no {targets[0]}, so it is left out.")
            continue
        if lacking := [name for name in used if name_key(name) not in own]:
            raise ConfigError(
                f"The {split} table lacks the column {lacking[0]}.",
                "Add it, or name it in data.drop.",
            )
        table = table[[own[name_key(name)] for name in used]].set_axis(used, axis="columns")
        cells = table[targets].fillna("").map(lambda cell: name_key(str(cell)))
        texts = set(cells.to_numpy().flat)
        classes = {"none", "-"} if "+" in texts else {"none"}
        missing = {text for text in texts - classes if means_missing(text)}
        if split == "train":
            all_numbers = bool(texts - missing) and all(map(looks_numeric, texts - missing))
        if may_be_words and not all_numbers:
            missing &= {"", "."}
        kept[split] = table[~cells.isin(list(missing)).any(axis="columns")]
        if kept[split].empty and split != "test":
            raise ConfigError(f"No {split} row has a {targets[0]}.", "Choose another data.target.")
        if lost := len(table) - len(kept[split]):
            console.warn(f"Left out {console.count(lost, f'{split} row')} with no {targets[0]}.")
    return kept


def _duplicate_groups(inputs: Sequence[Column], rows: Rows) -> Rows | None:
    """Rows count as copies if their inputs are equal, whatever their targets."""
    codes = [np.where(c.filled | (not c.is_numeric(rows)), c.codes, -1)[rows] for c in inputs]
    return duplicate_groups(hashes := combine(*codes), possible_copies(hashes), codes)


def _split(
    files: dict[str, Rows],
    classes: NDArray[Any] | None,
    groups: Rows | None,
    fractions: tuple[float, float],
) -> dict[str, Rows]:
    """Each file's rows. A split with no file is held out of train, stratified by class."""
    # Test first, so that it does not depend on the size of val.
    wanted = {"test": fractions[1], "val": fractions[0]}
    wanted = {name: share for name, share in wanted.items() if share and name not in files}
    order = permutation(len(files["train"]), "held out").numpy()
    strata = None if classes is None else classes[files["train"]]
    if strata is not None and groups is not None:
        # A group with several classes counts for the rarest.
        rarity = np.argsort(np.argsort(np.bincount(strata), kind="stable"))[strata]
        strata = pd.Series(rarity).groupby(groups).transform("min").to_numpy()
    splits = files | hold_out(order, wanted, strata, groups)
    for name in wanted:
        if not len(splits[name]):
            count = 1 if strata is None else len(set(strata))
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


def _classes(
    column: Column, splits: dict[str, Rows], ignored: int, void_is_class: bool
) -> tuple[NDArray[np.int64], list[str | None]]:
    """Each row's class, and each class's label as the table spells it."""
    numbers = column.numbers
    if len(fractions := numbers[numbers % 1 > 0]):
        raise ConfigError(
            f"data.target={column.name} holds {fractions[0]:g}, which is no class.", USE_REGRESSION
        )
    # Codes such as 07 and 007 would be one number.
    numeric = np.isfinite(numbers).all() and len(set(numbers)) == len(set(column.codes))
    labels = numbers.astype(int) if numeric else column.texts
    by_split = {split: labels[rows].tolist() for split, rows in splits.items()}
    order = class_order(by_split, {IGNORED_TARGET, ignored})
    void_is_class = void_is_class or bool(column.zero_padded.any())
    assigned = class_numbers(column.name, order, len(labels), ignored, void_is_class)
    numbered = dict(zip(order, assigned, strict=True))
    y = np.array([numbered.get(label, label) for label in labels.tolist()], np.int64)
    spelled = pd.Series(column.cells).groupby(y).first().map(lambda cell: str(cell).strip())
    return y, [None if n == ignored else spelled[n] for n in range(assigned[-1] + 1)]

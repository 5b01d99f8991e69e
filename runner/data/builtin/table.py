"""`data=table`: its rows into splits, and its target into classes or numbers."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.base import console
from runner.base.errors import ConfigError
from runner.base.seeding import permutation
from runner.data.array_datasets import array_dataset
from runner.data.builtin.table_encoding import Column, cautions, encode, is_blank
from runner.data.files import existing, splits_among, unknown_column, visible
from runner.data.labels import AFFIRMING, class_order
from runner.tabular.parse_numbers import NumberFormat
from runner.tabular.read_table import Expected, Sheet, read_sheet
from runner.tasks import IGNORED_TARGET

_MOST_ROWS = 1_000_000

Rows = NDArray[np.intp]


def load(
    given: str,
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
    expected = Expected(_MOST_ROWS, "Save it as arrays, for data=arrays.", _plain(targets[0]))
    tables = {split: read_sheet(path, expected) for split, path in _files(given).items()}
    names = _names(tables["train"])
    dropped = [_column("drop", name, names, given) for name in drop]
    aims = [_column("target", name, names, given) for name in targets]
    used = [name for name in names.values() if name in aims or name not in dropped]
    labelled = {split: _labelled(table, split, used, aims) for split, table in tables.items()}
    labelled = {split: rows for split, rows in labelled.items() if rows}
    records = [row for rows in labelled.values() for row in rows]
    owners = np.repeat(list(labelled), list(map(len, labelled.values())))
    cells = (cell for row in islice(records, 1000) for cell in row.values())
    notation = NumberFormat.detect(cells, decimal)

    def column(name: str) -> Column:
        return Column(name, [row.get(name) for row in records], notation)

    goals = list(map(column, aims))
    strata = goals[0].kinds if classify else np.zeros(len(records))
    splits = _hold_out(
        {name: np.flatnonzero(owners == name) for name in labelled}, strata, fractions
    )
    train = splits["train"]
    y: NDArray[Any]
    if classify:
        y = _classes(goals[0], splits, ignored)
    else:
        y = np.stack(list(map(_numbers, goals)), axis=1)
    parts = [np.empty((len(records), 0))]
    for each in (column(name) for name in used if name not in aims):
        parts.append(encode(each, train))
        for text in cautions(each, parts[-1], goals, train):
            console.warn(text)
    x = np.concatenate(parts, axis=1)
    if not x.shape[1]:
        raise ConfigError(f"data.path={given} has no column to learn from.", "Add one.")
    return {split: array_dataset(x[rows], y[rows]) for split, rows in splits.items()}


def _plain(name: str) -> str:
    return name.strip().casefold()


def _files(given: str) -> dict[str, Path]:
    if not (path := existing(given)).is_dir():
        return {"train": path}
    named = [(split, file) for file, split in splits_among(visible(path)).items() if split]
    if "train" not in dict(named) or len(dict(named)) < len(named):
        raise ConfigError(
            f"data.path={given} is a folder without exactly one table for each split.",
            "Name a table, or a folder with train.csv, and perhaps val.csv and test.csv.",
        )
    return dict(sorted(named, key=lambda pair: pair[0] != "train"))


def _names(table: Sheet) -> dict[str, str]:
    return {_plain(name): name for name in dict.fromkeys(n for row in table.values() for n in row)}


def _labelled(table: Sheet, split: str, used: list[str], aims: list[str]) -> list[dict[str, Any]]:
    """The rows that have a target, under the training table's names."""
    own = _names(table)
    if split == "test" and _plain(aims[0]) not in own:
        console.warn(f"The test table has no {aims[0]}, so it is left out.")
        return []
    if lacking := [name for name in used if _plain(name) not in own]:
        raise ConfigError(
            f"The {split} table lacks the column {lacking[0]}.", "Add it, or name it in data.drop."
        )
    spelt = [(name, own[_plain(name)]) for name in used]
    rows = [{name: row.get(its) for name, its in spelt} for row in table.values()]
    texts = {_plain(str(row[name])) for row in rows for name in aims}
    # These may well be classes.
    words = {"none", *"-" * ("+" in texts)}
    blank = {text for text in texts - words if is_blank(text)}
    kept = [
        r for r in rows if all(r[n] is not None and _plain(str(r[n])) not in blank for n in aims)
    ]
    if not kept and split != "test":
        raise ConfigError(f"No {split} row has a {aims[0]}.", "Choose another data.target.")
    if lost := len(rows) - len(kept):
        console.warn(f"Left out {console.count(lost, f'{split} row')} with no {aims[0]}.")
    return kept


def _column(key: str, name: str, names: dict[str, str], where: str) -> str:
    if _plain(name) not in names:
        raise unknown_column(key, name, list(names.values()), where)
    return names[_plain(name)]


def _hold_out(
    splits: dict[str, Rows], strata: NDArray[Any], fractions: tuple[float, float]
) -> dict[str, Rows]:
    """The same share of each stratum, rounded up, but never its last row."""
    rows = splits["train"][permutation(len(splits["train"]), "held out").numpy()]
    own, places = np.unique(strata[rows], return_inverse=True)
    groups = np.split(rows[np.argsort(places, kind="stable")], np.bincount(places).cumsum()[:-1])
    sizes = list(map(len, groups))
    # Test first, so that it does not depend on the size of val.
    for name, fraction in (("test", fractions[1]), ("val", fractions[0])):
        if name in splits or not fraction:
            continue
        share = Fraction(str(fraction))
        cuts = [min(math.ceil(share * n), len(g) - 1) for n, g in zip(sizes, groups, strict=True)]
        if not any(cuts):
            raise ConfigError(
                f"With {len(own):,} classes in {len(rows):,} rows, none is left for {name}.",
                "To predict numbers, use task=regression.",
            )
        splits[name] = np.sort(np.concatenate([g[:n] for g, n in zip(groups, cuts, strict=True)]))
        groups = [group[cut:] for group, cut in zip(groups, cuts, strict=True)]
    return splits | {"train": np.sort(np.concatenate(groups))}


def _numbers(column: Column) -> NDArray[np.float64]:
    truths = dict.fromkeys(AFFIRMING, 1.0) | dict.fromkeys(("no", "n", "false", "f"), 0.0)
    numbers = np.array(column.numbers, np.float64)
    for row in np.flatnonzero(np.isnan(numbers)):
        if (text := column.texts[column.kinds[row]]) not in truths:
            raise ConfigError(
                f"data.target={column.name} holds {text}, which is no number.",
                "Correct it or, for classes, use task=classification.",
            )
        numbers[row] = truths[text]
    return numbers


def _classes(column: Column, splits: dict[str, Rows], ignored: int) -> NDArray[np.int64]:
    fix, numbers = "To predict numbers, use task=regression.", column.numbers
    if len(fractions := numbers[numbers % 1 > 0]):
        raise ConfigError(
            f"data.target={column.name} holds {fractions[0]:g}, which is no class.", fix
        )
    values = numbers.astype(int).tolist() if np.isfinite(numbers).all() else None
    labels: list[Any] = values or [column.texts[kind] for kind in column.kinds]
    void = {IGNORED_TARGET, ignored} if values else set()
    order = class_order(
        {split: [labels[row] for row in rows] for split, rows in splits.items()}, void
    )
    if len(order) > max(10, len(labels) // 5):
        console.warn(f"{column.name} has {len(order):,} classes in {len(labels):,} rows.\n{fix}")
    # No class gets the number that is ignored.
    free = (number for number in count() if number != ignored)
    numbered = dict(zip(order, free, strict=False))
    return np.array([numbered.get(label, label) for label in labels], np.int64)

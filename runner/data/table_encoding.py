"""How a table's columns become a model's inputs. It is fitted on the training rows alone."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from runner.base.errors import ConfigError
from runner.data.hold_out import Rows
from runner.data.table_columns import Column, name_key
from runner.store.records import read_record, write_record
from runner.store.run_folder import ENCODING
from runner.tabular.parse_numbers import NumberFormat
from runner.tabular.read_table import normalized, read_table

MAX_ROWS = 1_000_000
_MAX_CATEGORIES = 100


@dataclass(frozen=True)
class NumericInput:
    """Standardized. A missing value becomes the mean, and may have an input that flags it."""

    column: str
    mean: float
    scale: float
    flags_missing: bool

    @property
    def width(self) -> int:
        return 2 if self.flags_missing else 1

    def encode(self, column: Column) -> NDArray[np.float64]:
        scaled = (column.numbers[:, None] - self.mean) / self.scale
        return np.hstack([np.nan_to_num(scaled), np.isnan(scaled)])[:, : self.width]


@dataclass(frozen=True)
class CategoricalInput:
    """One-hot. The empty text stands for a missing value; an unknown category is all zeros."""

    column: str
    categories: list[str]

    @property
    def width(self) -> int:
        return len(self.categories)

    def encode(self, column: Column) -> NDArray[np.float64]:
        encoder = OneHotEncoder(categories=[self.categories], handle_unknown="ignore")
        return np.asarray(encoder.fit_transform(column.categories()[:, None]).toarray())


def fit_input(column: Column, train: Rows) -> NumericInput | CategoricalInput:
    if column.is_numeric(train):
        known = column.numbers[train][np.isfinite(column.numbers[train])]
        mean, scale = float(known.mean()), float(known.std()) or 1
        if column.version > 1:
            # It knows a constant column from one whose spread is only rounding.
            scaler = StandardScaler().fit(known[:, None])
            mean, scale = scaler.mean_.item(), scaler.scale_.item()
        return NumericInput(column.name, mean, scale, flags_missing=len(known) < len(train))
    # In the order of their counts and then of their first rows, whatever their spelling.
    common = Counter(column.categories()[train]).most_common(_MAX_CATEGORIES)
    repeated = [text for text, count in common if count > 1]
    return CategoricalInput(column.name, repeated if len(common) > 1 else [])


@dataclass(frozen=True)
class TableEncoding:
    """What encoding.json holds. docs/recipes.md shows how to use it with model.pt."""

    inputs: list[NumericInput | CategoricalInput]
    targets: list[str]
    # The label of each of the model's outputs, as the table spells it. None for an output whose
    # number the task ignores, and empty unless the task is classification.
    classes: list[str | None]
    decimal_marks: str
    version: int

    @classmethod
    def load(cls, run_folder: str | Path) -> "TableEncoding":
        return read_record(Path(run_folder, ENCODING), cls)

    def save(self, run_folder: Path) -> None:
        write_record(run_folder / ENCODING, self)

    @property
    def input_shape(self) -> tuple[int]:
        return (sum(each.width for each in self.inputs),)

    @property
    def num_outputs(self) -> int:
        return len(self.classes or self.targets)

    def transform(self, table: str | Path | pd.DataFrame) -> torch.Tensor:
        """The model's float32 inputs for each row of a file or a DataFrame."""
        if not isinstance(table, pd.DataFrame):
            known = name_key(self.inputs[0].column)
            table = read_table(Path(table), MAX_ROWS, "Split the file.", known, min_cells=1)
        table = table.map(normalized).astype(object).where(table.notna(), None)
        names, parts = {name_key(str(name)): name for name in table}, []
        number_format = NumberFormat.detect(table.head(1000).to_numpy().flat, None)
        # Where the new rows show no decimal mark, the training table's holds.
        marks = number_format.marks or frozenset(self.decimal_marks)
        number_format = replace(number_format, marks=marks, accounting=self.version > 1)
        for each in self.inputs:
            if name_key(each.column) not in names:
                raise ConfigError(f"The table lacks the column {each.column}.", "Add it.")
            cells = table[names[name_key(each.column)]]
            parts.append(each.encode(Column(each.column, cells, number_format, self.version)))
        return torch.from_numpy(np.hstack(parts)).float()

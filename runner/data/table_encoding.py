"""How a table's columns become a model's inputs. It is fitted on the training rows alone."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from sklearn.preprocessing import OneHotEncoder

from runner.data.table_columns import Column, Rows

_MAX_CATEGORIES = 100


@dataclass(frozen=True)
class NumericInput:
    """Standardized. A missing value becomes the mean, and may have an input that flags it."""

    column: str
    mean: float
    scale: float
    flags_missing: bool

    def encode(self, column: Column) -> NDArray[np.float64]:
        scaled = (column.numbers[:, None] - self.mean) / self.scale
        if self.flags_missing:
            return np.hstack([np.nan_to_num(scaled), np.isnan(scaled)])
        return np.nan_to_num(scaled)


@dataclass(frozen=True)
class CategoricalInput:
    """One-hot. The empty text stands for a missing value; an unknown category is all zeros."""

    column: str
    categories: list[str]

    def encode(self, column: Column) -> NDArray[np.float64]:
        if not self.categories:
            return np.empty((len(column.texts), 0))
        encoder = OneHotEncoder(categories=[self.categories], handle_unknown="ignore")
        texts = np.where(column.filled, column.texts, "")
        return np.asarray(encoder.fit_transform(texts[:, None]).toarray())


def fit_input(column: Column, train: Rows) -> NumericInput | CategoricalInput:
    if column.is_numeric(train):
        known = column.numbers[train][np.isfinite(column.numbers[train])]
        mean, scale = float(known.mean()), float(known.std()) or 1
        return NumericInput(column.name, mean, scale, flags_missing=len(known) < len(train))
    # In the order of their counts and then of their first rows, whatever their spelling.
    common = Counter(np.where(column.filled, column.texts, "")[train]).most_common(_MAX_CATEGORIES)
    repeated = [text for text, count in common if count > 1]
    return CategoricalInput(column.name, repeated if len(common) > 1 else [])

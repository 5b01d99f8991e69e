"""What a data set's items hold, and whether two of them are the same example."""

import hashlib
from bisect import bisect_right
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from runner.data.array_datasets import InMemoryDataset, MemoryMappedDataset

# Arrays are compared by value up to this size, and only by place beyond it.
_COMPARED_BYTES = 2**26


def content_hashes(item: Any) -> Iterator[bytes]:
    """A digest of each number, text and array in an item."""
    if is_dataclass(item):
        item = [getattr(item, field.name) for field in fields(item)]
    if isinstance(item, str) and PurePath(item[:1]).is_absolute():
        # The same data may lie elsewhere.
        item = PurePath(item).name
    if isinstance(item, Mapping):
        item = list(item.values())
    if isinstance(item, torch.Tensor):
        item = item.detach().cpu().to_dense()
        item = (item.float() if item.is_floating_point() else item).numpy(force=True)
    if isinstance(item, np.ndarray | np.generic | float):
        item = np.asarray(item)
        # In single precision: machines differ in the last digits of what they generate.
        with np.errstate(over="ignore"):
            item = item.astype(np.float32, copy=False) if item.dtype.kind == "f" else item
        item = item.tolist() if item.dtype.hasobject else item
    if isinstance(item, list | tuple):
        for part in item:
            yield from content_hashes(part)
    elif isinstance(item, int | str | bytes):
        yield hashlib.sha256(ascii(item).encode()).digest()
    elif hasattr(item, "tobytes"):
        yield hashlib.sha256(item.tobytes()).digest()


def identities(dataset: Any, rows: Sequence[int]) -> list[Hashable]:
    """For each row, something that is equal for copies of one example."""
    if isinstance(dataset, InMemoryDataset | MemoryMappedDataset):
        arrays: Sequence[Any] = dataset.tensors
        if sum(array.nbytes for array in arrays) <= _COMPARED_BYTES:
            columns = [_rows_as_bytes(array) for array in arrays]
            return [hash(tuple(column[row].tobytes() for column in columns)) for row in rows]
    return [_place(dataset, row) for row in rows]


def _rows_as_bytes(array: Any) -> Any:
    if isinstance(array, torch.Tensor):
        array = array.detach().cpu().to_dense().reshape(len(array), -1).contiguous()
        return array.flatten().view(torch.uint8).reshape(len(array), -1).numpy()
    return np.asarray(array)


def _place(dataset: Any, row: int) -> Hashable:
    if isinstance(dataset, Subset):
        return _place(dataset.dataset, int(dataset.indices[row]))
    if isinstance(dataset, ConcatDataset):
        part = bisect_right(ends := dataset.cumulative_sizes, row)
        return _place(dataset.datasets[part], row - (ends[part - 1] if part else 0))
    return id(dataset[row]) if type(dataset) is list else (id(dataset), row)

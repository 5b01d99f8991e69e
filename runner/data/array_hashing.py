"""A hash for each row of an array or an Arrow table, without making Python objects of the rows."""

import hashlib
import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from runner.data.array_datasets import in_chunks

Hashes = NDArray[np.uint64]

# The usual odd factor for mixing the bits of a 64-bit hash.
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def combine(*columns: NDArray[Any]) -> Hashes:
    """One hash for each row, from several columns of whole numbers."""
    found = np.zeros(len(columns[0]), np.uint64)
    # In chunks that stay in the CPU's cache.
    for start, chunk in in_chunks(found, 2**17):
        for column in columns:
            chunk ^= column[start : start + len(chunk)].astype(np.uint64, copy=False)
            chunk *= _GOLDEN_RATIO
            chunk ^= chunk >> np.uint64(32)
    return found


def is_among(hashes: NDArray[Any], known: NDArray[Any]) -> NDArray[np.bool_]:
    """As np.isin, but many times faster, since `known` is sorted."""
    if not len(known):
        return np.zeros(len(hashes), bool)
    return np.asarray(known[np.searchsorted(known, hashes) % len(known)] == hashes)


def hash_rows(array: Any) -> Hashes:
    """Each row's words times random factors, summed: universal hashing, which NumPy does fast."""
    array = as_array(array)
    size = single_precision(array[:1]).nbytes
    word = math.gcd(size, 4)
    factors = np.frombuffer(hashlib.shake_128(b"rows").digest(8 * size // word), np.uint64)
    found = np.empty(len(array), np.uint64)
    for start, chunk in in_chunks(array, 2**17):
        rows = np.ascontiguousarray(single_precision(chunk)).reshape(len(chunk), -1)
        found[start : start + len(chunk)] = rows.view(f"u{word}") @ factors
    return found


def as_array(value: Any) -> NDArray[Any]:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    try:
        return value.numpy()
    except (TypeError, RuntimeError):
        value = value.to_dense()
        return np.asarray(
            (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        )


def single_precision(array: NDArray[Any]) -> NDArray[Any]:
    """Machines differ in the last digits of the doubles that they generate."""
    if array.dtype.kind != "f" or array.itemsize == 4:
        return array
    with np.errstate(over="ignore"):
        return array.astype(np.float32)


def hash_arrow_rows(dataset: Any) -> Hashes:
    """Of a dataset of the datasets library, as it is stored: nothing is decoded."""
    # A shuffled or filtered dataset is a list of rows of a table. Gathering those is slow.
    table, indices = dataset.data.table, dataset._indices
    if 50 * len(dataset) < len(table):
        table, indices = dataset.with_format("arrow")[:].combine_chunks(), None
    batches = [combine(*map(_hash_arrow, batch.columns)) for batch in table.to_batches(10_000)]
    found = np.concatenate([np.empty(0, np.uint64), *batches])
    return found if indices is None else found[indices.column(0).to_numpy()]


def _hash_arrow(column: Any) -> Hashes:
    import pyarrow as pa
    from pyarrow.compute import list_value_length

    def are_numbers(values: Any) -> bool:
        return bool(pa.types.is_integer(values.type) or pa.types.is_floating(values.type))

    column = getattr(column, "storage", column)
    nulls, cells = column.is_null().to_numpy(False), list[Any]()
    if are_numbers(column):
        return combine(hash_rows(column.fill_null(0).to_numpy()), nulls)
    if isinstance(column, pa.StructArray):
        return combine(nulls, *map(_hash_arrow, column.flatten()))
    if column.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        cells = column.cast(pa.large_binary()).fill_null(b"").to_numpy(False)
    elif type(column) in (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray):
        inner = column.flatten()
        plain = are_numbers(inner) and not inner.null_count
        values = (single_precision(inner.to_numpy()) if plain else _hash_arrow(inner)).data
        ends = list_value_length(column).fill_null(0).to_numpy().cumsum().tolist()
        cells = [values[start:end] for start, end in pairwise([0, *ends])]
    else:
        cells = [repr(cell).encode() for cell in column.to_pylist()]
    return combine(np.fromiter(map(xxh3_64_intdigest, cells), np.uint64), nulls)

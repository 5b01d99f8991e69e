"""Hashes of a dataset's contents, to notice changed data and to find equal examples."""

import hashlib
import os
from array import array as packed
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset
from xxhash import xxh3_64, xxh3_64_intdigest

from runner.base.seeding import reseed
from runner.data.array_datasets import (
    BatchedDataset,
    InMemoryDataset,
    MemoryMappedDataset,
    in_chunks,
)
from runner.data.array_hashing import (
    Hashes,
    as_array,
    combine,
    hash_arrow_rows,
    hash_rows,
    single_precision,
)
from runner.data.hold_out import Rows

# Reading a larger dataset item by item would take minutes, so its attributes are hashed instead.
_MAX_ITEMS_READ, _MAX_BYTES_READ = 250_000, 2**30
# Of files that together are larger than this, only the sizes and the first blocks are hashed.
_MAX_FILE_BYTES, _BLOCK = 20 * 10**9, 2**16
# Named once: building a union takes longer than hashing a small item.
_ARRAY = torch.Tensor | np.ndarray | np.generic | float
_SEQUENCE, _NAME = list | tuple, str | PurePath


class DatasetHashes(NamedTuple):
    # For each row. Equal for copies of one example, as far as those can be recognised.
    rows: Hashes
    # Changes with any of the contents.
    whole: int


def hash_dataset(dataset: Any, rows: Rows | None = None) -> DatasetHashes:
    """Of these rows, which are sorted and distinct, or of all."""
    rows = np.arange(len(dataset)) if rows is None else rows
    if type(dataset) is Subset:
        source: Any = dataset.dataset
        indices = np.asarray(dataset.indices, np.intp)
        indices = indices if len(rows) == len(indices) else indices[rows]
        if _holds_arrays(source):
            found = combine(*map(hash_rows, source.tensors))[indices]
            return DatasetHashes(found, hash_value(found))
        distinct, places = np.unique(indices, return_inverse=True)
        inner = hash_dataset(source, distinct % len(source))
        return DatasetHashes(inner.rows[places], hash_value([inner.whole, places]))
    if type(dataset) is ConcatDataset:
        parts: list[Any] = dataset.datasets
        by_id = {id(part): part for part in parts if len(part)}
        hashed = {key: hash_dataset(part) for key, part in by_id.items()}
        each = [hashed[id(part)] for part in parts if len(part)]
        every = np.concatenate([part.rows for part in each])
        return DatasetHashes(every[rows], hash_value([[part.whole for part in each], rows]))
    if _holds_arrays(dataset):
        found = combine(*map(hash_rows, dataset.tensors))
        found = found if len(rows) == len(found) else found[rows]
    elif hasattr(dataset, "hash_examples"):
        found = dataset.hash_examples()[rows]
    elif isinstance(dataset, BatchedDataset) or _is_too_large_to_read(dataset, rows):
        # A few items tell this dataset from another of the same length.
        first = _hash_items(dataset, np.arange(min(8, len(dataset))))
        by_place = rows.astype(np.uint64) + np.uint64(hash_value([first, len(dataset)]))
        return DatasetHashes(by_place, hash_attributes(dataset, rows))
    else:
        found = _hash_items(dataset, rows)
    return DatasetHashes(found, hash_value(found))


def _holds_arrays(dataset: Any) -> bool:
    ours = isinstance(dataset, InMemoryDataset | MemoryMappedDataset)
    return ours or type(dataset) is TensorDataset


def hash_files(paths: Sequence[Any]) -> Hashes:
    """For each file, a hash of its bytes. One that cannot be read gets a hash of its name."""
    # Not pathlib, which takes as long as reading a small file.
    sizes = [os.path.getsize(path) if _is_file(path) else 0 for path in paths]  # noqa: PTH202
    found, whole = np.zeros(len(paths), np.uint64), sum(sizes) <= _MAX_FILE_BYTES
    for index, (path, size) in enumerate(zip(paths, sizes, strict=True)):
        try:
            with open(path, "rb", _BLOCK) as file:  # noqa: PTH123
                digest = xxh3_64(file.read(_BLOCK), seed=size)
                more = whole and size > _BLOCK
                for block in iter(partial(file.read, 16 * _BLOCK), b"") if more else ():
                    digest.update(block)
        except OSError:
            digest = xxh3_64(os.fsencode(PurePath(path).name))
        found[index] = digest.intdigest()
    return found


def hash_attributes(dataset: Any, rows: Rows | None = None) -> int:
    """Of the arrays, lists and tables that it holds, and of the files that it names."""
    files: list[Any] = []
    pieces = (p for value in _attributes(dataset, rows, set()) for p in _pieces(value, files))
    return hash_value([_hash_pieces(pieces), hash_files(files)])


def _attributes(dataset: Any, rows: Rows | None, seen: set[int]) -> Iterator[Any]:
    for value in getattr(dataset, "__dict__", {}).values():
        # A lone number or word may be a counter, or the name of a temporary folder.
        if id(value) in seen or (isinstance(value, int | float | str) and not _is_file(value)):
            continue
        seen.add(id(value))
        if isinstance(value, Dataset):
            yield from _attributes(value, None, seen)
        elif rows is not None and isinstance(value, list) and len(value) == len(dataset):
            yield from map(value.__getitem__, rows)
        elif type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy"):
            yield value.to_numpy()
        elif hasattr(value, "to_batches"):
            for batch in value.to_batches():
                yield [buffer for column in batch for buffer in column.buffers()]
        else:
            yield value


def hash_value(value: Any) -> int:
    return _hash_pieces(_pieces(value, []))


def _hash_pieces(pieces: Iterable[Any]) -> int:
    digest = xxh3_64()
    for piece in pieces:
        digest.update(piece or b"")
    return digest.intdigest()


def _is_too_large_to_read(dataset: Any, rows: Rows) -> bool:
    if type(dataset) is list:
        return False
    if _is_arrow(dataset):
        return bool(dataset.data.nbytes > _MAX_BYTES_READ)
    size = sum(len(piece or b"") for piece in _pieces(read_item(dataset, int(rows[0]), "hash"), []))
    return len(rows) > _MAX_ITEMS_READ or size * len(rows) > _MAX_BYTES_READ


def _is_arrow(dataset: Any) -> bool:
    return type(dataset).__module__ == "datasets.arrow_dataset"


def _hash_items(dataset: Any, rows: Rows) -> Hashes:
    if _is_arrow(dataset):
        return hash_arrow_rows(dataset)[rows]
    # Seeding takes as long as reading a small item, so it is done only where it matters.
    random, found, first_rows = is_random(dataset, rows), [], dict[int, int]()
    for row in rows.tolist():
        item = read_item(dataset, row, "hash" if random else None)
        if (plain := _plain_pair(item)) is not None:
            found.append(xxh3_64_intdigest(plain))
            continue
        files: list[Any] = []
        pieces = list(_pieces(item, files))
        if files:
            pieces.append(hash_files(files).tobytes())
        if None in pieces:
            # Part of it is unknown, so it equals only itself.
            place = first_rows.setdefault(id(item), row) if type(dataset) is list else row
            pieces.append(b"%d of %d" % (place, len(dataset)))
            pieces = list(filter(None, pieces))
        found.append(xxh3_64_intdigest(b"".join(pieces)))
    return np.array(found, np.uint64)


def _plain_pair(item: Any) -> bytes | None:
    """The `_pieces` of a float32 tensor with its label, the commonest item, in half the time."""
    if type(item) is tuple and len(item) == 2:
        x, y = item
        if type(x) is torch.Tensor and type(y) is int and x.dtype is torch.float32:
            return as_array(x).tobytes() + b"%d," % y
    return None


def read_item(dataset: Any, row: int, seed: str | None) -> Any:
    try:
        if seed:
            reseed(seed, row)
        return dataset[row]
    except Exception as error:
        # The run reports it, if it gets that far.
        return error


def is_random(dataset: Any, rows: Rows) -> bool:
    """Whether reading an item twice gives different values, as with augmentation."""
    if isinstance(dataset, BatchedDataset):
        return False
    # Several tries, since a flip changes nothing half the time.
    return any(
        len({hash_value(read_item(dataset, row, f"try {number}")) for number in range(4)}) > 1
        for row in rows[:3].tolist()
    )


def _pieces(value: Any, files: list[Any]) -> Iterator[Any]:
    """Its bytes, with None for an object of unknown contents. Paths of files go to `files`."""
    if type(value) is int:
        yield b"%d," % value
    elif isinstance(value, _ARRAY):
        array = as_array(value)
        if array.dtype.hasobject:
            yield from _pieces(array.tolist(), files)
        elif array.nbytes < 2**20:
            yield single_precision(array).tobytes()
        else:
            yield from (single_precision(chunk).tobytes() for _, chunk in in_chunks(array, 2**19))
    elif isinstance(value, _SEQUENCE):
        if numbers := len(value) > 8 and _packed(value):
            yield numbers
        else:
            for part in value:
                yield from _pieces(part, files)
    elif isinstance(value, str) and not _may_be_a_path(value):
        yield value.encode(errors="surrogatepass") + b"\xff"
    elif _is_file(value):
        files.append(value)
    elif isinstance(value, int | str | bytes | PurePath | None):
        yield ascii(_without_folder(value)).encode() + b","
    elif isinstance(value, Mapping):
        yield from _pieces(list(value.values()), files)
    elif is_dataclass(value):
        yield from _pieces([getattr(value, field.name) for field in fields(value)], files)
    elif hasattr(value, "tobytes") or hasattr(value, "to_pybytes"):
        yield value.tobytes() if hasattr(value, "tobytes") else value.to_pybytes()
    else:
        yield None


def _packed(values: Sequence[Any]) -> bytes | None:
    """A list of numbers, such as token ids, all at once."""
    for code in "Iqf" if type(values[0]) in (int, float) else "":
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            return packed(code, values).tobytes() + b"]"
    return None


def _may_be_a_path(text: str) -> bool:
    """Saves asking the file system about each text. No file's name has over 255 characters."""
    return (len(text) < 256 or "/" in text[:256]) and "\n" not in text


def _is_file(path: Any) -> bool:
    # Unlike Path.is_file, it never raises for a long text.
    return isinstance(path, _NAME) and os.path.isfile(path)  # noqa: PTH113


def _without_folder(value: Any) -> Any:
    """The same data may lie elsewhere."""
    is_path = isinstance(value, PurePath) or (isinstance(value, str) and value[:1] == "/")
    return PurePath(value).name if is_path else value


def content_hashes(item: Any) -> Iterator[bytes]:
    """A digest of each number, text and array in an item. Runs store these, so they are fixed."""
    if is_dataclass(item):
        item = [getattr(item, field.name) for field in fields(item)]
    if isinstance(item, str):
        item = _without_folder(item)
    if isinstance(item, Mapping):
        item = list(item.values())
    if isinstance(item, _ARRAY):
        item = single_precision(as_array(item))
        item = item.tolist() if item.dtype.hasobject else item
    if isinstance(item, list | tuple):
        for part in item:
            yield from content_hashes(part)
    elif isinstance(item, int | str | bytes):
        yield hashlib.sha256(ascii(item).encode()).digest()
    elif hasattr(item, "tobytes"):
        yield hashlib.sha256(item.tobytes()).digest()

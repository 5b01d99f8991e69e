"""A digest of the data, to notice when the same keys give other data."""

import hashlib
from typing import Any

import torch

from runner.base.mutation_check import generators_of
from runner.data.array_datasets import BatchedDataset
from runner.data.hashing import content_hashes, read_item
from runner.data.splits import Data, Split

# From each split: so many bytes in a few stretches, or so many items that are read one by one.
_BYTES, _STRETCHES, _ITEMS, _READ_TWICE = 2**23, 16, 64, 8


def fingerprint(data: Data) -> str | None:
    """A digest of a sample, then one of all the data. None if reading the data changes it.

    Older runs stored the first alone, and are compared by it.
    """
    digest = hashlib.blake2b(digest_size=6)
    for split in filter(None, (data.train, data.val, data.test)):
        owners = [split.dataset, split.collate]
        before = generators_of(owners)
        if isinstance(split.dataset, BatchedDataset):
            readings = [list(content_hashes(split.dataset.take(_stretches(split))))]
        else:
            rows = split.rows[:: -(-len(split) // _ITEMS)].tolist()
            readings = [_reading(split.dataset, row) for row in rows]
            if [_reading(split.dataset, r) for r in rows[:_READ_TWICE]] != readings[:_READ_TWICE]:
                return None
        if split.collate and before:
            split.batch(split.rows[:_READ_TWICE], "fingerprint")
        if generators_of(owners) != before:
            return None
        digest.update(repr((len(split), readings)).encode())
    if data.weights is not None:
        digest.update(b"".join(content_hashes(data.weights)))
    return f"{digest.hexdigest()}-{data.plan.digest}"


def _stretches(split: Split) -> torch.Tensor:
    """Neighbours, since a file is read by pages."""
    size = sum(getattr(part, "nbytes", 8) for part in split.dataset[int(split.rows[0])])
    each = max(1, _BYTES // _STRETCHES // max(1, size))
    return torch.cat([rows[:each] for rows in split.rows.tensor_split(_STRETCHES)])


def _reading(dataset: Any, row: int) -> list[bytes]:
    return list(content_hashes(read_item(dataset, row, "fingerprint")))

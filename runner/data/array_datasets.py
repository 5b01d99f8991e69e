"""Datasets of tensors or arrays, which make a whole batch at once by indexing."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# What inputs are: pixels are bytes to scale to 0..1, and tokens stay integers for an embedding.
InputKind = Literal["numbers", "pixels", "tokens"]


class BatchedDataset:
    """Has no randomness, so its items need not be read one by one."""

    def __len__(self) -> int:
        raise NotImplementedError

    def take(self, rows: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def __getitem__(self, row: int) -> tuple[Tensor, ...]:
        return tuple(tensor[0] for tensor in self.take(torch.tensor([row])))


class InMemoryDataset(BatchedDataset):
    """Tensors in the host's memory or a GPU's."""

    def __init__(self, tensors: Sequence[Tensor], pixels: bool = False) -> None:
        """`pixels` says that the first is bytes, to be scaled to 0..1 a batch at a time."""
        self.tensors, self._pixels = tensors, pixels

    def __len__(self) -> int:
        return len(self.tensors[0])

    def take(self, rows: Tensor) -> list[Tensor]:
        batch = [tensor.index_select(0, rows.to(tensor.device)) for tensor in self.tensors]
        if self._pixels:
            # Divide by a tensor: given a number, CUDA multiplies by its reciprocal, which rounds
            # differently from the CPU.
            batch[0] = batch[0] / batch[0].new_full((), 255)
        return batch

    def to(self, device: torch.device) -> "InMemoryDataset":
        return InMemoryDataset([tensor.to(device) for tensor in self.tensors], self._pixels)


class MemoryMappedDataset(BatchedDataset):
    """Arrays, perhaps on the disk, that become tensors when a batch needs them."""

    def __init__(self, inputs: NDArray[Any], targets: NDArray[Any], kind: InputKind) -> None:
        self.tensors, self._kind = (inputs, targets), kind

    def __len__(self) -> int:
        return len(self.tensors[0])

    def take(self, rows: Tensor) -> list[Tensor]:
        inputs, targets = (array[rows.numpy()] for array in self.tensors)
        x = _as_inputs(inputs, self._kind)
        y: Any = targets.tolist() if targets.dtype.kind == "U" else _as_targets(targets)
        return [x / 255 if self._kind == "pixels" else x, y]


def array_dataset(
    inputs: NDArray[Any], targets: NDArray[Any], kind: InputKind = "numbers"
) -> BatchedDataset:
    if isinstance(inputs, np.memmap) or targets.dtype.kind == "U":
        return MemoryMappedDataset(inputs, targets, kind)
    return InMemoryDataset([_as_inputs(inputs, kind), _as_targets(targets)], kind == "pixels")


def in_chunks(array: NDArray[Any], size: int = 2**22) -> Iterator[tuple[int, NDArray[Any]]]:
    """About `size` bytes at a time, each with the number of its first row."""
    rows = max(1, size // max(1, array[:1].nbytes))
    for start in range(0, len(array), rows):
        yield start, array[start : start + rows]


def _as_inputs(array: NDArray[Any], kind: InputKind) -> Tensor:
    dtype = {"tokens": np.int64, "pixels": np.uint8, "numbers": _float(array)}[kind]
    return torch.from_numpy(np.require(array, dtype, ["C", "W", "E"]))


def _as_targets(array: NDArray[Any]) -> Tensor:
    kind = _float(array) if array.dtype.kind == "f" else np.int64
    return torch.from_numpy(np.require(array, kind, ["C", "W", "E"]))


def _float(array: NDArray[Any]) -> type:
    # float64 is kept for trainer.precision=fp64; any other run narrows each batch.
    return np.float64 if array.dtype.kind == "f" and array.itemsize >= 8 else np.float32

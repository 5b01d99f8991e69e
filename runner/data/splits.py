"""The train, val and test splits, made from what a data target returns."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate

from runner.base import console
from runner.base.errors import ConfigError
from runner.base.seeding import permutation, reseed
from runner.data.array_datasets import BatchedDataset, InMemoryDataset
from runner.data.builtin.text import TokenWindows
from runner.data.check_datasets import check_datasets
from runner.data.hashing import content_hashes, identities
from runner.data.hold_out import held_out_size, hold_out
from runner.data.labels import labels_in, targets_in, tensor_in
from runner.data.stream_reader import first_items

_COMPARED_ROWS = 500_000


@dataclass(frozen=True)
class Split:
    """Some of a map-style dataset's items, with the way to batch them."""

    dataset: Any
    rows: torch.Tensor
    collate: Callable[[list[Any]], Any] | None

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def targets(self) -> torch.Tensor:
        reseed("inspect")
        return targets_in(self.dataset, self.rows)

    def batch(self, rows: torch.Tensor, *stream: int | str) -> Any:
        """The dataset's items at `rows`. Each one's randomness comes from `stream` and its row."""
        if self.collate is None and isinstance(self.dataset, BatchedDataset):
            return self.dataset.take(rows)
        items = []
        for row in rows.tolist():
            reseed(*stream, row)
            items.append(self.dataset[row])
        if self.collate:
            return self.collate(items)
        try:
            return default_collate(items)
        except (RuntimeError, TypeError) as error:
            raise ConfigError(
                f"The data's items cannot be stacked into a batch: {str(error).splitlines()[0]}",
                "Make them tensors of one shape, or return a 'collate_fn' that pads them.",
            ) from None


@dataclass(frozen=True)
class Data:
    train: Split
    val: Split | None
    test: Split | None
    # Those of val and test that the target returned itself.
    given: frozenset[str]
    warnings: list[str]
    fingerprint: str | None = None
    # For trainer.sampler=weights: one for each row of `train`.
    weights: torch.Tensor | None = None
    # Makes the stream anew, if the training data is one. `train` then holds its first items.
    stream: Callable[[], Any] | None = None

    def example(self, position: int, key: str) -> torch.Tensor:
        """The first item's input (0) or target (1). `key` is what it is needed for."""
        return tensor_in(self._first, position, key)

    @cached_property
    def _first(self) -> Any:
        reseed("inspect")
        return self.train.dataset[int(self.train.rows[0])]

    @cached_property
    def labels(self) -> set[Any]:
        """The targets in all splits."""
        if self.stream and not hasattr(self.train.dataset, "classes"):
            raise ConfigError(
                "The data is a stream, so its classes cannot be counted.",
                "Add model.num_classes=..., or give the dataset a list named classes.",
            )
        reseed("inspect")
        splits = [split for split in (self.train, self.val, self.test) if split]
        return set().union(*(labels_in(split.dataset, split.rows) for split in splits))

    @property
    def label_names(self) -> set[Any]:
        """The labels if they are text, and otherwise none."""
        first = self._first
        paired = isinstance(first, list | tuple) and len(first) > 1
        return self.labels if paired and isinstance(first[1], str) else set()

    def on(self, device: torch.device, room: int) -> "Data":
        """With the datasets that are plain tensors moved to a GPU, if they take under `room`."""
        splits = {"train": self.train, "val": self.val, "test": self.test}
        plain = {
            name: split
            for name, split in splits.items()
            if split and isinstance(split.dataset, InMemoryDataset) and not split.collate
        }
        datasets = {split.dataset for split in plain.values()}
        if sum(tensor.nbytes for dataset in datasets for tensor in dataset.tensors) > room:
            return self
        moved = {dataset: dataset.to(device) for dataset in datasets}
        changes: dict[str, Any] = {
            name: Split(moved[split.dataset], split.rows.to(device), None)
            for name, split in plain.items()
        }
        return replace(self, **changes)


def make_splits(
    returned: Any,
    target: str,
    val_fraction: float,
    test_fraction: float,
    call: Callable[[], Any] = dict,
) -> Data:
    """Hold val and test out of train where they are missing, the same way for every seed.

    `call` returns the same again, which a stream needs for each pass.
    """
    source_name = f"data._target_={target}"
    parts, stream = check_datasets(returned, source_name), None
    if isinstance(parts["train"], IterableDataset):
        stream, val_fraction, test_fraction = partial(_new_stream, call, source_name), 0, 0
    parts |= {k: first_items(v, k) for k, v in parts.items() if isinstance(v, IterableDataset)}
    collate = parts.get("collate_fn")
    wrapped: dict[int, InMemoryDataset] = {}

    def split(dataset: Any, rows: torch.Tensor | None = None) -> Split:
        rows = torch.arange(len(dataset)) if rows is None else rows
        while type(dataset) is Subset:
            dataset, rows = dataset.dataset, torch.as_tensor(dataset.indices)[rows]
        if type(dataset) is TensorDataset:
            dataset = wrapped.setdefault(id(dataset), InMemoryDataset(dataset.tensors))
        return Split(dataset, rows, collate)

    # Test first, so that it does not depend on the size of val.
    fractions = {"test": test_fraction, "val": val_fraction}
    rows = _choose_rows(parts, {k: share for k, share in fractions.items() if k not in parts})
    left, plain = rows["train"], parts.get("train_eval", parts["train"])
    held = {
        name: split(parts[name]) if name in parts else split(plain, rows[name])
        for name in fractions
        if name in parts or name in rows
    }
    given = frozenset(parts.keys() & {"val", "test"})
    warnings = [
        f"Reading a {name} item twice gave different values, as augmentation would. Its noise is "
        f"held fixed. Return {repr(name) if name in given else repr('train_eval')} without it."
        for name, part in held.items()
        if _is_random(part)
    ]
    train = split(parts["train"], left)
    source = split(parts["train_eval"], left) if "train_eval" in parts else train
    warnings += _overlap_warnings(train, held, source) if held else []
    if stream and "val" not in held:
        warnings.append("Nothing is held out of a stream. To validate, return a 'val' beside it.")
    weights = parts["weights"][left] if "weights" in parts else None
    return Data(train, held.get("val"), held.get("test"), given, warnings, None, weights, stream)


def _choose_rows(parts: Mapping[str, Any], fractions: dict[str, float]) -> dict[str, torch.Tensor]:
    """The rows of `train` that stay, and those that are held out for each split."""
    fractions = {name: fraction for name, fraction in fractions.items() if fraction}
    size = left = len(parts["train"])
    for name, fraction in fractions.items():
        left -= held_out_size(fraction, size)
        if left <= 0:
            raise ConfigError(
                f"trainer.{name}_fraction={fraction} leaves none of the {size:,} "
                "examples to train on.",
                f"Lower it, or hold none out (trainer.{name}_fraction=0).",
            )
    # Neighbouring windows of a text are alike, so there the end is held out.
    is_text = isinstance(parts["train"], TokenWindows)
    order = np.arange(size)[::-1] if is_text else permutation(size, "held out").numpy()
    return {name: torch.from_numpy(rows) for name, rows in hold_out(order, fractions).items()}


def _new_stream(call: Callable[[], Any], source: str) -> Any:
    with console.silenced():
        return check_datasets(call(), source)["train"]


def _is_random(split: Split) -> bool:
    if isinstance(split.dataset, BatchedDataset):
        return False
    # Several tries, since a flip changes nothing half the time.
    for row in split.rows[:3].tolist():
        readings = []
        for attempt in range(4):
            reseed("twice", attempt, row)
            readings.append(list(content_hashes(split.dataset[row])))
        if any(reading != readings[0] for reading in readings):
            return True
    return False


def _overlap_warnings(train: Split, held: Mapping[str, Split], source: Split) -> Iterator[str]:
    """Held-out splits that repeat training examples. `source` is `train` without augmentation."""
    if len(train) > _COMPARED_ROWS:
        return
    known = set(identities(train.dataset, train.rows.tolist()))
    if source is not train:
        known.update(identities(source.dataset, source.rows.tolist()))
    for name, split in held.items():
        rows = split.rows[:_COMPARED_ROWS].tolist()
        copies = sum(key in known for key in identities(split.dataset, rows))
        # Real data has a few.
        if copies > len(rows) // 100:
            yield (
                f"{copies:,} of {len(rows):,} {name} examples are repeats of training examples, so "
                f"{name}/ flatters a model that memorises.\nIf they were repeated on purpose, "
                f"return a '{name}' that was split off before that."
            )

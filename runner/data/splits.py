"""The train, val and test splits, made from what a data target returns."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate

from runner.base import console
from runner.base.errors import ConfigError
from runner.base.seeding import reseed
from runner.data.array_datasets import BatchedDataset, InMemoryDataset
from runner.data.check_datasets import check_datasets
from runner.data.labels import labels_in, targets_in, tensor_in
from runner.data.split_plan import SplitPlan, plan_splits
from runner.data.stream_reader import first_items

if TYPE_CHECKING:
    from runner.data.table_encoding import TableEncoding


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
    plan: SplitPlan
    # Those that are yet to be printed, and those that were printed while the data was loaded.
    warnings: list[str]
    printed_warnings: tuple[str, ...] = ()
    fingerprint: str | None = None
    # For trainer.sampler=weights: one for each row of `train`.
    weights: torch.Tensor | None = None
    # Makes the stream anew, if the training data is one. `train` then holds its first items.
    stream: Callable[[], Any] | None = None
    table_encoding: "TableEncoding | None" = None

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
    group_duplicates: bool = True,
    plan: SplitPlan | None = None,
) -> Data:
    """Hold val and test out of train where they are missing, the same way for every seed.

    `call` returns the same again, which a stream needs for each pass. `plan` is that of an
    earlier load of the same data, which saves reading all of it again.
    """
    source_name = f"data._target_={target}"
    parts = {name: _packed(part) for name, part in check_datasets(returned, source_name).items()}
    streams = {name: part for name, part in parts.items() if isinstance(part, IterableDataset)}
    stream = partial(_new_stream, call, source_name) if "train" in streams else None
    parts |= {name: first_items(part, name) for name, part in streams.items()}
    collate = parts.get("collate_fn")
    wrapped: dict[int, InMemoryDataset] = {}

    def split(dataset: Any, rows: torch.Tensor | None = None) -> Split:
        rows = torch.arange(len(dataset)) if rows is None else rows
        while type(dataset) is Subset:
            indices = np.asarray(dataset.indices, np.intp)
            dataset, rows = dataset.dataset, torch.from_numpy(indices[rows.numpy()])
        if type(dataset) is TensorDataset:
            dataset = wrapped.setdefault(id(dataset), InMemoryDataset(dataset.tensors))
        return Split(dataset, rows, collate)

    if not plan or plan.size != len(parts["train"]):
        # Test first, so that it does not depend on the size of val.
        fractions = {} if stream else {"test": test_fraction, "val": val_fraction}
        plan = plan_splits(parts, streams, fractions, group_duplicates)
    rows = {name: torch.from_numpy(own) for name, own in plan.rows.items()}
    given = frozenset(parts.keys() & {"val", "test"})
    plain = parts.get("train_eval", parts["train"])
    held = {name: split(parts[name]) for name in given}
    held |= {name: split(plain, own) for name, own in rows.items() if name != "train"}
    warnings = list(plan.warnings)
    if stream and "val" not in held:
        warnings.append("Nothing is held out of a stream. To validate, return a 'val' beside it.")
    return Data(
        split(parts["train"], rows["train"]),
        held.get("val"),
        held.get("test"),
        given,
        plan,
        warnings,
        weights=parts["weights"][rows["train"]] if "weights" in parts else None,
        stream=stream,
        table_encoding=getattr(parts["train"], "table_encoding", None),
    )


def _packed(part: Any) -> Any:
    """The long list of indices that `random_split` makes is slow to read, so it is read once."""
    if type(part) is Subset and type(part.indices) is list:
        return Subset(_packed(part.dataset), array("q", part.indices))
    return part


def _new_stream(call: Callable[[], Any], source: str) -> Any:
    with console.silenced():
        return check_datasets(call(), source)["train"]

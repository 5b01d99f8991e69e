"""The targets in a dataset's items."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch

from runner.base import console
from runner.base.errors import ConfigError
from runner.data.array_datasets import InMemoryDataset, MemoryMappedDataset
from runner.data.builtin.npy_files import in_chunks

AFFIRMING = ("yes", "y", "true", "t", "positive", "pos", "+")


def class_order(labels: Mapping[Any, Sequence[Any]], void: Collection[Any] = ()) -> list[Any]:
    """The training split's classes in the order of their numbers. `labels` are by split."""
    counts = Counter(label for label in labels["train"] if label not in void)
    for split, own in labels.items():
        if missing := set(own) - {*counts, *void}:
            raise ConfigError(
                f"The {split} split has the class {min(missing)}, which train lacks.",
                "Add examples of it to train, or remove them there.",
            )
    if len(order := sorted(counts)) < 2:
        raise ConfigError("The target has only one class.", "Choose another data.target.")
    if len(order) == 2 and isinstance(order[0], str):
        # Precision, recall and F1 are those of class 1.
        order.sort(key=lambda word: (word.casefold() in AFFIRMING, -counts[word]))
    listed = ", ".join(f"{label} ({counts[label]:,})" for label in order[:8])
    console.say(f"Classes in order, with their training rows: {listed}" + ", ..." * bool(order[8:]))
    return order


def targets_in(dataset: Any, rows: torch.Tensor) -> torch.Tensor:
    """Those of these rows, end to end."""
    if isinstance(dataset, InMemoryDataset):
        return dataset.tensors[1][rows].cpu().flatten()
    try:
        if isinstance(dataset, MemoryMappedDataset):
            return torch.as_tensor(dataset.tensors[1][rows.numpy()]).flatten()
        items = map(dataset.__getitem__, rows.tolist())
        return torch.cat([tensor_in(item, 1, "").flatten() for item in items])
    except (ConfigError, TypeError):
        raise ConfigError(
            "Classes are to be counted, but the data's items are not (input, class) pairs.",
            "Return such pairs, or dicts with 'labels', with the classes as numbers.",
        ) from None


def labels_in(dataset: Any, rows: torch.Tensor) -> set[Any]:
    # Image datasets list their classes, which saves decoding every file.
    if isinstance(getattr(dataset, "classes", None), Sized):
        return set(range(len(dataset.classes)))
    found: set[Any] = set()
    if isinstance(dataset, InMemoryDataset | MemoryMappedDataset):
        inputs, targets = dataset.tensors[:2]
        array: Any = targets.numpy(force=True) if isinstance(targets, torch.Tensor) else targets
        for _, chunk in in_chunks(array):
            found.update(np.unique(chunk).tolist())
        # A language model embeds its inputs in the vocabulary that it predicts.
        tokens = inputs.ndim == 2 and inputs.shape == targets.shape and "int" in str(inputs.dtype)
        return found | set(range(int(inputs.max()) + 1)) if tokens else found
    for item in map(dataset.__getitem__, rows.tolist()):
        named = isinstance(item, list | tuple) and isinstance(item[1], str)
        found.update([item[1]] if named else tensor_in(item, 1, "num_classes").flatten().tolist())
    return found


def tensor_in(item: Any, position: int, key: str) -> torch.Tensor:
    try:
        if isinstance(item, Mapping):
            item = [item.get("input_ids"), item.get("labels", item.get("label"))]
        if not isinstance(item, list | tuple):
            raise TypeError
        return torch.as_tensor(item[position])
    except (TypeError, ValueError, IndexError, RuntimeError):
        raise ConfigError(
            f"The model takes {key}, but the data's items are not (input, target) pairs of "
            "numbers to read it from.",
            f"Give it in the config (model.{key}=...), or return such pairs.",
        ) from None

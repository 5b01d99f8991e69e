"""Finding the labels in a dataset, and numbering its classes."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch

from runner.base import console
from runner.base.errors import ConfigError
from runner.data.array_datasets import InMemoryDataset, MemoryMappedDataset, in_chunks
from runner.data.files import first_few

POSITIVE_WORDS = ("yes", "y", "true", "t", "positive", "pos", "+")
_USUAL_VOIDS = (255, 65535)
# Surveys write these for `no answer`.
_NINES = (9, 99, 999)
USE_REGRESSION = "To predict numbers, use task=regression."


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
        order.sort(key=lambda word: (word.casefold() in POSITIVE_WORDS, -counts[word]))
    listed = first_few([f"{label} ({counts[label]:,})" for label in order], 8)
    console.say(f"Classes in order, with their training rows: {listed}")
    return order


def void_label(labels: Collection[Any]) -> int | None:
    """A label that seems to mark examples which have none, as -1, 9 or 255 do beside 0, 1 and 2."""
    ordered = sorted(label for label in labels if isinstance(label, int))
    negative, rest = [n for n in ordered if n < 0], [n for n in ordered if n >= 0]
    if negative and len(rest) >= 2:
        below_a_gap = negative[0] < -rest[-1] and negative[0] + 1 not in negative
        if len(negative) == 1 or below_a_gap:
            return negative[0]
    # One or two labels at the top, with a gap below them.
    for others in (rest[:-1], rest[:-2]):
        if len(others) >= 2:
            far = rest[len(others)] >= 2 * others[-1] + 50
            if far or (rest[-1] in _USUAL_VOIDS and rest[len(others)] > others[-1] + 10):
                return rest[-1]
            # After classes that are numbered in turn, a smaller gap is enough.
            in_turn = others[0] <= 1 and others[-1] - others[0] == len(others) - 1
            least = others[-1] + 2 if rest[-1] in _NINES else 2 * others[-1] + 3
            if in_turn and rest[len(others)] >= least:
                return rest[-1]
    return None


def refuse_void_label(labels: Collection[Any]) -> None:
    """`labels` are the distinct ones, without those that the task ignores."""
    if (void := void_label(labels)) is not None:
        others = first_few(sorted(set(labels) - {void}), 5)
        raise ConfigError(
            f"The label {void} stands apart from the others ({others}): it may mean `no label`.",
            f"If its examples should not count, add task.ignore_index={void}. If it is a class, "
            "add task.void_is_class=true.",
        )


def class_numbers(
    name: str, classes: Sequence[Any], labels: int, ignored: int, void_is_class: bool
) -> list[int]:
    """0, 1, 2 and so on, without `ignored`. First checks the classes found among so many labels."""
    if (count := len(classes)) > max(10, labels // 5):
        console.warn(f"{name} has {count:,} classes among {labels:,} labels.\n{USE_REGRESSION}")
    if not void_is_class:
        refuse_void_label(classes)
    return [number for number in range(count + 1) if number != ignored][:count]


def targets_in(dataset: Any, rows: torch.Tensor) -> torch.Tensor:
    """The targets of these rows, flattened into one tensor."""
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
    """The distinct labels."""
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
    """An item's input (0) or target (1). `key` is the model's key that it is needed for."""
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

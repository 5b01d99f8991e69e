"""From what a data target returns to the train, val and test splits."""

import math
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate

from runner.errors import ConfigError, closest
from runner.seeding import permutation, reseed

_KEYS = ("train", "val", "test", "collate_fn", "train_eval")


@dataclass(frozen=True)
class Split:
    """Some of a map-style dataset's items, with the way to batch them."""

    dataset: Any
    rows: torch.Tensor
    collate: Callable[[list[Any]], Any] | None

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, positions: torch.Tensor, *stream: int | str) -> Any:
        """The items at `positions`. Each one's randomness comes from `stream` and its row."""
        rows = self.rows[positions]
        if self.collate is None and type(self.dataset) is TensorDataset:
            return [tensor[rows] for tensor in self.dataset.tensors]
        items = []
        for row in rows.tolist():
            reseed(*stream, row)
            items.append(self.dataset[row])
        return (self.collate or default_collate)(items)


@dataclass(frozen=True)
class Data:
    train: Split
    val: Split | None
    test: Split | None
    # Those of val and test that the target returned itself.
    given: frozenset[str]

    @cached_property
    def input_shape(self) -> tuple[int, ...]:
        reseed("inspect")
        item = self.train.dataset[int(self.train.rows[0])]
        return tuple(_tensor_in(item, 0, "input_shape").shape)

    @cached_property
    def num_classes(self) -> int:
        """The highest target in any split, plus one."""
        reseed("inspect")
        splits = [split for split in (self.train, self.val, self.test) if split]
        return 1 + max(_highest_target(split) for split in splits)


def make_splits(returned: Any, target: str, val_fraction: float, test_fraction: float) -> Data:
    """Hold val and test out of train where they are missing, the same way for every seed."""
    parts = _checked(returned, f"data._target_={target}")
    collate = parts.get("collate_fn")

    def split(dataset: Any, rows: torch.Tensor | None = None) -> Split:
        rows = torch.arange(len(dataset)) if rows is None else rows.sort().values
        while type(dataset) is Subset:
            dataset, rows = dataset.dataset, torch.as_tensor(dataset.indices)[rows]
        return Split(dataset, rows, collate)

    size = len(parts["train"])
    left = permutation(size, "held out")
    held: dict[str, Split] = {}
    # Test first, so that it does not depend on the size of val.
    for name, fraction in (("test", test_fraction), ("val", val_fraction)):
        if name in parts:
            held[name] = split(parts[name])
        elif fraction:
            wanted = math.ceil(Fraction(str(fraction)) * size)
            if wanted >= len(left):
                raise ConfigError(
                    f"trainer.{name}_fraction={fraction} leaves none of the {size:,} "
                    "examples to train on.",
                    f"Lower it, or hold none out (trainer.{name}_fraction=0).",
                )
            held[name] = split(parts.get("train_eval", parts["train"]), left[:wanted])
            left = left[wanted:]
    given = frozenset(parts.keys() & {"val", "test"})
    return Data(split(parts["train"], left), held.get("val"), held.get("test"), given)


def _checked(returned: Any, source: str) -> dict[str, Any]:
    fix = "Return {'train': dataset}, and perhaps " + ", ".join(_KEYS[1:]) + "."
    if not isinstance(returned, Mapping):
        raise ConfigError(f"{source} returned a {type(returned).__name__}, not a mapping.", fix)
    parts = {name: part for name, part in returned.items() if part is not None}
    for name, part in parts.items():
        if name not in _KEYS:
            guess = "val" if str(name).startswith("val") else closest(str(name), _KEYS)
            hint = f"Did you mean '{guess}'? " if guess else ""
            raise ConfigError(f"{source} returned the unknown key '{name}'.", hint + fix)
        if name == "collate_fn":
            continue
        indexed = isinstance(part, Sized) and hasattr(part, "__getitem__")
        if not indexed or isinstance(part, IterableDataset):
            raise ConfigError(
                f"{source} returned a {type(part).__name__} as '{name}'.",
                "Return a map-style dataset, with __len__ and __getitem__; the runner batches it.",
            )
        if not len(part):
            raise ConfigError(f"{source} returned an empty '{name}'.", "Give it examples.")
    if "train" not in parts:
        raise ConfigError(f"{source} returned no 'train'.", fix)
    if len(parts.get("train_eval", parts["train"])) != len(parts["train"]):
        raise ConfigError(
            f"{source} returned {len(parts['train']):,} examples in 'train' and "
            f"{len(parts['train_eval']):,} in 'train_eval'.",
            "'train_eval' is the same examples in the same order, without augmentation.",
        )
    return parts


def _highest_target(split: Split) -> int:
    dataset = split.dataset
    if type(dataset) is TensorDataset:
        return int(_tensor_in(dataset.tensors, 1, "num_classes")[split.rows].max())
    # Image datasets list their classes, which saves decoding every file.
    if isinstance(getattr(dataset, "classes", None), Sized):
        return len(dataset.classes) - 1
    rows = split.rows.tolist()
    return max(int(_tensor_in(dataset[row], 1, "num_classes").max()) for row in rows)


def _tensor_in(item: Any, position: int, key: str) -> torch.Tensor:
    try:
        if not isinstance(item, list | tuple):
            raise TypeError
        return torch.as_tensor(item[position])
    except (TypeError, ValueError, IndexError, RuntimeError):
        raise ConfigError(
            f"The model takes {key}, but the data's items are not (input, target) pairs of "
            "numbers to read it from.",
            f"Give it in the config (model.{key}=...), or return such pairs.",
        ) from None

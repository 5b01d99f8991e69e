"""Checking the mapping of datasets that a data target returns."""

from collections.abc import Mapping, Sized
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from runner.base import console
from runner.base.errors import ConfigError, closest

_KEYS = ("train", "val", "test", "collate_fn", "train_eval", "weights")


def check_datasets(returned: Any, source: str) -> dict[str, Any]:
    fix = "Return {'train': dataset}, and perhaps " + ", ".join(_KEYS[1:]) + "."
    if not isinstance(returned, Mapping):
        raise ConfigError(f"{source} returned a {type(returned).__name__}, not a mapping.", fix)
    parts = _adapt_hugging_face(returned)
    for name, part in parts.items():
        if name not in _KEYS:
            guess = "val" if str(name).startswith("val") else closest(str(name), _KEYS)
            hint = f"Did you mean '{guess}'? " if guess else ""
            raise ConfigError(f"{source} returned the unknown key '{name}'.", hint + fix)
        if name in ("collate_fn", "weights") or isinstance(part, IterableDataset):
            continue
        if not (isinstance(part, Sized) and hasattr(part, "__getitem__")):
            raise ConfigError(
                f"{source} returned a {type(part).__name__} as '{name}'.",
                "Return a map-style dataset, with __len__ and __getitem__, or an IterableDataset; "
                "the runner batches it.",
            )
        if isinstance(part, tuple) and len(part) == 2 and all(hasattr(p, "shape") for p in part):
            raise ConfigError(
                f"{source} returned two arrays as '{name}'.", "Return TensorDataset(x, y)."
            )
        if not len(part):
            raise ConfigError(f"{source} returned an empty '{name}'.", "Give it examples.")
    if "train" not in parts:
        raise ConfigError(f"{source} returned no 'train'.", fix)
    if isinstance(parts["train"], IterableDataset):
        return {name: part for name, part in parts.items() if name not in ("train_eval", "weights")}
    if "weights" in parts:
        parts["weights"] = _weights(parts["weights"], len(parts["train"]), source)
    if len(parts.get("train_eval", parts["train"])) != len(parts["train"]):
        raise ConfigError(
            f"{source} returned {len(parts['train']):,} examples in 'train' and "
            f"{len(parts['train_eval']):,} in 'train_eval'.",
            "'train_eval' is the same examples in the same order, without augmentation.",
        )
    return parts


def _adapt_hugging_face(returned: Mapping[Any, Any]) -> dict[str, Any]:
    """The datasets library names its splits differently, and gives lists in place of tensors."""
    parts: dict[str, Any] = {}
    for name, part in returned.items():
        if name in ("validation", "valid", "dev", "eval") and "val" not in {*returned, *parts}:
            name = "val"
        if hasattr(part, "with_format") and hasattr(part, "column_names"):
            if name not in _KEYS:
                console.warn(f"The data's split '{name}' is left out. Rename it to use it.")
                continue
            if name == "test" and is_unlabelled(part):
                continue
            # A collate_fn is written for the items as they are.
            if "collate_fn" not in returned and getattr(part, "format", {}).get("type") is None:
                part = part.with_format("torch")
        if part is not None:
            parts[name] = part
    return parts


def is_unlabelled(test: Any, columns: tuple[str, ...] = ("label", "labels")) -> bool:
    """Whether its labels are all -1, as in the test splits of public benchmarks."""
    rows = list(islice(test, 500))
    hidden = any(all(np.array_equal(row.get(name), -1) for row in rows) for name in columns)
    if hidden:
        console.warn("The test split's labels are -1, which hides them, so it is left out.")
    return hidden


def _weights(given: Any, size: int, source: str) -> torch.Tensor:
    weights = torch.from_numpy(np.array(given, dtype=np.float64))
    if weights.shape != (size,) or not (weights >= 0).all() or not 0 < weights.sum() < np.inf:
        raise ConfigError(
            f"{source} returned 'weights' that are not {size:,} finite numbers of 0 or more.",
            "Give one for each example of 'train', and not 0 for all.",
        )
    return weights

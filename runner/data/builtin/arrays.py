"""`data=arrays`: inputs and labels in one .npz file, or in a folder of .npy files."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.base import console
from runner.base.errors import ConfigError
from runner.data.array_datasets import InputKind, array_dataset, in_chunks
from runner.data.builtin.npy_files import read_npy, read_npz
from runner.data.files import existing_path, first_few, split_named, visible_children
from runner.data.labels import USE_REGRESSION, class_numbers
from runner.tasks import IGNORED_TARGET

_ROLES = dict.fromkeys(("x", "input", "inputs", "data", "features", "images", "arr0"), "x")
_ROLES |= dict.fromkeys(("y", "label", "labels", "target", "targets", "arr1"), "y")
_NAMING = "Name them x and y, or x_train and y_train; x_val, y_val, x_test and y_test may follow."


@dataclass
class _NamedArray:
    array: NDArray[Any]
    # For messages.
    name: str


def load(
    given: str,
    tokens: bool | None,
    pixels: bool | None,
    classify: bool,
    ignored: int,
    void_is_class: bool,
) -> dict[str, Any]:
    splits = _by_split(_read(existing_path(given)), given)
    for x, y in splits.values():
        _check_pair(x, y, splits["train"][0])
    x, y = splits["train"]
    integers = x.array.dtype.kind in "iu" and y.array.dtype.kind in "iu"
    language = integers and x.array.ndim == 2 and x.array.shape == y.array.shape and classify
    if classify and not language:
        _number_classes({split: y for split, (_, y) in splits.items()}, ignored, void_is_class)
    kind = _kind(x, language if tokens is None else tokens, pixels)
    return {split: array_dataset(x.array, y.array, kind) for split, (x, y) in splits.items()}


def _kind(x: _NamedArray, tokens: bool, pixels: bool | None) -> InputKind:
    if tokens and x.array.dtype.kind not in "iu":
        raise ConfigError(
            f"data.tokens=true, but {x.name} holds {x.array.dtype}.", "Save integers."
        )
    if tokens:
        return "tokens"
    if pixels and x.array.dtype != np.uint8:
        raise ConfigError(f"data.pixels=true, but {x.name} holds {x.array.dtype}.", "Save uint8.")
    if pixels is not None:
        return "pixels" if pixels else "numbers"
    # Bytes also hold flags and small counts, which scaling would all but erase.
    small = 1 if x.array.ndim > 2 else 127
    if x.array.dtype == np.uint8 and any(chunk.max() > small for _, chunk in in_chunks(x.array)):
        console.say(
            f"{x.name} is taken as pixels, and divided by 255. data.pixels=false stops that."
        )
        return "pixels"
    return "numbers"


def _read(path: Path) -> dict[str, _NamedArray]:
    if path.is_file() and path.suffix.lower() != ".npy":
        arrays = read_npz(path)
        return {name: _NamedArray(array, f"{name} in {path}") for name, array in arrays.items()}
    # One .npy file stands for those beside it.
    files = visible_children(path if path.is_dir() else path.parent)
    named = [file for file in files if file.suffix.lower() == ".npy"]
    if path.is_file() and not _role(path.stem):
        raise ConfigError(f"{path} is one array, and inputs and labels are two.", _NAMING)
    if not named and len(archives := [f for f in files if f.suffix.lower() == ".npz"]) == 1:
        return _read(archives[0])
    return {
        file.stem: _NamedArray(read_npy(file) if _role(file.stem) else np.empty(0), str(file))
        for file in named
    }


def _role(name: str) -> tuple[str, str] | None:
    """(split, x or y), from a name like X_train or test-labels."""
    words = re.split(r"[_\-. ]+", name.lower().replace("arr_", "arr"))
    splits = [split for word in words if (split := split_named(word))]
    others = [word for word in words if not split_named(word)]
    if len(splits) > 1 or len(others) != 1 or others[0] not in _ROLES:
        return None
    return splits[0] if splits else "train", _ROLES[others[0]]


def _by_split(
    arrays: dict[str, _NamedArray], given: str
) -> dict[str, tuple[_NamedArray, _NamedArray]]:
    found: dict[tuple[str, str], _NamedArray] = {}
    for name, named in arrays.items():
        if role := _role(name):
            if role in found:
                raise ConfigError(
                    f"{found[role].name} and {named.name} could both be the {role[0]} {role[1]}.",
                    "Keep one.",
                )
            found[role] = named
    splits = dict.fromkeys(["train", *(split for split, _ in found)])
    for split in splits:
        for letter, what in (("x", "inputs"), ("y", "labels")):
            if (split, letter) not in found:
                names = ", ".join(arrays) or "no arrays"
                raise ConfigError(
                    f"data.path={given} has no {split} {what}: it holds {names}.", _NAMING
                )
    if unused := [name for name in arrays if not _role(name)]:
        console.warn(f"data.path={given} also holds {', '.join(unused)}, which is not used.")
    return {split: (found[split, "x"], found[split, "y"]) for split in splits}


def _check_pair(x: _NamedArray, y: _NamedArray, train: _NamedArray) -> None:
    if y.array.dtype.kind == "S":
        y.array = np.char.decode(y.array, "utf-8", "backslashreplace")
    for named, kinds in ((x, "biuf"), (y, "biufUS")):
        if named.array.dtype.kind not in kinds or not named.array.ndim or not named.array.size:
            raise ConfigError(
                f"{named.name} has shape {named.array.shape} and type {named.array.dtype}.",
                "It must hold real numbers, a row for each example.",
            )
    if x.array.ndim == 1:
        x.array = x.array[:, None]
    if y.array.shape in ((len(x.array), 1), (1, len(x.array))):
        y.array = y.array.reshape(-1)
    if len(x.array) != len(y.array):
        raise ConfigError(
            f"{x.name} has {len(x.array):,} rows, but {y.name} has {len(y.array):,}.",
            "Give one label for each input.",
        )
    only_one_has_bytes = (x.array.dtype == np.uint8) != (train.array.dtype == np.uint8)
    if x.array.shape[1:] != train.array.shape[1:] or only_one_has_bytes:
        raise ConfigError(
            f"{x.name} has {x.array.dtype} rows of shape {x.array.shape[1:]}, but {train.name} "
            f"{train.array.dtype} ones of shape {train.array.shape[1:]}.",
            "Prepare every split in the same way.",
        )
    for named in (x, y):
        for start, chunk in in_chunks(named.array) if named.array.dtype.kind == "f" else ():
            if not (finite := np.isfinite(chunk)).all():
                place = tuple(np.argwhere(~finite)[0])
                value = "NaN" if np.isnan(chunk[place]) else "an infinite value"
                raise ConfigError(
                    f"{named.name} holds {value} in row {start + place[0]:,} (from 0).",
                    "Fill it in, or remove that example.",
                )


def _number_classes(labels: dict[str, _NamedArray], ignored: int, void_is_class: bool) -> None:
    """Number the classes 0, 1, 2 and so on, in their own order."""
    for named in labels.values():
        array = named.array = np.asarray(named.array)
        one_hot = array.ndim == 2 and array.dtype.kind in "biuf" and np.isin(array, (0, 1)).all()
        if one_hot and (array.sum(axis=1) == 1).all():
            array = named.array = array.argmax(axis=1)
        if array.dtype.kind == "f" and (fractions := array[array != array.round()]).size:
            raise ConfigError(
                f"{named.name} holds {fractions[0]:g}, which is not a class.", USE_REGRESSION
            )
        named.array = array if array.dtype.kind == "U" else array.astype(np.int64)
    present = {split: np.unique(named.array).tolist() for split, named in labels.items()}
    void = list({IGNORED_TARGET, ignored})
    classes = [value for value in present["train"] if value not in void]
    named = labels["train"]
    numeric = named.array.dtype.kind != "U"
    for split, values in present.items():
        if missing := sorted(set(values) - {*classes, *void}):
            raise ConfigError(
                f"{labels[split].name} has the class {missing[0]}, which train lacks.",
                "Add examples of it to train, or remove them here. "
                + (USE_REGRESSION if numeric else ""),
            )
    numbers = list(range(len(classes)))
    if numeric:
        numbers = class_numbers(named.name, classes, named.array.size, ignored, void_is_class)
    if classes != numbers:
        listed = first_few(classes, 5)
        console.say(f"The labels {listed} are classes {numbers[0]} to {numbers[-1]}.")
        for named in labels.values():
            found = np.take(numbers, np.searchsorted(classes, named.array), mode="clip")
            named.array = (
                np.where(np.isin(named.array, void), named.array, found) if numeric else found
            )

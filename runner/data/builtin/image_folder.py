"""`data=image_folder`: a folder for each class, with or without train, val and test above them."""

import os
import struct
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from runner.base import console
from runner.base.errors import ConfigError
from runner.data.array_hashing import Hashes, combine
from runner.data.files import (
    existing_path,
    files_under,
    normalized_name,
    split_named,
    splits_by_name,
    visible_children,
    warn_left_out,
    without_duplicates,
)
from runner.data.hashing import hash_files

_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".avif"}
_SUFFIXES |= {".ppm", ".pgm", ".heic", ".heif"}
# Not every format that Pillow knows: some start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
# Up to this many are decoded before training. Beyond that, a broken one shows when it is read.
_CHECKED_FIRST = 2000
_LAYOUT = "Use a folder for each class (cats/1.jpg), perhaps under train, val and test."


@dataclass(frozen=True)
class Images:
    # Arrays rather than lists, which each loader worker would slowly copy.
    paths: NDArray[np.bytes_]
    labels: NDArray[np.int64]
    classes: list[str]
    size: int
    crop: int = 0
    flip: bool = False

    def __len__(self) -> int:
        return len(self.paths)

    def hash_examples(self) -> Hashes:
        return combine(hash_files(list(map(os.fsdecode, self.paths.tolist()))), self.labels)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        pixels = read_image(os.fsdecode(bytes(self.paths[row])), self.size)
        image = torch.from_numpy(pixels).permute(2, 0, 1) / 255
        if self.crop:
            top, left = torch.randint(2 * self.crop + 1, (2,)).tolist()
            image = torch.nn.functional.pad(image, [self.crop] * 4, mode="replicate")
            image = image[:, top : top + self.size, left : left + self.size]
        if self.flip and torch.rand(()) < 0.5:
            image = image.flip(2)
        return image, int(self.labels[row])


def load(given: str, size: int, crop: int, flip: bool) -> dict[str, Any]:
    root = existing_path(given)
    if not root.is_dir():
        raise ConfigError(f"data.path={given} is a file.", _LAYOUT)
    left_out: list[Path] = []
    # Unzipping often leaves one more folder around the set.
    while (inner := _only_folder(root)) and not split_named(inner.name):
        root = inner
    found = {
        split: _by_class(folder, left_out) for split, folder in _splits(root, left_out).items()
    }
    warn_left_out(left_out, "not images")
    classes = list(found["train"])
    if len(classes) < 2:
        raise ConfigError(f"data.path={given} has fewer than two classes to train on.", _LAYOUT)
    splits: dict[str, Any] = {}
    for split, files in found.items():
        for name in files.keys() - classes:
            raise ConfigError(
                f"{files[name][0]} is of the class {name}, which train lacks.",
                "Add that class to train, or remove it here.",
            )
        paths = np.array([os.fsencode(file) for listed in files.values() for file in listed])
        labels = np.repeat([classes.index(name) for name in files], list(map(len, files.values())))
        splits[split] = Images(paths, labels, classes, size)
    if sum(map(len, splits.values())) <= _CHECKED_FIRST:
        for images in splits.values():
            for row in range(len(images)):
                images[row]
    train = splits["train"]
    return {**splits, "train": replace(train, crop=crop, flip=flip), "train_eval": train}


def _only_folder(folder: Path) -> Path | None:
    """Its one subfolder, if that holds folders and there is no image beside it."""
    found = [path for path in visible_children(folder) if path.is_dir() or _is_image(path)]
    if len(found) == 1 and found[0].is_dir() and _subfolders(found[0]):
        return found[0]
    return None


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in visible_children(folder) if path.is_dir()]


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def _splits(root: Path, left_out: list[Path]) -> dict[str, Path]:
    folders = splits_by_name(_subfolders(root))
    names = list(folders.values())
    # `train` may also be a class, beside `car` and `boat`; then it holds images, not folders.
    named = [folder for folder, name in folders.items() if name]
    if "train" not in names or (None in names and not any(map(_subfolders, named))):
        inner = {tuple(path.name for path in _subfolders(folder)) for folder in folders}
        if len(folders) > 1 and len(inner) == 1 and len(alike := inner.pop()) > 1:
            console.warn(
                f"The classes are {', '.join(f.name for f in folders)}, and each holds the folders "
                f"{', '.join(alike)}.\nIf those are the classes, name the others train and test."
            )
        return {"train": root}
    for folder, name in folders.items():
        if name is None or names.count(name) > 1:
            raise ConfigError(
                f"{folder} is beside train, but is not the one val or test folder.",
                "Move it away, or rename it.",
            )
    left_out += [path for path in visible_children(root) if not path.is_dir()]
    return {str(name): folder for folder, name in folders.items()}


def _by_class(folder: Path, left_out: list[Path]) -> dict[str, list[Path]]:
    classes = {}
    for child in visible_children(folder):
        if not child.is_dir():
            if _is_image(child):
                raise ConfigError(f"{child} is in no class's folder.", _LAYOUT)
            left_out.append(child)
            continue
        found = files_under(child)
        left_out += [file for file in found if not _is_image(file)]
        if not (files := list(filter(_is_image, found))):
            raise ConfigError(f"{child} holds no images.", "Add some, or remove the folder.")
        classes[normalized_name(child)] = files
    if not classes:
        raise ConfigError(f"{folder} holds no class folders.", _LAYOUT)
    # Where links lead to one file, the path that has no link gives its class.
    every = [file for files in classes.values() for file in files]
    real = cache(lambda inner: inner.resolve() == folder.resolve() / inner.relative_to(folder))
    every.sort(key=lambda file: file.is_symlink() or not real(file.parent))
    kept = set(without_duplicates(every))
    classes = {name: [file for file in files if file in kept] for name, files in classes.items()}
    return {name: files for name, files in classes.items() if files}


def read_image(path: str, size: int) -> NDArray[np.uint8]:
    """The middle square, upright, in RGB, with white behind any transparency."""
    Image.init()
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as opened:
            if opened.mode == "F" or (opened.mode == "I" and opened.format == "TIFF"):
                raise ValueError("its pixels have 32 bits, and no known range")
            # A large JPEG is decoded straight to a smaller size, many times faster.
            opened.draft(None, (4 * size, 4 * size))
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):
                image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            return np.array(ImageOps.fit(image.convert("RGB"), (size, size)))
    except (OSError, ValueError, SyntaxError, struct.error, Image.DecompressionBombError) as error:
        cause = "it is corrupt, or of an unknown format"
        if not isinstance(error, UnidentifiedImageError):
            cause = str(error)
        raise ConfigError(
            f"{path} is not a readable image: {cause}.", "Remove it, or save it as JPEG or PNG."
        ) from None

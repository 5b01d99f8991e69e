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
from runner.data.hashing import Hashes, combine, hash_files

_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".avif"}
_SUFFIXES |= {".ppm", ".pgm", ".heic", ".heif"}
# Not every format that Pillow knows: some start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
# Up to this many are decoded before training. Beyond that, a broken one shows when it is read.
_CHECKED_FIRST = 2000
_LAYOUT = "Use a folder for each class (cats/1.jpg), perhaps under train, val and test."


@dataclass(frozen=True)
class Images:
    root: Path
    # Arrays rather than lists, which each loader worker would slowly copy.
    names: NDArray[np.bytes_]
    labels: NDArray[np.int64]
    classes: list[str]
    size: int
    crop: int = 0
    flip: bool = False

    def __len__(self) -> int:
        return len(self.names)

    def hash_examples(self) -> Hashes:
        files = [self.root / os.fsdecode(bytes(name)) for name in self.names]
        return combine(hash_files(files), self.labels)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        pixels = read_image(self.root / os.fsdecode(bytes(self.names[row])), self.size)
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
                f"{root / os.fsdecode(files[name][0])} is of the class {name}, which train lacks.",
                "Add that class to train, or remove it here.",
            )
        names = np.array([name for listed in files.values() for name in listed])
        labels = np.repeat([classes.index(name) for name in files], list(map(len, files.values())))
        splits[split] = Images(root, names, labels, classes, size)
    if sum(map(len, splits.values())) <= _CHECKED_FIRST:
        for images in splits.values():
            for row in range(len(images)):
                images[row]
    train = splits["train"]
    return {**splits, "train": replace(train, crop=crop, flip=flip), "train_eval": train}


def _only_folder(folder: Path) -> Path | None:
    """Its one subfolder, if that holds folders and there is no image beside it."""
    found = [
        path
        for path in visible_children(folder)
        if path.is_dir() or path.suffix.lower() in _SUFFIXES
    ]
    wraps = (
        len(found) == 1 and found[0].is_dir() and any(map(Path.is_dir, visible_children(found[0])))
    )
    return found[0] if wraps else None


def _splits(root: Path, left_out: list[Path]) -> dict[str, Path]:
    children = visible_children(root)
    folders = splits_by_name([path for path in children if path.is_dir()])
    names = list(folders.values())
    # `train` may also be a class, beside `car` and `boat`; then it holds images, not folders.
    if "train" not in names or (
        None in names
        and not any(c.is_dir() for p, name in folders.items() if name for c in visible_children(p))
    ):
        inner = {
            tuple(c.name for c in visible_children(folder) if c.is_dir()) for folder in folders
        }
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
    left_out += [path for path in children if not path.is_dir()]
    return {str(name): folder for folder, name in folders.items()}


def _by_class(folder: Path, left_out: list[Path]) -> dict[str, list[bytes]]:
    classes = {}
    for child in visible_children(folder):
        if not child.is_dir():
            if child.suffix.lower() in _SUFFIXES:
                raise ConfigError(f"{child} is in no class's folder.", _LAYOUT)
            left_out.append(child)
            continue
        files = []
        for file in files_under(child):
            if file.suffix.lower() in _SUFFIXES:
                files.append(file)
            else:
                left_out.append(file)
        if not files:
            raise ConfigError(f"{child} holds no images.", "Add some, or remove the folder.")
        classes[normalized_name(child)] = files
    if not classes:
        raise ConfigError(f"{folder} holds no class folders.", _LAYOUT)
    # Where links lead to one file, the path that has no link gives its class.
    every = [file for files in classes.values() for file in files]
    real = cache(lambda inner: inner.resolve() == folder.resolve() / inner.relative_to(folder))
    kept = set(
        without_duplicates(
            sorted(every, key=lambda file: file.is_symlink() or not real(file.parent))
        )
    )
    names = {name: [os.fsencode(f) for f in files if f in kept] for name, files in classes.items()}
    return {name: files for name, files in names.items() if files}


def read_image(path: Path, size: int) -> NDArray[np.uint8]:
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

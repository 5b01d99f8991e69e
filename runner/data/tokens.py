"""`data=text`: bytes of text, or token ids, cut into windows for language modelling."""

import codecs
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from runner.base.errors import ConfigError
from runner.base.files import writing_to
from runner.data.locations import existing, files_under, splits_among, visible, warn_left_out
from runner.data.npy import in_chunks, read_npy
from runner.data.pairs import Batched
from runner.tasks import IGNORED_TARGET

_TOKEN_SUFFIXES = (".bin", ".npy")
_UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_CHUNK = 2**17


class Windows(Batched):
    """Each item is `context` tokens and the ones that follow them. No token is in two items."""

    def __init__(self, parts: Sequence[NDArray[Any]], context: int, vocabulary: int) -> None:
        self._parts, self._width, self.classes = parts, context + 1, range(vocabulary)
        # A last window is padded, unless it has no token to predict.
        self._firsts = np.cumsum([0, *((len(part) + context - 1) // self._width for part in parts)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def take(self, rows: torch.Tensor) -> list[torch.Tensor]:
        windows = np.full((len(rows), self._width), IGNORED_TARGET, np.int64)
        parts = np.searchsorted(self._firsts, rows.numpy(), side="right") - 1
        starts = (rows.numpy() - self._firsts[parts]) * self._width
        for window, part, start in zip(windows, parts.tolist(), starts.tolist(), strict=True):
            tokens = self._parts[part][start : start + self._width]
            window[: len(tokens)] = tokens
        both = torch.from_numpy(windows)
        return [both[:, :-1].clamp(min=0), both[:, 1:].contiguous()]


def load(given: str, context: int, dtype: str) -> dict[str, Any]:
    sources = {split: _unique(files) for split, files in _splits(existing(given)).items()}
    ids = [f for files in sources.values() for f in files if f.suffix.lower() in _TOKEN_SUFFIXES]
    parts, vocabulary = {}, 0 if ids else 256
    for split, files in sources.items():
        usable = [file for file in files if (file in ids if ids else _is_text(file))]
        warn_left_out([f for f in files if f not in usable], "not token ids" if ids else "not text")
        found = [_token_ids(file, dtype) for file in usable] if ids else [_text(usable)]
        if sum(map(len, found)) < 2:
            raise ConfigError(
                f"data.path={given} holds no {split} text.",
                "Give text files, or token ids in .bin or .npy files.",
            )
        for file, array in zip(usable, found, strict=False) if ids else ():
            vocabulary = max(vocabulary, _vocabulary(array, file))
        parts[split] = [np.asarray(array) for array in found]
    return {split: Windows(found, context, vocabulary) for split, found in parts.items()}


def _splits(path: Path) -> dict[str, list[Path]]:
    """train.txt beside val.txt, or train/ beside val/, are splits. Anything else is one text."""
    names = splits_among(visible(path) if path.is_dir() else [])
    if "train" not in names.values():
        return {"train": list(files_under(path))}
    warn_left_out([child for child, name in names.items() if not name], "of no split")
    splits: dict[str, list[Path]] = {}
    for child, name in names.items():
        if name:
            splits.setdefault(name, []).extend(files_under(child))
    return splits


def _unique(files: list[Path]) -> list[Path]:
    """A link to a file that is there already would put the same text in two splits."""
    first: dict[Path, Path] = {}
    for file in files:
        first.setdefault(file.resolve(), file)
    warn_left_out([f for f in files if first[f.resolve()] != f], "links to files already read")
    return list(first.values())


def _chunks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from iter(partial(file.read, _CHUNK), b"")
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None


def _is_text(path: Path) -> bool:
    start = next(_chunks(path), b"")
    return start.startswith(_UTF16) or b"\0" not in start


def _text(files: Sequence[Path]) -> NDArray[np.uint8]:
    """As UTF-8 with plain line ends. One file that is so already is mapped where it lies."""
    if not any(file.stat().st_size for file in files):
        return np.empty(0, np.uint8)
    marked = next(_chunks(files[0]), b"").startswith((codecs.BOM_UTF8, *_UTF16))
    if len(files) == 1 and not marked and not any(b"\r" in chunk for chunk in _chunks(files[0])):
        return np.memmap(files[0], np.uint8, "r")
    with writing_to(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as joined:
        for path in files:
            wide = next(_chunks(path), b"").startswith(_UTF16)
            errors = "replace" if wide else "surrogateescape"
            with path.open(encoding="utf-16" if wide else "utf-8-sig", errors=errors) as file:
                while text := file.read(_CHUNK):
                    joined.write(text.encode("utf-8", "surrogateescape"))
        joined.flush()
        return np.memmap(joined, np.uint8, "r") if joined.tell() else np.empty(0, np.uint8)


def _token_ids(path: Path, dtype: str) -> NDArray[Any]:
    if path.suffix.lower() == ".npy":
        array = read_npy(path)
        if array.dtype.kind not in "iu":
            raise ConfigError(f"{path} holds {array.dtype}, not token ids.", "Save integers.")
        return array.reshape(-1)
    size = path.stat().st_size
    if not size or size % np.dtype(dtype).itemsize:
        raise ConfigError(
            f"{path} has {size:,} bytes, which is no whole number of {dtype} ids.",
            "Give their type (data.dtype=uint32), or write the file again.",
        )
    return np.memmap(path, dtype, "r")


def _vocabulary(ids: NDArray[Any], path: Path) -> int:
    ends = [int(end) for _, chunk in in_chunks(ids) for end in (chunk.min(), chunk.max())] or [0]
    for end in (min(ends), max(ends)):
        if not 0 <= end < 2**22:
            raise ConfigError(f"{path} holds the token id {end:,}.", "Check data.dtype.")
    return max(ends) + 1

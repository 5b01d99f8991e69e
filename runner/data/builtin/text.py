"""`data=text`: bytes of text, or token ids, cut into windows for language modelling."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from charset_normalizer.utils import identify_sig_or_bom
from numpy.typing import NDArray

from runner.base.errors import ConfigError
from runner.base.files import writing_to
from runner.base.read_text import UNMARKED_UTF_16
from runner.data.array_datasets import BatchedDataset, in_chunks
from runner.data.builtin.npy_files import read_npy
from runner.data.files import (
    existing_path,
    files_under,
    filter_files,
    splits_by_name,
    visible_children,
    without_duplicates,
)
from runner.data.hashing import hash_files
from runner.tasks import IGNORED_TARGET

# llm.c's files begin with 256 int32: one of these numbers, a version, and the count of ids.
_HEADERS, _HEADER_BYTES = {20240520: "uint16", 20240801: "uint32"}, 1024
_CHUNK = 2**17


class TokenWindows(BatchedDataset):
    """Each item is `context` tokens and the ones that follow them. No token is in two items."""

    def __init__(self, parts: Sequence[NDArray[Any]], context: int, vocabulary: int) -> None:
        self._parts, self.width, self.classes = parts, context + 1, range(vocabulary)
        # A last window is padded, unless it has no token to predict.
        self._firsts = np.cumsum([0, *((len(part) + context - 1) // self.width for part in parts)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def split_tokens(self, row: int) -> tuple[list[NDArray[Any]], list[NDArray[Any]]]:
        """The tokens of each file that lie before this window, and those from it on."""
        cuts = [max(0, row - int(first)) * self.width for first in self._firsts[:-1]]
        pairs = list(zip(self._parts, cuts, strict=True))
        return [part[:cut] for part, cut in pairs], [part[cut:] for part, cut in pairs]

    def take(self, rows: torch.Tensor) -> list[torch.Tensor]:
        windows = np.full((len(rows), self.width), IGNORED_TARGET, np.int64)
        parts = np.searchsorted(self._firsts, rows.numpy(), side="right") - 1
        starts = (rows.numpy() - self._firsts[parts]) * self.width
        for window, part, start in zip(windows, parts.tolist(), starts.tolist(), strict=True):
            tokens = self._parts[part][start : start + self.width]
            window[: len(tokens)] = tokens
        both = torch.from_numpy(windows)
        return [both[:, :-1].clamp(min=0), both[:, 1:].contiguous()]


def load(given: str, context: int, dtype: str, skip_copies: bool) -> dict[str, Any]:
    sources = files_by_split(given, skip_copies)
    tokenized = any(_holds_ids(file) for files in sources.values() for file in files)
    parts, vocabulary = {}, 0 if tokenized else 256
    for split, files in sources.items():
        if tokenized:
            ids = {
                f: _token_ids(f, dtype) for f in filter_files(files, _holds_ids, "not token ids")
            }
            vocabulary = max([vocabulary, *map(_vocabulary, ids.values(), ids)])
            parts[split] = list(map(np.asarray, ids.values()))
        else:
            parts[split] = [np.asarray(_text(text_files(files)))]
        if sum(map(len, parts[split])) < 2:
            raise ConfigError(
                f"data.path={given} holds no {split} text.",
                no_text_fix(files, "Give text files, or token ids in .bin or .npy files."),
            )
    return {split: TokenWindows(found, context, vocabulary) for split, found in parts.items()}


def files_by_split(given: str, skip_copies: bool) -> dict[str, list[Path]]:
    """train.txt beside val.txt, or train/ beside val/, are splits. Anything else is one text."""
    path = existing_path(given)
    names = splits_by_name(visible_children(path) if path.is_dir() else [])
    if "train" not in names.values():
        names = {path: "train"}
    splits: dict[str, list[Path]] = {}
    for child in filter_files(list(names), names.get, "of no split"):
        splits.setdefault(str(names[child]), []).extend(files_under(child))
    for split, files in splits.items():
        files = without_duplicates(files)
        splits[split] = _without_copies(files) if skip_copies else files
    return splits


def _without_copies(files: Sequence[Path]) -> list[Path]:
    sizes = {file: file.stat().st_size for file in files if file.exists()}
    counts = Counter(sizes.values())
    alike = [file for file, size in sizes.items() if size and counts[size] > 1]
    first: dict[int, Path] = {}
    hashed = zip(alike, hash_files(alike).tolist(), strict=True)
    copies = {file for file, digest in hashed if first.setdefault(digest, file) != file}
    return filter_files(files, lambda file: file not in copies, "copies of files already read")


def text_files(files: Sequence[Path]) -> list[Path]:
    return filter_files(files, _is_text, "binary, or UTF-16 with no byte-order mark")


def _holds_ids(file: Path) -> bool:
    return file.suffix.lower() in (".bin", ".npy")


def no_text_fix(files: Sequence[Path], otherwise: str) -> str:
    for file in files:
        if not _holds_ids(file) and not _is_text(file):
            return f"{file} has NUL characters in it. If it is text, it is likely {UNMARKED_UTF_16}"
    return otherwise


def _chunks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from iter(partial(file.read, _CHUNK), b"")
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None


def _bom_encoding(path: Path) -> str | None:
    """The encoding that its byte-order mark names. Any other text is taken byte for byte."""
    encoding = identify_sig_or_bom(next(_chunks(path), b""))[0]
    return encoding if encoding in ("utf_8", "utf_16", "utf_32") else None


def _is_text(path: Path) -> bool:
    return bool(_bom_encoding(path)) or b"\0" not in next(_chunks(path), b"")


def open_text(path: Path) -> IO[str]:
    """Bytes that are not UTF-8 survive: encoding with `surrogateescape` gives them back."""
    if (encoding := _bom_encoding(path)) in ("utf_16", "utf_32"):
        return path.open(encoding=encoding, errors="replace")
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def _text(files: Sequence[Path]) -> NDArray[np.uint8]:
    """As UTF-8 with plain line ends. One file that is so already is mapped where it lies."""
    if not any(file.stat().st_size for file in files):
        return np.empty(0, np.uint8)
    marked = _bom_encoding(files[0])
    if len(files) == 1 and not marked and not any(b"\r" in chunk for chunk in _chunks(files[0])):
        return np.memmap(files[0], np.uint8, "r")
    with writing_to(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as joined:
        for path in files:
            with open_text(path) as file:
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
    size, start = path.stat().st_size, next(_chunks(path), b"")
    if stated := _HEADERS.get(int.from_bytes(start[:4], "little")):
        count = int.from_bytes(start[8:12], "little")
        if not count or size != _HEADER_BYTES + count * np.dtype(stated).itemsize:
            raise ConfigError(
                f"{path} has {size:,} bytes, but its llm.c header claims {count:,} {stated} ids.",
                "Write or copy the file again.",
            )
        return np.memmap(path, stated, "r", _HEADER_BYTES)
    if not size or size % np.dtype(dtype).itemsize:
        raise ConfigError(
            f"{path} has {size:,} bytes, which is no whole number of {dtype} ids.",
            "Give their type (data.dtype=uint32), or write the file again.",
        )
    ids = np.memmap(path, dtype, "r")
    for wider in ("int64", "uint32", "uint16"):
        if _looks_like_wider_ids(ids, wider):
            raise ConfigError(
                f"{path} read as {dtype} is padded with zeros, as {wider} ids would be.",
                f"Add data.dtype={wider}. If they really are {dtype}, save them as .npy.",
            )
    return ids


def _looks_like_wider_ids(ids: NDArray[Any], wider: str) -> bool:
    """Whether, read as the `wider` type, the ids would be small and varied."""
    parts = np.dtype(wider).itemsize // ids.itemsize
    if parts < 2 or len(ids) % parts:
        return False
    start = np.asarray(ids[:_CHUNK])
    whole, lowest = start.view(wider), start[::parts]
    # A vocabulary may be several times the narrower type's range.
    reach = 8 * 256**ids.itemsize if lowest.max() >= 1024 else 256**ids.itemsize
    return bool(whole.min() >= 0 and whole.max() < reach and len(np.unique(lowest)) > 2)


def _vocabulary(ids: NDArray[Any], path: Path) -> int:
    ends = [int(end) for _, chunk in in_chunks(ids) for end in (chunk.min(), chunk.max())] or [0]
    for end in (min(ends), max(ends)):
        if not 0 <= end < 2**22:
            raise ConfigError(f"{path} holds the token id {end:,}.", "Check data.dtype.")
    return max(ends) + 1

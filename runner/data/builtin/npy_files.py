"""Reading .npy and .npz files, with no pickle and within the memory that is free."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.base.errors import ConfigError
from runner.data.files import require_memory

_DAMAGED = (OSError, ValueError, EOFError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error)


def read_npy(path: Path) -> NDArray[Any]:
    """Memory-mapped."""
    with _explaining_errors(path):
        array: NDArray[Any] = np.lib.format.open_memmap(path, "r")
    return array


def read_npz(path: Path) -> dict[str, NDArray[Any]]:
    with _explaining_errors(path), zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
    fix = "Save the arrays as .npy files in one folder: those are read as needed."
    require_memory(sum(member.file_size for member in members), path, fix)
    with _explaining_errors(path), np.load(path, allow_pickle=False) as arrays:
        return {member.filename[:-4]: arrays[member.filename] for member in members}


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    # A damaged header may claim terabytes.
    except (*_DAMAGED, MemoryError, OverflowError) as error:
        if "object" in str(error).lower():
            raise ConfigError(
                f"{path} holds Python objects, which only a pickle can load.",
                "Save it with a plain type, such as array.astype('float32') or array.astype(str).",
            ) from None
        raise ConfigError(
            f"{path} is truncated, damaged or not a NumPy file: {error}",
            "Save it again with numpy.save or numpy.savez.",
        ) from None

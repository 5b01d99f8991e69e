"""Reading .npy and .npz files safely: no pickles, and no trust in a header."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from runner.base.errors import ConfigError
from runner.data.files import require_memory

_AGAIN = "Save it again with numpy.save or numpy.savez."
_BROKEN = (OSError, ValueError, EOFError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error)


def read_npy(path: Path) -> NDArray[Any]:
    """Memory-mapped."""
    try:
        with path.open("rb") as file:
            _check_header(file, path.stat().st_size, str(path))
        array: NDArray[Any] = np.load(path, mmap_mode="r", allow_pickle=False)
    except ConfigError:
        raise
    except _BROKEN as error:
        raise ConfigError(f"{path} is not a readable .npy file: {error}", _AGAIN) from None
    return array


def read_npz(path: Path) -> dict[str, NDArray[Any]]:
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            members = [m for m in archive.infolist() if m.filename.endswith(".npy")]
            require_memory(
                sum(member.file_size for member in members),
                path,
                "Save the arrays as .npy files in one folder: those are read as needed.",
            )
            for member in members:
                name = member.filename.removesuffix(".npy")
                with archive.open(member) as file:
                    _check_header(file, member.file_size, f"{name} in {path}")
                    file.seek(0)
                    arrays[name] = npy_format.read_array(file, allow_pickle=False)
    except ConfigError:
        raise
    except _BROKEN as error:
        raise ConfigError(f"{path} is not a readable .npz file: {error}", _AGAIN) from None
    return arrays


def _check_header(file: IO[bytes], size: int, name: str) -> None:
    first = npy_format.read_magic(file) == (1, 0)
    read = npy_format.read_array_header_1_0 if first else npy_format.read_array_header_2_0
    shape, _, dtype = read(file)
    if dtype.hasobject:
        raise ConfigError(
            f"{name} holds Python objects, which only a pickle can load.",
            "Save it with a plain type, such as array.astype('float32') or array.astype(str).",
        )
    claimed, held = math.prod(shape) * dtype.itemsize, size - file.tell()
    if claimed > held:
        raise ConfigError(
            f"{name} is truncated: its header claims {claimed:,} bytes, and it holds {held:,}.",
            _AGAIN,
        )


def in_chunks(array: NDArray[Any]) -> Iterator[tuple[int, NDArray[Any]]]:
    """A few megabytes at a time, each with its first row."""
    rows = max(1, 2**22 // max(1, array[:1].nbytes))
    for start in range(0, len(array), rows):
        yield start, array[start : start + rows]

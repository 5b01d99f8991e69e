"""metrics.jsonl: one row an update."""

import json
import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from runner.base.files import atomic_write, json_safe, writing_to

NAME = "metrics.jsonl"

Row = dict[str, Any]

_decode = json.JSONDecoder().raw_decode
_encode = json.JSONEncoder(allow_nan=False, check_circular=False).encode


def _lines(folder: Path) -> Iterator[tuple[bytes, Row]]:
    """The rows of steps 1, 2, 3 and so on, up to the first that is torn or out of place."""
    with suppress(FileNotFoundError, ValueError), (folder / NAME).open("rb") as file:
        for step, line in enumerate(file, start=1):
            row = _decode(line.decode())[0]
            if not (line.endswith(b"\n") and isinstance(row, dict) and row.get("step") == step):
                return
            yield line, row


def _line(row: Row) -> str:
    try:
        return _encode(row) + "\n"
    except ValueError:
        return _encode(json_safe(row)) + "\n"


def read_history(folder: Path) -> Iterator[Row]:
    return (row for _, row in _lines(folder))


def last_logged(folder: Path, names: Iterable[str]) -> dict[str, int]:
    """The last step that has each of these, found from the end of the file."""
    steps = {}
    with (
        suppress(OSError, ValueError),
        (folder / NAME).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text,
    ):
        for name in names:
            if (place := text.rfind(f"{_encode(name)}:".encode(), 0)) >= 0:
                text.seek(text.rfind(b"\n", 0, place) + 1)
                steps[name] = json.loads(text.readline())["step"]
    return steps


def copy_history(source: Path, destination: Path, steps: int) -> None:
    with atomic_write(destination / NAME) as file:
        file.writelines(line for line, _ in islice(_lines(source), steps))


class History:
    """Appends to the file, after cutting it back to the `steps` that a run continues from."""

    def __init__(self, folder: Path, steps: int) -> None:
        size = sum(len(line) for line, _ in islice(_lines(folder), steps))
        self._folder = folder
        self._held: list[Row] = []
        self._file = (folder / NAME).open("ab")
        self._file.truncate(size)

    def append(self, row: Row) -> None:
        """The row is written by the next `flush`."""
        self._held.append(row)

    def flush(self) -> None:
        rows, self._held = self._held, []
        with writing_to(self._folder):
            self._file.write("".join(map(_line, rows)).encode())
            self._file.flush()

    def sync(self) -> None:
        self.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        # Only what a full disk refused is still buffered, and that has been reported.
        with suppress(OSError):
            self._file.close()

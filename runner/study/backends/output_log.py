"""Copying what a user's command prints to its `output.log`, without secrets."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from runner.base.secrets import redact

OUTPUT = "output.log"
# No pipe holds more than the first, or less than the second.
_CHUNK, _FULL_PIPE = 2**20, 2**13


class OutputLog:
    """The command writes to a pipe, since `> /dev/stdout` would empty a file."""

    def __init__(self, path: Path) -> None:
        self._path, self._copied = path, 0
        path.write_bytes(b"")
        # All that was printed, in a nameless file, in case the command deletes its folder.
        self._raw = tempfile.TemporaryFile("a+b", dir=path.parent)  # noqa: SIM115
        self._error: OSError | None = None
        self.read_end, self.write_end = os.pipe()
        os.set_blocking(self.read_end, False)

    def update(self) -> bool:
        """Returns whether the command may be waiting to print more."""
        size = self._receive()
        with suppress(OSError):
            self._copy(last=False)
        return size >= _FULL_PIPE

    def finish(self) -> None:
        """Once the command has ended. Raises OSError if any of its output is lost."""
        self._receive()
        if self._error:
            raise self._error
        if not self._path.exists():
            self._path.parent.mkdir(exist_ok=True)
            self._path.touch()
            self._copied = 0
        self._copy(last=True)

    def close(self) -> None:
        """Waits for any process that the command left behind, and drops what that prints."""
        os.close(self.write_end)
        with suppress(OSError):
            self._raw.close()
        os.set_blocking(self.read_end, True)
        while os.read(self.read_end, _CHUNK):
            pass
        os.close(self.read_end)

    def _receive(self) -> int:
        try:
            size = self._raw.write(os.read(self.read_end, _CHUNK))
            self._raw.flush()
        except BlockingIOError:
            return 0
        except OSError as error:
            self._error = error
            return _FULL_PIPE
        return size

    def _copy(self, last: bool) -> None:
        """Whole lines, so that no secret is cut in two."""
        while chunk := os.pread(self._raw.fileno(), _CHUNK, self._copied):
            end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
            if not (end or last or len(chunk) == _CHUNK):
                break
            chunk = chunk[: end or None]
            with self._path.open("ab") as log:
                log.write(os.fsencode(redact(os.fsdecode(chunk))))
            self._copied += len(chunk)

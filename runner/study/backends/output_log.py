"""A command's output.log: what it prints, without secrets."""

import os
import tempfile
from pathlib import Path

from runner.base.secrets import redact

_CHUNK = 2**20


class OutputLog:
    """The command writes to a file with no name, from which `update` copies to the log.

    Unlike a pipe, that never blocks the command, and needs no end that its children could hold up.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._copied = path, 0
        path.write_bytes(b"")
        self.raw = tempfile.TemporaryFile("a+b", buffering=0, dir=path.parent)  # noqa: SIM115

    def update(self, last: bool = False) -> None:
        """Copy whole lines, so that no secret is cut in two."""
        while chunk := os.pread(self.raw.fileno(), _CHUNK, self._copied):
            end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
            if not (end or last or len(chunk) == _CHUNK):
                break
            chunk = chunk[: end or None]
            with self._path.open("ab") as log:
                log.write(os.fsencode(redact(os.fsdecode(chunk))))
            self._copied += len(chunk)

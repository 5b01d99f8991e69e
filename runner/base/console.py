"""Lines for the terminal, written without breaking the progress bars."""

import errno
import io
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from tqdm import tqdm

from runner.base.errors import RunnerError
from runner.base.secrets import redact

# Names come from users' configs and folders, and must not be able to drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


# Set in all of torchrun's processes but the first, which prints for all.
muted = False
_recordings: list[list[str]] = []


def say(text: str) -> None:
    if not muted:
        _write(redact(text, words=False), sys.stdout)


def warn(text: str) -> None:
    for recording in _recordings:
        recording.append(text)
    if not muted:
        _write(_labelled("warning", redact(text)), sys.stderr)


@contextmanager
def recording_warnings() -> Iterator[list[str]]:
    """The list gets every warning that is given meanwhile, even one that is not shown."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


@contextmanager
def silenced() -> Iterator[None]:
    """Drop messages, for work that is repeated and has printed them once already."""
    global muted
    before, muted = muted, True
    try:
        yield
    finally:
        muted = before


def report(error: BaseException) -> None:
    """Show one of our errors as its few lines, and anything else with its traceback."""
    if not isinstance(error, RunnerError):
        _write(redact("".join(traceback.format_exception(error)).rstrip()), sys.stderr)
    elif not muted:
        _write(_labelled("error", redact(str(error))), sys.stderr)


def ignore_closed_pipes() -> None:
    """From now on, output that nobody reads is dropped: `| head` must not end a run."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream and stream is getattr(sys, f"__{name}__"):
            stream.flush()
            buffer = io.BufferedWriter(_IgnoringClosedPipe(stream.fileno(), "w", closefd=False))
            lines = stream.line_buffering or stream.write_through
            text = io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=lines)
            setattr(sys, name, text)


class _IgnoringClosedPipe(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            # A closed pipe, or a closed terminal.
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            return len(data)


def count(number: int, noun: str, plural: str = "") -> str:
    """`1 run`, `1,440 updates`."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def _labelled(label: str, text: str) -> str:
    return f"{label}: " + text.replace("\n", "\n" + " " * (len(label) + 2))


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _write(text: str, stream: TextIO) -> None:
    text, encoding = printable(text), stream.encoding or "utf-8"
    # With its newline, in one write: a sweep's workers share the stream.
    tqdm.write(text.encode(encoding, "replace").decode(encoding) + "\n", file=stream, end="")
    stream.flush()

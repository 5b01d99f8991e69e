"""Bytes into text, for every file that people write."""

import io
from pathlib import Path

from charset_normalizer import CharsetMatch, from_bytes

from runner.base.errors import ConfigError

# The first that fits is taken. The wide ones need their byte-order mark; the last fits anything.
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252", "latin_1"]


def recognised(raw: bytes) -> CharsetMatch:
    matches = from_bytes(raw, cp_isolation=_ENCODINGS, threshold=1e9, preemptive_behaviour=False)
    return min(matches, key=lambda match: _ENCODINGS.index(match.encoding))


def read_text(path: Path) -> str:
    """With plain line ends."""
    try:
        return io.StringIO(str(recognised(path.read_bytes())), newline=None).read()
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None

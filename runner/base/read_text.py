"""Reading a text file in any usual encoding."""

import io
import re
from pathlib import Path

from charset_normalizer import from_bytes

from runner.base.errors import ConfigError

# In order of preference. UTF-32 and UTF-16 need a byte-order mark, and Latin-1 fits any bytes.
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252", "latin_1"]
UNMARKED_UTF_16 = "UTF-16 with no byte-order mark. Save it again as UTF-8."


def read_text(path: Path) -> str:
    """The file's text, with `\\n` for every line end."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    matches = from_bytes(raw, cp_isolation=_ENCODINGS, threshold=1e9, preemptive_behaviour=False)
    # Not matches.best(), which can take a short UTF-8 file for cp1252.
    text = str(min(matches, key=lambda match: _ENCODINGS.index(match.encoding)))
    # Not a stretch of zeros, which a crash can leave in a log.
    if re.search(r"(?<!\0)\0(?!\0)", text[:1000]):
        raise ConfigError(f"{path} has stray zero bytes.", f"It is likely {UNMARKED_UTF_16}")
    return io.StringIO(text, newline=None).read()

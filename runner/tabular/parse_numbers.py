"""Numbers as people type them into a table: `1e-3`, `0,001`, `93.1%`, `(0.52)`, `NaN`."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from runner.base.errors import ConfigError

_MISSING = {"", "-", "–", "—", "na", "n/a", "#n/a", "none", "null"}
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)")
# Such as 1,250, whose mark may begin decimals or follow thousands.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_DECIMAL = re.compile(r"[-+]?\d*([.,])\d+(e[-+]?\d+)?")
# A negative number as spreadsheets can show it: (0.52), 0.52- or –0.52.
_ACCOUNTING = re.compile(r"\(([\d.,]+)(%?)\)(%?)|([\d.,]+)(%?)[-–](%?)|–([\d.,]+)(%?)")


def is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().casefold() in _MISSING)


def looks_numeric(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_NUMBER.fullmatch(_stripped(cell).removesuffix("%")))
    return isinstance(cell, int | float) and not isinstance(cell, bool)


def _stripped(cell: str, accounting: bool = True) -> str:
    """Without spaces, and with a plain minus in front."""
    text = "".join(cell.split()).casefold().replace("−", "-").lstrip("'")
    if accounting and (negative := _ACCOUNTING.fullmatch(text)):
        return "-" + "".join(negative.groups(""))
    return text


@dataclass(frozen=True)
class NumberFormat:
    # The decimal marks that a table is known to use.
    marks: frozenset[str] = frozenset(".")
    # Whether (0.52) and 0.52- are numbers.
    accounting: bool = True

    @classmethod
    def detect(
        cls, cells: Iterable[Any], decimal: str | None, accounting: bool = True
    ) -> "NumberFormat":
        """The user's `decimal`, or else the marks that the cells show."""
        if decimal:
            return cls(frozenset(decimal), accounting)
        distinct = {cell for cell in cells if isinstance(cell, str)}
        texts = (_stripped(cell, accounting).removesuffix("%") for cell in distinct)
        found = (_DECIMAL.fullmatch(text) for text in texts if not _AMBIGUOUS.fullmatch(text))
        return cls(frozenset(match[1] for match in found if match), accounting)

    def parse(self, cell: Any) -> float | None:
        """None if it is no number."""
        if not isinstance(cell, str):
            if not looks_numeric(cell):
                return None
            return float(cell) if abs(cell) < 1e308 or math.isnan(cell) else math.inf
        written = _stripped(cell, self.accounting)
        if not _NUMBER.fullmatch(text := written.removesuffix("%")):
            return None
        marks = [letter for letter in text if letter in ".,"]
        if grouped := _AMBIGUOUS.fullmatch(text):
            if grouped[1] == "," and not self.marks:
                raise ConfigError(
                    f"{cell} may have a decimal comma, or a comma after its thousands.",
                    "Say which mark begins the decimals, with compare's --decimal or with "
                    "data.decimal.",
                )
            marks = marks if grouped[1] in (self.marks or ".") else []
        point = marks[-1] if marks and marks.count(marks[-1]) == 1 else None
        whole, _, decimals = text.rpartition(point) if point else (text, "", "")
        if re.search("[.,]", whole) and not re.fullmatch(r"[-+]?\d{1,3}([.,]\d{3})+", whole):
            return None
        value = float(re.sub("[.,]", "", whole) + (f".{decimals}" if point else ""))
        # Not a bare division, which would make 93.1% differ from 0.931.
        return float(f"{value / 100:.15g}") if written.endswith("%") else value

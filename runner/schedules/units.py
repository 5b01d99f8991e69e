"""Durations (`100`, `2ep`, `10%`) and rates (`1e-5`, `4%`), parsed once and kept exact."""

import math
import re
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import PlainValidator

from runner.base.errors import show
from runner.schema.keys import Invalid

_QUANTITY = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?)\s*(.*)")
_LONGEST = 100
_DURATION_FIX = "Write updates (100), epochs (2ep) or a share of the run (10%)."
_RATE_FIX = "Write a rate (1e-5) or a share of the peak (4%)."


@dataclass(frozen=True)
class Duration:
    amount: Fraction
    unit: Literal["step", "epoch", "share"]
    text: str = field(compare=False)

    def steps(self, whole: int, steps_per_epoch: int) -> int:
        """The number of updates, rounded up. A share is of `whole`."""
        size = {"step": 1, "epoch": steps_per_epoch, "share": whole}[self.unit]
        return math.ceil(self.amount * size)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Rate:
    amount: float
    of_peak: bool
    text: str = field(compare=False)

    def value(self, peak: float) -> float:
        return self.amount * peak if self.of_peak else self.amount

    def __str__(self) -> str:
        return self.text


class StepsFromTokens(int):
    """A number of updates that was given in tokens."""

    text: str

    @classmethod
    def of(cls, updates: int, text: str) -> "StepsFromTokens":
        counted = cls(updates)
        counted.text = text
        return counted


def duration(value: Any) -> Duration:
    if isinstance(value, StepsFromTokens):
        return Duration(Fraction(value), "step", value.text)
    if isinstance(value, Duration):
        return value
    text = show(value).strip()
    amount, unit = _quantity(text, "a duration", _DURATION_FIX)
    if unit == "%":
        return Duration(amount / 100, "share", text)
    if unit in ("ep", "epoch", "epochs"):
        return Duration(amount, "epoch", text)
    if unit not in ("", "step", "steps"):
        raise Invalid("is not a duration", _DURATION_FIX)
    if not unit and amount == 1 and text != "1":
        raise Invalid("is ambiguous", "Write 1 for one update, or 100% for the whole run.")
    if not unit and 0 < amount < 1:
        return Duration(amount, "share", text)
    if amount.denominator != 1:
        raise Invalid("is not a whole number of updates", _DURATION_FIX)
    return Duration(amount, "step", text)


def positive_duration(value: Any) -> Duration:
    result = duration(value)
    if not result.amount:
        raise Invalid("is zero", "It must be at least one update. " + _DURATION_FIX)
    return result


def rate(value: Any) -> Rate:
    if isinstance(value, Rate):
        return value
    text = show(value).strip()
    amount, unit = _quantity(text, "a finite rate", _RATE_FIX)
    if unit not in ("", "%") or amount > 1e300:
        raise Invalid("is not a finite rate", _RATE_FIX)
    return Rate(float(amount / 100 if unit else amount), bool(unit), text)


def _quantity(text: str, kind: str, fix: str) -> tuple[Fraction, str]:
    # From the digits, not the float: 0.3 as a float is not three tenths.
    match = _QUANTITY.fullmatch(text.lower()) if len(text) <= _LONGEST else None
    if not match:
        raise Invalid(f"is not {kind}", fix)
    amount = Fraction(match[1])
    if amount < 0:
        raise Invalid("is negative", fix)
    return amount, match[2]


DurationKey = Annotated[Duration, PlainValidator(duration)]
PositiveDurationKey = Annotated[Duration, PlainValidator(positive_duration)]
RateKey = Annotated[Rate, PlainValidator(rate)]

"""A key that a study tunes beside the rate, and its interval."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class TunedKey:
    """The model sees a value as its place in the interval: 0 at the low end, 1 at the high one."""

    name: str
    low: float
    high: float
    log: bool = False
    whole: bool = False

    def __str__(self) -> str:
        scale = " on a log scale" if self.log else ""
        numbers = " in whole numbers" if self.whole else ""
        return f"{self.name}{numbers} from {self.low:.12g} to {self.high:.12g}{scale}"

    @property
    def octaves(self) -> float:
        """How many factors of 2 a logarithmic interval spans."""
        return math.log2(self.high / self.low) if self.log else 0.0

    def place(self, value: float) -> float:
        if self.log:
            return math.log2(value / self.low) / self.octaves if value > 0 else -math.inf
        return (value - self.low) / (self.high - self.low)

    def value(self, place: float) -> float:
        """Rounded to about a thousandth of the interval, so that people can type it."""
        span = self.high - self.low
        exact = self.low * 2 ** (place * self.octaves) if self.log else self.low + place * span
        digits = 2 - math.floor(math.log10(min(exact, span) if self.log else span))
        rounded = round(exact) if self.whole else round(float(exact), digits)
        return min(max(rounded, self.low), self.high)

    def as_value(self, given: object) -> float | None:
        """None unless it is a number that a study of this key could have chosen."""
        if isinstance(given, bool) or not isinstance(given, int | float):
            return None
        if not self.low <= given <= self.high or (self.whole and given % 1):
            return None
        return int(given) if self.whole else float(given)

    def snapped(self, places: NDArray[np.float64]) -> NDArray[np.float64]:
        """The nearest places that a run can have."""
        places = np.clip(places, 0, 1)
        return np.array([self.place(self.value(p)) for p in places]) if self.whole else places

"""What the model believes before any run: its kernel, and the priors of its hyperparameters."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit

from runner.analysis.study_model.scores import Floats, Mask, Points

# The mean and standard deviation of each normal prior. All are of logarithms but the last two.
# Heights are in the units of the warped loss, and widths in octaves: factors of 2.
_PRIORS = {
    # The seeds' standard deviation at full length over `sensitivity`, and short runs' over that.
    "noise": (-2.4, 1.3),
    "short_noise": (0.25, 0.6),
    # The scatter of bad runs about the curve, below the best rate and above it.
    "below": (-2.2, 0.5),
    "above": (-1.4, 0.5),
    # The curve that all entries share.
    "shared": (0.1, 0.4),
    "shared_width": (1.2, 0.4),
    # What each entry adds to it: a curve and an offset. The offset's prior is tight, so that
    # entries that are alike cannot vouch for another one.
    "own": (-1.0, 0.5),
    "own_width": (0.8, 0.4),
    "offset": (-0.7, 0.2),
    # Over how many octaves of the length each of the three keeps its shape.
    "shared_memory": (3.7, 0.6),
    "own_memory": (1.5, 0.7),
    "offset_memory": (1.0, 0.7),
    # The octaves by which the best rate moves when the length doubles.
    "drift": (-0.2, 0.3),
    # The log odds of the correlation between runs that share a seed.
    "same_seed": (0.0, 1.5),
}
# For curves with several valleys, or that change with the length. Their valleys are narrow, and so
# few runs are near the bottom of one that two lucky ones could pass for a lack of noise.
_IRREGULAR = {"own": (-0.7, 0.2), "own_width": (0.2, 0.2), "noise": (-2.0, 0.4)}
# The standard deviations of each entry's own: the octaves by which it shifts the curves along the
# rate, and the logarithms of its factors on the noise and on the height of its own curve.
_ENTRY_PRIORS = {"shift": 0.5, "noise": 0.7, "own": 0.5}
_PLACES = {name: place for place, name in enumerate(_PRIORS)}


@dataclass(frozen=True)
class Hyperparameters:
    # Those of `_PRIORS`, then each of `_ENTRY_PRIORS` for every entry.
    vector: Floats
    prior_mean: Floats
    prior_sd: Floats
    # For each entry, whether it has a rate to tune.
    tuned: Mask

    @classmethod
    def prior(cls, tuned: Mask, irregular: bool = False) -> Self:
        shared = _PRIORS | _IRREGULAR if irregular else _PRIORS
        own = [(0.0, sd) for sd in _ENTRY_PRIORS.values() for _ in tuned]
        mean, sd = np.array([*shared.values(), *own]).T
        return cls(mean, mean, sd, tuned)

    def place(self, name: str, entry: int | None = None) -> int:
        """Its index in the vector."""
        if entry is None:
            return _PLACES[name]
        return len(_PRIORS) + list(_ENTRY_PRIORS).index(name) * len(self.tuned) + entry

    def __getitem__(self, name: str) -> float:
        value = float(self.vector[_PLACES[name]])
        if name == "same_seed":
            return float(expit(value))
        return value if name == "drift" else math.exp(value)

    def by_entry(self, name: str) -> Floats:
        first = self.place(name, 0)
        values = self.vector[first : first + len(self.tuned)]
        return values if name == "shift" else np.exp(values)


class Kernel:
    """The prior covariance of two sets of points, as the sum of its parts."""

    def __init__(self, hyper: Hyperparameters, rows: Points, columns: Points) -> None:
        self._hyper, self._points = hyper, rows
        shifts = hyper.by_entry("shift")
        a, b = (p.rate - hyper["drift"] * p.length - shifts[p.entry] for p in (rows, columns))
        self._rates = a[:, None] - b
        self._lengths = np.abs(rows.length[:, None] - columns.length)
        same = rows.entry[:, None] == columns.entry
        both_tuned = np.outer(hyper.tuned[rows.entry], hyper.tuned[columns.entry])
        own = same * hyper.by_entry("own")[columns.entry] ** 2
        self._parts: dict[str, Floats] = {}
        self._slopes: dict[str, Floats] = {}
        for name, weight in (("shared", both_tuned), ("own", own), ("offset", same)):
            part = hyper[name] ** 2 * weight * np.exp(-self._lengths / hyper[f"{name}_memory"])
            if name != "offset":
                # Matérn 5/2. Its derivative by the distance is -distance × slope.
                distance = np.abs(self._rates) * (math.sqrt(5) / hyper[f"{name}_width"])
                part *= np.exp(-distance)
                self._slopes[name] = part * (1 + distance) / 3
                part = 3 * self._slopes[name] + part * distance**2 / 3
            self._parts[name] = part
        # A level for all, one for each length, and one for each entry that shares no curve.
        levels = 1 + 0.25 * (self._lengths == 0) + 4 * (same & ~both_tuned)
        self.matrix: Floats = sum(self._parts.values(), start=levels)

    def derivatives(self) -> Iterator[tuple[int, Floats]]:
        """By each hyperparameter that it depends on, for one set of points with itself."""
        hyper, place, points = self._hyper, self._hyper.place, self._points
        by_rate = np.zeros_like(self.matrix)
        for name, part in self._parts.items():
            yield place(name), 2 * part
            yield place(f"{name}_memory"), part * self._lengths / hyper[f"{name}_memory"]
        for name, slope in self._slopes.items():
            falling = slope * self._rates * (5 / hyper[f"{name}_width"] ** 2)
            yield place(f"{name}_width"), falling * self._rates
            by_rate += falling
        yield place("drift"), by_rate * np.subtract.outer(points.length, points.length)
        for entry in range(len(hyper.tuned)):
            rows = (points.entry == entry)[:, None]
            moved = by_rate * rows
            yield place("shift", entry), moved + moved.T
            yield place("own", entry), self._parts["own"] * (2.0 * rows)

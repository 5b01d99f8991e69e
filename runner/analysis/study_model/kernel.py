"""What the model believes before any run: its kernel, and the priors of its hyperparameters."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import expit

from runner.analysis.study_model.question import Question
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
# With tuned keys: the heights of a surface over the rate and the keys that the entries share, and
# of each entry's own, with their width along the rate and their memory of the length.
_SURFACE_PRIORS = {
    "shared_surface": (-0.7, 0.6),
    "own_surface": (-1.1, 0.5),
    "surface_width": (1.2, 0.4),
    "surface_memory": (1.7, 0.6),
    # The scatter of runs that all but failed. A box has many, so `above` is held nearer its prior.
    "dead": (0.0, 0.4),
    "above": (-1.6, 0.15),
}
_IRREGULAR_SURFACE = {"own_surface": (-0.5, 0.2), "surface_width": (0.3, 0.15)}
_KEY_PRIORS = {
    # The surfaces' width along the key, as a share of its interval.
    "width": (-0.2, 0.7),
    # How far the best rate moves along the key. It is no logarithm: see `Hyperparameters.tilts`.
    "tilt": (0.0, 1.0),
    # The height of an effect that only full-length runs show, as weight decay may have.
    "late": (-1.5, 0.6),
}
_IRREGULAR_KEY = {"width": (-1.3, 0.2), "late": (-1.0, 0.5)}
# Those effects' width, and the standard deviation of the logarithm of each entry's factor on them.
_LATE_WIDTH, _LATE_FACTOR = 0.4, 0.7


# A hyperparameter's name, with the number of the entry or the key if each has its own.
Name = str | tuple[str, int]


@dataclass(frozen=True)
class Hyperparameters:
    vector: Floats
    prior_mean: Floats
    prior_sd: Floats
    # Each one's index in the vector.
    places: dict[Name, int]
    # For each entry, whether it has a rate to tune, and a row that says which keys it has.
    tuned: Mask
    has: Mask
    # For each key, the octaves that a tilt of 1 moves the best rate over its interval.
    tilt_units: Floats

    @classmethod
    def prior(cls, question: Question, irregular: bool = False) -> Self:
        entries, keys = question.entries, question.keys
        priors: dict[Name, tuple[float, float]] = {}
        priors.update((_PRIORS | _IRREGULAR if irregular else _PRIORS).items())
        priors.update({(n, e): (0.0, sd) for n, sd in _ENTRY_PRIORS.items() for e in entries})
        if keys:
            priors.update((_SURFACE_PRIORS | (_IRREGULAR_SURFACE if irregular else {})).items())
            priors.update({("own_late", entry): (0.0, _LATE_FACTOR) for entry in entries})
            each = _KEY_PRIORS | (_IRREGULAR_KEY if irregular else {})
            priors.update({(n, k): p for n, p in each.items() for k in range(len(keys))})
        mean, sd = np.array(list(priors.values())).T
        return cls(
            mean,
            mean,
            sd,
            {name: place for place, name in enumerate(priors)},
            np.array([start is not None for start in question.starts]),
            np.array([question.has(entry) for entry in entries], dtype=bool),
            # Along a ridge where rate × key is constant, the rate moves as far as the key.
            np.array([max(1.5, key.octaves / 2) for key in keys]),
        )

    def __getitem__(self, name: Name) -> float:
        value = float(self.vector[self.places[name]])
        if name == "same_seed":
            return float(expit(value))
        return value if name == "drift" else math.exp(value)

    def by_entry(self, name: str) -> Floats:
        values = self.vector[[self.places[name, entry] for entry in range(len(self.tuned))]]
        return values if name == "shift" else np.exp(values)

    @property
    def keyed(self) -> Mask:
        """For each entry, whether it has a tuned key."""
        return np.asarray(self.has.any(axis=1))

    @property
    def tilts(self) -> Floats:
        """In octaves, from one end of each key's interval to the other."""
        places = [self.places["tilt", key] for key in range(len(self.tilt_units))]
        return self.vector[places] * self.tilt_units


def _matern(distance: Floats) -> Floats:
    """Matérn 5/2, of √5 times the distance in widths."""
    return (1 + distance * (1 + distance / 3)) * np.exp(-distance)


def _matern_slope(distance: Floats) -> Floats:
    """The derivative of the logarithm of `_matern` is -distance times this."""
    return (1 + distance) / (3 + distance * (3 + distance))


class Kernel:
    """The prior covariance of two sets of points, as the sum of its parts."""

    def __init__(self, hyper: Hyperparameters, rows: Points, columns: Points) -> None:
        self._hyper, self._rows, self._columns = hyper, rows, columns
        self._rates = np.subtract.outer(self._shifted(rows), self._shifted(columns))
        self._lengths = np.abs(rows.length[:, None] - columns.length)
        self._one_length = not self._lengths.any()
        self._same = same = rows.entry[:, None] == columns.entry
        # By the name of its height.
        self._parts: dict[Name, Floats] = {}
        # What `_matern` was given, for each part that varies along the rate.
        self._distances: dict[str, Floats] = {}
        both_tuned = np.outer(hyper.tuned[rows.entry], hyper.tuned[columns.entry])
        own = same * hyper.by_entry("own")[columns.entry] ** 2
        for name, weight in (("shared", both_tuned), ("own", own)):
            distance = np.abs(self._rates) * (math.sqrt(5) / hyper[f"{name}_width"])
            self._parts[name] = weight * self._fading(name, hyper[name]) * _matern(distance)
            self._distances[name] = distance
        self._parts["offset"] = same * self._fading("offset", hyper["offset"])
        if hyper.has.size:
            self._add_surfaces()
            self._add_late_effects()
        # A level for all, one for each length, and one for each entry that shares no curve.
        levels = 1 + 0.25 * (self._lengths == 0) + 4 * (same & ~both_tuned)
        self.matrix: Floats = sum(self._parts.values(), start=levels)

    def _shifted(self, points: Points) -> Floats:
        """Each rate, less what its length, its entry and its keys move the best rate by."""
        hyper = self._hyper
        moved = hyper["drift"] * points.length + hyper.by_entry("shift")[points.entry]
        return points.rate - moved - (points.keys - 0.5) @ hyper.tilts

    def _fading(self, name: str, height: float) -> Floats | float:
        """A part's variance, times the correlation of that part between two lengths."""
        if self._one_length:
            return height**2
        return height**2 * np.exp(self._lengths / -self._hyper[f"{name}_memory"])

    def _add_surfaces(self) -> None:
        hyper, sides = self._hyper, (self._rows, self._columns)
        widths = [hyper["surface_width"], *(hyper["width", k] for k in range(hyper.has.shape[1]))]
        ours, theirs = (np.c_[self._shifted(side), side.keys] / widths for side in sides)
        self._distances["surface"] = distance = math.sqrt(5) * cdist(ours, theirs)
        keyed = np.outer(hyper.keyed[self._rows.entry], hyper.keyed[self._columns.entry])
        shape = keyed * self._fading("surface", 1) * _matern(distance)
        self._parts["shared_surface"] = hyper["shared_surface"] ** 2 * shape
        self._parts["own_surface"] = hyper["own_surface"] ** 2 * shape * self._same

    def _add_late_effects(self) -> None:
        hyper, rows, columns = self._hyper, self._rows, self._columns
        row, column = np.nonzero(self._same & np.outer(rows.length == 0, columns.length == 0))
        for key, factors in enumerate(hyper.has.T * hyper.by_entry("own_late") ** 2):
            apart = np.abs(rows.keys[row, key] - columns.keys[column, key])
            shape = _matern(apart * (math.sqrt(5) / _LATE_WIDTH))
            self._parts["late", key] = part = np.zeros(self._same.shape)
            part[row, column] = hyper["late", key] ** 2 * factors[rows.entry[row]] * shape

    def derivatives(self) -> Iterator[tuple[Name, Floats]]:
        """By each hyperparameter that it depends on, for one set of points with itself."""
        hyper, points, parts = self._hyper, self._rows, self._parts
        for height, part in parts.items():
            yield height, 2 * part
        fading = {name: parts[name] for name in ("shared", "own", "offset")}
        if hyper.has.size:
            fading["surface"] = parts["shared_surface"] + parts["own_surface"]
        for name, part in fading.items():
            yield f"{name}_memory", part * self._lengths / hyper[f"{name}_memory"]
        by_rate = np.zeros_like(self.matrix)
        slopes = {name: fading[name] * _matern_slope(d) for name, d in self._distances.items()}
        for name, slope in slopes.items():
            falling = slope * self._rates * (5 / hyper[f"{name}_width"] ** 2)
            yield f"{name}_width", falling * self._rates
            by_rate += falling
        yield "drift", by_rate * np.subtract.outer(points.length, points.length)
        for entry in range(len(hyper.tuned)):
            rows = (points.entry == entry)[:, None]
            moved = by_rate * rows
            yield ("shift", entry), moved + moved.T
            yield ("own", entry), parts["own"] * (2.0 * rows)
        if hyper.has.size:
            late = sum(parts["late", key] for key in range(hyper.has.shape[1]))
            for entry in range(len(hyper.tuned)):
                yield ("own_late", entry), late * (2.0 * (points.entry == entry)[:, None])
        for key, places in enumerate(points.keys.T):
            apart = np.subtract.outer(places, places)
            yield ("tilt", key), by_rate * apart * hyper.tilt_units[key]
            yield (
                ("width", key),
                slopes["surface"] * (apart**2 * (5 / hyper["width", key] ** 2)),
            )

"""What the model believes before any run: its kernel, and the priors of its hyperparameters."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import expit

from runner.analysis.study_model.question import Question
from runner.analysis.study_model.scores import Floats, Ints, Mask, Points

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
_LATE_WIDTH, _LATE_FACTOR = 0.33, 1.1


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
    def prior(
        cls,
        question: Question,
        irregular: bool = False,
        drift: tuple[float, float] = _PRIORS["drift"],
    ) -> Self:
        entries, keys = question.entries, question.keys
        priors: dict[Name, tuple[float, float]] = {}
        priors.update((_PRIORS | _IRREGULAR if irregular else _PRIORS).items(), drift=drift)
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

    def by_key(self, name: str) -> Floats:
        return np.array([self[name, key] for key in range(len(self.tilt_units))])

    @cached_property
    def keyed(self) -> Mask:
        """For each entry, whether it has a tuned key."""
        return np.asarray(self.has.any(axis=1))

    @cached_property
    def tilts(self) -> Floats:
        """In octaves, from one end of each key's interval to the other."""
        places = [self.places["tilt", key] for key in range(len(self.tilt_units))]
        return self.vector[places] * self.tilt_units


def _matern(distance: Floats) -> Floats:
    """Matérn 5/2, (1 + d + d² / 3) exp(-d), where d is √5 times the distance in widths."""
    # In place: a plan spends most of its time here.
    decay, shape = np.negative(distance), distance / 3
    shape += 1
    shape *= distance
    shape += 1
    shape *= np.exp(decay, out=decay)
    return shape


def _matern_slope(distance: Floats) -> Floats:
    """The derivative of the logarithm of `_matern` is -distance times this."""
    return (1 + distance) / (3 + distance * (3 + distance))


# The derivatives of a covariance by some hyperparameters, which share one matrix. Each has a factor
# for each row, and is the matrix with its rows so scaled, plus the transpose of that.
Derivatives = tuple[Floats, dict[Name, Floats | Mask | float]]


class Kernel:
    """The prior covariance of two sets of points, as the sum of its parts.

    A part is a height times a shape. Its height depends only on the two entries and lengths, so it
    is worked out in a small table, with a row and a column for each kind of point.
    """

    def __init__(self, hyper: Hyperparameters, rows: Points, columns: Points) -> None:
        self._hyper, self._rows, self._columns = hyper, rows, columns
        ours, theirs = rows.kinds[0], columns.kinds[0]
        self._lengths = np.abs(ours.length[:, None] - theirs.length)
        self._same = same = ours.entry[:, None] == theirs.entry
        both_tuned = hyper.tuned[ours.entry, None] & hyper.tuned[theirs.entry]
        self._heights = {
            "shared": both_tuned * hyper["shared"] ** 2,
            "own": same * (hyper["own"] * hyper.by_entry("own")[theirs.entry]) ** 2,
            "offset": same * hyper["offset"] ** 2,
        }
        shifted = self._shifted(rows), self._shifted(columns)
        self._rates = np.subtract.outer(*shifted)
        apart = np.abs(self._rates)
        # What `_matern` is given, for each part that varies along the rate.
        self._distances = {
            name: apart * (math.sqrt(5) / hyper[f"{name}_width"]) for name in ("shared", "own")
        }
        if hyper.has.size:
            keyed = hyper.keyed[ours.entry, None] & hyper.keyed[theirs.entry]
            height = hyper["shared_surface"] ** 2 + same * hyper["own_surface"] ** 2
            self._heights["surface"] = keyed * height
            widths = [hyper["surface_width"], *hyper.by_key("width")]
            scale = math.sqrt(5) / np.array(widths)
            sides = zip(shifted, (rows.keys, columns.keys), strict=True)
            self._distances["surface"] = cdist(*(np.column_stack(side) * scale for side in sides))
        for name, height in self._heights.items():
            self._heights[name] = height * np.exp(self._lengths / -hyper[f"{name}_memory"])
        # A level for all, one for each length, and one for each entry that shares no curve.
        levels = 1 + 0.25 * (self._lengths == 0) + 4 * (same & ~both_tuned)
        self.matrix = self._spread(levels + self._heights["offset"])
        self._parts = {name: _matern(distance) for name, distance in self._distances.items()}
        for name, part in self._parts.items():
            part *= self._spread(self._heights[name])
            self.matrix += part
        if hyper.has.size:
            self._late_pairs, self._late = self._late_effects()
            self.matrix[self._late_pairs] += self._late.sum(axis=0)

    def _spread(self, table: Floats) -> Floats:
        """From a value for each pair of kinds to one for each pair of points."""
        return table.take(self._columns.kinds[1], axis=1).take(self._rows.kinds[1], axis=0)

    def _shifted(self, points: Points) -> Floats:
        """Each rate, less what its length, its entry and its keys move the best rate by."""
        hyper = self._hyper
        moved = hyper["drift"] * points.length + hyper.by_entry("shift")[points.entry]
        return points.rate - moved - (points.keys - 0.5) @ hyper.tilts

    def _late_effects(self) -> tuple[tuple[Ints, Ints], Floats]:
        """The pairs of full-length points of one entry, and for each key their covariances."""
        hyper, rows, columns = self._hyper, self._rows, self._columns
        ours, theirs = np.flatnonzero(rows.length == 0), np.flatnonzero(columns.length == 0)
        row, column = np.nonzero(rows.entry[ours, None] == columns.entry[theirs])
        row, column = ours[row], theirs[column]
        apart = np.abs(rows.keys.T.take(row, axis=1) - columns.keys.T.take(column, axis=1))
        heights = hyper.has.T * np.outer(hyper.by_key("late"), hyper.by_entry("own_late")) ** 2
        shapes = _matern(apart * (math.sqrt(5) / _LATE_WIDTH))
        return (row, column), heights.take(rows.entry[row], axis=1) * shapes

    def derivatives(self) -> Iterator[Derivatives]:
        """By each hyperparameter that it depends on. The rows are some or all of the columns."""
        hyper, points, keys = self._hyper, self._rows, range(self._rows.keys.shape[1])
        parts = self._parts | {"offset": self._spread(self._heights["offset"])}

        def each_entry(name: str) -> dict[Name, Floats | Mask | float]:
            return {(name, entry): points.entry == entry for entry in range(len(hyper.tuned))}

        yield parts["shared"], {"shared": 1}
        yield parts["offset"], {"offset": 1}
        yield parts["own"], {"own": 1} | each_entry("own")
        lengths = self._spread(self._lengths)
        for name, part in parts.items():
            yield part * lengths, {f"{name}_memory": 0.5 / hyper[f"{name}_memory"]}
        slopes = {name: parts[name] * _matern_slope(d) for name, d in self._distances.items()}
        by_rate, shifted = np.zeros_like(self.matrix), self._shifted(points)
        for name, slope in slopes.items():
            falling = slope * self._rates
            falling *= 5 / hyper[f"{name}_width"] ** 2
            yield falling, {f"{name}_width": shifted}
            by_rate += falling
        yield by_rate, {"drift": points.length} | each_entry("shift")
        if not hyper.has.size:
            return
        yield by_rate, {("tilt", key): points.keys[:, key] * hyper.tilt_units[key] for key in keys}
        shared, own = hyper["shared_surface"] ** 2, hyper["own_surface"] ** 2
        own_part = parts["surface"] * self._spread(self._same * own / (shared + own))
        yield own_part, {"own_surface": 1}
        yield parts["surface"] - own_part, {"shared_surface": 1}
        late = np.zeros_like(self.matrix)
        for key, places in enumerate(points.keys.T):
            factors = places * (5 / hyper["width", key] ** 2)
            apart = np.subtract.outer(places, self._columns.keys[:, key])
            yield slopes["surface"] * apart, {("width", key): factors}
            late[self._late_pairs] = self._late[key]
            yield late, {("late", key): 1}
        late[self._late_pairs] = self._late.sum(axis=0)
        yield late, each_entry("own_late")

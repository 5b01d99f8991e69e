"""Tables of real runs that stand in for training, so that a study's truth is known."""

import csv
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import RegularGridInterpolator

from runner.analysis.observations import Trial
from runner.analysis.study_model.tuned_key import TunedKey

TABLES = Path(__file__).parent / "tables"

WEIGHT_DECAY = TunedKey("weight_decay", 0.0001, 1, log=True)
WARMUP, DECAY = TunedKey("warmup", 0, 0.2), TunedKey("decay", 0.05, 0.8)
_UNSTABLE = 0.2
_KEYS = (WEIGHT_DECAY, WARMUP, DECAY)


class Truth(Protocol):
    """A problem whose mean scores are known. Lower is better."""

    @property
    def best(self) -> list[float]:
        """Each entry's lowest mean at full length, at its best setting."""

    @property
    def noise(self) -> float:
        """The standard deviation over seeds near the best settings."""

    @property
    def keys(self) -> Sequence[Sequence[TunedKey]]:
        """What each entry has beside the rate. One that a trial leaves out is in its middle."""

    def mean(self, trial: Trial) -> float:
        """Over all seeds."""

    def run(self, replay: int, trial: Trial) -> float | None:
        """One run's score: NaN if it diverged, None if it crashed. Each replay has other luck."""


def places(keys: Sequence[TunedKey], trial: Trial) -> list[float]:
    values = dict(trial.tuned)
    return [key.place(values[key.name]) if key.name in values else 0.5 for key in keys]


# The logarithm of the rate, and the place of each key.
_Setting = tuple[float, ...]


class _Grid(NamedTuple):
    """One entry at one length."""

    means: RegularGridInterpolator
    # At each setting, how far each seed was from the mean: NaN if it diverged.
    deviations: dict[_Setting, NDArray[np.float64]]


class Table:
    """Its means are the truth: joined by lines along each axis, and rising past its end rates."""

    def __init__(self, path: Path, **held: float) -> None:
        """A key that is `held` at a value is not tuned."""
        with path.open(newline="") as file:
            rows = sorted(csv.DictReader(file), key=lambda row: int(row["seed"]))
        for name, value in held.items():
            rows = [row for row in rows if float(row.pop(name) or value) == value]
        # A table across widths is read as if those were lengths.
        rows = [row | {"length": row.get("length") or row["width"]} for row in rows]
        column = next(iter(rows[0]))
        one_each = {row[column]: row for row in rows}
        self.names = sorted(one_each)
        self.keys = [[key for key in _KEYS if one_each[n].get(key.name)] for n in self.names]
        full = max(float(row["length"]) for row in rows)
        losses: dict[tuple[int, float], dict[_Setting, list[float]]] = defaultdict(dict)
        for row in rows:
            entry = self.names.index(row[column])
            keys = [key.place(float(row[key.name])) for key in self.keys[entry]]
            own = losses[entry, float(row["length"]) / full]
            own.setdefault((math.log(float(row["lr"])), *keys), []).append(
                float(row["val/loss"] or "nan")
            )
        self._lengths = sorted({length for _, length in losses})
        # A loss well above that of a barely trained model is a divergence, and counts as this.
        ceiling = 1.3 * max(max(own[min(own)]) for own in losses.values())
        self._grids = {key: _grid(own, ceiling) for key, own in losses.items()}
        at_full = [self._grids[entry, 1.0] for entry in range(len(self.names))]
        self.best = [float(grid.means.values.min()) for grid in at_full]
        at_best = [list(grid.deviations.values())[grid.means.values.argmin()] for grid in at_full]
        self.noise = math.sqrt(np.mean([np.nanmean(each**2) for each in at_best]))

    def mean(self, trial: Trial) -> float:
        at, means = self._setting(trial), []
        for known in self._lengths:
            grid = self._grids[trial.entry, known].means
            inside = [np.clip(x, axis[0], axis[-1]) for x, axis in zip(at, grid.grid, strict=True)]
            means.append(grid(inside).item() + abs(at[0] - inside[0]) / 2)
        return float(np.interp(math.log(trial.length), np.log(self._lengths), means))

    def run(self, replay: int, trial: Trial) -> float:
        """The truth, plus the deviation of the nearest real run that the seed picks."""
        length = min(self._lengths, key=lambda known: abs(math.log(known / trial.length)))
        grid = self._grids[trial.entry, length]
        axes = zip(self._setting(trial), grid.means.grid, strict=True)
        nearest = tuple(axis[np.abs(axis - x).argmin()] for x, axis in axes)
        deviations = grid.deviations[nearest]
        pick = np.random.default_rng([replay, trial.seed]).integers(len(deviations))
        # Beside a cliff in a box, that sum could be a score far below any real run's.
        if nearest[1:] and not deviations.std() < _UNSTABLE:
            return float(grid.means(nearest) + deviations[pick])
        return self.mean(trial) + float(deviations[pick])

    def _setting(self, trial: Trial) -> _Setting:
        return math.log(trial.rate or 1.0), *places(self.keys[trial.entry], trial)


def _grid(losses: dict[_Setting, list[float]], ceiling: float) -> _Grid:
    axes, means, deviations = [np.unique(axis) for axis in zip(*losses, strict=True)], [], {}
    for setting in product(*axes):
        seeds = np.array(losses[setting])
        seeds[~(seeds < ceiling)] = np.nan
        means.append(np.nan_to_num(seeds, nan=ceiling).mean())
        # Deviations from a sample's own mean are too small by this factor.
        deviations[setting] = (seeds - means[-1]) * math.sqrt(len(seeds) / (len(seeds) - 1))
    shape = [len(axis) for axis in axes]
    return _Grid(RegularGridInterpolator(axes, np.reshape(means, shape)), deviations)

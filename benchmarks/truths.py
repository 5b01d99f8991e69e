"""Tables of real runs that stand in for training, so that a study's truth is known."""

import csv
import math
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

TABLES = Path(__file__).parent / "tables"


class Truth(Protocol):
    """A problem whose mean scores are known. Lower is better."""

    @property
    def best(self) -> list[float]:
        """Each entry's lowest mean at full length, at its best rate."""

    @property
    def noise(self) -> float:
        """The standard deviation over seeds near the best rates."""

    def mean(self, entry: int, rate: float | None, length: float = 1.0) -> float: ...

    def run(
        self, replay: int, entry: int, rate: float | None, seed: int, length: float
    ) -> float | None:
        """One run's score: NaN if it diverged, None if it crashed. Each replay has other luck."""


class _Curve(NamedTuple):
    log_rates: NDArray[np.float64]
    means: NDArray[np.float64]
    # At each rate, how far each seed was from the mean: NaN if it diverged.
    deviations: list[NDArray[np.float64]]


class Table:
    """Its means are the truth: joined by lines in log rate and log length, rising past its ends."""

    def __init__(self, path: Path) -> None:
        with path.open(newline="") as file:
            rows = sorted(csv.DictReader(file), key=lambda row: int(row["seed"]))
        self.names = sorted({row["scheduler"] for row in rows})
        full = max(float(row["length"]) for row in rows)
        losses: dict[tuple[int, float], dict[float, list[float]]] = defaultdict(dict)
        for row in rows:
            by_rate = losses[self.names.index(row["scheduler"]), float(row["length"]) / full]
            by_rate.setdefault(float(row["lr"]), []).append(float(row["val/loss"] or "nan"))
        self._lengths = sorted({length for _, length in losses})
        # A loss well above that of a barely trained model is a divergence, and counts as this.
        ceiling = 1.3 * max(max(by_rate[min(by_rate)]) for by_rate in losses.values())
        self._curves = {key: _curve(by_rate, ceiling) for key, by_rate in losses.items()}
        at_full = [self._curves[entry, 1.0] for entry in range(len(self.names))]
        self.best = [float(curve.means.min()) for curve in at_full]
        variances = [np.nanmean(curve.deviations[curve.means.argmin()] ** 2) for curve in at_full]
        self.noise = math.sqrt(np.mean(variances))

    def mean(self, entry: int, rate: float | None, length: float = 1.0) -> float:
        at, means = math.log(rate or 1.0), []
        for known in self._lengths:
            curve = self._curves[entry, known]
            beyond = max(0.0, curve.log_rates[0] - at, at - curve.log_rates[-1])
            means.append(np.interp(at, curve.log_rates, curve.means) + beyond / 2)
        return float(np.interp(math.log(length), np.log(self._lengths), means))

    def run(self, replay: int, entry: int, rate: float | None, seed: int, length: float) -> float:
        """The truth, plus the deviation of the nearest real run that the seed picks."""
        nearest = min(self._lengths, key=lambda known: abs(math.log(known / length)))
        curve = self._curves[entry, nearest]
        deviations = curve.deviations[np.abs(curve.log_rates - math.log(rate or 1.0)).argmin()]
        pick = np.random.default_rng([replay, seed]).integers(len(deviations))
        return self.mean(entry, rate, length) + float(deviations[pick])


def _curve(losses: dict[float, list[float]], ceiling: float) -> _Curve:
    rates, means, deviations = sorted(losses), [], []
    for rate in rates:
        seeds = np.array(losses[rate])
        seeds[~(seeds < ceiling)] = np.nan
        means.append(np.nan_to_num(seeds, nan=ceiling).mean())
        # Deviations from a sample's own mean are too small by this factor.
        deviations.append((seeds - means[-1]) * math.sqrt(len(seeds) / (len(seeds) - 1)))
    return _Curve(np.log(rates), np.array(means), deviations)

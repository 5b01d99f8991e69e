"""One Gaussian process for the loss over entry, rate and length.

    loss = a curve that all entries share + the entry's own curve + the entry's offset + noise

Each curve is a Matérn 5/2 process in the logarithm of the rate, and each part drifts with the
logarithm of the length. How large the parts are, and how long they keep their shape, is learnt from
the study's own runs. The equations are those of Rasmussen and Williams, "Gaussian Processes for
Machine Learning" (2006), chapters 2 and 5.

Tuned keys add a shared and an own surface over the rate and the keys, and for each key an effect
that only full-length runs show. They may also move the best rate.

The process is fitted to a warped loss, linear near the best runs and logarithmic far from them, so
that bad runs say where not to look and little more.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular
from scipy.special import ndtri

from runner.analysis.study_model.kernel import Hyperparameters, Kernel, Name
from runner.analysis.study_model.scores import Floats, Mask, Points, Runs

# One unit of the warped loss is the largest of these: so many standard deviations over seeds of a
# typical entry, so many of the noisiest entry, and this share of the runs' `sensitivity`.
_UNIT, _UNIT_IF_NOISY, _LEAST_UNIT = 4, 3, 0.05
# In those units: where the warp turns logarithmic, where it is cut off, and what is expected of a
# setting far from any run.
_KNEE, _CAP, _PRIOR_MEAN = 0.3, 4.5, 2.0
# Beyond the first, the curve need not fit closely. Beyond the second, a run has all but failed.
_MISFIT_FROM, _DEAD_FROM = 0.5, 2.0
_NEWTON_STEPS = 3


def _warp(gaps: Floats) -> Floats:
    return np.minimum(np.where(gaps > _KNEE, _KNEE + np.arcsinh(gaps - _KNEE), gaps), _CAP)


def _unwarp(values: Floats) -> Floats:
    return np.where(values > _KNEE, _KNEE + np.sinh(values - _KNEE), values)


@dataclass(frozen=True)
class Process:
    """The posterior for one value of the hyperparameters. Its values are warped losses."""

    runs: Runs
    # The loss of one unit of the values, near the best runs.
    unit: float
    hyper: Hyperparameters
    # For each fitted run, how far behind the best an earlier fit expects it to be. If a run's own
    # loss set its variance, unlucky runs would count for more than lucky ones.
    expected_gaps: Floats | None = None

    @classmethod
    def fit(cls, runs: Runs, prior: Hyperparameters) -> Self:
        """At the most probable hyperparameters. A first fit finds the noise, for the unit."""
        first = cls(runs, runs.sensitivity / 2, prior)._most_probable()
        noisiest = float(first.entry_noise.max())
        unit = max(_UNIT * first.noise, _UNIT_IF_NOISY * noisiest, _LEAST_UNIT * runs.sensitivity)
        gaps = first.unit * _unwarp(first._project(first.fitted_runs)[0])
        return replace(first, unit=unit, expected_gaps=gaps)._most_probable()

    @cached_property
    def fitted_runs(self) -> Runs:
        """All but those that broke down, which no smooth curve describes."""
        return self.runs[~self.runs.broken]

    @cached_property
    def entry_noise(self) -> Floats:
        """Each entry's standard deviation over seeds, in its best full-length runs."""
        return self.hyper["noise"] * self.runs.sensitivity * self.hyper.by_entry("noise")

    @property
    def noise(self) -> float:
        return float(np.median(self.entry_noise))

    def losses(self, values: Floats, length: float = 0.0) -> Floats:
        return self._zero(length) + self.unit * _unwarp(values)

    def predict(self, points: Points) -> tuple[Floats, Floats]:
        """The mean and the covariance."""
        mean, explained = self._project(points)
        return mean, Kernel(self.hyper, points, points).matrix - explained.T @ explained

    def marginals(self, points: Points) -> tuple[Floats, Floats]:
        """The mean and the standard deviation, of points of one length."""
        mean, explained = self._project(points)
        _, first, entry = np.unique(points.entry, return_index=True, return_inverse=True)
        prior = Kernel(self.hyper, points[first], points[first]).matrix.diagonal()[entry]
        return mean, np.sqrt(np.maximum(prior - (explained**2).sum(axis=0), 0))

    def scatter(self, points: Points, values: Floats) -> Floats:
        """The variance of one new run about its mean, if that is at these values."""
        return sum(self._misfits(points, values).values(), self._seed_sd(points, values) ** 2)

    def plausible(self, count: int, random: np.random.Generator) -> list[Self]:
        """Processes whose hyperparameters are drawn from the Laplace approximation."""
        # A Latin hypercube, so that even a few draws hold high and low values of each.
        levels = ndtri((np.arange(count) + 0.5) / count)
        draws = random.permuted(np.tile(levels / levels.std(), (len(self.hyper.vector), 1)), axis=1)
        steps = cholesky(np.linalg.inv(self._slope_and_curvature[1]), lower=True) @ draws
        return [self._moved(step) for step in steps.T]

    @cached_property
    def _values(self) -> Floats:
        runs = self.fitted_runs
        lengths, index = np.unique(runs.length, return_inverse=True)
        gaps = runs.loss - np.array([self._zero(length) for length in lengths])[index]
        gaps[~runs.finite] = self.runs.worst - self.runs.best_at(0)
        return _warp(gaps / self.unit)

    def _zero(self, length: float) -> float:
        """The loss that has the value 0. It is a little above the lowest, which was lucky."""
        best = self.runs.best_at(length)
        losses = np.sort(self.runs.loss[self.runs.length == length])
        return min(losses[len(losses) // 5], best + self.unit / 2) if len(losses) else best

    def _seed_sd(self, points: Points, values: Floats) -> Floats:
        by_length = np.where(points.length < 0, self.hyper["short_noise"], 1.0)
        # The warp shrinks the differences between seeds by its slope.
        slope = 1 / np.cosh(np.maximum(values - _KNEE, 0))
        return self.entry_noise[points.entry] * by_length * slope / self.unit

    def _misfits(self, points: Points, values: Floats) -> dict[str, Floats]:
        """The variance of each run about the curve beyond its seed's, by the name of its cause."""
        above = points.rate > self.runs.best_rates[points.entry]
        causes = {"below": ~above, "above": above}
        if self.hyper.has.size:
            # In a box the runs past a cliff stay in the fit, and must not excuse the others.
            dead = above & (values > _DEAD_FROM) & self.hyper.keyed[points.entry]
            causes |= {"above": above & ~dead, "dead": dead}
        far = np.tanh(np.maximum(values - _MISFIT_FROM, 0))
        return {name: (self.hyper[name] * far * where) ** 2 for name, where in causes.items()}

    @cached_property
    def _kernel(self) -> Kernel:
        return Kernel(self.hyper, self.fitted_runs, self.fitted_runs)

    @cached_property
    def _seed_covariance(self) -> Floats:
        runs = self.fitted_runs
        gaps = self.expected_gaps
        sd = self._seed_sd(runs, self._values if gaps is None else _warp(gaps / self.unit))
        correlation = np.where(runs.seed[:, None] == runs.seed, self.hyper["same_seed"], 0.0)
        np.fill_diagonal(correlation, 1.0)
        return np.outer(sd, sd) * correlation

    @cached_property
    def _factor(self) -> Floats:
        misfit = np.diag(
            np.sum(list(self._misfits(self.fitted_runs, self._values).values()), axis=0) + 1e-7
        )
        return cholesky(self._kernel.matrix + self._seed_covariance + misfit, lower=True)

    def _whiten(self, columns: Floats) -> Floats:
        return solve_triangular(self._factor, columns, lower=True, check_finite=False)

    def _project(self, points: Points) -> tuple[Floats, Floats]:
        explained = self._whiten(Kernel(self.hyper, self.fitted_runs, points).matrix)
        return _PRIOR_MEAN + explained.T @ self._whiten(self._values - _PRIOR_MEAN), explained

    def _derivatives(self) -> Iterator[tuple[Name, Floats]]:
        """Of the runs' covariance, by each hyperparameter."""
        yield from self._kernel.derivatives()
        runs, seeds = self.fitted_runs, self._seed_covariance
        for cause, variances in self._misfits(runs, self._values).items():
            yield cause, np.diag(2 * variances)
        yield "noise", 2 * seeds
        between_runs = seeds - np.diag(seeds.diagonal())
        yield "same_seed", between_runs * (1 - self.hyper["same_seed"])
        groups: dict[Name, Mask] = {"short_noise": runs.length < 0}
        groups.update({("noise", e): runs.entry == e for e in range(len(self.hyper.tuned))})
        for name, members in groups.items():
            scaled = seeds * members[:, None]
            yield name, scaled + scaled.T

    @cached_property
    def _slope_and_curvature(self) -> tuple[Floats, Floats]:
        """Of the hyperparameters' log posterior.

        The curvature is the average information of Gilmour, Thompson and Cullis (1995).
        """
        inverse = cho_solve((self._factor, True), np.eye(len(self._values)))
        weights = inverse @ (self._values - _PRIOR_MEAN)
        mean, sd = self.hyper.prior_mean, self.hyper.prior_sd
        slope, pulls = (mean - self.hyper.vector) / sd**2, np.zeros((len(mean), len(weights)))
        for name, derivative in self._derivatives():
            index = self.hyper.places[name]
            pulls[index] = derivative @ weights
            slope[index] += (pulls[index] @ weights - np.vdot(inverse, derivative)) / 2
        return slope, pulls @ inverse @ pulls.T / 2 + np.diag(sd**-2.0)

    def _most_probable(self) -> Self:
        process = self
        for _ in range(_NEWTON_STEPS):
            slope, curvature = process._slope_and_curvature
            step = np.linalg.solve(curvature, slope)
            process = process._moved(step / max(1.0, np.abs(step).max()))
        return process

    def _moved(self, step: Floats) -> Self:
        return replace(self, hyper=replace(self.hyper, vector=self.hyper.vector + step))

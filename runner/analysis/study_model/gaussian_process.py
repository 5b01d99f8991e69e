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

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.linalg.lapack import dpotri
from scipy.special import ndtri

from runner.analysis.study_model.kernel import Derivatives, Hyperparameters, Kernel
from runner.analysis.study_model.scores import Floats, Points, Runs

# One unit of the warped loss is the largest of these: so many standard deviations over seeds of a
# typical entry, so many of the noisiest entry, and this share of the runs' `sensitivity`.
_UNIT, _UNIT_IF_NOISY, _LEAST_UNIT = 4, 3, 0.05
# In those units: where the warp turns logarithmic, where it is cut off, and what is expected of a
# setting far from any run.
_KNEE, _CAP, _PRIOR_MEAN = 0.3, 4.5, 2.0
# Beyond the first, the curve need not fit closely. Beyond the second, a run has all but failed.
_MISFIT_FROM, _DEAD_FROM = 0.5, 2.0
_NEWTON_STEPS = 3
# A kernel is fastest in blocks of about so many numbers, which stay in the processor's cache.
_CACHED = 2**15
# A kernel and its derivatives take over a dozen matrices. Beyond so many runs they are worked out
# a block of rows at a time, and only the Cholesky factor and its inverse are ever whole.
_MOST_IN_ONE_BLOCK = 256
# How many values of the hyperparameters are drawn, and how many curves for each.
_PROCESSES, _DRAWS_EACH = 8, 200


def _warp(gaps: Floats) -> Floats:
    return np.minimum(np.where(gaps > _KNEE, _KNEE + np.arcsinh(gaps - _KNEE), gaps), _CAP)


def _unwarp(values: Floats) -> Floats:
    return np.where(values > _KNEE, _KNEE + np.sinh(values - _KNEE), values)


class _Block(NamedTuple):
    """Some rows of the runs' covariance: that of their curves, and that of their seeds' luck."""

    rows: slice
    kernel: Kernel
    seeds: Floats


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
        means = (first.marginals if first._is_large else first._project)(first.fitted_runs)[0]
        gaps = first.unit * _unwarp(means)
        # A copy has none of the first one's matrices, which are most of a large study's memory.
        first = replace(first, unit=unit, expected_gaps=gaps)
        return first._most_probable()

    @property
    def fitted_runs(self) -> Runs:
        """All but those that broke down, which no smooth curve describes."""
        return self.runs.unbroken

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
        """The mean and the standard deviation."""
        kinds, kind = points.kinds
        prior = Kernel(self.hyper, kinds, kinds).matrix.diagonal()[kind]
        mean, known = np.empty((2, len(points)))
        for rows in self._cached_blocks(points):
            mean[rows], explained = self._project(points[rows])
            known[rows] = np.einsum("ij,ij->j", explained, explained)
        return mean, np.sqrt(np.maximum(prior - known, 0))

    def scatter(self, points: Points, values: Floats) -> Floats:
        """The variance of one new run about its mean, if that is at these values."""
        return sum(self._misfits(points, values).values(), self._seed_sd(points, values) ** 2)

    def draw(self, points: Points, random: np.random.Generator) -> Floats:
        """Values from the posterior, over the hyperparameters too: a row for each draw."""
        normal, values = random.standard_normal((_DRAWS_EACH // 2, len(points))), []
        for process in self._plausible(_PROCESSES, random):
            mean, covariance = process.predict(points)
            covariance[np.diag_indices_from(covariance)] += 1e-7
            factor = cholesky(covariance, check_finite=False)
            spread = normal[:, random.permutation(len(points))] @ factor
            values += [mean + spread, mean - spread]
        return np.concatenate(values)

    def _plausible(self, count: int, random: np.random.Generator) -> Iterator[Self]:
        """Processes whose hyperparameters are drawn from the Laplace approximation."""
        # A Latin hypercube, so that even a few draws hold high and low values of each.
        levels = ndtri((np.arange(count) + 0.5) / count)
        draws = random.permuted(np.tile(levels / levels.std(), (len(self.hyper.vector), 1)), axis=1)
        steps = cholesky(np.linalg.inv(self._slope_and_curvature[1]), lower=True) @ draws
        return map(self._moved, steps.T)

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

    def _cached_blocks(self, points: Points) -> list[slice]:
        step = max(64, _CACHED // len(self.fitted_runs))
        return [slice(start, start + step) for start in range(0, len(points), step)]

    @property
    def _is_large(self) -> bool:
        return len(self.fitted_runs) > _MOST_IN_ONE_BLOCK

    def _blocks(self) -> Iterable[_Block]:
        if self._is_large:
            return map(self._block, self._cached_blocks(self.fitted_runs))
        return [self._only_block]

    @cached_property
    def _only_block(self) -> _Block:
        return self._block(slice(0, None))

    def _block(self, rows: slice) -> _Block:
        runs, gaps = self.fitted_runs, self.expected_gaps
        sd = self._seed_sd(runs, self._values if gaps is None else _warp(gaps / self.unit))
        correlation = np.where(runs.seed[rows, None] == runs.seed, self.hyper["same_seed"], 0.0)
        np.fill_diagonal(correlation[:, rows], 1.0)
        kernel = Kernel(self.hyper, runs[rows] if self._is_large else runs, runs)
        return _Block(rows, kernel, np.outer(sd[rows], sd) * correlation)

    @cached_property
    def _factor(self) -> Floats:
        covariance = np.empty((len(self.fitted_runs),) * 2)
        for rows, kernel, seeds in self._blocks():
            np.add(kernel.matrix, seeds, out=covariance[rows])
        misfits = self._misfits(self.fitted_runs, self._values).values()
        covariance[np.diag_indices_from(covariance)] += sum(misfits) + 1e-7
        return cholesky(covariance.T, lower=True, overwrite_a=True)

    def _whiten(self, columns: Floats) -> Floats:
        return solve_triangular(self._factor, columns, lower=True, check_finite=False)

    @cached_property
    def _whitened_values(self) -> Floats:
        return self._whiten(self._values - _PRIOR_MEAN)

    def _project(self, points: Points) -> tuple[Floats, Floats]:
        if self._is_large:
            prior = np.empty((len(points), len(self.fitted_runs)))
            for rows in self._cached_blocks(points):
                prior[rows] = Kernel(self.hyper, points[rows], self.fitted_runs).matrix
        else:
            prior = Kernel(self.hyper, points, self.fitted_runs).matrix
        explained = self._whiten(prior.T)
        return _PRIOR_MEAN + explained.T @ self._whitened_values, explained

    def _derivatives(self, block: _Block) -> Iterator[Derivatives]:
        """Of these rows of the runs' covariance, by each hyperparameter."""
        (rows, kernel, seeds), runs = block, self.fitted_runs
        yield from kernel.derivatives()
        diagonal = np.eye(len(seeds), len(runs), rows.start)
        misfits = self._misfits(runs, self._values)
        yield diagonal, {name: misfit[rows] for name, misfit in misfits.items()}
        yield seeds, {"noise": 1, "short_noise": runs.length[rows] < 0}
        yield seeds, {("noise", e): runs.entry[rows] == e for e in range(len(self.hyper.tuned))}
        yield seeds - seeds * diagonal, {"same_seed": (1 - self.hyper["same_seed"]) / 2}

    @cached_property
    def _slope_and_curvature(self) -> tuple[Floats, Floats]:
        """Of the hyperparameters' log posterior.

        The curvature is the average information of Gilmour, Thompson and Cullis (1995).
        """
        inverse = dpotri(self._factor, lower=True)[0].T
        # LAPACK fills only one triangle.
        for rows in self._cached_blocks(self.fitted_runs):
            inverse[rows] += np.tril(inverse.T[rows], rows.start - 1)
        weights = inverse @ (self._values - _PRIOR_MEAN)
        mean, sd = self.hyper.prior_mean, self.hyper.prior_sd
        traces, pulls = np.zeros(len(mean)), np.zeros((len(mean), len(weights)))
        for block in self._blocks():
            rows = block.rows
            for matrix, by_name in self._derivatives(block):
                pulled, traced = matrix @ weights, np.einsum("ij,ij->i", inverse[rows], matrix)
                for name, factors in by_name.items():
                    index = self.hyper.places[name]
                    pulls[index, rows] += factors * pulled
                    pulls[index] += (factors * weights[rows]) @ matrix
                    traces[index] += (factors * traced).sum()
        slope = (mean - self.hyper.vector) / sd**2 + pulls @ weights / 2 - traces
        return slope, pulls @ inverse @ pulls.T / 2 + np.diag(sd**-2.0)

    def _most_probable(self) -> Self:
        process = replace(self)
        for _ in range(_NEWTON_STEPS):
            slope, curvature = process._slope_and_curvature
            step = np.linalg.solve(curvature, slope)
            process = process._moved(step / max(1.0, np.abs(step).max()))
        return process

    def _moved(self, step: Floats) -> Self:
        return replace(self, hyper=replace(self.hyper, vector=self.hyper.vector + step))

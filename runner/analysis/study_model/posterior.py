"""What the observations say of the true mean loss at each full-length setting, as draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import log_ndtr

from runner.analysis.observations import Observation
from runner.analysis.study_model.divergence import Breakdowns, breakdowns, breakdowns_in_box
from runner.analysis.study_model.gaussian_process import Process
from runner.analysis.study_model.grid import box_grid, rate_grid
from runner.analysis.study_model.kernel import Hyperparameters
from runner.analysis.study_model.question import Question
from runner.analysis.study_model.required_runs import Coverage, coverage
from runner.analysis.study_model.scores import Floats, Ints, Mask, Points, Runs

# About how many settings of the entries' boxes are drawn at, for each dimension of a box.
_CONTENDERS = 80
# In standard errors: how far from the model's mean a setting's runs must be to contradict it.
_CONTRADICTION = 3


@dataclass(frozen=True)
class Posterior:
    """All that the observations say. Each part is worked out when it is first asked for."""

    question: Question
    log: Sequence[Observation]

    @cached_property
    def observations(self) -> list[Observation]:
        """Without those of smaller models, which only a forecast uses."""
        return [each for each in self.log if each.trial.size == 1]

    @cached_property
    def all_runs(self) -> Runs:
        runs = Runs.of(self.observations, self.question)
        if not self.question.lr_range:
            return runs
        low, high = np.log2(self.question.lr_range)
        return runs[
            (runs.rate >= low - 1e-9) & (runs.rate <= high + 1e-9) | ~self.tuned[runs.entry]
        ]

    @cached_property
    def tuned(self) -> Mask:
        return np.array([start is not None for start in self.question.starts])

    @cached_property
    def misled(self) -> bool:
        """In a box it is for good: later runs find keys at which it is not so, and hide it."""
        scans = [o.trial for o in self.observations if o.stage == "scan" and o.trial.tuned]
        short = {trial.entry for trial in scans if trial.length < 1} & set(
            self.all_runs.entry[self.all_runs.length < 0]
        )
        rescanned = any(trial.length == 1 and trial.entry in short for trial in scans)
        return rescanned or self.all_runs.short_runs_mislead()

    @cached_property
    def runs(self) -> Runs:
        """Those that the verdict rests on."""
        return self.all_runs[self.all_runs.length == 0] if self.misled else self.all_runs

    @cached_property
    def coverage(self) -> list[Coverage]:
        short = self.all_runs[self.all_runs.length < 0]
        return coverage(self.question, self.observations, self.runs, short, self.misled)

    @cached_property
    def irregular(self) -> bool:
        """Whether the runs have shown that their curves are no simple bowls."""
        return self.misled or self.runs.two_valleys() or self.runs.overfits_somewhere()

    @cached_property
    def process(self) -> Process:
        """Needs a run that completed."""
        return Process.fit(self.runs, Hyperparameters.prior(self.question, self.irregular))

    @cached_property
    def alive(self) -> list[int]:
        """The entries with a run that completed."""
        return sorted(set(self.runs.entry[self.runs.finite].tolist()))

    @cached_property
    def keyed(self) -> list[int]:
        """Those of them that have a tuned key."""
        return [entry for entry in self.alive if any(self.question.has(entry))]

    @cached_property
    def grid(self) -> Points:
        """The full-length settings that are compared, by entry and then by rate."""
        question, spans = self.question, [each.span for each in self.coverage]
        return Points.join(
            *(
                box_grid(question, self.observations, self.process, entry, spans[entry])
                if entry in self.keyed
                else rate_grid(question, self.runs, entry, spans[entry])
                for entry in self.alive
            )
        )

    @cached_property
    def marginals(self) -> tuple[Floats, Floats]:
        return self.process.marginals(self.grid)

    @cached_property
    def good_runs(self) -> Ints:
        """At each point of the grid, how many full-length runs went well."""
        counts: Ints = self.grid.at(self.runs[~self.runs.bad]).sum(axis=1)
        return counts

    @cached_property
    def breakdowns(self) -> dict[int, Breakdowns]:
        points = {entry: self.grid[self.grid.entry == entry] for entry in self.alive}
        return {
            entry: breakdowns_in_box(self.runs, entry, own)
            if entry in self.keyed
            else breakdowns(self.runs, entry, own.rate)
            for entry, own in points.items()
        }

    @cached_property
    def survival(self) -> Floats:
        return np.concatenate([each.survival for each in self.breakdowns.values()])

    @cached_property
    def contenders(self) -> Ints:
        """The points of the grid that were run, or that could be the best of their entry."""
        mean, sd = self.marginals
        hope = np.concatenate([b.least_hazard.min(axis=0) for b in self.breakdowns.values()]) < 1
        keep = self.good_runs > 0
        for entry in self.alive:
            own = self.grid.entry == entry
            safe = own & (self.survival >= min(0.5, self.survival[own].max()))
            best = np.where(safe, mean + sd, np.inf).argmin()
            hopeful = np.flatnonzero(own & hope & (mean - 3.5 * sd < mean[best] + sd[best]))
            keep[self._sample(hopeful, mean[best]) if entry in self.keyed else hopeful] = True
            keep[best] = True
        return np.flatnonzero(keep)

    def _sample(self, points: Ints, to_beat: float) -> Ints:
        """A box has too many to draw at. Keep the best, and others by their chance to beat this.

        The chances are capped, since the likeliest all lie together and say the same.
        """
        mean, sd = (each[points] for each in self.marginals)
        chance = np.minimum(log_ndtr((to_beat - mean) / np.maximum(sd, 1e-9)), math.log(0.1))
        order = chance + np.random.default_rng(0).gumbel(size=len(points))
        order[np.argsort(mean)[:15]] = np.inf
        count = max(50, _CONTENDERS * (1 + len(self.question.keys)) // len(self.alive))
        return points[np.argsort(-order)[:count]]

    @cached_property
    def draws(self) -> Floats:
        """The true mean loss of each contender, collapses included: a row for each draw."""
        random, points = np.random.default_rng(0), self.grid[self.contenders]
        losses = self.process.losses(self.process.draw(points, random))
        self._believe_the_runs(losses, random)
        for entry, found in self.breakdowns.items():
            if found.hazard.any():
                own = points.entry == entry
                columns = self.contenders[own] - np.argmax(self.grid.entry == entry)
                hazard = np.where(
                    self.good_runs[self.contenders[own]] > 0,
                    found.hazard[:, columns],
                    found.least_hazard[:, columns],
                )
                picks = random.choice(len(hazard), len(losses), p=found.probability)
                losses[:, own] += hazard[picks] * np.maximum(found.loss - losses[:, own], 0)
        return losses

    def _believe_the_runs(self, losses: Floats, random: np.random.Generator) -> None:
        """Where a setting's own runs contradict the model, half the draws are about their mean.

        A valley may be narrower than any curve that the model can draw.
        """
        points, runs = self.grid[self.contenders], self.process.fitted_runs
        for column in np.flatnonzero(self.good_runs[self.contenders]).tolist():
            own = runs.loss[runs.at(points[[column]])[:, 0] & runs.finite]
            if len(own) and abs(own.mean() - losses[:, column].mean()) > (
                _CONTRADICTION * self.process.noise / math.sqrt(len(own))
            ):
                error = self.process.entry_noise[points.entry[column]] / math.sqrt(len(own))
                losses[::2, column] = random.normal(own.mean(), error, len(losses) // 2)

    @cached_property
    def expected(self) -> Floats:
        means: Floats = self.draws.mean(axis=0)
        return means

"""The best setting so far, and a bound on its regret: by how much any other might beat it.

Whole curves are drawn from the posterior, and the bound is a high quantile of the recommendation's
regret over those draws, as in Wilson, "Stopping Bayesian Optimization with Probabilistic Regret
Bounds" (2024). The promise is that the true regret is past the bound in at most 5% of studies.
"""

import math
from collections.abc import Sized
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from runner.analysis.study_model.grid import GRID_SPACING
from runner.analysis.study_model.posterior import Posterior
from runner.analysis.study_model.scores import (
    KEYS_NEAR,
    SCAN_SPACING,
    Floats,
    Mask,
    Points,
    room_to_improve,
)
from runner.analysis.study_model.tuned_key_checks import probes

# The quantile of the draws. It is above the 95% that is promised, since no model is quite right.
LEVEL = 0.975
# Over a smooth box it is the promise itself: the best of so many drawn settings errs high already.
_LEVEL_IN_BOX = 0.95
# The model's bound is multiplied by this where the runs have shown that their curves are
# irregular. So is a bound that ends a study, since a study ends when its bound happens to be low.
CAUTION = 1.5
# A run is asked for only if this is its chance not to break down. Halfway to a cliff it is 0.5.
LIKELY_TO_SURVIVE = 0.45
# In octaves: from a short run to a full one that tests it.
_CLOSE = 0.5
# In the model's units: runs that it expects this close to the best show the noise there.
_NEAR_BEST = 0.75
# In standard deviations over seeds: a rival that is expected this close to the leader is close.
_CLOSE_RIVAL = 2


@dataclass(frozen=True)
class Fit(Posterior):
    """The recommendation, its bound, and the runs that it is still owed."""

    @cached_property
    def choices(self) -> dict[int, int]:
        """For each entry, the best of the contenders that ran well at full length. Best first."""
        if not (self.runs.finite & (self.runs.length == 0)).any():
            return {}
        ran, chosen = np.flatnonzero(self.good_runs[self.contenders]), dict[int, int]()
        for column in ran[np.argsort(self.expected[ran], kind="stable")]:
            chosen.setdefault(int(self.grid.entry[self.contenders[column]]), int(column))
        return chosen

    @property
    def leader(self) -> int:
        """The recommendation, as a column of the draws."""
        return next(iter(self.choices.values()))

    @cached_property
    def regrets(self) -> Floats:
        regrets: Floats = self.draws[:, self.leader] - self.draws.min(axis=1)
        return regrets

    @cached_property
    def recommended(self) -> Points:
        return self.grid[self.contenders[[self.leader]]]

    @cached_property
    def between_grid_points(self) -> float:
        """What a parabola through the recommendation can gain within half a step of the grid."""
        at = self.recommended
        steps = GRID_SPACING * np.array([-1.0, 0.0, 1.0])
        mean, _ = self.process.marginals(Points.along(at.entry[0], at.rate + steps, at.keys))
        return max(0.0, float(np.diff(self.process.losses(mean), 2)[0]) / 8)

    @cached_property
    def model_bound(self) -> float:
        return self.bound_of(self.regrets)

    def bound_of(self, regrets: Floats) -> float:
        level = _LEVEL_IN_BOX if self.keyed and not self.irregular else LEVEL
        bound = float(np.quantile(regrets, level)) + self.between_grid_points
        return bound * CAUTION if self.irregular or self.noisy.any() else bound

    @cached_property
    def noisy(self) -> Mask:
        """The entries that vary far more than the others. Their noise may be larger still."""
        return self.process.entry_noise > 2 * self.process.noise

    def runs_near(self, column: int) -> Mask:
        """Its entry's full-length runs within a factor of 2 of its rate, and near its keys."""
        at = self.grid[self.contenders[[column]]]
        near: Mask = self._near_its_rate(at) & (self.runs.keys_apart(at)[:, 0] <= KEYS_NEAR)
        return near

    def _near_its_rate(self, at: Points) -> Mask:
        full = (self.runs.entry == at.entry) & (self.runs.length == 0)
        near: Mask = full & (np.abs(self.runs.rate - at.rate) <= 1.05)
        return near

    @cached_property
    def nearby(self) -> Mask:
        return self.runs_near(self.leader)

    @cached_property
    def resolutions(self) -> dict[int, float]:
        """For each choice, what a comparison of plain means with the leader could not rule out.

        That is the end of a 95% interval for the difference of two means of the nearby runs. So the
        model is never surer of a noisy entry than its few runs allow.
        """
        ours, found = self.process.noise**2 / self.nearby.sum(), {}
        for entry, column in self.choices.items():
            noise = self.process.entry_noise[entry] * (CAUTION if self.noisy[entry] else 1)
            near, mean = self.runs_near(column), self.expected[column]
            theirs = noise**2 / near.sum()
            # A box has few runs for its size, so the model can explain away too much as luck.
            if entry in self.keyed and column != self.leader:
                mean = min(mean, self.runs.loss[near].mean())
            behind = mean - self.expected[self.leader]
            variance = ours + (ours if column == self.leader else theirs)
            found[column] = float(2.1 * math.sqrt(variance) - behind)
        return found

    @property
    def resolution(self) -> float:
        return max(self.resolutions.values())

    @cached_property
    def flanks(self) -> list[int]:
        """On each side of the recommended rate that has no full-length run, a contender to try.

        Until then only short runs say that it is in a valley, and not on a hump. With tuned keys,
        runs at other values say as little, so the same is asked of the leader's close rivals.
        """
        close = self.expected[self.leader] + _CLOSE_RIVAL * self.process.noise
        rivals = [
            c for e, c in self.choices.items() if e in self.keyed and self.expected[c] < close
        ]
        return [each for c in dict.fromkeys([self.leader, *rivals]) for each in self._flanks(c)]

    def _flanks(self, column: int) -> list[int]:
        points, at, chosen = self.grid[self.contenders], self.grid[self.contenders[[column]]], []
        along = (points.entry == at.entry) & (points.keys_apart(at)[:, 0] <= KEYS_NEAR / 2)
        along &= self.survival[self.contenders] >= LIKELY_TO_SURVIVE
        runs = self._runs_on_curve(at)
        for side in (-1, 1):
            tried, steps = (side * (each.rate - at.rate) for each in (runs, points))
            options = along & (steps > 0.2) & (steps < 1)
            if options.any() and not (tried > 0.1).any():
                chosen.append(int(np.where(options, np.abs(steps - 0.6), np.inf).argmin()))
        return chosen

    def _runs_on_curve(self, at: Points) -> Points:
        """The full-length runs within a factor of 2 of its rate, at keys that are near or alike."""
        runs = self.runs[self._near_its_rate(at)]
        alike = runs.keys_apart(at)[:, 0] <= KEYS_NEAR / 2
        if not (alike.all() or self.irregular):
            moved = Points.along(at.entry[0], at.rate.repeat(len(runs)), runs.keys)
            own, *others = self.process.losses(self.process.marginals(Points.join(at, moved))[0])
            alike |= np.abs(np.subtract(others, own)) <= 2 * self.process.noise
        return runs[alike]

    @cached_property
    def leads(self) -> Points:
        """Short runs that did well where no full-length run has been: at most one an entry.

        A smooth model could explain a valley that only one entry has as luck. So they are tried.
        """
        runs = self.runs
        in_full = (runs.entry[:, None] == runs.entry) & (runs.length == 0)
        distance = np.where(in_full, np.abs(runs.rate[:, None] - runs.rate), np.inf).min(axis=1)
        good = (runs.gap <= runs.sensitivity / 3) & (distance >= 2 * SCAN_SPACING)
        longest = runs.length[runs.length < 0].max(initial=-np.inf)
        best = (runs.gap == 0) & (runs.length == longest) & (distance > _CLOSE)
        leads = runs[good | best]
        leads = leads[np.argsort(leads.gap, kind="stable")]
        return leads[np.unique(leads.entry, return_index=True)[1]]

    @cached_property
    def repeats(self) -> Points:
        """The runs that would show whether the leader's entry has collapsed."""
        points = self.runs.possible_collapses(int(self.recommended.entry[0]))
        # Each is repeated once, even if that crashes.
        tried = Points.of_trials([each.trial for each in self.observations], self.question)
        same = (points.entry[:, None] == tried.entry) & (points.length[:, None] == tried.length)
        return points[(same & (points.distance(tried) < 0.1)).sum(axis=1) < 2]

    @cached_property
    def probes(self) -> Points:
        """The full-length runs that the tuned keys are still owed."""
        # One that crashed counts too, or it would be asked for again and again.
        spent = [o.trial for o in self.observations if o.trial.length == 1 and o.cost]
        done, chosen = Points.of_trials(spent, self.question), []
        for entry in self.keyed:
            mean = np.where(self.survival >= LIKELY_TO_SURVIVE, self.marginals[0], np.inf)
            chosen += probes(self.process, entry, self.grid, mean, done[done.entry == entry])
        return self.grid[chosen]

    @cached_property
    def unexplored(self) -> float:
        """What the runs that are still owed could show. 0 once there are none."""
        runs, entries = self.runs, len(self.tuned)
        untried = len(set(runs.entry[runs.length == 0])) < entries or len(runs) < 2 * entries
        if untried or any(each.open_ended for each in self.coverage):
            loss = float(self.expected[self.leader])
            return max(room_to_improve(loss), runs.worst - loss)
        owed: list[Sized] = [self.leads, self.repeats, self.probes, self.flanks]
        if any(map(len, owed)) or any(each.runs_left for each in self.coverage):
            return runs.sensitivity
        return 0.0

    @cached_property
    def bound(self) -> float | None:
        """None before any full-length run, or if an entry has no score: it might be anything."""
        if not self.choices or len(set(self.runs.entry)) < len(self.tuned):
            return None
        bound = max(self.model_bound, self.resolution, self.unexplored)
        return max(bound, min(CAUTION * bound, self.margin or 0.0))

    @property
    def decided(self) -> bool:
        return self.bound is not None and self.margin is not None and self.bound <= self.margin

    @cached_property
    def repeats_agree(self) -> bool:
        """Whether settings were repeated on other seeds, and always with the same score."""
        runs = self.runs[self.runs.finite & ~self.runs.broken]
        settings = np.c_[runs.entry, runs.rate, runs.length, runs.keys]
        outcomes = np.c_[settings, runs.loss]
        return len(runs) > len(np.unique(settings, axis=0)) == len(np.unique(outcomes, axis=0))

    @cached_property
    def noise(self) -> float:
        """The standard deviation over seeds, in full-length runs near the best settings.

        The model's own leans on short runs and is often too low, so the scatter of those runs
        about its curves can raise it. Only so far, since one run at a poor rate can swell that.
        """
        process = self.process
        full = process.fitted_runs[process.fitted_runs.finite & (process.fitted_runs.length == 0)]
        if not len(full):
            return process.noise
        mean, sd = process.marginals(full)
        near = mean <= mean.min() + _NEAR_BEST
        # The curves take up a part of each run's luck: its leverage.
        freedom = np.maximum(1 - sd**2 / process.scatter(full, mean), 0)[near].sum()
        squares = ((full.loss - process.losses(mean)) ** 2)[near].sum()
        scatter = math.sqrt(squares / freedom) if freedom >= 2 else 0.0
        return min(max(scatter, process.noise), CAUTION * process.noise)

    @cached_property
    def margin(self) -> float | None:
        question = self.question
        if question.margin is not None and not question.relative:
            return question.margin
        if not self.choices:
            return None
        if question.margin is not None:
            return question.margin * abs(float(self.expected[self.leader]))
        # With no noise at all, some margin must still say when the tuning is fine enough.
        return max(2 * self.noise, self.runs.sensitivity / 20 if self.repeats_agree else 0)

    @cached_property
    def useful_runs(self) -> int:
        """The full-length runs near the best settings. A bound shrinks as their square root."""
        near = self.runs.gap <= max(self.runs.sensitivity / 2, self.process.unit)
        return int((near & (self.runs.length == 0)).sum())

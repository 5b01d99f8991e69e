"""A study's scores as arrays: how far each is behind the best, and which runs broke down."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial.distance import cdist

from runner.analysis.observations import Observation, Trial
from runner.analysis.study_model.question import Question

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

# A scan's rates are this many octaves apart: a factor of √10.
SCAN_SPACING = 5 / 3
# Two settings are near each other if no tuned key differs by more than this share of its interval.
KEYS_NEAR = 0.25
# This share of an interval is as far as two octaves of the rate.
_KEY_STEP = 0.35
# In units of `sensitivity`: how far behind the best of its entry and length a bad run is, and how
# far a collapse is behind the runs around it.
_BAD, _COLLAPSE = 1.5, 2.5
# Larger scores count as diverged: their squares would overflow.
_HUGE = 1e100


@dataclass(frozen=True)
class Points:
    """Settings, one a row. Rates and lengths are in octaves, so that the full length is 0."""

    entry: Ints
    rate: Floats
    length: Floats
    # A column for each tuned key: its place in its interval, from 0 to 1.
    keys: Floats

    def __len__(self) -> int:
        return len(self.entry)

    def __getitem__(self, rows: Mask | Ints | list[int] | slice) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @cached_property
    def kinds(self) -> tuple["Points", Ints]:
        """One point of each entry and length, and for every point the index of its kind."""
        codes = self.entry + 1j * self.length
        _, first, kind = np.unique(codes, return_index=True, return_inverse=True)
        return self[first], kind

    def keys_apart(self, others: "Points") -> Floats:
        """For each of these and each of the others, the most that a tuned key differs."""
        if not self.keys.shape[1]:
            return np.zeros((len(self), len(others)))
        return cdist(self.keys, others.keys, "chebyshev")

    def key_distance(self, others: "Points") -> Floats:
        """`distance`, were all the rates the same."""
        return cdist(self.keys / _KEY_STEP, others.keys / _KEY_STEP)

    def distance(self, others: "Points") -> Floats:
        """The same for the rate and the keys together. 1 is about one step of a scan."""
        ours, theirs = (np.column_stack([p.rate / 2, p.keys / _KEY_STEP]) for p in (self, others))
        return cdist(ours, theirs)

    def at(self, others: "Points") -> Mask:
        """For each of these and each of the others, whether they are the same setting."""
        same: Mask = (self.entry[:, None] == others.entry) & (self.rate[:, None] == others.rate)
        same &= (self.length[:, None] == others.length) & (self.keys_apart(others) == 0)
        return same

    def at_length(self, length: float) -> "Points":
        return Points(self.entry, self.rate, np.full(len(self), length), self.keys)

    @staticmethod
    def join(*parts: "Points") -> "Points":
        names = [field.name for field in fields(Points)]
        return Points(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))

    @staticmethod
    def along(entry: int, rates: Floats, keys: ArrayLike, length: float = 0.0) -> "Points":
        """`keys` are one row for all the rates, or one for each."""
        count = len(rates)
        places = np.broadcast_to(np.array(keys, float), (count, np.shape(keys)[-1]))
        return Points(np.full(count, entry), rates, np.full(count, length), places)

    @staticmethod
    def of_trials(trials: Sequence[Trial], question: Question) -> "Points":
        """An entry with no rate to tune is at rate 0."""
        places = [question.places(trial) for trial in trials]
        return Points(
            np.array([trial.entry for trial in trials], dtype=np.int64),
            np.log2([trial.rate or 1.0 for trial in trials]),
            np.log2([trial.length for trial in trials]),
            np.reshape(places, (len(trials), len(question.keys))),
        )


@dataclass(frozen=True)
class Runs(Points):
    """The runs that completed or diverged."""

    # The score, signed so that lower is better. Infinite if the run diverged.
    loss: Floats
    seed: Ints
    # Whether its entry has a tuned key.
    keyed: Mask

    @classmethod
    def of(cls, observations: Sequence[Observation], question: Question) -> Self:
        ended = [each for each in observations if each.status in ("completed", "diverged")]
        trials = [each.trial for each in ended]
        loss = question.sign * np.array([each.score for each in ended], dtype=float)
        # With no seed to fix, the luck of each run is its own.
        seeds = [trial.seed for trial in trials] if question.seeded else range(len(trials))
        return cls(
            **vars(Points.of_trials(trials, question)),
            loss=np.where(np.abs(loss) < _HUGE, loss, np.inf),
            seed=np.array(seeds, int),
            keyed=np.array([bool(trial.tuned) for trial in trials], bool),
        )

    @cached_property
    def finite(self) -> Mask:
        return np.isfinite(self.loss)

    def best_at(self, length: float) -> float:
        """The lowest loss at this length, or at the nearest one that has any."""
        distance = np.where(self.finite, np.abs(self.length - length), np.inf)
        return float(self.loss[distance == distance.min()].min())

    @cached_property
    def gap(self) -> Floats:
        """How far each run is behind the best of its length."""
        lengths, index = np.unique(self.length, return_inverse=True)
        gaps: Floats = self.loss - np.array([self.best_at(length) for length in lengths])[index]
        return gaps

    @cached_property
    def sensitivity(self) -> float:
        """What a rate that is off by a factor of 3 to 10 loses. It is the unit of all the priors.

        It is the gap of an entry's third best step of the scan, pooled over the entries. So it
        does not depend on how bad the worst runs are, nor on how often the best were repeated.
        """
        steps: dict[float, dict[tuple[int, int], float]] = {}
        for run in np.flatnonzero(self.finite)[np.argsort(-self.gap[self.finite])]:
            step = (int(self.entry[run]), int(self.rate[run] // SCAN_SPACING))
            steps.setdefault(self.length[run], {})[step] = self.gap[run]
        length = max(steps, key=lambda length: (len(steps[length]), length))
        gaps = np.sort(list(steps[length].values()))
        best, at_full = self.best_at(length), self.best_at(0)
        gaps = gaps[gaps <= 1e3 * max(abs(best), gaps[min(1, len(gaps) - 1)])]
        entries = len({entry for entry, _ in steps[length]})
        larger = gaps[min(3 * entries, int(0.6 * len(gaps))) :]
        sensitivity = float(next(iter(larger[larger > 0]), gaps[-1] or abs(best) / 10 or 1.0))
        # A loss that heads for 0 shrinks its differences as it goes.
        if min(best, at_full) > 0:
            sensitivity *= min(1.0, 4 * at_full / best)
        return max(sensitivity, 5 * self._repeat_scatter)

    @cached_property
    def _repeat_scatter(self) -> float:
        """The median difference of runs at about the same setting, near the entry's best."""
        near = self._on_one_curve & (np.abs(self.rate[:, None] - self.rate) < 0.35)
        near &= np.outer(self.finite, self.finite)
        at_best = (near & (self.loss == self.own_best)).any(axis=1)
        first, second = np.nonzero(np.triu(near, 1) & at_best)
        differences = np.abs(self.loss[first] - self.loss[second])
        return float(np.quantile(differences, 0.5, method="lower")) if len(first) > 1 else 0.0

    @cached_property
    def worst(self) -> float:
        """What a divergence counts as: the worst loss that did not blow up, and at least bad."""
        best = self.best_at(0)
        sane = self.loss[self.loss <= best + 10 * max(abs(best), self.sensitivity)]
        return float(max(sane.max(), best + 2 * _COLLAPSE * self.sensitivity))

    @cached_property
    def _peers(self) -> Mask:
        """For each pair of runs, whether they are of the same entry and length."""
        same: Mask = (self.entry[:, None] == self.entry) & (self.length[:, None] == self.length)
        return same

    @cached_property
    def _on_one_curve(self) -> Mask:
        """The same, if they differ in little but the rate."""
        return self._peers & (self.keys_apart(self) <= 0.05)

    @cached_property
    def best_peer(self) -> Ints:
        """For each run, the index of the best of its entry and length."""
        best: Ints = np.where(self._peers, self.loss, np.inf).argmin(axis=1)
        return best

    @cached_property
    def own_best(self) -> Floats:
        """For each run, the lowest loss of its entry and length."""
        lowest: Floats = np.where(self._peers, self.loss, np.inf).min(axis=1)
        return lowest

    @cached_property
    def bad(self) -> Mask:
        """The runs that diverged, or ended far behind the best of their entry and length."""
        # A middling score still shows that a far worse one at its setting was a collapse.
        repeat = self._on_one_curve & (np.abs(self.rate - self.rate[:, None]) < 0.05)
        witness = (repeat & (self.loss > self.loss[:, None] + _COLLAPSE * self.sensitivity)).any(1)
        limit = self.own_best + np.where(witness, _COLLAPSE, _BAD) * self.sensitivity
        return (self.loss > limit) | ~self.finite

    @cached_property
    def collapsed(self) -> Mask:
        """Bad runs with far better ones close by, at a rate as high and at a rate as low."""
        above = self.rate - self.rate[:, None]
        better = (
            self._on_one_curve
            & ~self.bad
            & (self.loss + _COLLAPSE * self.sensitivity < self.loss[:, None])
        )
        close = better & (np.abs(above) <= 1.05 * SCAN_SPACING)
        between = (close & (above >= 0)).any(axis=1) & (close & (above <= 0)).any(axis=1)
        collapsed: Mask = self.bad & between
        return collapsed

    def possible_collapses(self, entry: int) -> Points:
        """Settings that would tell whether a spike beside the entry's good runs is a collapse.

        A hump or a cliff looks the same until the run is repeated. Each setting is just past its
        run, so a good score there leaves that run between two good ones.
        """
        above, curve = self.rate - self.rate[:, None], self._on_one_curve
        better = curve & (self.loss + _COLLAPSE * self.sensitivity < self.loss[:, None])
        # Past a real cliff nothing does better, and short runs rise steeply at low rates too.
        around = better & (np.abs(above) <= 2.1 * SCAN_SPACING)
        spike = (around & (above > 0)).any(axis=1)
        spike &= (around & (above < 0)).any(axis=1) | (self.length == 0)
        beside = better & ~self.bad & (np.abs(above) <= 1.05 * SCAN_SPACING)
        rows = (self.entry == entry) & spike & beside.any(axis=1) & ~self.collapsed
        outwards = -np.sign((beside * above).sum(axis=1))
        return Points(self.entry, self.rate + 0.03 * outwards, self.length, self.keys)[rows]

    @cached_property
    def broken(self) -> Mask:
        """Collapses, and runs past a cliff. No smooth curve fits them."""
        past_cliff = self._past_the_last_good_rate()
        if self.keyed.any():
            past_cliff = np.where(self.keyed, self._beside_a_good_run(), past_cliff)
        return self.collapsed | past_cliff

    @cached_property
    def unbroken(self) -> Self:
        return self[~self.broken]

    def _beside_a_good_run(self) -> Mask:
        """Very bad runs close to very good ones. With tuned keys, a cliff may face any way."""
        good = self.loss <= self.own_best + self.sensitivity / 2
        close = (self.entry[:, None] == self.entry) & (self.distance(self) <= 1)
        very_bad = (self.loss > self.own_best + _COLLAPSE * self.sensitivity) | ~self.finite
        beside: Mask = very_bad & (close & good & self.finite).any(axis=1)
        return beside

    def _past_the_last_good_rate(self) -> Mask:
        """Bad runs with no good one at a higher rate, unless the loss was rising before them."""
        above = self.rate - self.rate[:, None]
        # The highest rate that works moves a little with the length.
        higher = np.where(self._peers, above > 0, above > SCAN_SPACING)
        passed = (higher & (self.entry[:, None] == self.entry) & ~self.bad).any(axis=1)
        rising = (
            self._peers
            & (above < 0)
            & ~self.bad
            & (self.loss > self.own_best + self.sensitivity / 2)
        )
        last = np.where(self._peers & ~self.bad, self.rate, -np.inf).max(axis=1)
        gradual = (rising & (self.rate == last)).any(axis=1)
        past: Mask = self.bad & ~passed & ~gradual
        return past

    @cached_property
    def best_rates(self) -> Floats:
        """By entry, the rate of the best of its longest runs."""
        rates = np.zeros(self.entry.max() + 1)
        # The last assignment holds.
        order = np.lexsort((-self.loss, self.length, self.finite))
        rates[self.entry[order]] = self.rate[order]
        return rates

    def two_valleys(self) -> bool:
        """Whether an entry has good runs on both sides of a stretch of bad ones."""
        good = self._on_one_curve & ~self.bad
        above = self.rate - self.rate[:, None]
        between = (good & (above > 0)).any(axis=1) & (good & (above < 0)).any(axis=1)
        ridge = self.bad & ~self.collapsed & between
        return bool((self._on_one_curve[ridge][:, ridge].sum(axis=1) >= 2).any())

    def overfits_somewhere(self) -> bool:
        """Whether, with tuned keys, a full run ended far behind the shorter runs close to it."""
        longest = self.length[self.length < 0].max(initial=-np.inf)
        # A run that fell off a cliff has learnt next to nothing, unlike one that overfits.
        learnt = ~self.broken | (self.loss < 0.3 * self.best_at(0) + 0.7 * self.worst)
        full = self[(self.length == 0) & self.keyed & self.finite & learnt]
        short = self[(self.length == longest) & ~self.bad]
        close = (full.entry[:, None] == short.entry) & (full.distance(short) <= 0.7)
        # A rate that is too low, or too high, would explain it otherwise.
        close &= full.rate[:, None] >= short.rate - 0.5
        as_high = (close & (full.rate[:, None] <= short.rate + 0.6)).any(axis=1)
        worst = np.where(close, short.loss, -np.inf).max(axis=1, initial=-np.inf)
        return bool((as_high & (full.loss > worst + self.sensitivity / 4)).any())

    def short_runs_mislead(self) -> bool:
        """Whether longer runs end no better than shorter ones, where those did best.

        That is the sign of overfitting, under which short runs can point to the worst rates.
        """
        # In a box the best settings often lie along a cliff, and to fall off it is not to overfit.
        full = (self.length == 0) & (self.finite | ~self.keyed)
        for length in np.unique(self.length[self.finite & ~full]):
            short = np.flatnonzero((self.length == length) & self.finite)
            best = short[np.argsort(self.loss[short])[:4]]
            near = full & (np.abs(self.rate - np.median(self.rate[best])) <= 1.5)
            near &= np.isin(self.entry, self.entry[short])
            near &= (self.keys_apart(self[best]) <= KEYS_NEAR).any(axis=1)
            # Each against its own entry's: a rival may be behind the best entry at every length.
            own = [np.sort(self.loss[short[self.entry[short] == e]])[:2] for e in self.entry[near]]
            behind = self.loss[near] - [losses.mean() for losses in own]
            # A run only a few times longer may have nothing left to gain.
            slack = self.sensitivity / 4 if length > -3 else 0.0
            # In a box, one run that gains shows that some value of a key is the cure.
            typical = np.min if self.keyed[near].any() else np.median
            if near.sum() >= 2 and typical(behind) > slack:
                return True
        return False


def room_to_improve(loss: float) -> float:
    """The distance to a perfect score: a loss of 0, or, for a score from 0 to 1, a score of 1."""
    return max(abs(loss), 1 + loss) if -1 <= loss < 0 else abs(loss)

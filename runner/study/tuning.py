"""Finding each entry's rate: which runs a scan and its refinement still want."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import fmean, median, variance

from runner.analysis.observations import Trial
from runner.study.rate_curve import Profile, near, rate_at, rung_of
from runner.study.types import Question

# Every scan covers this. While the best is at an end it goes further, up to the limits.
_COVERED, _LIMITS = (1e-4, 10.0), (1e-12, 1e6)
_RUNGS_A_ROUND = 3
# An entry's best rate gets at least this many, since the margin rests on their spread.
_SEEDS_FOR_NOISE = 4
# In rungs: 2% of the rate, and a factor of 1.6.
_FINEST, _CLEARANCE = 1 / 60, 0.4


class Tuning:
    """What the runs so far say about the rates. Make a new one when there are more."""

    def __init__(self, rules: Question, scores: Mapping[Trial, float]) -> None:
        self._rules = rules
        self._runs: list[dict[float, dict[int, float]]] = [defaultdict(dict) for _ in rules.starts]
        for trial, score in scores.items():
            # An entry that cannot be tuned has one rate, which we call 1 here.
            self._runs[trial.entry][trial.rate or 1.0][trial.seed] = score
        luck = self._luck()
        # Once some seeds of a rate have diverged and others not, being just below it is no safety.
        outcomes = [{*map(math.isinf, s.values())} for runs in self._runs for s in runs.values()]
        clearance = _CLEARANCE if {True, False} in outcomes else 0
        # Each entry's noise is measured where it has several seeds. A wild one counts for less.
        variances = []
        for runs in self._runs:
            best = [r for r in Profile(runs, luck, 0, clearance).eligible if len(runs[r]) > 1][:4]
            if weights := [len(runs[rate]) - 1 for rate in best]:
                variances.append(fmean([variance(runs[rate].values()) for rate in best], weights))
        most = 4 * median(variances or [0])
        self.noise = math.sqrt(fmean(min(v, most) for v in variances)) if variances else None
        self.profiles = [Profile(runs, luck, self.noise or 0, clearance) for runs in self._runs]
        self.scores = {
            e: p.scores[p.eligible[0]] for e, p in enumerate(self.profiles) if p.eligible
        }
        self.margin = self._margin()

    def rate(self, entry: int) -> float | None:
        """The best so far, of an entry that has an eligible one. None if it cannot be tuned."""
        return self._rules.starts[entry] and self.profiles[entry].eligible[0]

    def at_edge(self, entry: int) -> bool:
        rates = self.profiles[entry].rates
        return self.rate(entry) in (rates[0], rates[-1])

    def allowance(self, entry: int, errors: float = 1) -> float:
        """By how much better tuning might improve the entry, allowing so many standard errors."""
        if self.rate(entry) is None:
            return 0.0
        profile, behind = self.profiles[entry], self.scores[entry] - min(self.scores.values())
        # For all that a coarse scan shows, the entry is as good as any.
        return (
            math.inf
            if self._further(entry)
            else profile.allowance(errors) + behind * profile.coarse
        )

    def scan(self, entry: int, most: int) -> list[Trial]:
        """The next rungs to try. A scan has at most `most`, but for those beyond its ends."""
        start, profile = self._rules.starts[entry], self.profiles[entry]
        if start is None:
            return [] if profile.rates else [Trial(entry, None, self._rules.seed)]
        untried = [rate for rate in self._rungs(start, most) if not near(rate, profile.rates, 0.3)]
        last_two = [profile.scores[rate] for rate in profile.rates[-2:]]
        if last_two == [math.inf] * 2:
            # Training has clearly broken. Any finite score, however bad, may be a hump.
            untried = [rate for rate in untried if rate < profile.rates[-1]]
        low = [rate for rate in untried if rate <= start]
        rates = untried[: len(low) + _RUNGS_A_ROUND] or self._further(entry)
        return [Trial(entry, rate, self._rules.seed) for rate in rates]

    def open_valleys(self, entry: int) -> list[Trial]:
        """Before the noise is known: both sides of any valley that might hold the best rate."""
        profile = self.profiles[entry]
        if entry not in self.scores or self.rate(entry) is None:
            return []
        best = self.scores[entry]
        rates = [
            rate
            for valley in profile.valleys()[:3]
            if valley.score - valley.dip <= best or valley.score < best + 0.8 * profile.height
            for rate in valley.beside
            if not near(rate, profile.rates, 0.3)
        ]
        return [Trial(entry, rate, self._rules.seed) for rate in dict.fromkeys(rates)]

    def refine(self, entry: int) -> list[Trial]:
        """More seeds at its best rates, and rates between those where it could still gain."""
        if entry not in self.scores:
            return []
        if self.noise is None or self.margin is None:
            return list(self._more_seeds(entry, 3, math.inf))
        # An entry that is far behind needs less care, since less hangs on its exact score.
        tolerance = max(self.margin, (self.scores[entry] - min(self.scores.values())) / 2)
        seeds = max(2, math.ceil((3 * self.noise / tolerance) ** 2)) if tolerance else 2
        trials = list(self._more_seeds(entry, seeds, 2 * self.noise))
        profile = self.profiles[entry]
        rates = self._further(entry) + [
            rate
            for valley in profile.valleys()
            if valley.dip - max(0, valley.score - self.scores[entry]) > tolerance / 4
            for rate in valley.beside
            if not near(rate, profile.rates, _FINEST / 2)
        ]
        return trials + [Trial(entry, rate, self._rules.seed) for rate in dict.fromkeys(rates)]

    def _more_seeds(self, entry: int, seeds: int, close: float) -> Iterator[Trial]:
        """Towards `seeds` for the best two rates, and fewer for the third, if they are close."""
        profile = self.profiles[entry]
        goals = (max(seeds, _SEEDS_FOR_NOISE), seeds, (seeds + 1) // 2)
        for place, (rate, goal) in enumerate(zip(profile.eligible, goals, strict=False)):
            done = self._runs[entry][rate]
            # Or each rate that falls back with more seeds would make room for another.
            if place and sum(profile.seeds[other] >= goal for other in profile.eligible) > place:
                continue
            behind = profile.scores[rate] - self.scores[entry]
            if len(done) < goal and behind <= close * math.sqrt(2 / len(done)):
                fresh = [
                    self._rules.seed + n for n in range(goal) if self._rules.seed + n not in done
                ]
                # Doubling, so that a small margin does not take a round for each seed.
                for seed in fresh[: min(len(done), goal - len(done))]:
                    yield Trial(entry, self._rules.starts[entry] and rate, seed)

    def _rungs(self, start: float, most: int) -> list[float]:
        """Both ends of the range, and the rungs from `start` between them, or fewer."""
        low, high = self._rules.lr_range or (min(_COVERED[0], start), max(_COVERED[1], start))
        first, last, origin = map(rung_of, (low, high, start))
        steps = range(math.ceil(first + 0.3 - origin), math.floor(last - 0.3 - origin) + 1)
        between = [origin + step for step in steps]
        if most < 3:
            return [min(max(start, low), high)]
        if len(between) + 2 > most:
            between = [first + (last - first) * n / (most - 1) for n in range(1, most - 1)]
        return sorted({low, *map(rate_at, between), high})

    def _further(self, entry: int) -> list[float]:
        """The next rung out, if the best is at an end and the range allows one."""
        profile, (low, high) = self.profiles[entry], self._rules.lr_range or _LIMITS
        if self._rules.starts[entry] is None or not profile.rates:
            return []
        first, last = profile.rates[0], profile.rates[-1]
        if not profile.eligible:
            low = max(low, _COVERED[0] / 100)
        best = profile.eligible[0] if profile.eligible else first
        lower = [max(low, rate_at(rung_of(first) - 1))] * (best == first > low)
        return lower + [min(high, rate_at(rung_of(last) + 1))] * (best == last < high)

    def _luck(self) -> dict[int, float]:
        """What each seed adds to a score, as against the scan's seed."""
        gains, first = defaultdict(list), self._rules.seed
        for by_seed in (by_seed for runs in self._runs for by_seed in runs.values()):
            if first in by_seed and math.inf not in by_seed.values():
                for seed, score in by_seed.items():
                    gains[seed].append(score - by_seed[first])
        return {seed: median(found) for seed, found in gains.items() if len(found) > 2}

    def _margin(self) -> float | None:
        rules = self._rules
        if not self.scores:
            return None if rules.relative else rules.margin
        best = min(self.scores, key=self.scores.__getitem__)
        if rules.margin is not None:
            return rules.margin * abs(self.scores[best]) if rules.relative else rules.margin
        # With no noise at all, some margin must still say when the tuning is fine enough.
        silent = self.noise is not None and self.noise <= 1e-9 * abs(self.scores[best])
        return self.profiles[best].height / 100 if silent else self.noise and 2 * self.noise

"""The study: scan, refine, race. It asks for runs and is told their scores.

It is a pure function of the observations, and draws nothing at random. Here and in tuning.py, a
lower score is better, and a run that diverged or failed scores infinity.
"""

import math
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, zip_longest
from statistics import fmean

from runner.analysis.observations import Observation, Trial
from runner.study.race import LOOKS, Comparand, Lag, lags
from runner.study.rate_curve import near
from runner.study.tuning import Tuning
from runner.study.types import Answer, Question, Round, Stage, Standing

_RACE_SHARE = 0.3
_FIRST_RACE_SEED = 1000
# The variance of larger scores would overflow.
_AS_GOOD_AS_INFINITE = 1e100


# Send each round's scores, in order: NaN for a run that diverged, and None for one that failed.
Rounds = Generator[Round, list[float | None], None]


def next_round(question: Question, observations: Sequence[Observation]) -> Round | None:
    """None when the study is decided, or its budget is spent."""
    return _follow(question, observations)[1]


def answer(question: Question, observations: Sequence[Observation]) -> Answer:
    return _follow(question, observations)[0].answer()


def _follow(question: Question, runs: Sequence[Observation]) -> tuple["Study", Round | None]:
    """Take the method's steps, up to the first that needs a run which has not been made."""
    scores = {
        run.trial: None if run.status == "failed" else math.nan if run.score is None else run.score
        for run in runs
    }
    study = Study(question, {r.trial: scores[r.trial] or 0.0 for r in runs if r.stage == "reused"})
    for budget in question.budgets:
        if study.answer().decided:
            break
        rounds = study.rounds(budget)
        with suppress(StopIteration):
            asked = next(rounds)
            while not (new := [trial for trial in asked.trials if trial not in scores]):
                asked = rounds.send([scores[trial] for trial in asked.trials])
            return study, Round(asked.stage, new)
    return study, None


class Study:
    def __init__(self, rules: Question, reused: Mapping[Trial, float]) -> None:
        """The `reused` scores inform the tuning, and cost nothing."""
        self._rules, self._entries = rules, range(len(rules.starts))
        self._tuned = {trial: self._oriented(score) for trial, score in reused.items()}
        self._raced: dict[Trial, float] = {}
        self._failed: set[Trial] = set()
        self._first_seed = max([rules.seed + _FIRST_RACE_SEED, *(t.seed + 1 for t in reused)])
        self._tuning = Tuning(rules, self._tuned)
        self._margin: float | None = None
        # Those in the race, their leader, and how the others stand to it, as of the last look.
        self._field: dict[int, Comparand] = {}
        self._leader: int | None = None
        self._lags: dict[int, Lag] = {}
        self.spent = 0

    def rounds(self, budget: int) -> Rounds:
        """Go on until it is decided, or `budget` runs in all are spent. A larger may follow."""
        entries = len(self._entries)
        each = budget // entries
        race = entries * max(2, int(_RACE_SHARE * each)) if each >= 5 else 0
        # Whatever an earlier race has spent is the race's share already.
        for_tuning = budget - max(0, race - len(self._raced))
        self._field, self._leader, self._lags = {}, None, {}

        # A scan leaves each entry a run to halve its spacing, and one to measure the noise.
        rungs, scanning = (budget - race) // entries - 2, max(entries, for_tuning - entries)
        while (yield from self._tune("scan", lambda e: self._tuning.scan(e, rungs), scanning)):
            pass
        yield from self._tune("refine", self._tuning.open_valleys, scanning)
        while (yield from self._tune("refine", self._tuning.refine, for_tuning)):
            pass
        self._margin = self._tuning.margin
        while (yield from self._race(budget)):
            # A rate was lost in the race, so its entry needs another.
            limit = budget - min(LOOKS) * entries
            while (yield from self._tune("refine", self._tuning.refine, limit)):
                pass

    def _tune(
        self, stage: Stage, wanted: Callable[[int], list[Trial]], limit: int
    ) -> Generator[Round, list[float | None], bool]:
        """One round, if any is wanted. Entries take turns, so that a limit hits all alike."""
        turns = chain.from_iterable(zip_longest(*map(wanted, self._entries)))
        trials = [trial for trial in turns if trial][: max(0, limit - self.spent)]
        if trials:
            yield from self._ask(stage, trials, self._tuned)
            self._tuning = Tuning(self._rules, self._tuned)
        return bool(trials)

    def _race(self, budget: int) -> Generator[Round, list[float | None], bool]:
        """Returns whether it was void. The next one keeps the runs of the rates that remain."""
        running = list(self._tuning.scores)
        for planned in LOOKS if running else ():
            # Only the first look may be cut short.
            sizes = range(planned, 1, -1) if planned == min(LOOKS) else [planned]
            affordable = (n for n in sizes if self.spent + len(self._new(running, n)) <= budget)
            if not (seeds := next(affordable, 0)):
                break
            if trials := self._new(running, seeds):
                yield from self._ask("race", trials, self._raced)
            if self._disqualify(self._race_trials(running, seeds), budget):
                return True
            self._look(running, seeds)
            unsettled = [entry for entry, lag in self._lags.items() if lag.wants_seeds]
            if not unsettled or self._leader is None or seeds < planned:
                break
            running = sorted([self._leader, *unsettled])
        return False

    def _look(self, running: list[int], seeds: int) -> None:
        tuning = self._tuning
        for entry in running:
            scores = [self._raced[trial] for trial in self._race_trials([entry], seeds)]
            # A run that raised is no cliff: its rate may be the better one.
            raised = [trial.rate for trial in self._failed if trial.entry == entry and trial.rate]
            beside_a_failure = near(tuning.rate(entry) or 1.0, raised, 1.5)
            bracketed = not (
                tuning.at_edge(entry) or tuning.profiles[entry].coarse or beside_a_failure
            )
            self._field[entry] = Comparand(scores, tuning.allowance(entry), bracketed)
        self._leader = min(running, key=lambda entry: fmean(self._field[entry].scores))
        if self._margin is not None:
            self._lags = lags(self._field, self._leader, self._margin)

    def _disqualify(self, trials: list[Trial], budget: int) -> bool:
        """Whether the race has shown a rate to be a bad choice. Its runs then go to the tuning.

        That is a rate that diverged, or that fell short of its tuning by far more than the others.
        """
        tuning, short = self._tuning, {}
        for entry in {trial.entry for trial in trials}:
            raced = fmean(self._raced[trial] for trial in trials if trial.entry == entry)
            short[entry] = raced - tuning.scores[entry]
        usual = min(short.values()) + max(3 * (tuning.noise or 0), self._margin or math.inf)
        if self.spent + min(LOOKS) * len(self._entries) > budget:
            usual = math.inf  # There is no room for another race.
        lost = {
            trial: self._raced[trial]
            for trial in trials
            if short[trial.entry] == math.inf or (trial.rate and short[trial.entry] > usual)
            if trial not in self._tuned
        }
        if lost:
            self._tuned |= lost
            self._tuning = Tuning(self._rules, self._tuned)
            self._field, self._leader, self._lags = {}, None, {}
        return bool(lost)

    def _race_trials(self, entries: Iterable[int], seeds: int) -> list[Trial]:
        """The race's first runs of these entries."""
        rates = {entry: self._tuning.rate(entry) for entry in entries}
        return [Trial(e, rates[e], self._first_seed + n) for n in range(seeds) for e in rates]

    def _new(self, entries: Iterable[int], seeds: int) -> list[Trial]:
        return [trial for trial in self._race_trials(entries, seeds) if trial not in self._raced]

    def _ask(self, stage: Stage, trials: list[Trial], into: dict[Trial, float]) -> Rounds:
        scores = yield Round(stage, trials)
        self.spent += len(trials)
        for trial, score in zip(trials, scores, strict=True):
            into[trial] = self._oriented(score)
            self._failed |= {trial} if score is None else set()

    def _oriented(self, score: float | None) -> float:
        sound = score is not None and abs(score) < _AS_GOOD_AS_INFINITE
        return self._rules.sign * (score or 0.0) if sound else math.inf

    def _ahead(self) -> int | None:
        scores = self._tuning.scores
        return self._leader if self._field else min(scores, key=scores.__getitem__, default=None)

    def answer(self) -> Answer:
        """As of the last look."""
        leader, tuning, sign = self._ahead(), self._tuning, self._rules.sign
        standings = []
        for entry in self._entries:
            rates, lag = tuning.profiles[entry].rates, self._lags.get(entry)
            seeds = len(self._field[entry].scores) if entry in self._field else 0
            eligible, tunable = entry in tuning.scores, bool(self._rules.starts[entry] and rates)
            standings.append(
                Standing(
                    entry,
                    "best" if entry == leader else lag.call if lag else "inconclusive",
                    rate=tuning.rate(entry) if eligible else None,
                    covered=(rates[0], rates[-1]) if tunable else None,
                    at_edge=eligible and tuning.at_edge(entry),
                    coarse=tuning.profiles[entry].coarse,
                    allowance=tuning.allowance(entry) if eligible else None,
                    race_trials=self._race_trials([entry], seeds) if seeds else [],
                    diff=sign * lag.mean if lag else None,
                    diff_interval=_signed(lag.interval, sign) if lag else None,
                )
            )
        behind = {e: lag.mean for e, lag in self._lags.items()} or tuning.scores
        standings.sort(key=lambda s: (s.entry != leader, behind.get(s.entry, math.inf)))
        bound = math.inf
        # An entry that only ever raised has not been measured, and might be anything.
        measured = all(trial.entry in tuning.scores for trial in self._failed)
        if leader in self._field and self._margin is not None and measured:
            threats = [lag.threat for lag in self._lags.values()]
            # Its own allowance has no interval beside it to make it a limit.
            bound = max([tuning.allowance(leader, errors=2), *threats])
        decided = self._margin is not None and bound <= self._margin
        return Answer(standings, self._margin, bound if bound < math.inf else None, decided)


def _signed(ends: tuple[float, float], sign: int) -> tuple[float, float]:
    return ends if sign > 0 else (-ends[1], -ends[0])

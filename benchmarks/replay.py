"""Replays a study on a problem whose truth is known, in memory, and marks its answer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.analysis.observations import Observation, Trial
from runner.analysis.study_model.answer import Answer, conclude
from runner.analysis.study_model.question import DEFAULT_SHORTEST, Question, usual_budget
from runner.analysis.study_model.regret import Fit
from runner.study.planner import plan

from benchmarks.truths import Truth


def observe(truth: Truth, replay: int, trial: Trial, sign: int = 1, stage: str = "") -> Observation:
    loss = truth.run(replay, trial)
    if loss is None:
        return Observation(trial, "failed", None, trial.cost, stage)
    if not math.isfinite(loss):
        return Observation(trial, "diverged", None, trial.cost, stage)
    return Observation(trial, "completed", sign * loss, trial.cost, stage)


def run_study(
    truth: Truth, question: Question, replay: int = 0, earlier: Sequence[Observation] = ()
) -> tuple[Answer, list[Observation]]:
    fit = run_to_end(truth, Fit(question, list(earlier)), replay)
    return conclude(fit), list(fit.log)


def run_to_end(truth: Truth, fit: Fit, replay: int) -> Fit:
    question = fit.question
    while asked := plan(fit):
        new = [observe(truth, replay, trial, question.sign, asked.stage) for trial in asked.trials]
        fit = Fit(question, [*fit.log, *new])
    return fit


def ask(
    truth: Truth,
    start: float = 0.01,
    budget: float | None = None,
    deviations: float | None = 2,
    shortest: float = DEFAULT_SHORTEST,
    rate_only: bool = False,
    **more: Any,
) -> Question:
    """The margin is so many of the truth's standard deviations. None leaves it to the study."""
    entries = len(truth.best)
    settings = {"margin": deviations * truth.noise if deviations and truth.noise else None, **more}
    keys = [() if rate_only else own for own in truth.keys]
    return Question(
        [start] * entries,
        budget or usual_budget(map(len, keys)),
        shortest=[shortest] * entries,
        keys=tuple(dict.fromkeys(key for own in keys for key in own)),
        entry_keys=[tuple(key.name for key in own) for own in keys],
        **settings,
    )


def recommended(answer: Answer) -> Trial:
    first = answer.standings[0]
    return Trial(first.entry, first.rate, 0, 1.0, first.tuned)


@dataclass(frozen=True)
class Marks:
    """One study, marked against the truth."""

    answer: Answer
    cost: float
    # By how much the truly best entry, at its best rate, beats the recommendation.
    regret: float
    # Whether it called an entry worse that is at least as good as the recommended one.
    unfair: bool
    # For each entry that is over two margins behind, whether it was called worse.
    caught: tuple[bool, ...]
    # Whether the recommendation's own interval holds its true mean.
    held: bool

    @property
    def past_bound(self) -> bool:
        return self.answer.bound is not None and self.regret > self.answer.bound


def mark(truth: Truth, answer: Answer, observations: Sequence[Observation], sign: int = 1) -> Marks:
    cost, first = sum(each.cost for each in observations), answer.standings[0]
    if first.interval is None or answer.margin is None:
        return Marks(answer, cost, math.nan, unfair=False, caught=(), held=True)
    mean, lowest = truth.mean(recommended(answer)), min(truth.best)
    worse = [each.entry for each in answer.standings if each.verdict == "worse"]
    far = [e for e, best in enumerate(truth.best) if 2 * answer.margin < best - lowest < math.inf]
    return Marks(
        answer,
        cost,
        mean - lowest,
        unfair=any(truth.best[entry] <= truth.best[first.entry] for entry in worse),
        caught=tuple(entry in worse for entry in far),
        held=first.interval[0] <= sign * mean <= first.interval[1],
    )


def finished(truth: Truth, count: int, **settings: Any) -> Iterator[Fit]:
    """Studies from starting rates of 0.0003 to 0.3, each with other luck. See `ask`."""
    for replay, start in enumerate(np.geomspace(0.0003, 0.3, count)):
        yield run_to_end(truth, Fit(ask(truth, float(start), **settings), []), replay)


def replays(truth: Truth, count: int, **settings: Any) -> list[Marks]:
    fits = finished(truth, count, **settings)
    return [mark(truth, conclude(fit), fit.log, fit.question.sign) for fit in fits]

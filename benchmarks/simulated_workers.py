"""Replays a study on several workers, on a simulated clock."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from runner.analysis.observations import Observation, Trial
from runner.analysis.study_model.question import Question
from runner.analysis.study_model.regret import Fit
from runner.study import pending

from benchmarks.replay import observe
from benchmarks.truths import Truth

# A factor on a run's time, from whether it diverged, crashed or scored worse than its true mean.
Clock = Callable[[bool], float]
CLOCKS: dict[str, Clock] = {
    "uneven": lambda bad: 1,
    "bad runs end last": lambda bad: 4 if bad else 1,
    "bad runs end first": lambda bad: 1 / 4 if bad else 1,
}


def run_on_workers(
    truth: Truth, question: Question, workers: int, clock: Clock, replay: int = 0
) -> tuple[Fit, float]:
    """The fit that it ends with, and the share of the time that the workers were busy.

    A run takes 0.5 to 1.5 times its cost, times the clock's factor. Planning takes no time.
    """
    question, random = replace(question, workers=workers), np.random.default_rng(replay)
    fit, now, busy = Fit(question, []), 0.0, 0.0
    runs: dict[Trial, Observation] = {}
    unended: pending.Pending = {}
    ends: dict[Trial, float] = {}
    while True:
        if (free := workers - len(unended)) > 0 and (asked := pending.plan(fit, unended, free)):
            assert not runs.keys() & asked.trials
            runs |= {t: observe(truth, replay, t, question.sign, asked.stage) for t in asked.trials}
            unended |= dict.fromkeys(asked.trials, asked.stage)
            continue
        if not unended:
            return fit, busy / (workers * now)
        for trial in [trial for trial in unended if trial not in ends][: workers - len(ends)]:
            score = runs[trial].score
            bad = score is None or question.sign * score > truth.mean(trial)
            took = trial.cost * random.uniform(0.5, 1.5) * clock(bad)
            ends[trial], busy = now + took, busy + took
        now = ends.pop(first := min(ends, key=ends.__getitem__))
        del unended[first]
        fit = Fit(question, [run for trial, run in runs.items() if trial not in unended])

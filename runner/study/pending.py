"""The next runs for workers that are free, while other runs are still training.

The planner is told that each pending run has ended, at its cost and with the score that the model
expects: the "kriging believer" of Ginsbourger, Le Riche and Carraro, "Kriging Is Well-Suited to
Parallelize Optimization" (2010). Those scores only choose trials. No verdict rests on them.
"""

import math
import sys
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from runner.analysis.observations import Observation, Trial
from runner.analysis.study_model.gaussian_process import Process
from runner.analysis.study_model.regret import Fit
from runner.analysis.study_model.scores import Points
from runner.study import planner
from runner.study.planner import Round

# The stage of each run that has been asked for, and has not ended.
Pending = dict[Trial, str]

# A pending run with less of a chance not to break down is expected to diverge.
_SAFE = 0.75
# The budget's last full runs go to either side of the leader, so they wait until it is known.
_LAST_RUNS = 2
# From so many runs on, planning takes long and one more score changes little. A round is then not
# cut down to the free workers.
_MANY_RUNS = 100


@dataclass(frozen=True)
class _Believer(Fit):
    """Expected scores have no scatter, so what the runs say of the noise is left to real ones."""

    real: Fit

    @cached_property
    def misled(self) -> bool:
        return self.real.misled

    @cached_property
    def irregular(self) -> bool:
        return self.real.irregular

    @cached_property
    def process(self) -> Process:
        return replace(self.real.process, runs=self.runs, expected_gaps=None)

    @cached_property
    def margin(self) -> float | None:
        return self.real.margin or super().margin


def plan(fit: Fit, pending: Pending, free: int) -> Round | None:
    """None if the pending runs should be waited for or, with none, if the study is over.

    So a study ends only when all its runs have, and its verdict cannot favour the quick ones.
    """
    most = free if len(fit.log) < _MANY_RUNS else sys.maxsize
    if not pending:
        asked = planner.plan(fit)
    # The model knows too little yet, or nothing of what a forecast's smaller runs will score.
    elif not fit.alive or len(pending) > len(fit.log) or "trend" in pending.values():
        return None
    else:
        believed = [_expected(fit, trial, stage) for trial, stage in pending.items()]
        # The planner pads a wider round with guesses. It is asked again while a worker is free.
        question = replace(fit.question, workers=min(free, 2))
        asked = planner.plan(believer := _Believer(question, [*fit.log, *believed], fit))
        most = min(most, max(0, int(planner.budget_left(believer)) - _LAST_RUNS))
    # A forecast's trend is half of its cost, and the pending runs may show that it is of no use.
    if not asked or _scans_too_early(asked, pending) or (asked.stage == "trend" and pending):
        return None
    trials = [trial for trial in asked.trials if not _too_early(trial, pending)]
    # The other stages' runs are a set, and do not depend on each other's scores.
    if asked.stage == "confirm":
        trials = trials[:most]
    return Round(asked.stage, trials) if trials else None


def _expected(fit: Fit, trial: Trial, stage: str) -> Observation:
    point = Points.of_trials([trial], fit.question)
    # Were a run near a cliff taken to end well, the next would be chosen further out still.
    if trial.length == 1 and trial.entry in fit.alive:
        distance = np.where(fit.grid.entry == trial.entry, fit.grid.distance(point)[:, 0], np.inf)
        if fit.survival[distance.argmin()] < _SAFE:
            return Observation(trial, "diverged", None, trial.cost, stage)
    mean, _ = fit.process.marginals(point)
    loss = float(fit.process.losses(mean, math.log2(trial.length))[0])
    return Observation(trial, "completed", fit.question.sign * loss, trial.cost, stage)


def _scans_too_early(asked: Round, pending: Pending) -> bool:
    """Whether runs of the scan's length have yet to show that it is needed.

    Guessed scores at its far ends would extend it. And if poor full-length runs end first, the
    short ones seem to have misled, which calls for a whole scan at full length.
    """
    lengths = {trial.length for trial in pending}
    return asked.stage == "scan" and any(trial.length in lengths for trial in asked.trials)


def _too_early(trial: Trial, pending: Pending) -> bool:
    """Whether shorter runs of its entry, which are to find its best rate, have yet to end."""
    return any(
        each.entry == trial.entry and each.length < trial.length and stage != "confirm"
        for each, stage in pending.items()
    )

"""Other ways to pick an entry and a rate. Each returns its choice at each of several budgets."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import optuna

from benchmarks.truths import Truth

# The range that a study scans.
LOW, HIGH = 1e-4, 10.0
# A sampler needs a number for a run that diverged. This is above every loss in the tables.
_DIVERGED = 6.0

Choice = tuple[int, float]


class _Run(NamedTuple):
    entry: int
    rate: float
    length: float
    loss: float


class Log:
    """Trains each run on a new seed, and remembers it."""

    def __init__(self, truth: Truth, replay: int) -> None:
        self._truth, self._replay = truth, replay
        self.runs: list[_Run] = []

    @property
    def cost(self) -> float:
        return sum(run.length for run in self.runs)

    def train(self, entry: int, rate: float, length: float) -> float:
        loss = self._truth.run(self._replay, entry, rate, len(self.runs), length)
        loss = loss if loss is not None and math.isfinite(loss) else _DIVERGED
        self.runs.append(_Run(entry, rate, length, loss))
        return loss

    def winner(self, budget: float) -> Choice:
        """The run with the lowest loss, of any length, by the time that `budget` was spent."""
        afforded = int((np.cumsum([run.length for run in self.runs]) <= budget).sum())
        best = min(self.runs[:afforded], key=lambda run: run.loss)
        return best.entry, best.rate


def starting_rate(replay: int) -> float:
    """From 0.0003 to 0.3, for the tuners that take one."""
    return 0.0003 * math.pow(1000, np.random.default_rng(replay).random())


def _suggest(trial: optuna.Trial, truth: Truth) -> Choice:
    entry = trial.suggest_categorical("entry", range(len(truth.best)))
    return entry, trial.suggest_float("rate", LOW, HIGH, log=True)


def gaussian_process(truth: Truth, replay: int, budgets: Sequence[int]) -> list[Choice]:
    """Optuna's GPSampler with its defaults, on full-length runs."""
    log = Log(truth, replay)
    search = optuna.create_study(sampler=optuna.samplers.GPSampler(seed=replay))
    search.optimize(lambda trial: log.train(*_suggest(trial, truth), 1.0), n_trials=max(budgets))
    return [log.winner(budget) for budget in budgets]


def hyperband(truth: Truth, replay: int, budgets: Sequence[int]) -> list[Choice]:
    """Optuna's TPE with its Hyperband pruner, on complete runs of 1/16, 1/4 and full length."""
    log = Log(truth, replay)

    def objective(trial: optuna.Trial) -> float:
        choice = _suggest(trial, truth)
        for sixteenths in (1, 4):
            trial.report(log.train(*choice, sixteenths / 16), sixteenths)
            if trial.should_prune():
                raise optuna.TrialPruned
        return log.train(*choice, 1.0)

    search = optuna.create_study(
        # The name seeds the assignment of trials to brackets.
        study_name=f"replay {replay}",
        sampler=optuna.samplers.TPESampler(seed=replay),
        pruner=optuna.pruners.HyperbandPruner(min_resource=1, max_resource=16, reduction_factor=4),
    )
    while log.cost < max(budgets):
        search.optimize(objective, n_trials=1)
    return [log.winner(budget) for budget in budgets]


def quarter_length(truth: Truth, replay: int, budgets: Sequence[int]) -> list[Choice]:
    """Spend everything on an even grid of rates at a quarter of the length, and keep the winner."""
    entries, choices = len(truth.best), []
    # A fixed grid would be judged by whether it happens to hit the table's best rate.
    phase = np.random.default_rng(replay).random()
    for budget in budgets:
        log, rates = Log(truth, replay), 4 * budget // entries
        for entry in range(entries):
            for step in range(rates):
                log.train(entry, LOW * (HIGH / LOW) ** ((step + phase) / rates), 0.25)
        choices.append(log.winner(budget))
    return choices

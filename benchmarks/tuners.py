"""Other ways to pick an entry and its setting. Each returns its choice at each of some budgets."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import optuna

from runner.analysis.observations import Trial

from benchmarks.truths import Truth

# The range that a study scans.
LOW, HIGH = 1e-4, 10.0
# A sampler needs a number for a run that diverged. This is above every loss in the tables.
_DIVERGED = 6.0

Tuner = Callable[[Truth, int, Sequence[float]], list[Trial]]


class Log:
    """Trains each run on a new seed, and remembers it."""

    def __init__(self, truth: Truth, replay: int) -> None:
        self._truth, self._replay = truth, replay
        self._losses: dict[Trial, float] = {}

    @property
    def cost(self) -> float:
        return sum(trial.length for trial in self._losses)

    def train(self, trial: Trial) -> float:
        trial = trial._replace(seed=len(self._losses))
        loss = self._truth.run(self._replay, trial)
        self._losses[trial] = loss if loss is not None and math.isfinite(loss) else _DIVERGED
        return self._losses[trial]

    def winner(self, budget: float) -> Trial:
        """The setting with the lowest loss, at any length, by the time that `budget` was spent."""
        trials = list(self._losses)
        afforded = int((np.cumsum([trial.length for trial in trials]) <= budget).sum())
        return min(trials[:afforded], key=self._losses.__getitem__)._replace(length=1.0)


def starting_rate(replay: int) -> float:
    """From 0.0003 to 0.3, for the tuners that take one."""
    return 0.0003 * math.pow(1000, np.random.default_rng(replay).random())


def _suggest(asked: optuna.Trial, truth: Truth) -> Trial:
    entry = asked.suggest_categorical("entry", range(len(truth.best)))
    rate = asked.suggest_float("rate", LOW, HIGH, log=True)
    # Every key for every entry, since GPSampler models only those that all its trials have.
    keys = dict.fromkeys(key for own in truth.keys for key in own)
    tuned = [
        (key.name, asked.suggest_float(key.name, key.low, key.high, log=key.log)) for key in keys
    ]
    return Trial(entry, rate, 0, 1.0, tuple(tuned))


def sampler(kind: Callable[..., optuna.samplers.BaseSampler]) -> Tuner:
    """One of Optuna's with its defaults, on full-length runs."""

    def tune(truth: Truth, replay: int, budgets: Sequence[float]) -> list[Trial]:
        log, search = Log(truth, replay), optuna.create_study(sampler=kind(seed=replay))
        search.optimize(lambda asked: log.train(_suggest(asked, truth)), math.ceil(max(budgets)))
        return [log.winner(budget) for budget in budgets]

    return tune


def hyperband(truth: Truth, replay: int, budgets: Sequence[float]) -> list[Trial]:
    """Optuna's TPE with its Hyperband pruner, on complete runs of 1/16, 1/4 and full length."""
    log = Log(truth, replay)

    def objective(asked: optuna.Trial) -> float:
        trial = _suggest(asked, truth)
        for sixteenths in (1, 4):
            asked.report(log.train(trial._replace(length=sixteenths / 16)), sixteenths)
            if asked.should_prune():
                raise optuna.TrialPruned
        return log.train(trial)

    search = optuna.create_study(
        # The name seeds the assignment of trials to brackets.
        study_name=f"replay {replay}",
        sampler=optuna.samplers.TPESampler(seed=replay),
        pruner=optuna.pruners.HyperbandPruner(min_resource=1, max_resource=16, reduction_factor=4),
    )
    while log.cost < max(budgets):
        search.optimize(objective, n_trials=1)
    return [log.winner(budget) for budget in budgets]


def quarter_length(truth: Truth, replay: int, budgets: Sequence[float]) -> list[Trial]:
    """Spend everything on an even grid of rates at a quarter of the length, and keep the winner."""
    entries, choices = len(truth.best), []
    # A fixed grid would be judged by whether it happens to hit the table's best rate.
    phase = np.random.default_rng(replay).random()
    for budget in budgets:
        log, rates = Log(truth, replay), int(4 * budget / entries)
        for entry in range(entries):
            for step in range(rates):
                log.train(Trial(entry, LOW * (HIGH / LOW) ** ((step + phase) / rates), 0, 0.25))
        choices.append(log.winner(budget))
    return choices


def regret(truth: Truth, choices: Sequence[Trial]) -> tuple[float, float]:
    """The mean, and its standard error."""
    regrets = np.array([truth.mean(each) for each in choices]) - min(truth.best)
    return float(regrets.mean()), float(regrets.std(ddof=1) / math.sqrt(len(choices)))

"""A study that tunes keys beside the rate: its cost, its bound, and other tuners at that cost."""

from collections.abc import Callable
from statistics import fmean

import numpy as np
import optuna
from threadpoolctl import threadpool_limits

from benchmarks import tuners
from benchmarks.measure import table
from benchmarks.problems import MadeUp
from benchmarks.replay import replays
from benchmarks.study_bound import time_planning
from benchmarks.surfaces import SURFACES, four_keys
from benchmarks.truths import TABLES, Table, Truth

_SAMPLERS = {
    "TPESampler": optuna.samplers.TPESampler,
    "GPSampler": optuna.samplers.GPSampler,
    "random search": optuna.samplers.RandomSampler,
}


def compare(studies: int = 200, searches: int = 30) -> None:
    """`searches` is how often each sampler is replayed: one search can take half a minute."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    tables = {name: Table(TABLES / name) for name in ("optimizers.csv", "shapes.csv")}
    tables["shapes.csv, the warmup alone"] = Table(TABLES / "shapes.csv", decay=0.2)
    truths: dict[str, Truth] = {**tables, **SURFACES}
    bounds, regrets = [], []
    for name, truth in truths.items():
        with threadpool_limits(1):
            marks, alone = replays(truth, studies), replays(truth, studies // 4, rate_only=True)
        cost, found = fmean(m.cost for m in marks), np.array([m.regret for m in marks])
        outcomes = zip(*((m.answer.decided, m.past_bound, m.unfair) for m in marks), strict=True)
        costs = [f"{cost:.0f}", f"{fmean(m.cost for m in alone):.0f}"]
        bounds.append([name, *costs, *(f"{fmean(each):.1%}" for each in outcomes)])
        if name in tables:
            errors = [(found.mean(), found.std(ddof=1) / np.sqrt(studies))]
            for kind in _SAMPLERS.values():
                search = tuners.sampler(kind)
                choices = [search(truth, replay, [round(cost)])[0] for replay in range(searches)]
                errors.append(tuners.regret(truth, choices))
            regrets.append([name, *(f"{mean:.4f} ± {error:.4f}" for mean, error in errors)])
    table(["problem", "cost", "the rate alone", "decided", "past the bound", "false worse"], bounds)
    table(["regret at that cost", "study", *_SAMPLERS], regrets)


def planning_time() -> None:
    """With the rate, four keys and six entries."""
    truth = MadeUp([four_keys(1, -2 - n / 10) for n in range(6)], box=SURFACES["four keys"].box)
    time_planning(truth, budget=150, first=500, last=510)


CASES: dict[str, Callable[[], None]] = {"study-keys": compare, "study-keys-planning": planning_time}

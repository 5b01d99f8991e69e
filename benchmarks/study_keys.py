"""A study that tunes keys beside the rate: its cost, its bound, and other tuners at that cost."""

import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from statistics import fmean

import optuna
from threadpoolctl import threadpool_limits

from runner.analysis.study_model.answer import Standing, conclude
from runner.analysis.study_model.curves import key_curves, sensitivity
from runner.analysis.study_model.regret import Fit

from benchmarks import tuners
from benchmarks.measure import table
from benchmarks.problems import MadeUp
from benchmarks.replay import Marks, finished, mark, recommended, replays
from benchmarks.study_bound import time_planning
from benchmarks.surfaces import SURFACES, four_keys
from benchmarks.truths import TABLES, Table, Truth

# Each with how many searches it makes. One by the Gaussian process can take half a minute.
_SAMPLERS = {
    "TPESampler": (optuna.samplers.TPESampler, 200),
    "GPSampler": (optuna.samplers.GPSampler, 20),
    "random search": (optuna.samplers.RandomSampler, 200),
}


def problems() -> dict[str, Truth]:
    tables = {name: Table(TABLES / name) for name in ("optimizers.csv", "shapes.csv")}
    tables["shapes.csv, the warmup alone"] = Table(TABLES / "shapes.csv", decay=0.2)
    return {**tables, **SURFACES}


def compare(studies: int = 200) -> None:
    with ProcessPoolExecutor(initializer=threadpool_limits, initargs=(1,)) as pool:
        bounds, regrets = zip(*pool.map(_rows, problems(), repeat(studies)), strict=True)
    counts = ["decided", "past the bound", "false worse", "said to make no difference"]
    table(["problem", "keys", "cost", "the rate alone", "ratio", *counts], bounds)
    table(["regret at that cost", "study", *_SAMPLERS], regrets)


def _rows(name: str, studies: int) -> tuple[list[str], list[str]]:
    """The problem's row of each table."""
    truth, marks, idle = problems()[name], list[Marks](), Counter[str]()
    for fit in finished(truth, studies):
        marks.append(mark(truth, answer := conclude(fit), fit.log))
        idle.update(idle_keys(fit, answer.standings[0]))
    cost = fmean(m.cost for m in marks)
    alone = fmean(m.cost for m in replays(truth, studies, rate_only=True))
    outcomes = [(m.answer.decided, m.past_bound, m.unfair) for m in marks]
    bounds = [name, f"{max(map(len, truth.keys))}", f"{cost:.1f}", f"{alone:.1f}"]
    bounds += [f"{cost / alone:.2f}", *(f"{sum(each)}" for each in zip(*outcomes, strict=True))]
    bounds.append(", ".join(f"{key} {count}" for key, count in sorted(idle.items())))
    print(*bounds, sep=" | ", file=sys.stderr)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    choices = [[recommended(m.answer) for m in marks]] + [
        [tuners.sampler(kind)(truth, replay, [round(cost)])[0] for replay in range(searches)]
        for kind, searches in _SAMPLERS.values()
    ]
    errors = [tuners.regret(truth, each) for each in choices]
    return bounds, [name, *(f"{mean:.4f} ± {error:.4f}" for mean, error in errors)]


def idle_keys(fit: Fit, standing: Standing) -> list[str]:
    """Those that the report says make no difference to the entry: any value is as good."""
    own = {curve.key: curve for curve in key_curves(fit) if curve.entry == standing.entry}
    ends = {key.name: [key.low, key.high] for key in fit.question.keys}
    return [key for key, value in standing.tuned if sensitivity(fit, own[key], value) == ends[key]]


def planning_time() -> None:
    """With the rate, four keys and six entries."""
    truth = MadeUp([four_keys(1, -2 - n / 10) for n in range(6)], box=SURFACES["four keys"].box)
    time_planning(truth, budget=150, first=500, last=510)


CASES: dict[str, Callable[[], None]] = {"study-keys": compare, "study-keys-planning": planning_time}

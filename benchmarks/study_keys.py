"""A study that tunes keys beside the rate: its cost, its bound, and other tuners at that cost."""

from collections.abc import Callable, Iterator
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

_SAMPLERS = {
    "TPESampler": optuna.samplers.TPESampler,
    "GPSampler": optuna.samplers.GPSampler,
    "random search": optuna.samplers.RandomSampler,
}


def problems() -> dict[str, Truth]:
    tables = {name: Table(TABLES / name) for name in ("optimizers.csv", "shapes.csv")}
    tables["shapes.csv, the warmup alone"] = Table(TABLES / "shapes.csv", decay=0.2)
    return {**tables, **SURFACES}


def compare(studies: int = 200, searches: int = 30) -> None:
    """`searches` is how often each sampler is replayed: one search can take half a minute."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    truths, marks = problems(), dict[str, list[Marks]]()

    def bounds() -> Iterator[list[str]]:
        for name, truth in truths.items():
            marks[name], idle = [], []
            for fit in finished(truth, studies):
                marks[name].append(mark(truth, answer := conclude(fit), fit.log))
                idle += idle_keys(fit, answer.standings[0])
            alone = replays(truth, studies, rate_only=True)
            costs = [f"{fmean(m.cost for m in each):.1f}" for each in (marks[name], alone)]
            outcomes = [(m.answer.decided, m.past_bound, m.unfair) for m in marks[name]]
            shares = [f"{fmean(each):.1%}" for each in zip(*outcomes, strict=True)]
            said = [f"{key} {idle.count(key) / studies:.1%}" for key in sorted(set(idle))]
            yield [name, *costs, *shares, ", ".join(said)]

    def regrets() -> Iterator[list[str]]:
        for name, truth in truths.items():
            cost = round(fmean(m.cost for m in marks[name]))
            choices = [[recommended(m.answer) for m in marks[name]]] + [
                [tuners.sampler(kind)(truth, replay, [cost])[0] for replay in range(searches)]
                for kind in _SAMPLERS.values()
            ]
            errors = [tuners.regret(truth, each) for each in choices]
            yield [name, *(f"{mean:.4f} ± {error:.4f}" for mean, error in errors)]

    shares = ["decided", "past the bound", "false worse", "said to make no difference"]
    with threadpool_limits(1):
        table(["problem", "cost", "the rate alone", *shares], bounds())
        table(["regret at that cost", "study", *_SAMPLERS], regrets())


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

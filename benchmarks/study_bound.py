"""What a study costs, and how often its bound is false, counted over replayed studies."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from runner.analysis.study_model.answer import conclude
from runner.analysis.study_model.regret import Fit
from runner.study.planner import plan

from benchmarks.measure import table
from benchmarks.problems import PROBLEMS
from benchmarks.replay import Marks, ask, replays, run_study
from benchmarks.truths import TABLES, Table, Truth

# The arguments of `replay.ask`, by the name that the results give them.
SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "budget 8": {"budget": 8},
    "budget 12": {"budget": 12},
    "budget 20": {"budget": 20},
    "margin of 1 sd": {"deviations": 1},
}
_ON_TABLES: dict[str, dict[str, Any]] = SETTINGS | {
    "margin auto": {"deviations": None},
    "no short runs": {"shortest": 1},
}


def on_tables(studies: int = 400) -> None:
    truths = {name: Table(TABLES / f"{name}.csv") for name in ("cnn", "gpt", "mlp")}
    rows = [
        [
            name,
            setting,
            f"{fmean(m.cost for m in marks):.1f}",
            _share([m.answer.decided for m in marks]),
            f"{np.nanmean([m.regret for m in marks]):.4f}",
            _share([m.past_bound for m in marks]),
            _share([m.unfair for m in marks]),
            _share([caught for m in marks for caught in m.caught]),
            _share([m.held for m in marks]),
        ]
        for (name, setting), marks in _replay(truths, _ON_TABLES, studies).items()
    ]
    shares = ["past the bound", "false worse", "true worse", "interval held"]
    table(["table", "study", "cost", "decided", "regret", *shares], rows)


def on_made_up_problems(studies: int = 100) -> None:
    found, rows = _replay(PROBLEMS, SETTINGS, studies), []
    for name in PROBLEMS:
        usual, own = found[name, "default"], [found.get((name, each), []) for each in SETTINGS]
        cost, decided = fmean(m.cost for m in usual), [m.answer.decided for m in usual]
        past = [_share([m.past_bound for m in marks]) for marks in own]
        unfair = max(fmean(m.unfair for m in marks) for marks in own if marks)
        rows.append([name, f"{cost:.0f}", _share(decided), *past, f"{unfair:.1%}"])
    past = [f"past the bound, {setting}" for setting in SETTINGS]
    table(["problem", "cost", "decided", *past, "false worse, at most"], rows)


def _replay(
    truths: Mapping[str, Truth], settings: Mapping[str, dict[str, Any]], studies: int
) -> dict[tuple[str, str], list[Marks]]:
    with ProcessPoolExecutor(initializer=threadpool_limits, initargs=(1,)) as pool:
        futures = {
            (name, setting): pool.submit(_replays, name, studies, arguments)
            for name, truth in truths.items()
            for setting, arguments in settings.items()
            # A study refuses a budget of less than one run an entry.
            if arguments.get("budget", np.inf) >= len(truth.best)
        }
        return {key: future.result() for key, future in futures.items()}


def _replays(name: str, studies: int, arguments: dict[str, Any]) -> list[Marks]:
    truth: Truth = PROBLEMS.get(name) or Table(TABLES / f"{name}.csv")
    return replays(truth, studies, **arguments)


def _share(outcomes: Sequence[bool]) -> str:
    return f"{fmean(outcomes):.1%}" if outcomes else ""


def planning_time() -> None:
    time_planning(PROBLEMS["exact ties"], budget=180, first=200, last=220)


def time_planning(truth: Truth, budget: float, first: int, last: int) -> None:
    """The slowest round of a study that cannot be decided, from `first` to `last` observations."""
    question, seconds = ask(truth, budget=budget, deviations=0.1), []
    _, log = run_study(truth, question)
    for count in range(first, last + 1):
        with threadpool_limits(1):
            began = time.perf_counter()
            plan(fit := Fit(question, log[:count]))
            conclude(fit)
            seconds.append(time.perf_counter() - began)
    row = [f"{first} to {last}", f"{max(seconds):.2f}"]
    table(["observations", "seconds to plan a round"], [row])


CASES = {"study": on_tables, "study-made-up": on_made_up_problems, "study-planning": planning_time}

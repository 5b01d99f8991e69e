"""Regret against cost: the study beside other tuners, on the same tables of real runs."""

import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

import optuna
from matplotlib.figure import Figure

from runner.analysis.observations import Trial

from benchmarks import tuners
from benchmarks.measure import table
from benchmarks.replay import ask, recommended, run_study
from benchmarks.truths import TABLES, Table, Truth

FIGURE = Path(__file__).parents[1] / "docs" / "images" / "regret.png"
_BUDGETS = (8, 12, 16, 20)


# By table and tuner: at each budget, the mean regret and its standard error.
Regrets = dict[str, dict[str, list[tuple[float, float]]]]


def _study(truth: Truth, replay: int, budgets: Sequence[float]) -> list[Trial]:
    """It may stop below its budget, once it is decided."""
    start = tuners.starting_rate(replay)
    return [recommended(run_study(truth, ask(truth, start, b), replay)[0]) for b in budgets]


def compare(replays: int = 100) -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    methods: dict[str, tuners.Tuner] = {
        "study": _study,
        "Optuna's GPSampler": tuners.sampler(optuna.samplers.GPSampler),
        "Optuna's TPE with Hyperband": tuners.hyperband,
        "tune at a quarter of the length": tuners.quarter_length,
    }
    regrets: Regrets = {}
    for name in ("cnn", "gpt"):
        truth = Table(TABLES / f"{name}.csv")
        found = {
            label: [tuner(truth, replay, _BUDGETS) for replay in range(replays)]
            for label, tuner in methods.items()
        }
        if python := os.environ.get("NEPS_PYTHON"):
            command = [python, "-m", "benchmarks.with_neps", name, *map(str, (replays, *_BUDGETS))]
            printed = json.loads(subprocess.check_output(command))
            found["NePS's PriorBand"] = [[Trial(*each) for each in row] for row in printed]
        regrets[name] = {
            label: [tuners.regret(truth, each) for each in zip(*choices, strict=True)]
            for label, choices in found.items()
        }
        rows = [
            [label, *(f"{m:.4f} ± {e:.4f}" for m, e in own)] for label, own in regrets[name].items()
        ]
        table([name, *(f"{budget} full runs" for budget in _BUDGETS)], rows)
    draw(regrets)


def draw(regrets: Regrets) -> None:
    figure = Figure(figsize=(10, 4.3), layout="constrained")
    for axes, (name, by_tuner) in zip(figure.subplots(1, 2), regrets.items(), strict=True):
        for label, own in by_tuner.items():
            axes.errorbar(_BUDGETS, *zip(*own, strict=True), marker="o", capsize=3, label=label)
        axes.set(title=f"{name}.csv", yscale="log", xticks=_BUDGETS)
        axes.set(xlabel="budget, in full-length runs", ylabel="mean regret, in val/loss")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(FIGURE, dpi=110)

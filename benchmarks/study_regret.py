"""Regret against cost: the study beside other tuners, on the same tables of real runs."""

import json
import os
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import optuna
from matplotlib.figure import Figure
from numpy.typing import NDArray

from benchmarks import tuners
from benchmarks.measure import table
from benchmarks.replay import ask, run_study
from benchmarks.truths import TABLES, Table, Truth

FIGURE = Path(__file__).parents[1] / "docs" / "images" / "regret.png"
_BUDGETS = (8, 12, 16, 20)

Tuner = Callable[[Truth, int, Sequence[int]], list[tuners.Choice]]


def _study(truth: Truth, replay: int, budgets: Sequence[int]) -> list[tuners.Choice]:
    """It may stop below its budget, once it is decided."""
    start = tuners.starting_rate(replay)
    answers = [run_study(truth, ask(truth, start, budget), replay)[0] for budget in budgets]
    return [(each.standings[0].entry, each.standings[0].rate or start) for each in answers]


def compare(replays: int = 100) -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    methods: dict[str, Tuner] = {
        "study": _study,
        "Optuna's GPSampler": tuners.gaussian_process,
        "Optuna's TPE with Hyperband": tuners.hyperband,
        "tune at a quarter of the length": tuners.quarter_length,
    }
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("cnn", "gpt"), strict=True):
        truth, rows = Table(TABLES / f"{name}.csv"), []
        found = {
            label: [tuner(truth, replay, _BUDGETS) for replay in range(replays)]
            for label, tuner in methods.items()
        }
        if python := os.environ.get("NEPS_PYTHON"):
            command = [python, "-m", "benchmarks.with_neps", name, *map(str, (replays, *_BUDGETS))]
            found["NePS's PriorBand"] = json.loads(subprocess.check_output(command))
        for label, choices in found.items():
            mean, error = _regret(truth, choices)
            axes.errorbar(_BUDGETS, mean, error, marker="o", capsize=3, label=label)
            rows.append([label, *(f"{m:.4f} ± {e:.4f}" for m, e in zip(mean, error, strict=True))])
        table([name, *(f"{budget} full runs" for budget in _BUDGETS)], rows)
        axes.set(title=f"{name}.csv", yscale="log", xticks=_BUDGETS)
        axes.set(xlabel="budget, in full-length runs", ylabel="mean regret, in val/loss")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(FIGURE, dpi=110)


def _regret(
    truth: Truth, choices: Sequence[Sequence[tuners.Choice]]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """At each budget, the mean and its standard error."""
    regrets = np.array([[truth.mean(*each) for each in row] for row in choices]) - min(truth.best)
    return regrets.mean(axis=0), regrets.std(axis=0, ddof=1) / np.sqrt(len(choices))

"""Histories as curves: a lone run's curves.png, and an entry's mean and range over its seeds."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from runner.base.files import write_bytes
from runner.report import style
from runner.store.history import read_history
from runner.store.run_folder import CURVES

Array = NDArray[np.float64]

_POINTS = 120


@dataclass(frozen=True)
class Trace:
    steps: Array
    # A row for each run.
    values: Array

    def draw(self, axes: Axes, look: style.Look, opacity: float = 0.18, label: str = "") -> None:
        mean, low, high = (f(self.values, axis=0) for f in (np.nanmean, np.nanmin, np.nanmax))
        kind = look.points if np.isfinite(mean).sum() == 1 else look.line
        axes.plot(self.steps, mean, label=label, **kind)
        if len(self.values) > 1:
            axes.fill_between(self.steps, low, high, color=look.colour, alpha=opacity, linewidth=0)


def read_traces(folders: Sequence[Path], names: Sequence[str]) -> dict[str, Trace]:
    """`lr`, and `train/` and `val/` of each name, for those that the runs logged.

    A training curve is each update's own value, averaged over short stretches.
    """
    columns = {"lr": "lr"}
    for name in names:
        columns |= {f"train/{name}": f"train/cur_{name}", f"val/{name}": f"val/{name}"}
    found: dict[str, list[Array]] = defaultdict(list)
    for folder in folders:
        points: dict[str, list[float]] = defaultdict(list)
        for row in read_history(folder):
            for key, column in columns.items():
                if type(row.get(column)) in (float, int):
                    points[key] += row["step"], row[column]
        for key, own in points.items():
            most = 12 * _POINTS if key == "lr" else _POINTS
            found[key].append(_thinned(np.array(own, float).reshape(-1, 2), most))
    return {key: _aligned(runs) for key, runs in found.items()}


def _thinned(points: Array, most: int) -> Array:
    """`points` has a row for each step and its value."""
    starts = np.arange(0, len(points), math.ceil(len(points) / most))
    sizes = np.diff([*starts, len(points)])
    return np.asarray(np.add.reduceat(points, starts) / sizes[:, None], np.float64)


def _aligned(runs: list[Array]) -> Trace:
    """On the steps of the longest run. Others differ only if a value is missing."""
    steps = max(runs, key=len)[:, 0]
    rows = [np.interp(steps, run[:, 0], run[:, 1], right=np.nan) for run in runs]
    return Trace(steps, np.array(rows))


def draw_run(folder: Path, title: str) -> None:
    curves = read_traces([folder], ["loss", "acc"])
    panels = ["lr", "loss", "acc"] if "train/acc" in curves else ["lr", "loss"]
    looks = style.looks(["train", "val"])
    with style.drawing():
        figure = style.new_figure(3.7 * len(panels), 3.2)
        figure.suptitle(style.wrapped(title, 60), x=0.01, ha="left", fontweight="bold")
        for axes, name in zip(figure.subplots(1, len(panels)), panels, strict=True):
            axes.set_title({"lr": "learning rate", "acc": "accuracy"}.get(name, name))
            style.label_steps(axes)
            if name == "lr":
                if "lr" in curves:
                    curves["lr"].draw(axes, looks["train"])
                continue
            for split, look in looks.items():
                if curve := curves.get(f"{split}/{name}"):
                    curve.draw(axes, look, label=split)
            if axes.lines:
                style.scale_metric(axes, name)
                axes.legend()
        write_bytes(folder / CURVES, style.png(figure))

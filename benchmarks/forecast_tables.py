"""Forecasts from a table of finished runs with its largest hidden, beside two rules of thumb.

    python -m benchmarks.forecast_tables [TABLE.csv ...]

A table has a column for the entry, one of `length`, `steps` or `width`, `lr`, and last the loss.
"""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
from scipy.interpolate import PchipInterpolator

from runner.analysis.forecast.forecast import Forecast
from runner.analysis.observations import Observation, Trial
from runner.analysis.study_model.question import Question
from runner.analysis.study_model.target import Target

from benchmarks.measure import table
from benchmarks.truths import TABLES

# The best rate goes as the size to this power: Bjorck et al., "Scaling Optimal LR Across Token
# Horizons" (2024), and the usual rule for Adam without μP.
_POWERS = {"length": -0.32, "steps": -0.32, "width": -1.0}


class _Curve:
    """An entry's mean loss against its rate at one size, from its runs there."""

    def __init__(self, runs: pd.DataFrame) -> None:
        means = runs.groupby("lr")["loss"].mean().dropna()
        self._rates, losses = np.log2(means.index.to_numpy()), means.to_numpy()
        self._losses, self.lowest = PchipInterpolator(self._rates, losses), float(losses.min())
        self.best_tried = self.best_rate = float(means.idxmin())
        if 0 < (best := losses.argmin()) < len(losses) - 1:
            near = slice(best - 1, best + 2)
            square, linear, _ = np.polyfit(self._rates[near], losses[near], 2)
            self.best_rate = float(2 ** (-linear / (2 * square)))

    def loss(self, rate: float) -> float:
        return float(self._losses(np.clip(np.log2(rate), self._rates[0], self._rates[-1])))


def _forecast(runs: pd.DataFrame, labels: list[str], target: Target) -> Forecast:
    log = []
    for run in runs.itertuples():
        share = {"length" if target.is_length else "size": run.size / target.largest}
        trial = Trial(labels.index(run.entry), run.lr, run.seed)._replace(**share)
        log.append(Observation(trial, "completed", run.loss))
    return Forecast(Question([1.0] * len(labels), 0, targets=(target,)), log)


def _rows(path: Path) -> Iterator[list[str]]:
    runs = pd.read_csv(path)
    key = next(name for name in _POWERS if name in runs)
    runs = runs.rename(columns={runs.columns[0]: "entry", key: "size", runs.columns[-1]: "loss"})
    runs["seed"] = runs.get("seed", runs.index)
    sizes, labels = sorted(set(runs["size"])), sorted(set(runs["entry"]))
    for largest in sizes[min(2, len(sizes) - 3) : -1][::-1]:
        target = Target(key, key != "width", sizes[-1], largest)
        forecast = _forecast(runs[runs["size"] <= largest], labels, target)
        row, marks = [path.name, f"{largest:,} to {sizes[-1]:,}"], []
        for each in forecast.predictions:
            own = runs[runs["entry"] == labels[each.entry]]
            seen, truth = (_Curve(own[own["size"] == size]) for size in (largest, sizes[-1]))
            rates = each.rate, seen.best_tried, seen.best_tried * target.ratio ** _POWERS[key]
            (low, high), (least, most) = each.rate_interval, each.interval
            held = low <= truth.best_rate <= high, least <= truth.loss(each.rate) <= most
            marks.append([*held, *(truth.loss(rate) - truth.lowest for rate in rates)])
            if len(marks) == 1:
                row += [f"{each.rate:.3g} ({low:.2g} to {high:.2g})", f"{truth.best_rate:.2g}"]
        if not marks:
            yield [*row, f"declined: {forecast.declined}", *[""] * 6]
            continue
        rate_held, score_held, *regrets = zip(*marks, strict=True)
        counts = [f"{sum(held)} of {len(held)}" for held in (rate_held, score_held)]
        yield [*row, *counts, *(f"{fmean(each):.4f}" for each in regrets)]


def compare(paths: Sequence[Path] = ()) -> None:
    paths = paths or [TABLES / "gpt_lengths.csv", TABLES / "gpt_widths.csv"]
    headings = ["table", "from, to", "the best entry's rate", "truth", "rate held", "score held"]
    regrets = ["regret: forecast", "keep the rate", "fixed power"]
    table([*headings, *regrets], [row for path in paths for row in _rows(path)])


if __name__ == "__main__":
    compare(list(map(Path, sys.argv[1:])))

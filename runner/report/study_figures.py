"""The panels that only a study has: its fitted curves, and each entry's gap to the best."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from runner.analysis.study_result import KeyInterval, StudyResult
from runner.analysis.verdict import Entry, Ranking
from runner.base.metrics import is_accuracy
from runner.report import style
from runner.report.formatting import amount
from runner.report.study_sentences import length_in_words
from runner.schedules import build

Looks = Mapping[str, style.Look]

_MOST_LENGTHS = 4


def lengths_to_draw(ranking: Ranking) -> list[float]:
    return sorted({run.trial.length for run in ranking.runs} | {1.0})[-_MOST_LENGTHS:]


def draw_fitted_curves(
    axes: Axes, ranking: Ranking, entries: Sequence[Entry], looks: Looks, length: float
) -> None:
    """The runs of one length, and the model's curves. Runs far behind go along the top edge."""
    assert ranking.study
    sign = ranking.sign
    runs = {
        entry.label: [r for c in entry.candidates if c.length == length for r in c.runs]
        for entry in entries
    }
    losses = [sign * run.score for own in runs.values() for run in own if run.score is not None]
    low, high = _range_of_losses(losses, ranking, length)
    rates = [
        run.trial.rate
        for own in runs.values()
        for run in own
        if run.trial.rate and (length < 1 or (run.score is not None and sign * run.score <= high))
    ]
    ends = (min(rates) / 2.5, max(rates) * 2.5) if rates else (1e-4, 1.0)
    for row, entry in enumerate(entries):
        look, edge = looks[entry.label], sign * (high + (0.03 + 0.03 * row) * (high - low))
        for run in runs[entry.label]:
            rate = float(np.clip(run.trial.rate or 0, ends[0] * 1.05, ends[1] / 1.05))
            if run.score is not None and sign * run.score <= high and run.trial.rate:
                axes.plot(rate, run.score, look.marker, color=look.colour, ms=4.5, alpha=0.75)
            elif run.trial.rate:
                marker = "x" if run.score is None else "^" if sign > 0 else "v"
                axes.plot(rate, edge, marker, color=look.colour, ms=4.5, fillstyle="none")
        for curve in ranking.study["curves"]:
            if (curve["label"], curve["length"]) == (entry.label, length):
                mean = np.array(curve["mean"])
                band = sign * np.minimum(sign * np.array([curve["low"], curve["high"]]), high)
                axes.plot(curve["lr"], np.where(sign * mean <= high, mean, np.nan), **look.line)
                axes.fill_between(curve["lr"], *band, color=look.colour, alpha=0.12, linewidth=0)
        if length == 1 and entry.chosen and entry.mean is not None:
            if entry.chosen.lr:
                axes.plot(entry.chosen.lr, entry.mean, "o", ms=13, mfc="none", color=look.colour)
            else:
                axes.axhline(entry.mean, linewidth=1, **look.line)
    top = high + (0.05 + 0.03 * len(entries)) * (high - low)
    axes.set(xlim=ends, ylim=sorted([sign * low, sign * top]))
    axes.xaxis.set_data_interval(*ends, ignore=True)
    style.logarithmic(axes, "x")
    if is_accuracy(ranking.unit):
        style.as_percent(axes.yaxis)
    axes.set(xlabel="peak learning rate", ylabel=f"final {style.wrapped(ranking.metric)}")
    axes.set_title(f"{length_in_words(length)}, {sum(map(len, runs.values()))} runs")


def _range_of_losses(
    losses: Sequence[float], ranking: Ranking, length: float
) -> tuple[float, float]:
    """What the axis shows. Over half of a scan may be dead, so the best runs set the scale."""
    assert ranking.study
    if not losses:
        return 0.0, 1.0
    best, margin = min(losses), ranking.study["margin"] or 0
    gaps = np.sort(losses) - best
    reach = min(3 * gaps[len(gaps) // 4 if len(gaps) > 20 else (len(gaps) - 1) // 2], gaps[-1])
    if length == 1:
        means = [ranking.sign * entry.mean for entry in ranking.entries if entry.mean is not None]
        reach = max(reach, min(1.3 * (max(means, default=best) - best), 12 * margin))
    reach = float(max(1.05 * reach, 2.5 * margin)) or abs(best) / 10 or 1.0
    return best - 0.2 * reach, best + reach


def draw_key_curves(
    axes: Axes, ranking: Ranking, entries: Sequence[Entry], looks: Looks, key: KeyInterval
) -> None:
    assert ranking.study
    name, drawn = key["name"], {entry.label for entry in entries}
    chosen = {entry["label"]: entry for entry in ranking.study["entries"]}
    for curve in ranking.study["key_curves"]:
        if curve["key"] == name and curve["label"] in drawn and curve["values"]:
            look, entry = looks[curve["label"]], chosen[curve["label"]]
            values, mean = np.array(curve["values"]), np.array(curve["mean"])
            axes.plot(values, mean, **{**look.line, "linewidth": 1})
            axes.fill_between(
                values, curve["low"], curve["high"], color=look.colour, alpha=0.1, lw=0
            )
            low, high = entry["sensitivity"][name]
            inside = (values >= low) & (values <= high)
            axes.plot(values[inside], mean[inside], color=look.colour, linewidth=3.5)
            at = entry["tuned"][name]
            axes.plot(at, np.interp(at, values, mean), "o", ms=13, mfc="none", color=look.colour)
    # The best scores set the scale, since some values may ruin a run.
    losses = [ranking.sign * entry.mean for entry in entries if entry.mean is not None]
    margin = ranking.study["margin"] or abs(losses[0]) / 20 or 1.0
    ends = min(losses) - 1.5 * margin, min(max(losses), min(losses) + 12 * margin) + 3 * margin
    axes.set_ylim(*sorted(ranking.sign * end for end in ends))
    if key["log"]:
        style.logarithmic(axes, "x")
    if is_accuracy(ranking.unit):
        style.as_percent(axes.yaxis)
    axes.set_xlabel(style.wrapped(name))


def draw_gaps(axes: Axes, ranking: Ranking, entries: Sequence[Entry], looks: Looks) -> None:
    assert ranking.study
    axes.axvline(0, color="#555555", linewidth=1)
    for row, entry in enumerate(entries):
        look = looks[entry.label]
        if entry.gap.interval:
            axes.plot(entry.gap.interval, [row, row], color=look.colour, linewidth=2)
        if entry.mean is not None:
            axes.plot(
                entry.gap.diff or 0, row, markersize=8, markeredgecolor="white", **look.points
            )
    axes.set_yticks(range(len(entries)), [e.gap.verdict.replace("_", " ") for e in entries])
    axes.set_ylim(len(entries) - 0.4, -0.6)
    axes.grid(axis="y", visible=False)
    axes.xaxis.set_major_locator(MaxNLocator(6))
    if is_accuracy(ranking.unit):
        style.as_percent(axes.xaxis)
    side = "left" if ranking.sign > 0 else "right"
    axes.set_xlabel(f"{style.wrapped(ranking.metric)} minus the best entry's ({side} is better)")
    axes.set_title("gap to the best, and its interval")
    if margin := ranking.study["margin"]:
        axes.axvline(-ranking.sign * margin, color="#B00020", linestyle="--", linewidth=1.2)
        axes.set_title(f"gap to the best (the margin, {amount(ranking.unit, margin)}, is dashed)")


def named_schedules(study: StudyResult) -> dict[str, list[float]]:
    """For a user's trainer, whose rates we cannot see: our schedule of each entry's name."""
    curves = {}
    for entry in study["entries"]:
        with suppress(ValueError):
            name, peak = str(entry["params"].get("scheduler")), entry["lr"] or 0
            # A tuned share of the run shapes the curve.
            tuned = {key.rpartition(".")[2]: value for key, value in entry["tuned"].items()}
            shares = ("warmup", "decay") if name == "wsd" else ("warmup",)
            shape: dict[str, Any] = {
                k: f"{tuned[k]:%}" for k in shares if isinstance(tuned.get(k), float)
            }
            schedule = build(name, total_steps=200, peak=peak, **shape)
            curves[entry["label"]] = list(map(schedule, range(201)))
    return {label: rates for label, rates in curves.items() if any(rates)}


def draw_named_schedules(axes: Axes, curves: Mapping[str, Sequence[float]], looks: Looks) -> None:
    for label, rates in curves.items():
        axes.plot(np.linspace(0, 1, len(rates)), rates, **looks[label].line)
    style.as_percent(axes.xaxis)
    axes.set(xlabel="share of the run", ylabel="learning rate")
    axes.set_title("runner's schedules of these names, at the chosen rates: yours may differ")

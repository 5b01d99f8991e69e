"""A forecast's panels: the best rate and the score against the length or the size."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from matplotlib.axes import Axes

from runner.analysis.study_result import ForecastTarget, StudyPoint, StudyResult
from runner.analysis.verdict import Entry, Ranking
from runner.base.metrics import is_accuracy
from runner.report import style
from runner.report.formatting import sizes
from runner.report.study_figures import Looks

# The bands of more entries would hide each other.
_MOST_BANDS = 4


def draw_trend(
    axes: Axes,
    ranking: Ranking,
    entries: Sequence[Entry],
    looks: Looks,
    target: ForecastTarget,
    what: Literal["lr", "score"],
) -> None:
    assert ranking.study
    study, shown = ranking.study, list[float]()
    trends = {t["label"]: t for t in study["trends"] if t["key"] == target["key"]}
    for row, entry in enumerate(entries):
        look, aside = looks[entry.label], 1.1 ** ((row + 0.5) / len(entries) - 0.5)
        runs = [
            (place * aside, value)
            for point in study["points"]
            if point["label"] == entry.label and point["score"] is not None
            if (place := _place(study, target, point)) and (value := point[what]) is not None
        ]
        axes.plot(*np.reshape(runs, (-1, 2)).T, ".", color=look.colour, ms=4, alpha=0.4)
        if trend := trends.get(entry.label):
            at, own = np.array(trend["at"]), trend[what]
            median, seen = np.array(own["median"]), at <= target["largest"] * 1.0001
            ahead = at >= target["largest"] / 1.0001
            axes.plot(at[seen], median[seen], **look.points)
            axes.plot(at[ahead], median[ahead], color=look.colour, linewidth=1, linestyle="--")
            shown += own["median"]
            if row < _MOST_BANDS:
                axes.fill_between(at, own["low"], own["high"], color=look.colour, alpha=0.1, lw=0)
                shown += own["low"] + own["high"]
    axes.axvline(target["value"], color="#555555", linewidth=1)
    style.logarithmic(axes, "x")
    if trends:
        run = [at for at in next(iter(trends.values()))["at"] if at <= target["largest"] * 1.0001]
        axes.set_xticks([*run, target["value"]])
    held = [f", at {sizes(study, 'largest', each)}" for each in study["targets"] if each != target]
    axes.set_xlabel(style.wrapped(f"{target['key']}{''.join(held)} (the line is the target)", 70))
    # The trends set the scale, since a scan goes far from them.
    if what == "lr":
        if shown:
            axes.set_ylim(min(shown) / 2, max(shown) * 2)
            axes.yaxis.set_data_interval(*axes.get_ylim(), ignore=True)
        style.logarithmic(axes, "y")
        axes.set(ylabel="peak learning rate")
        axes.set_title("the best rate, and its 95% band")
        return
    if shown and (room := 0.15 * (max(shown) - min(shown))):
        axes.set_ylim(min(shown) - room, max(shown) + room)
    if is_accuracy(ranking.unit):
        style.as_percent(axes.yaxis)
    axes.set(ylabel=f"final {style.wrapped(ranking.metric)}")
    axes.set_title("the score at the best rate, and its 95% band")


def _place(study: StudyResult, target: ForecastTarget, point: StudyPoint) -> float | None:
    """The run's value of this key, or None if it is not the largest in the other key."""
    values = {
        each["key"]: each["value"] * point["length"] if each["is_length"] else point["size"] or 0
        for each in study["targets"]
    }
    others = (each for each in study["targets"] if each["key"] != target["key"])
    largest = all(np.isclose(values[each["key"]], each["largest"]) for each in others)
    return values[target["key"]] if largest else None

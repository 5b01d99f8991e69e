"""The figures of a verdict."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from runner.analysis.study_result import KeyInterval
from runner.analysis.verdict import Entry, Ranking, Verdict
from runner.base.metrics import is_accuracy
from runner.config.compare_checks import BUDGET
from runner.report import study_figures, style
from runner.report.forecast_figures import draw_trend
from runner.report.formatting import title
from runner.report.table import why_unscored
from runner.report.training_curves import Trace, read_traces

# In a figure: as many as there are colours.
MOST_ENTRIES = 15

_ROWS_FOR_A_PAPER = 4

# Makes a figure, unless there is nothing to show.
Draw = Callable[[], Figure | None]


class Figures:
    """Call these inside `style.drawing()`."""

    def __init__(self, verdict: Verdict) -> None:
        self._verdict = verdict
        drawn = {entry.label for ranking in verdict.rankings for entry in _drawn(ranking)}
        # Those that are drawn choose first, so that they do not share a colour.
        self.looks = style.looks(sorted(verdict.labels, key=lambda label: label not in drawn))
        self._curves: dict[int, dict[str, dict[str, Trace]]] = {}

    def of_ranking(self, ranking: Ranking) -> dict[str, Draw]:
        """How to draw each of its figures, by name."""
        figures: dict[str, Draw] = {"results": partial(self.results, ranking)}
        if ranking.forecast:
            trends: dict[str, Draw] = {"trends": partial(self.trends, ranking)}
            return trends | figures if ranking.forecast["recommended"] else trends
        if ranking.study:
            figures["rates"] = partial(self.rates, ranking)
        if ranking.study and ranking.study["key_curves"]:
            figures["keys"] = partial(self.keys, ranking, ranking.study["tuned_keys"])
        figures["histories"] = partial(self.histories, ranking)
        figures["schedules"] = partial(self.schedules, ranking)
        return figures

    def schedules(self, ranking: Ranking) -> Figure | None:
        """For a study that has no histories to show."""
        if not ranking.study or self._logged(ranking):
            return None
        if not (curves := study_figures.named_schedules(ranking.study)):
            return None
        figure = _new_figure(2.6, [ranking])
        study_figures.draw_named_schedules(figure.subplots(), curves, self.looks)
        self._legend(figure, [ranking])
        return figure

    def trends(self, ranking: Ranking) -> Figure:
        """A forecast's best rate and score, with a row for each key."""
        figure = _new_figure(_trends_height(ranking), [ranking])
        self._trends(figure, ranking)
        self._legend(figure, [ranking])
        return figure

    def _trends(self, figure: FigureBase, ranking: Ranking) -> None:
        assert ranking.study
        targets, shown = ranking.study["targets"], (ranking, _drawn(ranking), self.looks)
        rows = figure.subplots(len(targets), 2, squeeze=False)
        for (left, right), target in zip(rows, targets, strict=True):
            draw_trend(left, *shown, target, "lr")
            draw_trend(right, *shown, target, "score")

    def rates(self, ranking: Ranking) -> Figure:
        """A study's runs and fitted curves, with a panel for each length."""
        lengths = study_figures.lengths_to_draw(ranking)
        figure = _new_figure(4, [ranking])
        panels = figure.subplots(1, len(lengths), squeeze=False)[0]
        for axes, length in zip(panels, lengths, strict=True):
            study_figures.draw_fitted_curves(axes, ranking, _drawn(ranking), self.looks, length)
        self._legend(figure, [ranking], marks_divergence=True)
        return figure

    def keys(self, ranking: Ranking, keys: Sequence[KeyInterval]) -> Figure:
        """A study's score against each tuned key."""
        figure = _new_figure(3.6, [ranking])
        panels = figure.subplots(1, len(keys), squeeze=False)[0]
        for axes, key in zip(panels, keys, strict=True):
            study_figures.draw_key_curves(axes, ranking, _drawn(ranking), self.looks, key)
        panels[0].set_ylabel(f"final {style.wrapped(ranking.metric)}")
        self._legend(figure, [ranking])
        return figure

    def results(self, ranking: Ranking) -> Figure:
        figure = _new_figure(_height(ranking), [ranking])
        left, right = figure.subplots(1, 2)
        self._scores(left, ranking)
        if ranking.study:
            study_figures.draw_gaps(right, ranking, _drawn(ranking), self.looks)
            return figure
        self._tuning(right, ranking)
        self._legend(figure, [ranking], marks_divergence=True)
        return figure

    def histories(self, ranking: Ranking) -> Figure | None:
        logged = self._logged(ranking)
        names = [n for n in _names(ranking) if f"train/{n}" in logged]
        names += [n for n in _names(ranking) if n not in names and f"val/{n}" in logged]
        if not names:
            return None
        splits = [s for s in ("train", "val") if any(f"{s}/{n}" in logged for n in names)]
        mosaic = [["lr"] * len(splits), *([f"{s}/{name}" for s in splits] for name in names)]
        figure = _new_figure(2.9 * len(mosaic), [ranking])
        for key, axes in figure.subplot_mosaic(mosaic).items():  # type: ignore[arg-type]
            self._history(axes, ranking, str(key))
        self._legend(figure, [ranking])
        return figure

    def budgets(self) -> Figure | None:
        series = self._budget_series()
        if not series:
            return None
        rankings = [ranking for group in series for ranking in group]
        figure = _new_figure(3.8, rankings)
        self._budgets(figure, series)
        self._legend(figure, rankings)
        return figure

    def paper(self) -> Figure:
        every, series = self._verdict.rankings, self._budget_series()
        rankings = every[:_ROWS_FOR_A_PAPER]
        heights = [(_trends_height(ranking) or _height(ranking)) + 0.3 for ranking in rankings]
        if series:
            heights.append(3.4)
        figure = _new_figure(sum(heights) or 1, rankings, width=12)
        if not rankings:
            figure.text(0.5, 0.5, "No run has finished.", ha="center")
            return figure
        rows = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
        for row, ranking in zip(rows, rankings, strict=False):
            heading = title(ranking)
            if len(every) > len(rankings):
                heading += f" (one of {len(every)} rankings)"
            row.suptitle(style.wrapped(heading, 120), x=0.005, ha="left", fontweight="bold")
            if ranking.forecast:
                self._trends(row, ranking)
                continue
            *rates, tuning, scores = row.subplots(1, 3 if ranking.built_in else 2)
            for axes in rates:
                self._history(axes, ranking, "lr")
            if ranking.study:
                study_figures.draw_fitted_curves(tuning, ranking, _drawn(ranking), self.looks, 1)
            else:
                self._tuning(tuning, ranking)
            self._scores(scores, ranking)
        if series:
            self._budgets(rows[-1], series)
        self._legend(figure, rankings, marks_divergence=not rankings[0].forecast)
        return figure

    def _scores(self, axes: Axes, ranking: Ranking) -> None:
        entries = _drawn(ranking)
        for row, entry in enumerate(entries):
            look = self.looks[entry.label]
            if entry.mean is None:
                why = "no forecast" if ranking.forecast else why_unscored([entry])
                place = axes.get_yaxis_transform()
                axes.text(0.02, row, why, transform=place, va="center", color="#555555")
                continue
            seeds = list(entry.scores.values())
            axes.plot(seeds, [row] * len(seeds), "|", color=look.colour, markersize=8, alpha=0.6)
            if entry.interval:
                axes.plot(entry.interval, [row, row], color=look.colour, linewidth=2)
            axes.plot(entry.mean, row, markersize=8, markeredgecolor="white", **look.points)
        axes.set_yticks(range(len(entries)), [style.wrapped(e.label, 28) for e in entries])
        axes.set(ylim=(len(entries) - 0.4, -0.6), xlabel=ranking.metric)
        mean = "fitted mean" if ranking.study and ranking.study["curves"] else "mean"
        shown = "forecast" if ranking.forecast else f"each seed, {mean}"
        axes.set_title(f"{shown} and 95% interval")
        axes.grid(axis="y", visible=False)
        axes.xaxis.set_major_locator(MaxNLocator(5))
        if is_accuracy(ranking.unit):
            style.as_percent(axes.xaxis)

    def _tuning(self, axes: Axes, ranking: Ranking) -> None:
        entries = _drawn(ranking)
        every = [(c.position, c.mean) for e in entries for c in e.candidates]
        # A rate far beyond any that trained would squeeze the others into one spot.
        limit = 10 * max((rate for rate, mean in every if mean is not None), default=0) or math.inf
        marked = 0
        for entry in entries:
            look = self.looks[entry.label]
            tried = [c for c in entry.candidates if c.mean is not None]
            rates = [c.position for c in tried]
            # With another tuned key, a rate has several points, and a line would zigzag.
            kind = {**look.points, **({"linestyle": ""} if len(set(rates)) < len(rates) else {})}
            axes.plot(rates, [c.mean or 0.0 for c in tried], **kind)
            if entry.chosen:
                place = entry.chosen.position, entry.chosen.mean or 0.0
                axes.plot(*place, "o", markersize=12, fillstyle="none", color=look.colour)
            lost = [min(limit, c.position) for c in entry.candidates if c.mean is None]
            if lost:
                # Along the top, a row for each entry: they have no value to stand at.
                height, marked = 0.97 - 0.04 * marked, marked + 1
                top = axes.get_xaxis_transform()
                axes.plot(lost, [height] * len(lost), "x", color=look.colour, transform=top, mew=2)
        _label_rates(axes, [rate for rate, _ in every], limit)
        style.scale_metric(axes, ranking.unit and ranking.tuned_on)
        axes.margins(y=0.1)
        means = [mean for _, mean in every if mean is not None]
        if means and max(means) > 100 * min(means) > 0:
            axes.set_ylim(min(means) / 1.5, 100 * min(means))
        axes.set(xlabel="peak learning rate", ylabel=f"final {ranking.tuned_on}")
        axes.set_title("tuning (the chosen rate is circled)")

    def _history(self, axes: Axes, ranking: Ranking, key: str) -> None:
        curves = self._read(ranking)
        for label, found in reversed(curves.items()):
            if key in found:
                found[key].draw(axes, self.looks[label], min(0.2, 0.8 / len(curves)))
        axes.set_title("learning rate" if key == "lr" else key)
        style.label_steps(axes)
        if key != "lr" and axes.lines:
            style.scale_metric(axes, key)

    def _budgets(self, figure: FigureBase, series: Sequence[Sequence[Ranking]]) -> None:
        panels = figure.subplots(1, len(series), squeeze=False)[0]
        for axes, rankings in zip(panels, series, strict=True):
            points = defaultdict(list)
            for ranking in rankings:
                for entry in _drawn(ranking):
                    if entry.mean is not None:
                        points[entry.label].append((ranking.setting[BUDGET], entry))
            for label, found in points.items():
                look = self.looks[label]
                axes.plot([b for b, _ in found], [e.mean for _, e in found], **look.points)
                for budget, entry in found:
                    if entry.interval:
                        axes.plot([budget] * 2, entry.interval, color=look.colour, alpha=0.4)
            style.logarithmic(axes, "x")
            if len(budgets := [ranking.setting[BUDGET] for ranking in rankings]) <= 6:
                axes.set_xticks(budgets, [style.plain(budget) for budget in budgets])
            style.scale_metric(axes, rankings[0].metric)
            axes.set(xlabel="examples seen", ylabel=rankings[0].metric)
            axes.set_title(style.wrapped(f"{title(rankings[0], False)}, by budget", 44))

    def _budget_series(self) -> list[list[Ranking]]:
        """Rankings that differ only in their budget."""
        groups = defaultdict(list)
        for ranking in self._verdict.rankings:
            if ranking.setting.get(BUDGET) and ranking.entries[0].scores:
                groups[ranking.problem].append(ranking)
        return [group for group in groups.values() if len(group) > 1][:_ROWS_FOR_A_PAPER]

    def _legend(
        self, figure: Figure, rankings: Sequence[Ranking], marks_divergence: bool = False
    ) -> None:
        entries = [entry for ranking in rankings for entry in _drawn(ranking)]
        marks = {}
        if marks_divergence and any(c.mean is None for e in entries for c in e.candidates):
            marks["x"] = "diverged or failed"
        if marks_divergence and (studies := [ranking for ranking in rankings if ranking.study]):
            marks["^" if studies[0].sign > 0 else "v"] = "off the scale"
        extra = [
            Line2D([], [], color="#555555", marker=marker, mfc="none", ls="", label=label)
            for marker, label in marks.items()
        ]
        style.legend(figure, {entry.label: self.looks[entry.label] for entry in entries}, extra)

    def _logged(self, ranking: Ranking) -> set[str]:
        """The metrics that have a history."""
        return {key for found in self._read(ranking).values() for key in found} - {"lr"}

    def _read(self, ranking: Ranking) -> dict[str, dict[str, Trace]]:
        """The histories of each entry's chosen runs, by its label."""
        if id(ranking) not in self._curves:
            self._curves[id(ranking)] = curves = {}
            for entry in _drawn(ranking):
                if entry.chosen and ranking.built_in:
                    folders = [Path(run.folder) for run in entry.chosen.runs if run.folder]
                    curves[entry.label] = read_traces(folders, _names(ranking))
        return self._curves[id(ranking)]


def _drawn(ranking: Ranking) -> list[Entry]:
    return ranking.entries[:MOST_ENTRIES]


def _names(ranking: Ranking) -> list[str]:
    return list(dict.fromkeys(["loss", "acc", ranking.metric.partition("/")[2]]))


def _label_rates(axes: Axes, rates: Sequence[float], limit: float) -> None:
    if min(rates) <= 0:
        return
    style.logarithmic(axes, "x")
    ticks = {float(f"{rate:.3g}"): style.plain(rate) for rate in rates if rate <= limit}
    if beyond := [rate for rate in rates if rate > limit]:
        ticks[limit] = f"≥{style.plain(min(beyond))}"
    places = sorted(ticks)
    spread = math.log(places[-1] / places[0])
    axes.set_xlim(places[0] / math.exp(0.2 + spread / 20), places[-1] * math.exp(0.2 + spread / 20))
    # From the top, leaving out any that would touch its neighbour.
    kept = places[-1:]
    for place in reversed(places[:-1]):
        if math.log(kept[-1] / place) > spread / 8:
            kept.append(place)
    axes.set_xticks(kept, [ticks[place] for place in kept])


def _height(ranking: Ranking) -> float:
    return max(3.3, 1.0 + 0.3 * len(_drawn(ranking)))


def _trends_height(ranking: Ranking) -> float:
    return 3.8 * len(ranking.study["targets"]) if ranking.study else 0


def _new_figure(height: float, rankings: Sequence[Ranking], width: float = 11) -> Figure:
    """With room below for a legend of their entries."""
    labels = {entry.label for ranking in rankings for entry in _drawn(ranking)}
    return style.new_figure(width, height + (0.15 + 0.22 * math.ceil(len(labels) / 4)))

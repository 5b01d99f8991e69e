"""The figures of a study. Call these inside `style.drawing()`."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from runner.analysis.findings import Finding, Findings
from runner.base.metrics import is_accuracy
from runner.report import style
from runner.report.wording import MOST_ENTRIES, amount

Looks = Mapping[str, style.Look]

_WIDTH = 11
_GREY = "#555555"


def rates(findings: Findings, looks: Looks) -> Figure:
    figure = style.new_figure(_WIDTH, 4.2 + _legend_height(findings))
    whole, close = figure.subplots(1, 2, width_ratios=[3, 2])
    _against_rate(whole, findings, looks, _reach(findings), "every run")
    _against_rate(close, findings, looks, _close_reach(findings), "near the best")
    _legend(figure, findings, looks)
    return figure


def race(findings: Findings, looks: Looks) -> Figure:
    figure = style.new_figure(_WIDTH, 1.3 + 0.42 * len(_drawn(findings)))
    _race(figure.subplots(), findings, looks)
    return figure


def both(findings: Findings, looks: Looks) -> Figure:
    """For a paper."""
    height = max(3.6, 1 + 0.3 * len(_drawn(findings))) + _legend_height(findings)
    figure = style.new_figure(_WIDTH, height)
    left, right = figure.subplots(1, 2)
    _against_rate(left, findings, looks, _reach(findings), "tuning (the chosen rates are circled)")
    _race(right, findings, looks)
    _legend(figure, findings, looks)
    return figure


def _reach(findings: Findings) -> float:
    """How far from the best score the whole picture goes: blown-up losses would flatten it."""
    most, scanned = max(_behind(findings)), sorted(_behind(findings, "scan", "reused"))
    return min(most, 4 * scanned[len(scanned) // 2]) or most or 1


def _close_reach(findings: Findings) -> float:
    behind = sorted(_behind(findings))
    return min(_reach(findings), max(4 * (findings.margin or 0), behind[len(behind) // 3])) or 1


def _behind(findings: Findings, *stages: str) -> list[float]:
    """How far each run is from the best, or each run of some stages."""
    scores = [(p.stage, findings.sign * p.score) for p in findings.points if p.score is not None]
    best = min((score for _, score in scores), default=0)
    return [score - best for stage, score in scores if not stages or stage in stages] or [0]


def _against_rate(axes: Axes, findings: Findings, looks: Looks, reach: float, title: str) -> None:
    """A score that is more than `reach` behind the best is off the picture."""
    sign, whole = findings.sign, reach == _reach(findings)
    best = min((sign * p.score for p in findings.points if p.score is not None), default=0)
    far, shown = sign * (best + 1.04 * reach), []
    for row, entry in enumerate(_drawn(findings)):
        look, by_rate = looks[entry.label], defaultdict[float, list[float]](list)
        # Along the far edge, a row for each entry, go the runs that have no place in the picture.
        edge = sign * (best + (1.07 + 0.025 * row) * reach)
        for point in (point for point in findings.points if point.label == entry.label):
            inside = point.score is not None and sign * point.score <= best + reach
            if point.lr and point.score is not None:
                by_rate[point.lr].append(point.score)
            if point.lr and inside:
                axes.plot(
                    point.lr, point.score or 0, look.marker, color=look.colour, ms=4, alpha=0.5
                )
                shown.append(point.lr)
            elif point.lr and whole:
                marker = "x" if point.score is None else "^" if sign > 0 else "v"
                axes.plot(point.lr, edge, marker, color=look.colour, fillstyle="none")
                far = edge if sign * edge > sign * far else far
                shown.append(point.lr)
        means = {rate: fmean(by_rate[rate]) for rate in sorted(by_rate)}
        axes.plot(list(means), list(means.values()), linewidth=1, **look.line)
        if entry.lr in means:
            axes.plot(entry.lr, means[entry.lr], "o", ms=13, mew=1.5, mfc="none", color=look.colour)
        elif not entry.lr_range and entry.mean is not None:
            axes.axhline(entry.mean, linewidth=1, **look.line)
    axes.set_ylim(*sorted([sign * (best - 0.05 * reach), far + sign * 0.03 * reach]))
    if shown:
        axes.set_xlim(min(shown) / 1.3, max(shown) * 1.3)
        axes.xaxis.set_data_interval(min(shown), max(shown), ignore=True)
        style.logarithmic(axes, "x")
    if is_accuracy(findings.unit):
        style.as_percent(axes.yaxis)
    axes.set(xlabel="peak learning rate", ylabel=f"final {style.wrapped(findings.metric)}")
    axes.set_title(title)


def _race(axes: Axes, findings: Findings, looks: Looks) -> None:
    entries, sign = _drawn(findings), findings.sign
    leading = [point.score or 0.0 for point in findings.heats(entries[0])]
    axes.axvline(0, color=_GREY, linewidth=1)
    for row, entry in enumerate(entries):
        look = looks[entry.label]
        pairs = zip(findings.heats(entry), leading, strict=False)
        seeds = [(point.score or 0.0) - best for point, best in pairs] if row else []
        axes.plot(seeds, [row] * len(seeds), "|", color=look.colour, markersize=9, alpha=0.6)
        if entry.diff is not None and entry.n:
            ends = entry.diff_ci95 or (0, 0)
            nearest = ends[0] if sign > 0 else ends[1]
            gain = [nearest, nearest - sign * (entry.allowance or 0)]
            axes.plot(gain, [row, row], color=look.colour, linewidth=1)
            axes.plot(ends, [row, row], color=look.colour, linewidth=3.5, solid_capstyle="butt")
            axes.plot(entry.diff, row, markersize=9, markeredgecolor="white", **look.points)
    if findings.margin:
        axes.axvline(-sign * findings.margin, color="#B00020", linestyle="--", linewidth=1.2)
    names = [f"{style.wrapped(entry.label, 28)}: {entry.verdict}" for entry in entries]
    axes.set_yticks(range(len(entries)), names)
    axes.set_ylim(len(entries) - 0.4, -0.6)
    axes.grid(axis="y", visible=False)
    axes.xaxis.set_major_locator(MaxNLocator(7))
    if is_accuracy(findings.unit):
        style.as_percent(axes.xaxis)
    side = "left" if sign > 0 else "right"
    axes.set_xlabel(f"{style.wrapped(findings.metric)} minus the best entry's ({side} is better)")
    margin = (
        findings.margin and f" (the margin, {amount(findings.unit, findings.margin)}, is dashed)"
    )
    axes.set_title(f"the race{margin or ''}")


def _legend(figure: Figure, findings: Findings, looks: Looks) -> None:
    marks = {"x": "diverged or failed"} if any(p.score is None for p in findings.points) else {}
    if max(_behind(findings)) > _reach(findings):
        marks["^" if findings.sign > 0 else "v"] = "off the scale"
    extra = [
        Line2D([], [], color=_GREY, marker=marker, fillstyle="none", ls="", label=label)
        for marker, label in marks.items()
    ]
    style.legend(figure, {entry.label: looks[entry.label] for entry in _drawn(findings)}, extra)


def _drawn(findings: Findings) -> list[Finding]:
    return findings.entries[:MOST_ENTRIES]


def _legend_height(findings: Findings) -> float:
    return 0.15 + 0.22 * -(-len(_drawn(findings)) // 4)

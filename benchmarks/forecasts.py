"""Replays forecasts where the truth at the target is known, and counts how often they hold it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, median
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from runner.analysis.forecast.forecast import Forecast
from runner.analysis.observations import Trial
from runner.analysis.study_model.regret import Fit
from runner.analysis.study_model.target import Target

from benchmarks.measure import table
from benchmarks.replay import ask, run_to_end
from benchmarks.scaling_families import Family, Hidden
from benchmarks.truths import TABLES, Table

Scalable = Family | Hidden

LENGTH = Target("length", True, value=4, largest=1)
WIDTH = Target("width", False, value=4, largest=1, sizes=(0.25, 0.5, 1))


@dataclass(frozen=True)
class Marks:
    """One forecast, marked against the truth. The lists have an item for each entry."""

    rate_held: list[bool]
    score_held: list[bool]
    # The high end of each rate's band over its low end.
    spans: list[float]
    regret: float
    past_bound: bool


def mark(truth: Scalable, forecast: Forecast) -> Marks | None:
    """None if it declined."""
    if not (found := forecast.predictions):
        return None
    far = forecast.question.targets[0].ratio
    rates = [truth.best_rate(each.entry, far) for each in found]
    means = [truth.mean(Trial(each.entry, each.rate, 0, far)) for each in found]
    regret = means[0] - min(truth.best_loss(each.entry, far) for each in found)
    return Marks(
        [p.rate_interval[0] <= x <= p.rate_interval[1] for p, x in zip(found, rates, strict=True)],
        [p.interval[0] <= x <= p.interval[1] for p, x in zip(found, means, strict=True)],
        [p.rate_interval[1] / p.rate_interval[0] for p in found],
        regret,
        regret > found[0].bound,
    )


def replays(
    make: Callable[[int], Scalable],
    target: Target,
    ratios: Sequence[float],
    count: int,
    **more: Any,
) -> tuple[float, list[list[Marks | None]]]:
    """The mean cost, and each study's marks at each ratio. Its runs are chosen for the first."""
    costs, marks = [], []
    for replay, start in enumerate(np.geomspace(0.0003, 0.3, count)):
        truth, targets = make(replay), [(replace(target, value=ratio),) for ratio in ratios]
        question = ask(truth, float(start), deviations=None, targets=targets[0], **more)
        log = run_to_end(truth, Fit(question, []), replay).log
        costs.append(sum(each.cost for each in log))
        marks.append([mark(truth, Forecast(replace(question, targets=t), log)) for t in targets])
    return fmean(costs), [list(each) for each in zip(*marks, strict=True)]


def _hidden(name: str, share: float) -> Callable[[int], Scalable]:
    truth = Hidden(Table(TABLES / name), share)
    return lambda _: truth


def _row(marks: Sequence[Marks | None]) -> list[str]:
    made = [each for each in marks if each]
    row = [f"{len(marks) - len(made)} of {len(marks)}"]
    if not made:
        return [*row, *[""] * 6]
    held = [[x for each in made for x in vars(each)[n]] for n in ("rate_held", "score_held")]
    held.append([each.rate_held[0] and each.score_held[0] for each in made])
    return [
        *row,
        *(f"{fmean(each):.1%}" for each in held),
        f"{median(span for each in made for span in each.spans):.1f}×",
        f"{fmean(each.past_bound for each in made):.1%}",
        f"{fmean(each.regret for each in made):.4f}",
    ]


def count_misses(studies: int = 200, only: str = "") -> None:
    by_length, by_width = (partial(Family, exponents=ends) for ends in ((-0.5, 0.3), (-1, -1)))
    few, rows = studies // 4, []
    cases: dict[str, tuple[Callable[[int], Scalable], Target, list[int], int, dict[str, float]]] = {
        "length^b": (by_length, LENGTH, [4, 10], studies, {}),
        "width^-1": (by_width, WIDTH, [4, 10], studies, {}),
        "length^b, a budget of 12": (by_length, LENGTH, [4], few, {"budget": 12}),
        "gpt_lengths.csv": (
            _hidden("gpt_lengths.csv", 1 / 4),
            LENGTH,
            [4],
            few,
            {"shortest": 1 / 8},
        ),
        "gpt_widths.csv": (_hidden("gpt_widths.csv", 1 / 2), WIDTH, [2], few, {}),
        "gpt.csv": (_hidden("gpt.csv", 1 / 4), LENGTH, [4], few, {"shortest": 1 / 4}),
        # Its longest runs overfit, so it should decline. The truth beyond them is not known.
        "mlp.csv": (_hidden("mlp.csv", 1), LENGTH, [4], studies, {}),
    }
    for name, (make, target, ratios, count, more) in cases.items():
        if only in name:
            with threadpool_limits(1):
                cost, marks = replays(make, target, ratios, count, **more)
            pairs = zip(ratios, marks, strict=True)
            rows += [[name, f"{ratio}×", f"{cost:.0f}", *_row(own)] for ratio, own in pairs]
    held = ["rate held", "score held", "both, for the best"]
    table(
        ["problem", "target", "cost", "declined", *held, "band", "past the bound", "regret"], rows
    )

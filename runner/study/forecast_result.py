"""study.json of a forecast: each entry at the target, and the trends that lead there."""

import math
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from runner.analysis.forecast.checks import Backtest
from runner.analysis.forecast.forecast import Forecast, Prediction
from runner.analysis.forecast.scaling import Optima, Scaling
from runner.analysis.observations import Observation
from runner.analysis.study_model.question import Question
from runner.analysis.study_model.scores import Floats
from runner.analysis.study_result import (
    Estimates,
    ForecastCheck,
    ForecastTarget,
    ForecastTrend,
    StudyEntry,
    StudyResult,
    StudyStatus,
)
from runner.base.metrics import is_share
from runner.study.result import blank_entry, blank_result, rounded, train_words
from runner.study.space import Space

# How many points of a trend lie beyond the largest runs.
_POINTS_AHEAD = 8


def forecast_result(
    space: Space, question: Question, log: Sequence[Observation], status: StudyStatus
) -> StudyResult:
    """Of one task. While its runs are still being chosen, a forecast has no answer."""
    forecast = Forecast(question, log, is_share(space.compare.metric) and question.sign < 0)
    fields = ForecastTarget.__annotations__
    result = blank_result(space, question, log, status)
    result["forecast"] = True
    result["targets"] = [
        cast(ForecastTarget, {name: getattr(target, name) for name in fields})
        for target in question.targets
    ]
    entries = [blank_entry(space, log, entry) for entry in question.entries]
    result["entries"] = entries
    if status == "running":
        return result
    result["declined"] = forecast.declined if status == "completed" else None
    if forecast.has_trend:
        result["trends"] = [t for each in forecast.scalings for t in _trends(space, forecast, each)]
        result["checks"] = [
            c for each in forecast.backtests for c in _checks(space, forecast, each)
        ]
    if not (predictions := forecast.predictions):
        return result
    for entry, reason in forecast.left_out.items():
        entries[entry]["left_out"] = reason
    best = predictions[0]
    return result | {
        "recommended": entries[best.entry]["label"],
        "bound": best.bound,
        "margin": forecast.margin,
        "noise": forecast.scalings[0].process.noise,
        "decided": status == "completed" and forecast.decided,
        "entries": [
            *(_entry(space, entries[each.entry], each) for each in predictions),
            *(entries[entry] for entry in forecast.left_out),
        ],
    }


def _entry(space: Space, blank: StudyEntry, prediction: Prediction) -> StudyEntry:
    sizes = [(t.key, t.value) for t in space.tasks[0].targets if not t.is_length]
    spec, gap = space.entries[prediction.entry], prediction.diff_interval
    return blank | {
        "lr": prediction.rate,
        "lr_ci95": list(prediction.rate_interval),
        "tuned": dict(prediction.tuned),
        "mean": prediction.mean,
        "ci95": list(prediction.interval),
        "diff": prediction.diff,
        "diff_ci95": list(gap) if gap else None,
        "verdict": prediction.verdict,
        "allowance": prediction.allowance,
        "bound": prediction.bound,
        "command": train_words(spec, prediction.rate, [*prediction.tuned, *sizes]),
    }


def _trends(space: Space, forecast: Forecast, scaling: Scaling) -> Iterator[ForecastTrend]:
    """Along one key, with any other at its largest. One that is declined ends at the last runs."""
    target, places, optima = scaling.target, scaling.places, scaling.optima
    if not forecast.declined:
        ahead = np.linspace(0, math.log2(target.ratio), _POINTS_AHEAD + 1)[1:]
        rates, losses = scaling.beyond(ahead)
        pairs = zip(optima, (rates, forecast.possible(losses)), strict=True)
        optima, places = Optima(*map(np.dstack, pairs)), np.r_[places, ahead]
    for column, entry in enumerate(scaling.entries):
        yield {
            "label": space.entries[entry].label,
            "key": target.key,
            "at": rounded(target.largest * 2**places),
            "lr": _estimates(2 ** optima.rates[:, column]),
            "score": _estimates(forecast.question.sign * optima.losses[:, column]),
        }


def _checks(space: Space, forecast: Forecast, backtest: Backtest) -> Iterator[ForecastCheck]:
    scaling = backtest.scaling
    for column, entry in enumerate(scaling.entries):
        rates, losses = np.array([backtest.forecast, backtest.seen])[..., column].transpose(1, 2, 0)
        losses = forecast.possible(losses)
        yield {
            "label": space.entries[entry].label,
            "key": scaling.target.key,
            "lr": _estimates(2**rates),
            "score": None if np.isnan(losses).any() else _estimates(scaling.question.sign * losses),
        }


def _estimates(draws: Floats) -> Estimates:
    """Of each column."""
    low, median, high = map(rounded, np.quantile(draws, [0.025, 0.5, 0.975], axis=0))
    return {"median": median, "low": low, "high": high}

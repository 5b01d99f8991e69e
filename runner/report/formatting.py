"""Scores, lists and settings as words."""

import re
from collections.abc import Callable, Sequence
from typing import Literal

from runner.analysis.study_result import ForecastTarget, StudyResult, task_label
from runner.analysis.verdict import Ranking
from runner.base import console
from runner.base.metrics import format_value, is_accuracy
from runner.config.compare_checks import BUDGET

# Marks a user's text within a sentence: `str` for plain text, `code` for Markdown.
Quote = Callable[[str], str]


def title(ranking: Ranking, with_budget: bool = True) -> str:
    if ranking.study:
        return ": ".join(filter(None, [task_label(ranking.study["task"]), about(ranking)]))
    setting, words = dict(ranking.setting), []
    if "model" in setting and "data" in setting:
        words.append(f"{setting.pop('model')} on {setting.pop('data')}")
    if setting.get("task") == "classification":
        del setting["task"]
    budget = setting.pop(BUDGET, None)
    words += [f"{key}={value}" for key, value in setting.items()]
    if budget and with_budget:
        words.append(f"{budget:,} examples seen")
    return ", ".join(words) or "All runs"


def sizes(
    study: StudyResult, which: Literal["value", "largest"], only: ForecastTarget | None = None
) -> str:
    """Of a forecast's target, or its largest runs: `50,000 updates and model.width=512`."""

    def words(key: str, value: float) -> str:
        number = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        return f"{number} {key}" if key in ("updates", "examples") else f"{key}={number}"

    return listing([words(t["key"], t[which]) for t in ([only] if only else study["targets"])])


def about(ranking: Ranking, quote: Quote = str) -> str:
    """`cnn on mnist1d, trained with torch_adamw for 1,440 updates of 100 examples`."""
    said = {
        name: listing([f"{v:,}" if isinstance(v, int) else quote(v) for v in values] or ["?"], "or")
        for name, values in ranking.subject.items()
    }
    if "model" not in said:
        return next(
            (f"the {kind} {name}" for kind, name in said.items()), "runs of another trainer"
        )
    return (
        "{model} on {data}, trained with {optimizer} for {updates} updates of "
        "{examples_per_update} examples"
    ).format(**said)


def code(text: str) -> str:
    """As a span of code in Markdown, whatever backticks it holds."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"


def listing(names: Sequence[str], joint: str = "and", most: int | None = 6) -> str:
    if most and len(names) > most:
        names = [*names[: most - 1], console.count(len(names) - most + 1, "other")]
    return f" {joint} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def score(metric: str, value: float) -> str:
    return f"{value:.2%}" if is_accuracy(metric) else format_value(metric, value)


def amount(metric: str, value: float) -> str:
    """The size of a difference between scores."""
    return f"{100 * value:.2f} points" if is_accuracy(metric) else f"{value:.3g}"


def difference(metric: str, value: float) -> str:
    """With its sign."""
    return f"{100 * value:+.2f} pt" if is_accuracy(metric) else f"{value:+.3g}"

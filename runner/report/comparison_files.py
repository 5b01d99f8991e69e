"""comparison.json and comparison.csv. docs/outputs.md describes each field."""

import csv
import io
from typing import Any, cast

from runner.analysis.verdict import Entry, Ranking, Verdict
from runner.base.errors import show
from runner.report.comparison_result import (
    Comparison,
    ComparisonEntry,
    ComparisonRanking,
    StudyAnswer,
)
from runner.report.formatting import title
from runner.report.sentences import caveats

FORMAT = 1

_COLUMNS = (
    *("setting", "metric", "rank", "label", "scheduler", "lr", "tuned", "lr_at_edge", "n", "mean"),
    *("ci95_low", "ci95_high", "diff", "diff_ci95_low", "diff_ci95_high", "p_value", "verdict"),
    *("lr_ci95_low", "lr_ci95_high"),
)


def as_json(verdict: Verdict) -> Comparison:
    rankings = verdict.rankings
    record: Comparison = {
        "format": FORMAT,
        "metric": rankings[0].metric if rankings else verdict.keys.metric,
        "excluded": [
            {"run": str(run.folder), "name": run.name, "status": run.status, "reason": run.reason}
            for run in verdict.excluded
        ],
        "rankings": [_ranking(ranking, verdict) for ranking in rankings],
    }
    if len(rankings) == 1 and (answer := record["rankings"][0]["study"]):
        record.update(answer)  # type: ignore[typeddict-item]
    elif [len(study["tasks"]) for study in verdict.across_tasks] == [len(rankings)]:
        record.update(_answer(verdict.across_tasks[0]))  # type: ignore[typeddict-item]
    return record


def _answer(study: Any) -> StudyAnswer:
    return cast(StudyAnswer, {name: study[name] for name in StudyAnswer.__annotations__})


def _ranking(ranking: Ranking, verdict: Verdict) -> ComparisonRanking:
    return {
        "setting": ranking.setting,
        "metric": ranking.metric,
        "tuned_on": ranking.tuned_on,
        "notes": caveats(ranking, verdict),
        "study": _answer(ranking.study) if ranking.study else None,
        "entries": [_entry(entry) for entry in ranking.entries],
    }


def _entry(entry: Entry) -> ComparisonEntry:
    chosen, gap = entry.chosen, entry.gap
    return {
        "label": entry.label,
        "scheduler": entry.scheduler,
        "lr": chosen.lr if chosen else None,
        "tuned": dict(chosen.tuned) if chosen else {},
        "lr_ci95": list(entry.lr_interval) if entry.lr_interval else None,
        "lr_at_edge": entry.at_edge,
        "trials": [
            {
                "lr": candidate.lr,
                "length": candidate.length,
                "tuned": dict(candidate.tuned),
                "n": len(candidate.runs),
                "mean": candidate.mean,
                "diverged": candidate.diverged,
                "failed": candidate.failed,
            }
            for candidate in entry.candidates
        ],
        "n": len(entry.scores),
        "mean": entry.mean,
        "ci95": list(entry.interval) if entry.interval else None,
        "diff": 0.0 if gap.verdict == "best" else gap.diff,
        "diff_ci95": list(gap.interval) if gap.interval else None,
        "p_value": gap.p_value,
        "verdict": gap.verdict,
        "runs": [run.folder for run in chosen.runs if run.folder] if chosen else [],
    }


def flat_table(verdict: Verdict) -> tuple[list[str], list[list[Any]]]:
    """The names of the columns, and a row for each entry of each ranking."""
    rows = []
    for ranking in verdict.rankings:
        for rank, entry in enumerate(ranking.entries, start=1):
            row: dict[str, Any] = dict(_entry(entry))
            row |= {"setting": title(ranking), "metric": ranking.metric, "rank": rank}
            row["tuned"] = " ".join(f"{key}={show(value)}" for key, value in row["tuned"].items())
            for name in ("ci95", "diff_ci95", "lr_ci95"):
                row[f"{name}_low"], row[f"{name}_high"] = row[name] or (None, None)
            rows.append([row[column] for column in _COLUMNS])
    return list(_COLUMNS), rows


def as_csv(verdict: Verdict) -> str:
    columns, rows = flat_table(verdict)
    buffer = io.StringIO()
    csv.writer(buffer).writerows([columns, *([_as_text(cell) for cell in row] for row in rows)])
    text = buffer.getvalue()
    # Excel reads UTF-8 only after a byte-order mark.
    return text if text.isascii() else f"\ufeff{text}"


def _as_text(cell: Any) -> Any:
    """Keep a spreadsheet from running a user's name as a formula."""
    formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if formula else cell

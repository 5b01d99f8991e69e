"""comparison.json and comparison.csv."""

import csv
import io
from typing import Any

from runner.analysis.ranking import Comparison, Entry
from runner.base.errors import show
from runner.report.wording import excluded, notes, title

FORMAT = 1

# The names of the columns, and the rows.
Flat = tuple[list[str], list[list[Any]]]

_COLUMNS = (
    *("setting", "metric", "rank", "label", "scheduler", "lr", "tuned", "lr_at_edge", "n", "mean"),
    *("ci95_low", "ci95_high", "diff", "diff_ci95_low", "diff_ci95_high", "p_value", "verdict"),
)


def as_json(comparison: Comparison) -> dict[str, Any]:
    rankings = comparison.rankings
    return {
        "format": FORMAT,
        "metric": rankings[0].metric if rankings else comparison.keys.metric,
        "excluded": [
            {"run": str(run.folder), "name": run.name, "status": run.status, "reason": run.reason}
            for run in excluded(comparison)
        ],
        "rankings": [
            {
                "setting": ranking.setting,
                "metric": ranking.metric,
                "tuned_on": ranking.tuned_on,
                "notes": notes(ranking, comparison.keys),
                "entries": [_entry(entry) for entry in ranking.entries],
            }
            for ranking in rankings
        ],
    }


def _entry(entry: Entry) -> dict[str, Any]:
    chosen, gap = entry.chosen, entry.gap
    return {
        "label": entry.label,
        "scheduler": entry.candidates[0].runs[0].option("scheduler"),
        "lr": chosen.peak if chosen else None,
        "tuned": chosen.tuned if chosen else {},
        "lr_at_edge": entry.edge is not None,
        "trials": [
            {
                "lr": c.peak,
                "tuned": c.tuned,
                "n": len(c.runs),
                "mean": c.mean,
                "diverged": c.diverged,
                "failed": c.failed,
            }
            for c in entry.candidates
        ],
        "n": len(entry.scores),
        "mean": entry.mean,
        "ci95": entry.interval,
        "diff": 0.0 if gap.verdict == "best" else gap.diff,
        "diff_ci95": gap.interval,
        "p_value": gap.p_value,
        "verdict": gap.verdict,
        "runs": [str(run.folder) for run in chosen.runs] if chosen else [],
    }


def flat(comparison: Comparison) -> Flat:
    """A row for each entry of each ranking."""
    return flattened(as_json(comparison), list(map(title, comparison.rankings)))


def flattened(record: dict[str, Any], titles: list[str]) -> Flat:
    rows = []
    for ranking, setting in zip(record["rankings"], titles, strict=True):
        for rank, entry in enumerate(ranking["entries"], start=1):
            row = {"setting": setting, "metric": ranking["metric"], "rank": rank, **entry}
            row["tuned"] = " ".join(f"{k}={show(v)}" for k, v in entry["tuned"].items())
            for name in ("ci95", "diff_ci95"):
                row[f"{name}_low"], row[f"{name}_high"] = entry[name] or (None, None)
            rows.append([row[column] for column in _COLUMNS])
    return list(_COLUMNS), rows


def as_csv(table: Flat) -> str:
    columns, rows = table
    buffer = io.StringIO()
    csv.writer(buffer).writerows([columns, *([_as_text(cell) for cell in row] for row in rows)])
    text = buffer.getvalue()
    # Excel reads UTF-8 only after a byte-order mark.
    return text if text.isascii() else f"\ufeff{text}"


def _as_text(cell: Any) -> Any:
    """Keep a spreadsheet from running a user's name as a formula."""
    formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if formula else cell

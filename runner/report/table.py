"""A ranking's table, the same in the terminal, on the page and in LaTeX."""

from collections.abc import Sequence

from runner.analysis.study_result import StudyResult
from runner.analysis.verdict import Entry, Ranking
from runner.base.errors import show
from runner.report.formatting import difference, score


def table(ranking: Ranking) -> tuple[list[str], list[list[str]]]:
    """The headings, and a row for each entry. A column that would be empty is left out."""
    unit, second, rows = ranking.unit, ranking.second_metric, []
    # An accuracy above 1 is a percentage already.
    second_unit = "" if any((entry.second_mean or 0) > 1 for entry in ranking.entries) else second
    for number, entry in enumerate(ranking.entries):
        gap, other = entry.gap, entry.second_mean
        gap_ends = gap.interval if gap.p_value is None else None
        rows.append(
            {
                "entry": entry.label,
                "peak lr": _tuned_values(entry, ranking),
                "best lr, 95% band": " to ".join(f"{end:.3g}" for end in entry.lr_interval or ()),
                **(_tuned_keys(ranking.study, number) if ranking.study else {}),
                "seeds": "" if ranking.study else str(len(entry.scores)),
                "full runs": "" if entry.full_runs is None else str(entry.full_runs),
                ranking.metric: "" if entry.mean is None else score(unit, entry.mean),
                "95% interval": " to ".join(score(unit, end) for end in entry.interval or ()),
                second: "" if other is None else score(second_unit, other),
                "vs best": "" if gap.diff is None else difference(unit, gap.diff),
                "its interval": " to ".join(difference(unit, end) for end in gap_ends or ()),
                "p": "" if gap.p_value is None else f"{gap.p_value:.2g}",
                "verdict": gap.verdict.replace("_", " "),
            }
        )
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    return headings, [[row[heading] for heading in headings] for row in rows]


def _tuned_keys(study: StudyResult, number: int) -> dict[str, str]:
    """A column for each: the chosen value, and in brackets those within the margin of it."""
    entry, cells = study["entries"][number], {}
    for key in study["tuned_keys"]:
        name, words = key["name"], []
        if name in entry["tuned"]:
            words.append(show(entry["tuned"][name]))
        if ends := entry["sensitivity"].get(name):
            anywhere = ends == [key["low"], key["high"]]
            words.append("(any)" if anywhere else "({:g} to {:g})".format(*ends))
        if name in entry["tuned_at_edge"]:
            words.append("(edge)")
        cells[name] = " ".join(words)
    return cells


def why_unscored(entries: Sequence[Entry]) -> str:
    """`diverged`, `failed` or both, for entries that have no usable rate."""
    candidates = [candidate for entry in entries for candidate in entry.candidates]
    return " or ".join(w for w in ("diverged", "failed") if any(getattr(c, w) for c in candidates))


def _tuned_values(entry: Entry, ranking: Ranking) -> str:
    if not (chosen := entry.chosen):
        return "no forecast" if ranking.forecast else why_unscored([entry]) or "none"
    words = []
    if chosen.lr is not None:
        words.append(f"{chosen.lr:.4g}")
    elif chosen.lr_scale is not None:
        words.append(f"x{chosen.lr_scale:g}")
    elif ranking.built_in:
        words.append("its own")
    if entry.at_edge:
        words.append("(edge)")
    for key, value in () if ranking.study else chosen.tuned.items():
        varies = any(candidate.tuned.get(key) != value for candidate in entry.candidates)
        if varies and key not in ("optimizer.lr", "lr_scale"):
            words.append(f"{key.rpartition('.')[2]}={show(value)}")
    return " ".join(words)

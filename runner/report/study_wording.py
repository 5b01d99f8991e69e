"""A study's findings as a sentence, a table, notes and a paragraph of methods."""

import shlex
from collections import Counter
from collections.abc import Sequence

from runner.analysis.findings import Finding, Findings
from runner.base.console import count
from runner.config.overrides import command, filled
from runner.report.paper import code, trained
from runner.report.wording import about, amount, difference, level, listing
from runner.study.store import Charter


def sentence(findings: Findings) -> str:
    best, metric = findings.entries[0], findings.metric
    if findings.status != "completed":
        return f"There is no answer yet: the study was stopped after {count(findings.runs, 'run')}."
    if not findings.recommended:
        return "Nothing can be recommended: no entry trained at any rate that was tried."
    choice = best.label + (f" at a rate of {best.lr:.4g}" if best.lr else "")
    if findings.margin is None or findings.bound is None:
        return f"Undecided: {choice} leads, but these {findings.runs:,} runs give no bound."
    margin = amount(findings.unit, findings.margin)
    claim = "with 95% confidence, nothing that was tried"
    if findings.decided:
        return f"Use {choice}: {claim} beats it by more than {margin} in {metric}."
    return (
        f"Undecided: {choice} leads, and {claim} beats it by more than "
        f"{amount(findings.unit, findings.bound)} in {metric}, but the margin is {margin}."
    )


def training_command(findings: Findings, charter: Charter) -> str | None:
    best = findings.entries[0]
    if findings.status != "completed" or not findings.recommended:
        return None
    if charter.command:
        values = {**charter.fixed, **best.params, "lr": best.lr, "seed": 0, "dir": "outputs/best"}
        return shlex.join(filled(charter.command, values, charter.typed))
    return None if best.command is None else command(best.command)


def table(findings: Findings) -> tuple[list[str], list[list[str]]]:
    """The headings, and a row for each entry."""
    metric, rows = findings.metric, []
    for entry in findings.entries:
        behind = entry.verdict != "best" and entry.diff is not None
        rows.append(
            {
                "entry": entry.label,
                "lr": _rate(findings, entry),
                "seeds": str(entry.n),
                metric: "" if entry.mean is None else level(findings.unit, entry.mean),
                "95% interval": " to ".join(level(findings.unit, end) for end in entry.ci95 or ()),
                "vs best": difference(findings.unit, entry.diff or 0) if behind else "",
                "its interval": " to ".join(
                    difference(findings.unit, end) for end in entry.diff_ci95 or ()
                ),
                findings.test_metric: ""
                if entry.test_mean is None
                else level(findings.unit, entry.test_mean),
                "verdict": entry.verdict,
            }
        )
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    return headings, [[row[heading] for heading in headings] for row in rows]


def notes(findings: Findings) -> list[str]:
    """What weakens the answer, or could mislead."""
    found, entries = [], findings.entries
    if rivals := findings.contradicted_by:
        found.append(
            f"{findings.test_metric} contradicts this: it puts {listing(rivals)} ahead of "
            f"{findings.recommended}. The val and test splits may be too small to agree."
        )
    if edges := [entry.label for entry in entries if entry.lr_at_edge]:
        found.append(
            f"The best rate of {listing(edges)} is at the end of the range covered, so a rate "
            "outside it may be better."
        )
    if coarse := [entry.label for entry in entries if entry.coarse]:
        found.append(
            f"The budget allowed only a coarse scan of {listing(coarse)}, which widens the bound. "
            "Raise study.max_runs, or narrow study.lr_range."
        )
    if lost := [entry.label for entry in entries if not _eligible(findings, entry)]:
        found.append(f"No rate was eligible for {listing(lost)}.")
    if len({entry.n for entry in entries if entry.n}) > 1:
        found.append("An entry leaves the race once it is settled. Its gap is over its own seeds.")
    if failed := sum(point.status == "failed" for point in findings.points):
        found.append(
            f"{count(failed, 'run')} failed, and a rate at which one did was not eligible. The "
            "same command in the same folder tries them again."
        )
    raced = {e.label: [point.score for point in findings.heats(e)] for e in entries if e.n > 1}
    alike = [a for a in raced if any(a != b and raced[a] == raced[b] for b in raced)]
    if alike:
        found.append(
            f"{listing(alike)} repeat one another's scores exactly. Check that the keys which "
            "set them apart have an effect."
        )
    if raced and all(len(set(scores)) == 1 for scores in raced.values()):
        found.append(
            "The seed changed no score, so the intervals have no width. If training is random, "
            "check that it uses the seed."
        )
    return found if findings.status == "completed" else []


def methods(findings: Findings, plain: bool = False) -> str:
    """In Markdown, unless `plain`."""
    name = str if plain else code
    entries, metric, stages = findings.entries, findings.metric, Counter[str]()
    stages.update(point.stage for point in findings.points)
    ends = [end for entry in entries for end in entry.lr_range or ()]
    tuning = [point.seed for point in findings.points if point.stage != "race"]
    text = [
        f"We compared {listing([name(entry.label) for entry in entries], most=None)} for "
        f"{(about if plain else trained)(findings.subject)}, by the final {name(metric)} "
        f"({'lower' if findings.sign > 0 else 'higher'} is better), "
        f"in {count(findings.runs, 'run')}."
    ]
    if ends:
        earlier = f", and {stages['reused']:,} earlier ones" * bool(stages["reused"])
        text.append(
            f"Each one's peak learning rate was tuned on its own, by a scan from {min(ends):.3g} "
            f"to {max(ends):.3g} that was refined around its best values "
            f"({count(stages['scan'] + stages['refine'], 'run')}{earlier}, on "
            f"{count(len(set(tuning)), 'seed')}); a rate at which any seed diverged was not "
            "eligible."
        )
    if seeds := [entry.n for entry in entries if entry.n]:
        text.append(
            f"The tuned entries were then trained on {_between(seeds)} fresh seeds, shared between "
            "them. We report the mean over those, with 95% Student-t intervals that are "
            "Bonferroni-corrected for the number of entries. Each entry was "
            "compared with the leader by a t interval paired by seed, at planned numbers of seeds, "
            "with a one-sided level of 5% split among all looks and rivals, and with an allowance "
            "for imperfect tuning."
        )
    if findings.margin is not None:
        text.append(
            f"The margin, {amount(findings.unit, findings.margin)}, was fixed before that race."
        )
    text.append("The intervals cover the choice of seed, not the sampling of the data.")
    return " ".join(text)


def _between(numbers: Sequence[int]) -> str:
    return " to ".join(map(str, sorted({min(numbers), max(numbers)})))


def _eligible(findings: Findings, entry: Finding) -> bool:
    if entry.lr_range:
        return entry.lr is not None
    return all(
        point.status == "completed" for point in findings.points if point.label == entry.label
    )


def _rate(findings: Findings, entry: Finding) -> str:
    if entry.lr is None:
        return "its own" if _eligible(findings, entry) else "none"
    return f"{entry.lr:.4g}" + " (edge)" * entry.lr_at_edge

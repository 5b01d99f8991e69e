"""Putting a study's findings in the terminal, in files and in wandb."""

import shlex
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from runner.analysis.findings import Finding, Findings, Point
from runner.base import console
from runner.base.files import display_path
from runner.config.overrides import command
from runner.config.sections import LoggerKeys
from runner.report import page, study_wording, tables, wording
from runner.report.background_plot import aside
from runner.report.publish import mirror, write_comparison, write_report
from runner.study.store import Charter
from runner.tracking.wandb_logger import wandb_location


def publish_study(
    findings: Findings,
    out: Path,
    charter: Charter,
    with_figures: bool,
    to_wandb: Callable[[Callable[[LoggerKeys, str], None]], None] | None = None,
    source: Path | None = None,
) -> None:
    """`source` is the study's folder, if that is not `out`."""
    if charter.command:
        findings = replace(findings, subject={"command": [shlex.join(charter.command)]})
    elif charter.function:
        findings = replace(findings, subject={"function": [charter.function]})
    line = study_wording.training_command(findings, charter)
    folder, about = source or out, wording.about(findings.subject)
    sentence, table = study_wording.sentence(findings), study_wording.table(findings)
    more = _more(findings, folder) if charter.words is not None else None
    console.say(f"\n{about}\n{wording.aligned(*table)}\n\n{sentence}")
    if line:
        console.say(f"  {line}")
    for note in study_wording.notes(findings):
        console.say(f"Note: {note}")
    if more:
        console.say(f"To go on:\n  {more}")

    record = _as_comparison(findings, folder)
    flat, methods = tables.flattened(record, [about]), study_wording.methods(findings) + "\n"
    write_comparison(out, record, flat, [(f"{about}. {sentence}", *table)], methods)
    made_by = None if charter.words is None else command(["study", *charter.words])
    images = _report(findings, out, line=line, more=more, made_by=made_by) if with_figures else {}

    def send(logger: LoggerKeys, group: str) -> None:
        keys = {"metric": findings.metric, "mode": findings.mode}
        sent = mirror(logger, group, out, keys, sentence, flat, images, findings.runs)
        if place := wandb_location(out, sent):
            console.say(f"wandb:  {place}")

    if to_wandb:
        to_wandb(send)


def _report(findings: Findings, out: Path, **values: str | None) -> dict[str, bytes]:
    from runner.report import study_figures, style

    # In an order that does not depend on the results.
    labels = [point.label for point in findings.points] + [e.label for e in findings.entries]
    looks = style.looks(list(dict.fromkeys(labels)))
    with (
        style.drawing(),
        aside(lambda: style.for_a_paper(study_figures.both(findings, looks))) as for_a_paper,
    ):
        images = {"rates": style.png(study_figures.rates(findings, looks), small=True)}
        if findings.entries[0].n:
            images["race"] = style.png(study_figures.race(findings, looks), small=True)
        files = for_a_paper()
    shared = {"findings": findings, "words": study_wording, "looks": looks}
    write_report(out, page.render("study.html.jinja", images, **shared, **values), files)
    return images


def _more(findings: Findings, folder: Path) -> str | None:
    """The command that goes on with it, if that could help."""
    if findings.status != "completed":
        return command(["resume", display_path(folder)])
    if findings.decided or not findings.recommended:
        return None
    budget = max(2 * findings.max_runs, 50 * len(findings.entries))
    return command(["resume", display_path(folder), f"study.max_runs={budget}"])


def _as_comparison(findings: Findings, folder: Path) -> dict[str, Any]:
    """In the form of a sweep's comparison.json, with the study's own fields beside."""
    own = ("status", "margin", "decided", "recommended", "bound")
    lost = [point for point in findings.points if point.folder and point.status != "completed"]
    return {
        "format": tables.FORMAT,
        "metric": findings.metric,
        **{name: getattr(findings, name) for name in own},
        "excluded": [
            {
                "run": str(folder / str(p.folder)),
                "name": p.label,
                "status": p.status,
                "reason": p.status,
            }
            for p in lost
        ],
        "rankings": [
            {
                "setting": {name: found[0] for name, found in findings.subject.items() if found},
                "metric": findings.metric,
                "tuned_on": findings.metric,
                "notes": study_wording.notes(findings),
                "entries": [_as_entry(findings, entry, folder) for entry in findings.entries],
            }
        ],
    }


def _as_entry(findings: Findings, entry: Finding, folder: Path) -> dict[str, Any]:
    by_rate: dict[float | None, list[Point]] = defaultdict(list)
    for point in findings.points:
        if point.label == entry.label and point.stage != "race":
            by_rate[point.lr].append(point)
    trials: list[dict[str, Any]] = []
    for rate, points in sorted(by_rate.items(), key=lambda pair: pair[0] or 0):
        scores = [point.score for point in points if point.score is not None]
        lost = len(points) - len(scores)
        mean = None if lost else fmean(scores)
        trials.append({"lr": rate, "tuned": {}, "n": len(points), "mean": mean, "diverged": lost})
    return asdict(entry) | {
        "scheduler": entry.params.get("scheduler"),
        "tuned": {},
        "trials": trials,
        "p_value": None,
        "runs": [str(folder / str(point.folder)) for point in findings.heats(entry)],
    }

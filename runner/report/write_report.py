"""Putting a verdict in the terminal, in files and in wandb."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tabulate import tabulate

from runner.analysis.verdict import Verdict
from runner.base import console
from runner.base.files import display_path, json_text
from runner.config.sections import LoggerKeys
from runner.report import comparison_files, sentences, task_summary
from runner.report.formatting import code, title
from runner.report.latex import latex
from runner.report.table import table
from runner.store.overwrite_guard import write_report_files
from runner.tracking.wandb_logger import connection

_EXCLUDED_SHOWN = 12


def publish(verdict: Verdict, out: Path, with_page: bool = True) -> dict[str, bytes]:
    """Print it, and write its files. Returns the figures as PNGs, by name."""
    print_verdict(verdict)
    paragraphs = [sentences.methods(ranking, code) + "\n" for ranking in verdict.rankings]
    files = {
        "comparison.json": json_text(comparison_files.as_json(verdict)),
        "comparison.csv": comparison_files.as_csv(verdict),
        "comparison.tex": latex(verdict),
        "methods.md": "\n".join(paragraphs),
    }
    write_report_files(out, files)
    if not with_page:
        return {}

    # Only now: matplotlib takes a second to import.
    from runner.report import page

    images, for_a_paper, html = page.render(verdict)
    figure = {f"comparison.{suffix}": content for suffix, content in for_a_paper.items()}
    write_report_files(out, {"report.html": html, **figure})
    console.say(f"\nReport: {display_path(out / 'report.html')}")
    return {"comparison": for_a_paper["png"], **images}


def print_verdict(verdict: Verdict) -> None:
    _print_excluded(verdict)
    for study in verdict.across_tasks:
        _print_table(task_summary.headline(study), *task_summary.table(study))
    for ranking in verdict.rankings:
        _print_table(title(ranking), *table(ranking))
        console.say(f"\n{sentences.headline(ranking)}")
        if ranking.train_command:
            console.say(f"  {ranking.train_command}")
        for caveat in sentences.caveats(ranking, verdict):
            console.say(f"Note: {caveat}")
        if step := sentences.next_step(ranking, verdict):
            console.say("\n" + "\n  ".join(filter(None, step)))


def _print_table(heading: str, headings: list[str], rows: list[list[str]]) -> None:
    cells = [[console.printable(" ".join(cell.split())) for cell in row] for row in rows]
    lines = tabulate(cells, headings, "plain", disable_numparse=True).splitlines()
    console.say("\n  ".join([f"\n{heading}", *lines]))


def _print_excluded(verdict: Verdict) -> None:
    # A study expects some of its runs to diverge, and says which failed as they do.
    if not (excluded := [run for run in verdict.excluded if not run.of_study]):
        return
    console.say(f"\nExcluded ({len(excluded):,}):")
    # Every folder that is not a run is named; hundreds of runs that never started need not be.
    listed = [
        run
        for index, run in enumerate(excluded)
        if index < _EXCLUDED_SHOWN or (run.status == "skipped" and index < 20 * _EXCLUDED_SHOWN)
    ]
    for run in listed:
        name = f" ({run.name})" if run.name else ""
        reason = run.status if run.status == run.reason else f"{run.status}: {run.reason}"
        console.say(f"  {display_path(run.folder)}{name} {reason}")
    if len(excluded) > len(listed):
        console.say(f"  and {len(excluded) - len(listed):,} more, which the report lists")


def log_to_wandb(
    verdict: Verdict, images: Mapping[str, bytes], folder: Path, logger: LoggerKeys, group: str
) -> dict[str, object] | None:
    """One more wandb run in the group, with the table and the figures. Returns its record."""
    run = connection().open(
        replace(logger, name="comparison"),
        folder,
        name="comparison",
        group=group,
        config={"compare": vars(verdict.keys)},
        # A resumed sweep updates this run, at a later step, rather than adding another.
        earlier={"id": hashlib.sha256(group.encode()).hexdigest()[:8]},
        job_type="comparison",
    )
    runs = sum(len(ranking.runs) for ranking in verdict.rankings)
    run.log_media({"table": comparison_files.flat_table(verdict)}, images, step=runs)
    run.close({"verdict": " ".join(map(sentences.headline, verdict.rankings))}, exit_code=0)
    run.settle()
    return run.record

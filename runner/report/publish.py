"""Making a comparison, and putting it in the terminal, in files and in wandb."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.analysis.grouping import subject
from runner.analysis.ranking import Comparison, compare
from runner.base import console
from runner.base.files import display_path, write_bytes, write_json, write_text
from runner.config.overrides import command
from runner.config.sections import CompareKeys, LoggerKeys
from runner.report import page, paper, tables, wording
from runner.report.advice import Advice, advise
from runner.report.background_plot import aside
from runner.store.results import Found, ours
from runner.tracking.wandb_logger import connection

# Each takes about a second and 150 KB.
_RANKINGS_WITH_FIGURES = 8
_EXCLUDED_SHOWN = 12


def publish(
    found: Found, keys: CompareKeys, out: Path, words: Sequence[str] = (), report: bool = True
) -> tuple[Comparison, dict[str, bytes]]:
    """`words` are the `compare` command's, if that is what asked. Returns the figures too."""
    comparison = compare(found, keys)
    advice = advise(comparison)
    _print(comparison, advice)
    rankings = comparison.rankings
    captions = [f"{wording.about(subject(r.runs))}. {wording.sentence(r)}" for r in rankings]
    listed = [(text, *wording.table(r)) for text, r in zip(captions, rankings, strict=True)]
    methods = "\n".join(map(paper.sweep_methods, rankings))
    write_comparison(out, tables.as_json(comparison), tables.flat(comparison), listed, methods)
    if not report:
        return comparison, {}

    # Only now: matplotlib takes a second to import.
    from runner.report import style
    from runner.report.figures import Figures

    images, figures = {}, Figures(comparison)
    with style.drawing(), aside(lambda: style.for_a_paper(figures.paper())) as for_a_paper:
        for index, ranking in enumerate(comparison.rankings[:_RANKINGS_WITH_FIGURES]):
            images[f"results/{index}"] = style.png(figures.results(ranking), small=True)
            if histories := figures.histories(ranking):
                images[f"histories/{index}"] = style.png(histories, small=True)
        if budgets := figures.budgets():
            images["budgets"] = style.png(budgets, small=True)
        files = for_a_paper()
    commands = [command(made) for made in [*found.commands, words] if made]
    values = {"comparison": comparison, "advice": advice, "commands": commands, "subject": subject}
    html = page.render("report.html.jinja", images, looks=figures.looks, **values)
    write_report(out, html, files)
    return comparison, {"comparison": files["png"], **images}


def write_comparison(
    out: Path,
    record: dict[str, Any],
    flat: tables.Flat,
    listed: Sequence[paper.Table],
    methods: str,
) -> None:
    write_json(out / "comparison.json", record)
    write_text(out / "comparison.csv", tables.as_csv(flat))
    write_text(out / "comparison.tex", paper.latex(listed))
    write_text(out / "methods.md", methods)


def write_report(out: Path, html: str, figure: Mapping[str, bytes]) -> None:
    """`figure` is by suffix."""
    write_text(out / "report.html", html)
    for suffix, content in figure.items():
        write_bytes(out / f"comparison.{suffix}", content)
    console.say(f"\nReport: {display_path(out / 'report.html')}")


def mirror_comparison(
    comparison: Comparison, images: dict[str, bytes], folder: Path, group: str
) -> dict[str, object] | None:
    runs = ours(comparison.found.runs)
    if not comparison.rankings:
        return None
    verdict = " ".join(map(wording.sentence, comparison.rankings))
    media = tables.flat(comparison), images, len(runs)
    return mirror(runs[0].job.logger, group, folder, vars(comparison.keys), verdict, *media)


def mirror(
    logger: LoggerKeys,
    group: str,
    folder: Path,
    keys: dict[str, Any],
    verdict: str,
    table: tables.Flat,
    images: Mapping[str, bytes],
    runs: int,
) -> dict[str, object] | None:
    """One more wandb run in the group, with the table and the figures."""
    run = connection().open(
        replace(logger, name="comparison"),
        folder,
        name="comparison",
        group=group,
        config={"compare": keys},
        # A resumed sweep updates this run, at a later step, rather than adding another.
        earlier={"id": hashlib.sha256(group.encode()).hexdigest()[:8]},
        job_type="comparison",
    )
    run.log_media({"table": table}, images, step=runs)
    run.close({"verdict": verdict}, exit_code=0)
    run.settle()
    return run.record


def _print(comparison: Comparison, advice: Advice | None) -> None:
    excluded = wording.excluded(comparison)
    if excluded:
        console.say(f"\nExcluded ({len(excluded):,}):")
    # Every folder that is not a run is named; hundreds of runs that never started need not be.
    listed = [
        r
        for i, r in enumerate(excluded)
        if i < _EXCLUDED_SHOWN or (r.status == "skipped" and i < 20 * _EXCLUDED_SHOWN)
    ]
    for run in listed:
        name = f" ({run.name})" if run.name else ""
        reason = run.status if run.status == "not started" else f"{run.status}: {run.reason}"
        console.say(f"  {display_path(run.folder)}{name} {reason}")
    if len(excluded) > len(listed):
        console.say(f"  and {len(excluded) - len(listed):,} more, which the report lists")
    for ranking in comparison.rankings:
        console.say(f"\n{wording.title(ranking)}\n{wording.aligned(*wording.table(ranking))}")
        console.say(f"\n{wording.sentence(ranking)}")
        for note in wording.notes(ranking, comparison.keys):
            console.say(f"Note: {note}")
    if advice:
        console.say("\n  ".join(filter(None, [f"\nNext: {advice.text}", advice.command])))

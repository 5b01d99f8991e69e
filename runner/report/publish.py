"""Making a comparison, and putting it in the terminal, in files and in wandb."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from runner.analysis.ranking import Comparison, compare
from runner.base import console
from runner.base.files import shown, write_bytes, write_json, write_text
from runner.config.overrides import command
from runner.config.sections import CompareKeys
from runner.records.mirror import Wandb
from runner.records.results import Found
from runner.report import page, style, tables, wording
from runner.report.advice import Advice, Adviser
from runner.report.figures import Figures

# Each takes about a second and 150 KB.
_RANKINGS_WITH_FIGURES = 8
_EXCLUDED_SHOWN = 12


def publish(
    found: Found, keys: CompareKeys, out: Path, words: Sequence[str] = ()
) -> tuple[Comparison, dict[str, bytes]]:
    """`words` are the `compare` command's, if that is what asked. Returns the figures too."""
    comparison = compare(found, keys)
    adviser = Adviser(comparison, out)
    advice = [adviser.about(ranking) for ranking in comparison.rankings]
    then = adviser.then()
    _print(comparison, advice, then)

    images = {}
    with style.drawing():
        figures = Figures(comparison)
        for index, ranking in enumerate(comparison.rankings[:_RANKINGS_WITH_FIGURES]):
            images[f"results/{index}"] = style.png(figures.results(ranking), small=True)
            if histories := figures.histories(ranking):
                images[f"histories/{index}"] = style.png(histories, small=True)
        if budgets := figures.budgets():
            images["budgets"] = style.png(budgets, small=True)
        paper = style.png(figures.paper(), dpi=200)
    commands = [command(made) for made in [*found.commands, words] if made]
    values = {"comparison": comparison, "advice": advice, "then": then, "commands": commands}
    html = page.render("report.html.jinja", images, looks=figures.looks, **values)
    write_json(out / "comparison.json", tables.as_json(comparison))
    write_text(out / "comparison.csv", tables.as_csv(comparison))
    write_text(out / "report.html", html)
    write_bytes(out / "comparison.png", paper)
    console.say(f"\nReport: {shown(out / 'report.html')}")
    return comparison, {"comparison": paper, **images}


def mirror(
    comparison: Comparison, images: dict[str, bytes], folder: Path, group: str, wandb: Wandb
) -> dict[str, object] | None:
    """One more run in the sweep's group, with the table and the figures."""
    runs = comparison.found.runs
    if not comparison.rankings:
        return None
    run = wandb.open(
        replace(runs[0].job.logger, name=None),
        folder,
        name="comparison",
        group=group,
        config={"compare": vars(comparison.keys)},
        # A resumed sweep updates this run, at a later step, rather than adding another.
        earlier={"id": hashlib.sha256(group.encode()).hexdigest()[:8]},
        job_type="comparison",
    )
    run.log_media({"table": tables.flat(comparison)}, images, step=len(runs))
    run.close({"verdict": " ".join(map(wording.sentence, comparison.rankings))}, exit_code=0)
    return run.record


def _print(comparison: Comparison, advice: Sequence[Sequence[Advice]], then: Advice | None) -> None:
    excluded = wording.excluded(comparison)
    if excluded:
        console.say(f"\nExcluded ({len(excluded):,}):")
    # Every folder that is not a run is named; hundreds of runs that never started need not be.
    listed = [r for i, r in enumerate(excluded) if i < _EXCLUDED_SHOWN or r.status == "skipped"]
    for run in listed:
        name = f" ({run.name})" if run.name else ""
        reason = run.status if run.status == "not started" else f"{run.status}: {run.reason}"
        console.say(f"  {shown(run.folder)}{name} {reason}")
    if len(excluded) > len(listed):
        console.say(f"  and {len(excluded) - len(listed):,} more, which the report lists")
    for ranking, steps in zip(comparison.rankings, advice, strict=True):
        console.say(f"\n{wording.title(ranking)}\n{wording.aligned(*wording.table(ranking))}")
        console.say(f"\n{wording.sentence(ranking)}")
        for note in wording.notes(ranking, comparison.keys):
            console.say(f"Note: {note}")
        for step in steps:
            console.say("\n  ".join([f"Next: {step.text}", *step.commands]))
    if then:
        console.say("\n  ".join([then.text, *then.commands]))

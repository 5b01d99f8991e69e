"""report.html: one page that opens offline. Whatever its template prints is escaped."""

import base64
from functools import cache
from pathlib import Path

import jinja2

from runner.analysis.verdict import Verdict
from runner.base.files import display_path
from runner.config.overrides import command
from runner.report import sentences, style, task_summary
from runner.report.background_plot import in_background
from runner.report.figures import MOST_ENTRIES, Figures
from runner.report.formatting import title
from runner.report.table import table

# Each takes about a second and 150 KB.
_RANKINGS_WITH_FIGURES = 8


def render(verdict: Verdict) -> tuple[dict[str, bytes], dict[str, bytes], str]:
    """The page's figures by name, the figure for a paper by suffix, and the page."""
    figures = Figures(verdict)
    with style.drawing(), in_background(lambda: style.for_a_paper(figures.paper())) as paper:
        images = _images(verdict, figures)
        for_a_paper = paper()
    return images, for_a_paper, _html(verdict, figures, images)


def render_page_only(verdict: Verdict) -> str:
    figures = Figures(verdict)
    with style.drawing():
        return _html(verdict, figures, _images(verdict, figures))


def _images(verdict: Verdict, figures: Figures) -> dict[str, bytes]:
    images = {}
    for index, ranking in enumerate(verdict.rankings[:_RANKINGS_WITH_FIGURES]):
        for name, figure in figures.of_ranking(ranking):
            images[f"{name}/{index}"] = style.png(figure, small=True)
    if budgets := figures.budgets():
        images["budgets"] = style.png(budgets, small=True)
    return images


def _html(verdict: Verdict, figures: Figures, images: dict[str, bytes]) -> str:
    return _template().render(
        verdict=verdict,
        images={name: base64.b64encode(image).decode() for name, image in images.items()},
        looks=figures.looks,
        most_entries=MOST_ENTRIES,
        commands=[command(words) for words in verdict.commands],
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    functions = {"say": sentences, "title": title, "table": table, "display_path": display_path}
    functions["task_summary"] = task_summary
    return environment.get_template("report.html.jinja", globals=functions)

"""report.html: one page that opens offline. Whatever its template prints is escaped."""

import base64
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import jinja2

from runner.analysis.verdict import Verdict
from runner.base.files import display_path
from runner.config.overrides import command
from runner.report import sentences, style, task_summary
from runner.report.figures import MOST_ENTRIES, Draw, Figures
from runner.report.formatting import title
from runner.report.parallel_plots import in_parallel
from runner.report.table import table

# Each takes about a second and 150 KB.
_RANKINGS_WITH_FIGURES = 8


def render(verdict: Verdict) -> tuple[dict[str, bytes], dict[str, bytes], str]:
    """The page's figures by name, the figure for a paper by suffix, and the page."""
    figures = Figures(verdict)
    # The slowest first.
    drawings = [lambda: style.for_a_paper(figures.paper()), *_drawings(verdict, figures)[::-1]]
    with style.drawing():
        for_a_paper, *drawn = in_parallel(drawings)
    images = {name: image for each in drawn[::-1] for name, image in each.items()}
    return images, for_a_paper, _html(verdict, figures, images)


def render_page_only(verdict: Verdict) -> str:
    figures, images = Figures(verdict), dict[str, bytes]()
    with style.drawing():
        for drawing in _drawings(verdict, figures):
            images |= drawing()
    return _html(verdict, figures, images)


def _drawings(verdict: Verdict, figures: Figures) -> list[Callable[[], dict[str, bytes]]]:
    named = {
        f"{name}/{index}": draw
        for index, ranking in enumerate(verdict.rankings[:_RANKINGS_WITH_FIGURES])
        for name, draw in figures.of_ranking(ranking).items()
    }
    return [partial(_image, *each) for each in (named | {"budgets": figures.budgets}).items()]


def _image(name: str, draw: Draw) -> dict[str, bytes]:
    return {name: style.png(figure, small=True)} if (figure := draw()) else {}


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

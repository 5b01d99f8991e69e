"""report.html."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from runner.analysis.ranking import Comparison
from runner.base.files import shown
from runner.report import wording
from runner.report.advice import Advice
from runner.report.figures import MOST_ENTRIES
from runner.report.style import Look


def render(
    comparison: Comparison,
    advice: Sequence[Sequence[Advice]],
    then: Advice | None,
    images: Mapping[str, bytes],
    looks: Mapping[str, Look],
    commands: Sequence[str],
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html.jinja").render(
        comparison=comparison,
        advice=advice,
        then=then,
        images={name: base64.b64encode(image).decode() for name, image in images.items()},
        looks=looks,
        commands=commands,
        most_entries=MOST_ENTRIES,
        wording=wording,
        shown=shown,
    )

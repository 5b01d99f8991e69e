"""The HTML pages. Whatever a template prints is escaped."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from runner.base.files import display_path
from runner.report import wording


def render(template: str, images: Mapping[str, bytes], **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    encoded = {name: base64.b64encode(image).decode() for name, image in images.items()}
    page = environment.get_template(template)
    return page.render(images=encoded, wording=wording, display_path=display_path, **values)

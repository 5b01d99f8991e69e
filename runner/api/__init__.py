"""What the commands do. These are the library's functions, which import nothing until called."""

from dataclasses import asdict
from pathlib import Path
from typing import Any


def run(*overrides: str) -> dict[str, Any]:
    """Train as `python -m runner *overrides` does.

    Returns what summary.json holds, and the run's `folder`. Bad config raises a ValueError.
    """
    from runner.api.launch import launch_run
    from runner.base.errors import ConfigError
    from runner.base.files import strict
    from runner.hydra_app.request import Request
    from runner.records.summary import read_summary

    request = Request(list(overrides))
    if request.sweeps:
        raise ConfigError("runner.run trains one run.", "Sweep with python -m runner -m.")
    launch_run(request)
    folder = Path(request.config.hydra.runtime.output_dir)
    return {**strict(asdict(read_summary(folder))), "folder": str(folder)}

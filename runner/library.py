"""A whole run as one call, for notebooks."""

from dataclasses import asdict
from typing import Any


def run(*overrides: str) -> dict[str, Any]:
    """Train as `python -m runner *overrides` does.

    Returns what summary.json holds, and the run's `folder`. Bad config raises a ValueError.
    """
    from runner.cli.launch import run_once
    from runner.files import strict
    from runner.records.summary import read_summary

    folder = run_once(list(overrides))
    return {**strict(asdict(read_summary(folder))), "folder": str(folder)}

"""Earlier formats of summary.json and sweep.json."""

from pathlib import Path
from typing import Any


def summary_1_to_2(summary: dict[str, Any], folder: Path) -> None:
    summary.setdefault("origin", {})["config_format"] = 1


def manifest_1_to_2(manifest: dict[str, Any], folder: Path) -> None:
    manifest["in_process"] = manifest.pop("solitary", False)
    for unit in manifest["units"]:
        unit["fast_layers"] = unit.pop("relaid", False)
    for run in manifest["runs"]:
        run["origin"]["config_format"] = 1

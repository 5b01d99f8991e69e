"""Earlier formats of summary.json and sweep.json."""

from pathlib import Path
from typing import Any

from runner.base.secrets import hide


def summary_1_to_2(summary: dict[str, Any], folder: Path) -> None:
    summary["origin"] = _origin_1_to_2(summary.get("origin", {}))


def manifest_1_to_2(manifest: dict[str, Any], folder: Path) -> None:
    manifest["in_process"] = manifest.pop("solitary", False)
    for unit in manifest["units"]:
        unit["fast_layers"] = unit.pop("relaid", False)
    for run in manifest["runs"]:
        run["origin"], run["name"] = _origin_1_to_2(run["origin"]), hide(run["name"])
    manifest |= {key: hide(manifest[key]) for key in ("command", "slurm") if key in manifest}


def _origin_1_to_2(origin: dict[str, Any]) -> dict[str, Any]:
    return origin | {"config_format": 1, "overrides": hide(origin.get("overrides", []))}

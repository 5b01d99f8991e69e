"""A study's files of format 1, whose method went on by replaying itself and kept no full log."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

from runner.base.secrets import hide

Record = dict[str, Any]

# How a study of our trainer named each of its runs.
_RUN_NAME = re.compile(r"(?P<label>.*?)(?: optimizer\.lr=(?P<lr>\S+))? seed=(?P<seed>\d+)", re.S)
_METHOD = (
    "The tuned entries were then trained on fresh seeds, shared between them. We report the mean "
    "over those, with 95% Student-t intervals that are Bonferroni-corrected for the number of "
    "entries. Each entry was compared with the leader by a t interval paired by seed, at planned "
    "numbers of seeds, with a one-sided level of 5% split among all looks and rivals, and with an "
    "allowance for imperfect tuning."
)


def result_1_to_2(result: Record, folder: Path) -> None:
    result |= dict.fromkeys(("noise", "collapses", "cost_to_decide", "cost_to_narrow"))
    result |= {"cost": result["runs"], "seeded": True, "short_runs_misled": False}
    result |= {"warnings": [], "curves": [], "earlier_method": _METHOD}
    result |= {"tuned_keys": [], "key_curves": [], "task": {}, "tasks": []}
    result |= {"forecast": False, "declined": None, "targets": [], "trends": [], "checks": []}
    for point in result["points"]:
        point |= {"length": 1, "size": None, "tuned": {}}
    for entry in result["entries"]:
        own = [point for point in result["points"] if point["label"] == entry["label"]]
        entry["full_runs"] = sum(point["status"] in ("completed", "diverged") for point in own)
        entry |= {"tuned": {}, "tuned_at_edge": [], "sensitivity": {}}
        entry |= dict.fromkeys(("bound", "lr_ci95", "left_out"))
        entry["cost"] = sum(point["stage"] != "reused" for point in own)


def plan_1_to_2(plan: Record, folder: Path) -> None:
    question = plan["question"]
    del question["their settings, as a digest"]
    question["their settings"] = plan["fixed"] = hide(plan["fixed"])
    if plan.get("command"):
        plan["command"] = hide(plan["command"])
        question["command"] = shlex.join(plan["command"])
    plan["budget"], plan["margin"] = plan["budgets"][-1], question.pop("study.margin")
    plan["reused"] = [
        {
            "entry": entry,
            "params": {"lr": rate, "seed": seed},
            "stage": "reused",
            "status": "diverged" if score is None else "completed",
            "metrics": {question["compare.metric"]: score},
        }
        for entry, rate, seed, score in plan["reused"]
    ]


def upgrade_log(lines: list[Record], folder: Path) -> list[Record]:
    """The lines of runs.jsonl, as today's. A study of our trainer had no such file."""
    if any("entry" in line for line in lines) or not (result := _result_of_format_1(folder)):
        return lines
    labels = _read(folder / "study_plan.json")["question"]["entries"]
    params = {entry["label"]: entry["params"] for entry in result["entries"]}
    points = {point["folder"]: point for point in result["points"]}
    runs = {}
    for line in lines or _lines_of_sweep(folder, params):
        label = next(name for name, own in params.items() if own.items() <= line["params"].items())
        # study.json has no point for a run of the round that was interrupted.
        point = points.get(line["folder"], {})
        if "status" not in line and point:
            scores = {result["metric"]: point["score"]}
            scores[f"test/{result['metric'].rpartition('/')[2]}"] = point["test"]
            line |= {"status": point["status"], "metrics": scores}
        pending = line.get("status", "running") == "running"
        runs[line["folder"]] = line | {
            "entry": labels.index(line.get("label", label)),
            "params": hide(line["params"]),
            "round": 0 if point else 1,
            "stage": point.get("stage", "earlier"),
            "status": "pending" if pending else line["status"],
            "cost": 0 if pending else 1,
        }
    return [run | {"number": number} for number, run in enumerate(runs.values())]


def _lines_of_sweep(folder: Path, params: dict[str, Record]) -> list[Record]:
    lines = []
    for run in _read(folder / "sweep.json").get("runs", ()):
        if name := _RUN_NAME.fullmatch(run["name"]):
            chosen = {"lr": name["lr"] and float(name["lr"]), "seed": int(name["seed"])}
            own = params[name["label"]] | chosen
            lines.append({"folder": run["folder"], "label": name["label"], "params": own})
    return lines


def _result_of_format_1(folder: Path) -> Record | None:
    result = _read(folder / "study.json")
    return result if result.get("format") == 1 else None


def _read(path: Path) -> Record:
    record: Record = json.loads(path.read_bytes()) if path.is_file() else {}
    return record

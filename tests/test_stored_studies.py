"""Studies that a released version wrote open and go on. Never regenerate those in stored/."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
from pytest import approx

import runner

from support import TESTS, at

STORED = TESTS / "stored/72a2167"
KINDS = ["study", "function_study", "command_study"]


@pytest.fixture(autouse=True)
def project(monkeypatch):
    shutil.copytree(STORED, "project")
    monkeypatch.chdir("project")


def record(folder):
    return json.loads(Path(folder, "study.json").read_text())


def finished_runs(folder):
    """The score of each run that has ended, by its folder, and its files that show training."""
    if (log := Path(folder, "runs.jsonl")).exists():
        lines = [json.loads(line) for line in log.read_text().splitlines()]
        scores = {x["folder"]: x["metrics"]["val/loss"] for x in lines if x["metrics"]}
    else:
        summaries = {run.folder.name: run.summary for run in at(folder).runs}
        done = {name: s for name, s in summaries.items() if s["status"] == "completed"}
        scores = {name: summary["metrics"]["val/loss"] for name, summary in done.items()}
    files = [path for name in scores for path in Path(folder, name).glob("[om][ue]t*")]
    return scores, {path: path.stat().st_mtime_ns for path in files}


def go_on(cli, folder):
    """Returns the folders that a function was given."""
    if "function" not in folder:
        result = cli("resume", folder)
        assert result.status == 0, result.err
        return []
    stored, calls = runpy.run_path("train.py")["train"], []

    def train(params):
        calls.append(Path(params["dir"]).name)
        return stored(params)

    words = ("scheduler=good,bad", "study.margin=0.1", "study.report=false")
    runner.run_study(*words, f"hydra.sweep.dir={folder}", train=train)
    return calls


def assert_same_verdict(ours, theirs):
    for key in ("status", "decided", "recommended", "margin", "bound"):
        assert ours[key] == approx(theirs[key])
    for entry, stored in zip(ours["entries"], theirs["entries"], strict=True):
        for key in ("label", "lr", "n", "mean", "ci95", "diff", "verdict"):
            assert entry[key] == approx(stored[key])


@pytest.mark.parametrize("kind", KINDS)
def test_a_finished_study_keeps_its_verdict_and_trains_nothing(cli, kind):
    folder, stored = f"finished_{kind}", record(STORED / f"finished_{kind}")
    compared = runner.compare(folder)
    assert_same_verdict(compared | compared["rankings"][0], stored)
    _, files = finished_runs(folder)
    assert go_on(cli, folder) == []
    assert_same_verdict(record(folder), stored)
    assert record(folder)["runs"] == stored["runs"]
    assert {path: path.stat().st_mtime_ns for path in files} == files


@pytest.mark.parametrize("kind", KINDS)
def test_a_stopped_study_goes_on_and_trains_no_finished_run_again(cli, kind):
    folder = f"stopped_{kind}"
    assert runner.compare(folder)["status"] == "interrupted"
    scores, files = finished_runs(folder)
    assert len(scores) >= 7
    assert not set(go_on(cli, folder)) & scores.keys()
    assert {path: path.stat().st_mtime_ns for path in files} == files
    ours = record(folder)
    assert {p["folder"]: p["score"] for p in ours["points"]}.items() >= scores.items()
    assert ours["status"] == "completed"
    assert ours["cost"] <= record(STORED / folder)["max_runs"] == ours["max_runs"]
    assert ours["bound"] is not None
    if kind != "study":
        # train.py's best is `good` at 0.01.
        assert (ours["decided"], ours["recommended"]) == (True, "good")
        assert 0.003 < ours["entries"][0]["lr"] < 0.03


def test_a_finished_study_goes_on_to_a_smaller_margin(cli):
    scores, files = finished_runs("finished_command_study")
    assert cli("resume", "finished_command_study", "study.margin=0.05").status == 0
    ours = record("finished_command_study")
    assert (ours["decided"], ours["margin"], ours["recommended"]) == (True, 0.05, "good")
    assert {p["folder"]: p["score"] for p in ours["points"]}.items() >= scores.items()
    assert {path: path.stat().st_mtime_ns for path in files} == files

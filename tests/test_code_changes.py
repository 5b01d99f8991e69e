"""The user's code is edited between a stop and a resume."""

import shutil
import sys
from pathlib import Path

import pytest

from support import at

MODEL = "model._target_=edited_model.build"
SOURCE = """\
import torch

from edited_sizes import HIDDEN


def build(input_shape, num_classes):
    layers = torch.nn.Linear(*input_shape, HIDDEN), torch.nn.Linear(HIDDEN, num_classes)
    return torch.nn.Sequential(*layers)
"""
ALLOW = "trainer.allow_code_change=true"
TRIP = ("callbacks.trip._target_=parts.Trip", "callbacks.trip.seed=${seed}")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    Path("edited_model.py").write_text(SOURCE)
    Path("edited_sizes.py").write_text("HIDDEN = 4\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("edited_model", "edited_sizes"):
        sys.modules.pop(name, None)


def edit(name="edited_model.py", line="HIDDEN += 0\n"):
    Path(name).write_text(Path(name).read_text() + line)


def code_changes(run):
    changes = [change for change in run.summary["changes"] if change["key"] == "code"]
    return [(change["after_step"], change["file"]) for change in changes]


@pytest.mark.parametrize("name", ["edited_model.py", "edited_sizes.py"])
def test_a_run_goes_on_with_other_code_only_if_told_and_records_it(train, cli, interrupt, name):
    interrupt(2)
    run = train(MODEL, folder="run", status=130)
    edit(name)
    for refused in (cli("resume", "run"), train(MODEL, folder="run", status=2)):
        assert refused.status == 2
        assert name in refused.err
        assert ALLOW in refused.err
    assert (run.summary["status"], run.summary["steps"]) == ("interrupted", 2)
    assert name in cli("resume", "run", ALLOW).err
    assert (run.summary["status"], code_changes(run)) == ("completed", [(2, name)])


def test_comments_and_a_moved_file_are_no_change(train, cli, interrupt, monkeypatch):
    interrupt(2)
    run = train(MODEL, status=130)
    edit(line="\n# To do: try GELU.\n")
    Path("source").mkdir()
    shutil.move("edited_sizes.py", "source")
    monkeypatch.syspath_prepend("source")
    result = cli("resume", run.folder)
    assert (result.status, result.err, code_changes(run)) == (0, "", [])


def test_a_finished_run_is_not_passed_off_as_that_of_the_new_code(train):
    train(MODEL, folder="run")
    edit()
    assert "edited_model.py" in train(MODEL, folder="run", status=2).err


def test_a_crash_can_be_mended(train, cli, monkeypatch):
    monkeypatch.setenv("TRIP", "raise@4")
    run = train(MODEL, *TRIP, "trainer.checkpoint_every=3", status=1)
    monkeypatch.delenv("TRIP")
    edit()
    assert cli("resume", run.folder).status == 0
    assert code_changes(run) == [(3, "edited_model.py")]


def test_a_sweep_does_not_mix_runs_of_old_and_new_code_unless_told(sweep, cli, monkeypatch):
    monkeypatch.setenv("TRIP", "SIGINT@6@0")
    words = (MODEL, *TRIP, "seed=0,1")
    assert len(sweep(*words, folder="sweep", status=130).runs) == 1
    monkeypatch.delenv("TRIP")
    edit()
    for refused in (cli("resume", "sweep"), sweep(*words, folder="sweep", status=2)):
        assert (refused.status, "edited_model.py" in refused.err) == (2, True)
    assert len(at("sweep").runs) == 1
    assert cli("resume", "sweep", ALLOW).status == 0
    assert "edited_model.py" in Path("sweep/report.html").read_text()
    assert cli("resume", "sweep").status == 0


def test_a_sweep_with_a_crash_can_be_mended_and_its_report_says_so(sweep, cli, monkeypatch):
    monkeypatch.setenv("TRIP", "raise@1@1")
    sweep(MODEL, *TRIP, "seed=0,1", folder="sweep", status=1)
    assert "edited_model.py" not in Path("sweep/report.html").read_text()
    monkeypatch.delenv("TRIP")
    edit()
    assert cli("resume", "sweep").status == 0
    assert "edited_model.py" in Path("sweep/report.html").read_text()

"""Folders that a released version wrote keep opening. Never regenerate those in stored/."""

import shutil
from importlib import import_module
from pathlib import Path

import pytest
from pytest import approx

from support import TESTS, at, largest_gap, torchrun


@pytest.fixture(params=sorted((TESTS / "stored").glob("format_1*")), ids=lambda p: p.name)
def project(request):
    shutil.copytree(request.param, "project")


def assert_same(ours, theirs):
    assert ours.summary["status"] == "completed"
    assert ours.rows == [approx(row, abs=1e-9) for row in theirs.rows]
    assert largest_gap(ours.weights, theirs.weights) < 1e-9


def assert_same_verdicts(ours, theirs):
    assert list(ours.entries) == list(theirs.entries)
    for label, entry in theirs.entries.items():
        for key in ("n", "mean", "ci95", "p_value", "verdict"):
            assert ours.entries[label][key] == approx(entry[key], abs=1e-7)


def test_a_stored_run_resumes(cli, project):
    result = cli("resume", "project/stopped_run")
    assert "after step 5" in result.out
    assert_same(at("project/stopped_run"), at("project/finished_run"))


def test_a_stored_sweep_resumes(cli, project):
    resumed, whole = at("project/stopped_sweep"), at("project/finished_sweep")
    assert cli("resume", resumed.folder).out.count("after step 4") == 2
    for ours, theirs in zip(resumed.runs, whole.runs, strict=True):
        assert_same(ours, theirs)
    assert_same_verdicts(resumed, whole)


def test_stored_folders_are_compared(cli, project):
    result = cli("compare", "project/finished_sweep", "--out", "a", folder=Path("a"))
    assert_same_verdicts(result, at("project/finished_sweep"))
    (entry,) = cli(
        "compare", "project/finished_run", "--out", "b", folder=Path("b")
    ).entries.values()
    assert entry["mean"] == at("project/finished_run").summary["metrics"]["test/loss"]


def test_a_stored_command_still_describes_its_folder(cli, project, monkeypatch):
    monkeypatch.chdir("project")
    words = at("finished_run").summary["origin"]["overrides"]
    assert "holds this run already" in cli(*words, "hydra.run.dir=finished_run").out


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_stored_sharded_checkpoint_resumes(cli, processes):
    shutil.copytree(TESTS / "stored/72a2167", "project")
    words = ("resume", "project/stopped_sharded")
    result = torchrun(*words) if processes == 2 else cli(*words, "trainer.batch_size=8")
    assert "after step 7" in result.out, result.err
    assert_same(at("project/stopped_sharded"), at("project/finished_sharded"))


# What the configs of format 1 could store as a `_target_`, and the library that came with it.
RELEASED = {
    "runner": "BatchResult run",
    "runner.data": "arrays fashion_mnist image_folder mnist mnist1d text",
    "runner.models": "cnn gpt gru linear mlp resnet",
    "runner.tasks": "BatchResult classification regression",
    "runner.optim": "ReferenceAdamW Scheduler SchedulerGroup adafactor dadapt_adam muon prodigy "
    "reference_adamw schedule_free sgd torch_adamw",
    "runner.schedules": "adafactor build constant cosine cosine_with_restarts exponential "
    "inverse_sqrt linear multistep one_cycle piecewise plateau polynomial sequence torch wsd",
}


@pytest.mark.parametrize("package", RELEASED)
def test_every_released_name_is_still_offered(package):
    module = import_module(package)
    for name in RELEASED[package].split():
        assert name in module.__all__
        assert callable(getattr(module, name))

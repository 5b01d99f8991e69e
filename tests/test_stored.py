"""Folders that a released version wrote keep opening. Never regenerate those in stored/."""

import json
import re
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import yaml
from pydantic import TypeAdapter
from pytest import approx

import runner
from runner.base.errors import ConfigError
from runner.schedules.config import read_scheduler
from runner.store.migrate import configs
from runner.store.migrate.configs import Change
from runner.store.summary import RunResult, read_summary
from runner.store.sweep_manifest import read_manifest

from support import TESTS, at, largest_gap, torchrun, toy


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


@pytest.fixture
def first_release(monkeypatch):
    shutil.copytree(TESTS / "stored/format_1", "project")
    monkeypatch.chdir("project")


def test_a_new_branch_has_the_lineage_that_the_last_release_gave(cli, first_release):
    words = at("finished_run").summary["origin"]["overrides"]
    words = [word.replace("max_steps=9", "max_steps=12") for word in words]
    cli(*words, "branch_from=finished_run", "hydra.run.dir=branch")
    assert at("branch").summary["parent"]["lineage"] == "69819e2105b3"


@pytest.mark.parametrize(
    ("stored", "format", "expected"),
    [
        ({}, 1, "off"),
        ({"added": "x"}, 1, "x"),
        ({}, 2, None),
        ({"_target_": "mine.table"}, 1, None),
    ],
)
def test_an_old_config_gets_its_old_values(monkeypatch, stored, format, expected):
    change = Change("data.added", old="off", new="on", target="runner.data.table")
    monkeypatch.setattr(configs, "CHANGES", (change,))
    data = configs.upgrade_config({"data": {"_target_": "runner.data.table", **stored}}, format)
    assert data["data"].get("added") == expected


def test_an_old_schedule_keeps_the_warmup_and_the_mode_that_were_assumed():
    def rates(**keys):
        config = configs.upgrade_config({"scheduler": keys}, format=1)
        schedule = read_scheduler("scheduler", config["scheduler"]).bind(1, 80, 80)
        for step in range(1, 4):
            schedule.observe(step, {"val/score": step})
        return [schedule(t) for t in range(39, 43)]

    phases = [{"name": "constant", "length": 40}, {"name": "linear"}]
    assert rates(_target_="runner.schedules.sequence", phases=phases) == [1, 0, 0.5, 1]
    keys = {"name": "ReduceLROnPlateau", "monitor": "val/score", "args": {"patience": 1}}
    assert rates(_target_="runner.schedules.torch", **keys) == [0.1] * 4


@pytest.fixture
def changed_default(first_release, monkeypatch):
    """As if the first release had smoothed labels, and had had no key for that."""
    change = Change("task.label_smoothing", old=0.25, new=0)
    monkeypatch.setattr(configs, "CHANGES", (change,))

    def smoothing(folder):
        config = yaml.safe_load(Path(folder, "config.yaml").read_text())
        return config["task"].get("label_smoothing", 0)

    return smoothing


def test_an_old_command_keeps_its_defaults_only_in_its_old_folder(cli, changed_default):
    words = at("stopped_run").summary["origin"]["overrides"]
    assert cli(*words, "task.label_smoothing=0", "hydra.run.dir=stopped_run").status == 2
    assert "after step 5" in cli(*words, "hydra.run.dir=stopped_run").out
    # Its files have been rewritten in today's format by now.
    assert "holds this run already" in cli(*words, "hydra.run.dir=stopped_run").out
    cli(*words, "hydra.run.dir=new")
    cli(*words, "branch_from=stopped_run", "trainer.max_steps=12", "hydra.run.dir=branch")
    assert list(map(changed_default, ["stopped_run", "new", "branch"])) == [0.25, 0, 0.25]


def test_an_old_sweep_grows_with_its_old_defaults(cli, changed_default):
    before = len(at("finished_sweep").runs)
    words = [w for w in read_manifest(Path("finished_sweep")).command if not w.startswith("hydra.")]
    words = [word + ",7" if word.startswith("seed=") else word for word in words]
    assert cli(*words, "hydra.sweep.dir=finished_sweep").status == 0
    added = at("finished_sweep").runs[before:]
    assert {changed_default(run.folder) for run in added} == {0.25}


def test_an_old_study_goes_on_with_its_old_defaults(cli, changed_default):
    shutil.copytree(TESTS / "stored/72a2167/stopped_study", "study")
    shutil.copy(TESTS / "stored/72a2167/data.npz", ".")
    for path in [Path("study/sweep.json"), *Path("study").glob("*/config.yaml")]:
        path.write_text(re.sub(r"  label_smoothing: [\d.]+(\\n|\n)", "", path.read_text()))
    before = len(at("study").runs)
    result = cli("resume", "study")
    assert result.status == 0, result.err
    assert {changed_default(run.folder) for run in at("study").runs[before:]} == {0.25}


def test_renamed_fields_of_an_old_sweep_keep_their_values(first_release):
    record = json.loads((path := Path("finished_sweep/sweep.json")).read_text())
    units = [{"runs": [0], "relaid": True}]
    path.write_text(json.dumps(record | {"solitary": True, "units": units}))
    manifest = read_manifest(path.parent)
    assert (manifest.in_process, manifest.units[0].fast_layers) == (True, True)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        ({"steps": "many"}, "steps"),
        ({"status": "done"}, "status"),
        ({"processes": 0}, "processes"),
        ({"metrics": {"val/loss": []}}, "val/loss"),
        ({"origin": 3}, "damaged"),
        ({"format": 99}, "format 99"),
    ],
)
def test_a_damaged_or_later_summary_is_refused_with_the_cause(first_release, damage, named):
    Path("finished_run/summary.json").write_text(json.dumps(at("finished_run").summary | damage))
    with pytest.raises(ConfigError, match=named):
        read_summary(Path("finished_run"))


def test_a_later_config_is_refused(train, cli):
    path = train(folder="run").folder / "config.yaml"
    path.write_text(path.read_text().replace("# format: 2", "# format: 99"))
    assert "format 99" in cli("resume", "run").err


def test_the_type_of_a_runs_result_describes_it():
    result = runner.run(*toy("data.val=3"), "hydra.run.dir=run")
    assert result == at("run").summary | {"folder": str(Path("run").absolute())}
    assert result.keys() == RunResult.__annotations__.keys()
    for name, kind in RunResult.__annotations__.items():
        TypeAdapter(kind).validate_python(result[name], strict=True)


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

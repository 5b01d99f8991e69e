"""`python -m runner study`, on our own loop."""

import json
import shlex
import signal
import time
from pathlib import Path

import pytest

import runner

from support import at, finish, launch, start, toy
from wandb_file import read_runs

SMALL = ("data.val=12", "data.test=6", "scheduler=cosine,constant", "optimizer.lr=0.1")
SMALL += ("study.lr_range=[0.03,3]", "study.margin=0.3", "study.max_runs=40")


def record(folder):
    return json.loads(Path(folder, "study.json").read_text())


def finished(folder):
    """When each finished run's history was last written."""
    runs = [path.parent for path in Path(folder).glob("*/summary.json")]
    done = [run for run in runs if at(run).summary["status"] in ("completed", "diverged")]
    return {run: (run / "metrics.jsonl").stat().st_mtime_ns for run in done}


@pytest.fixture
def study(cli):
    def call(*words, folder="study", status=0):
        result = cli("study", *toy(*words), f"hydra.sweep.dir={folder}", folder=Path(folder))
        assert result.status == status, result.err[-1500:]
        return result

    return call


def test_it_ends_in_an_answer_and_the_command_that_trains_it(study, cli):
    result, found = study(*SMALL, "sweep.stack=true"), record("study")
    best = found["entries"][0]
    assert (found["status"], found["decided"], found["margin"]) == ("completed", True, 0.3)
    assert found["runs"] == len(result.runs) <= 40
    assert best["params"] == {"scheduler": found["recommended"]}
    assert f"Use {best['label']} at a rate of {best['lr']:g}" in result.out
    assert any(run.summary["stack"] for run in result.runs)

    heats = [p for p in found["points"] if (p["stage"], p["label"]) == ("race", best["label"])]
    runs = [at(f"study/{point['folder']}").summary["metrics"] for point in heats]
    assert best["mean"] == pytest.approx(sum(run["val/loss"] for run in runs) / best["n"])
    assert best["test_mean"] == pytest.approx(sum(run["test/loss"] for run in runs) / best["n"])
    (line,) = (line for line in result.out.splitlines() if line.startswith("  python -m runner"))
    words = [*shlex.split(line)[3:], f"seed={heats[0]['seed']}", "hydra.run.dir=again"]
    assert cli(*words).status == 0
    assert at("again").summary["metrics"] == pytest.approx(runs[0], abs=1e-4)
    assert "holds a study" in cli("-m", *toy("seed=0,1"), "hydra.sweep.dir=study").err


def test_with_no_swept_key_the_entries_are_four_schedules():
    found = runner.run_study(*toy("data.val=6", "study.max_runs=4", "study.report=false"))
    assert {e["label"] for e in found["entries"]} == {"one_cycle", "cosine", "wsd", "constant"}
    assert (found["decided"], found["bound"], found["runs"]) == (False, None, 4)


@pytest.mark.slow
def test_an_entry_with_its_own_rates_is_raced_as_it_is(study):
    study(*SMALL, "scheduler=constant,piecewise", "scheduler.spec=0.001")
    entries = {entry["label"]: entry for entry in record("study")["entries"]}
    fixed = entries["piecewise"]
    assert (fixed["lr"], fixed["lr_range"], fixed["verdict"]) == (None, None, "worse")
    assert fixed["n"] >= 6


def test_a_rate_that_the_config_cannot_take_is_left_out(study):
    result = study(*SMALL, "scheduler=cosine", "scheduler.min_lr=0.05", "study.max_runs=14")
    assert result.err.count("Some rates are left out") == 1
    assert {p["lr"] for p in record("study")["points"] if p["status"] == "refused"} == {0.03}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("study.margin=-1", "study.margin=-1 is not a margin"),
        ("study.margin=0", "study.margin=0 is zero"),
        ("study.margin=wide", "1%"),
        ("study.margin=0.1,0.2", "one value"),
        ("study.max_runs=3", "each of 4 entries"),
        ("study.max_runs=2.5", "whole number"),
        ("study.lr_range=[1,0.1]", "does not rise"),
        ("study.lr_range=[0,1]", "not positive"),
        ("study.lr_range=0.1", "2 values"),
        ("study.reuse=[nowhere]", "nowhere"),
        ("study.margn=1", "study.margin?"),
        ("compare.metric=val/f1", "val/acc"),
        ("compare.metric=test/loss", "test split"),
        ("data.val=0", "no val split"),
        ("optimizer.lr=0.1,0.2", "optimizer.lr is swept"),
        ("optimizer.lr=0", "rate of 0"),
        ("seed=0,1", "seed is swept"),
        ("+experiment=schedules", "is swept"),
        ("model=linear,mlp", "compare.by=[]"),
        ("branch_from=somewhere", "one seed"),
    ],
)
def test_a_mistake_is_refused_before_any_training(study, words, cause):
    result = study("data.val=6", *words.split(), status=2)
    assert cause in result.err
    assert "Traceback" not in result.err
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_stopped_study_resumes_to_the_same_answer(study, cli, interrupt):
    study(*SMALL, "sweep.stack=true", folder="whole")
    interrupt(3)
    assert "python -m runner resume study" in study(*SMALL, "sweep.stack=true", status=130).out
    assert record("study")["status"] == "interrupted"
    assert cli("resume", "study").status == 0
    assert record("study") == record("whole")


@pytest.mark.slow
def test_resume_takes_a_larger_budget(study, cli):
    result = study(*SMALL, "study.max_runs=6")
    before = finished("study")
    (line,) = (line for line in result.out.splitlines() if "runner resume" in line)
    assert cli(*shlex.split(line)[3:]).status == 0
    assert record("study")["decided"]
    assert finished("study").items() > before.items()


def test_a_study_whose_runs_all_fail_stops_at_once(study):
    result = study(*SMALL, "model._target_=parts.net", "model.fail=true", status=1)
    assert "all failed: ZeroDivisionError" in result.err
    assert (record("study")["status"], len(result.runs)) == ("failed", 4)


def test_a_sweeps_advice_is_one_study_that_reuses_its_runs(sweep, cli):
    words = ("data.val=12", "scheduler=cosine,wsd", "scheduler.decay=1,2", "compare.metric=val/acc")
    first = sweep(*words, "lr_scale=100,300", "seed=0,1", 'logger.name="it\'s; $(touch x)"')
    assert "at these rates" in first.out
    (line,) = (line for line in first.out.splitlines() if line.startswith("  python -m runner"))
    result = cli(*shlex.split(line)[3:], "study.max_runs=3", "hydra.sweep.dir=study")
    assert "Reusing 12 earlier runs" in result.out
    found = record("study")
    assert found["metric"] == "val/acc"
    assert {entry["label"] for entry in found["entries"]} == first.entries.keys()
    assert {p["lr"] for p in found["points"] if p["stage"] == "reused"} == {0.1, 0.3}
    assert "it's; $(touch x)" in json.dumps(at("study/0").summary["origin"]["overrides"])


def test_runs_of_another_experiment_are_not_reused(sweep, study):
    first = sweep("data.val=12", "optimizer.lr=0.1,0.3", "optimizer.weight_decay=0.5")
    result = study("data.val=12", "study.max_runs=4", f"study.reuse=[{first.folder}]")
    assert "none is reused" in result.err


def test_the_verdict_goes_to_wandb(study):
    study(*SMALL, "study.max_runs=2", "logger=wandb")
    (ours,), (first,) = read_runs(Path("study")), read_runs(Path("study/0"))
    assert (ours.info.job_type, ours.info.run_group) == ("comparison", first.info.run_group)


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", ["hydra/launcher=basic", "hydra/launcher=joblib", "sweep.workers=2"]
)
def test_other_launchers_and_workers_give_the_same_study(study, how):
    study(*SMALL, "sweep.stack=false", folder="plain")
    jobs = ["hydra.launcher.n_jobs=2"] * ("joblib" in how)
    words = toy(*SMALL, "sweep.stack=false", "study.report=false")
    result = launch("study", *words, how, *jobs, "hydra.sweep.dir=study")
    assert result.status == 0, result.err
    assert record("study") == record("plain")


@pytest.mark.slow
def test_killed_at_any_stage_it_goes_on_to_the_same_answer():
    words = toy(*SMALL, "trainer.max_steps=150", "sweep.workers=2", "sweep.stack=true")
    words = ["study", *words, "study.report=false", "trainer.checkpoint_every=40"]
    assert launch(*words, "hydra.sweep.dir=whole").status == 0
    points, done = record("whole")["points"], {}
    stages = {point["stage"]: index for index, point in enumerate(points)}
    assert list(stages) == ["scan", "refine", "race"]
    for last in [1, *stages.values()]:
        process = start(*words, "hydra.sweep.dir=killed")
        while not Path(f"killed/{last - 1}/metrics.jsonl").exists():
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
        assert finish(process).status == -signal.SIGKILL
        assert finished("killed").items() >= done.items()
        done = finished("killed")
    assert launch(*words, "hydra.sweep.dir=killed").status == 0
    assert done
    assert finished("killed").items() >= done.items()
    assert record("killed") == record("whole")

"""`python -m runner study`, on our own loop."""

import json
import shlex
import signal
import time
from itertools import accumulate
from pathlib import Path

import pytest
from test_dead_run import CNN

import runner
from runner.store.history import History
from runner.study.backends.builtin import BuiltInBackend
from runner.tracking.recorder import Recorder

from forked_command import Forked, run_forked
from support import at, finish, launch, slow, toy, until
from wandb_file import read_runs

SMALL = ("data.val=12", "data.test=6", "scheduler=cosine,constant", "optimizer.lr=0.1")
SMALL += ("study.lr_range=[0.03,0.5]", "study.margin=0.5", "study.max_runs=8")
# Long enough for short runs, of 20 updates.
LONGER = (*SMALL, "trainer.max_steps=40", "scheduler.warmup=8", "sweep.stack=true")
DYING_CNN = tuple(word for word in CNN if "stop_if_dead" not in word)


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
    result, found = study(*LONGER), record("study")
    best, runs = (
        found["entries"][0],
        {p["folder"]: at(f"study/{p['folder']}") for p in found["points"]},
    )
    assert (found["status"], found["margin"], found["runs"]) == ("completed", 0.5, len(result.runs))
    assert found["decided"] == (found["bound"] <= 0.5)
    assert best["params"] == {"scheduler": found["recommended"]}
    assert any(run.summary["stack"] for run in result.runs)

    assert found["cost"] == sum(run.summary["steps"] for run in result.runs) / 40 <= 8
    assert {point["length"] for point in found["points"]} == {0.5, 1}
    for point in found["points"]:
        rates = runs[point["folder"]].column("lr")
        assert len(rates) == 40 * point["length"]
        assert rates.index(point["lr"]) == 8 * point["length"]
        assert point["score"] == runs[point["folder"]].summary["metrics"]["val/loss"]

    setting = (best["label"], best["lr"], 1)
    chosen = [p for p in found["points"] if (p["label"], p["lr"], p["length"]) == setting]
    tests = [runs[point["folder"]].summary["metrics"]["test/loss"] for point in chosen]
    assert best["test_mean"] == pytest.approx(sum(tests) / best["n"])
    line = next(line for line in result.out.splitlines() if line.startswith("  python -m runner"))
    assert (
        cli(*shlex.split(line)[3:], f"seed={chosen[0]['seed']}", "hydra.run.dir=again").status == 0
    )
    assert at("again").summary["metrics"]["val/loss"] == pytest.approx(chosen[0]["score"], abs=1e-3)

    assert "holds a study" in cli("-m", *toy("seed=0,1"), "hydra.sweep.dir=study").err
    assert "weight_decay" in study(*LONGER, "optimizer.weight_decay=0.5", status=2).err
    study(*LONGER, "study.max_runs=2", "study.reuse=[study]", folder="second")
    reused = [p for p in record("second")["points"] if p["stage"] == "reused"]
    assert sorted((p["length"], p["score"]) for p in reused) == sorted(
        (p["length"], p["score"]) for p in found["points"]
    )


def test_a_dead_run_is_ended_and_counts_for_what_it_used(study):
    words = ("optimizer.lr=1", "study.lr_range=[0.9,1.1]", "study.min_length=1", "study.max_runs=1")
    result = study(*DYING_CNN, *words, "trainer.val_fraction=0.1", status=1)
    (point,), steps = record("study")["points"], result.run(0).summary["steps"]
    assert (point["status"], record("study")["cost"]) == ("diverged", steps / 240)
    assert steps < 240


def test_with_no_swept_key_the_entries_are_four_schedules():
    found = runner.run_study(*toy("data.val=6", "study.max_runs=4", "study.report=false"))
    assert {e["label"] for e in found["entries"]} == {"one_cycle", "cosine", "wsd", "constant"}
    assert (found["decided"], found["cost"]) == (False, 4)
    assert found["bound"] > found["margin"]


def test_an_entry_with_its_own_rates_runs_as_it_is(study):
    study(*SMALL, "scheduler=constant,piecewise", "scheduler.spec=0.001")
    entries = {entry["label"]: entry for entry in record("study")["entries"]}
    fixed = entries["piecewise"]
    assert (fixed["lr"], fixed["lr_range"], record("study")["recommended"]) == (
        None,
        None,
        "constant",
    )
    runs = [p for p in record("study")["points"] if p["label"] == "piecewise"]
    assert {rate for p in runs for rate in at(f"study/{p['folder']}").column("lr")} == {0.001}


def test_a_rate_that_the_config_cannot_take_is_left_out(study):
    result = study(*SMALL, "scheduler=cosine", "scheduler.min_lr=0.08")
    assert result.err.count("Some runs are left out") == 1
    assert all((p["status"] == "refused") == (p["lr"] < 0.08) for p in record("study")["points"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("study.margin=-1", "study.margin=-1 is not a margin"),
        ("study.margin=0", "study.margin=0 is zero"),
        ("study.margin=wide", "1%"),
        ("study.margin=0.1,0.2", "one value"),
        ("study.max_runs=3", "each of 4 entries"),
        ("study.max_runs=0", "study.max_runs=0"),
        ("study.max_time=90", "90min"),
        ("study.min_length=2", "share of the full length"),
        ("compare.tune=[optimizer.lr,optimizer.weight_decay]", "compare.tune"),
        ("study.lr_range=[1,0.1]", "does not rise"),
        ("study.lr_range=[0,1]", "too small"),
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
        ("optimizer.weight_decay=interval(1,0.1)", "reversed"),
        ("optimizer.weight_decay=tag(log,interval(0,1))", "above zero"),
        ("optimizer.weight_decay=tag(lg,interval(0.1,1))", "tag lg"),
        ("optimizer.weight_decay=interval(-1,1)", "cannot take"),
        ("optimizer.momentum=interval(0,0.9)", "optimizer.momentum"),
        ("scheduler.warmup=interval(0,4)", "share of the run"),
        ("scheduler.warmup=int(interval(0,1000))", "the middle of each interval"),
        ("scheduler.warmup=interval(0,20%)", "0.2 for 20%"),
        ("optimizer.betas=[interval(0.8,0.99),0.999]", "optimizer.betas.0=interval"),
        ("optimizer.weight_decay=interval(0,1),5", "not one interval"),
        ("trainer.batch_size=int(interval(2,8))", "what a run costs"),
        ("task.label_smoothing=interval(0,0.2)", "what its score means"),
        ("optimizer.lr=interval(0.1,1) study.lr_range=[0.1,1]", "both limit the rate"),
        (" ".join(f"optimizer.{key}=interval(0,1)" for key in "abcde"), "at most 4"),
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
    study(*LONGER, folder="whole")
    interrupt(3)
    assert "python -m runner resume study" in study(*LONGER, status=130).out
    assert record("study")["status"] == "interrupted"
    assert cli("resume", "study").status == 0
    assert record("study") == record("whole")


@pytest.mark.slow
def test_resume_takes_a_larger_budget(study, cli):
    result = study(*SMALL, "study.max_runs=2")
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


def by_length(folder):
    """A study's short runs, and its full ones."""
    points = record(folder)["points"]
    short = [at(f"{folder}/{point['folder']}") for point in points if point["length"] < 1]
    full = [at(f"{folder}/{point['folder']}") for point in points if point["length"] == 1]
    assert short and full
    return short, full


def files_of(run):
    return {path.name for path in run.folder.iterdir() if path.name != ".lock"}


@pytest.mark.parametrize("how", ["sweep.stack=true", *slow("sweep.stack=false")])
def test_a_short_run_leaves_only_its_config_and_its_scores(study, monkeypatch, how):
    monkeypatch.setattr("runner.tracking.recorder._SECONDS_WORTH_WATCHING", 1e9)
    study(*LONGER, how, "study.max_runs=5", "logger=wandb")
    short, full = by_length("study")
    for run in short:
        assert files_of(run) == {"config.yaml", "metrics.jsonl", "summary.json"}
        assert (run.summary["status"], run.column("step")) == ("completed", [*range(1, 21)])
        assert run.summary["metrics"].keys() >= {"val/loss", "test/loss"}
    for run in full:
        assert files_of(run) >= {"model.pt", "wandb"}
        assert run.checkpoints == [40]


@pytest.mark.parametrize(
    ("words", "steps"),
    [
        ((), [20]),
        (("trainer.select=best",), [5, 10, 15, 20]),
        (("scheduler=plateau",), [5, 10, 15, 20]),
    ],
)
def test_a_short_run_is_validated_before_its_end_only_if_that_steers_it(study, words, steps):
    study(*LONGER, "study.max_runs=5", "trainer.eval_every=10", *words)
    short, full = by_length("study")
    for runs, expected in ((short, steps), (full, [10, 20, 30, 40])):
        for run in runs:
            assert [row["step"] for row in run.rows if "val/loss" in row] == expected


def test_short_runs_that_validate_apart_do_not_share_a_model_that_counts_its_calls(study):
    words = (*LONGER, "study.max_runs=4", "scheduler=plateau,cosine", "trainer.eval_every=10")
    words += ("model._target_=stacking_parts.CountsEvaluationsToo", "trainer.precision=fp64")
    study(*words)
    study(*words, "sweep.stack=false", folder="alone")
    for ours, theirs in zip(by_length("study")[0], by_length("alone")[0], strict=True):
        assert ours.summary["metrics"] == pytest.approx(theirs.summary["metrics"], abs=1e-8)


def test_a_short_run_that_takes_long_goes_to_wandb_with_its_earlier_rows(study, monkeypatch):
    monkeypatch.setattr("runner.tracking.recorder._SECONDS_BETWEEN_WRITES", 0)
    monkeypatch.setattr("runner.tracking.recorder._SECONDS_WORTH_WATCHING", 1e9)
    append = History.append

    def time_is_up_at_step_12(self, row):
        limit = 0 if row["step"] >= 12 else 1e9
        monkeypatch.setattr("runner.tracking.recorder._SECONDS_WORTH_WATCHING", limit)
        append(self, row)

    words = (*LONGER, "study.max_runs=5", "trainer.eval_every=40", "logger.every=5")
    study(*words, folder="unlogged")
    monkeypatch.setattr(History, "append", time_is_up_at_step_12)
    study(*words, "logger=wandb")
    for run in by_length("study")[0]:
        (offline,) = read_runs(run.folder)
        assert [row["_step"] for row in offline.history] == [1, 5, 10, 15, 20]
        assert (offline.summary["status"], run.summary["wandb"]["sent"]) == ("completed", 20)
    assert record("study")["points"] == record("unlogged")["points"]


@pytest.mark.slow
def test_a_run_that_is_short_for_one_task_and_full_for_another_keeps_its_weights(study):
    words = [word for word in SMALL if not word.startswith("study.m")]
    study(*words, "trainer.max_steps=40,160", "study.max_runs=30", "sweep.workers=1")
    short, full = by_length("study")
    assert {run.folder for run in short} & {run.folder for run in full}
    assert all("model.pt" in files_of(run) for run in full if run.summary["status"] == "completed")


def test_a_short_run_has_its_checkpoints_until_it_is_recorded_as_completed(study, monkeypatch):
    close, found = Recorder.close, []

    def spy(self, status, error=None):
        found.append((status, at(self._job.folder).checkpoints))
        close(self, status, error)

    monkeypatch.setattr(Recorder, "close", spy)
    study(*LONGER, "study.max_runs=5", "trainer.checkpoint_every=5")
    assert (found[0], at("study/0").checkpoints) == (("completed", [10, 15]), [])


def test_a_stopped_short_run_goes_on_from_a_checkpoint_and_then_keeps_none(study, cli, interrupt):
    interrupt(3)
    study(*LONGER, "study.max_runs=5", status=130)
    assert at("study/0").checkpoints == [3]
    assert "Continuing study/0 after step 3" in cli("resume", "study").out
    assert at("study/0").checkpoints == []


@pytest.mark.slow
def test_other_launchers_give_the_same_study(study):
    words = (*LONGER, "sweep.stack=false", "study.report=false", "study.max_runs=4")
    study(*words, folder="plain")
    joblib = "hydra/launcher=joblib hydra.launcher.n_jobs=2"
    for number, how in enumerate(["hydra/launcher=basic", joblib]):
        # joblib's workers outlive a forked command, and would hold its output open.
        command = launch if how == joblib else run_forked
        result = command("study", *toy(*words), *how.split(), f"hydra.sweep.dir=s{number}")
        assert result.status == 0, result.err
        assert record(f"s{number}") == record("plain")
        assert files_of(at(f"s{number}/0")) == {"config.yaml", "metrics.jsonl", "summary.json"}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", ["2", "auto"])
def test_a_free_worker_gets_new_runs_while_another_is_slow(study, monkeypatch, workers):
    """A run of the first round ends only once all but the budget's last two runs have begun."""
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    waits = ("callbacks.a._target_=parts.WaitsForFolder", "callbacks.a.seed=${seed}")
    keys = ("study.max_runs=12", "study.margin=1e-6", "study.min_length=1", "study.report=false")
    keys += ("trainer.max_steps=160", f"sweep.workers={workers}")
    result = study(*SMALL, *keys, *waits, "callbacks.a.folder=study/9")
    assert [run.summary["status"] for run in result.runs] == ["completed"] * 12
    assert len({point["stage"] for point in record("study")["points"]}) > 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_resumed_study_knows_its_workers_before_it_trains(study, monkeypatch):
    """So all its unfinished rounds go on at once, and a stack that spans two stays whole."""
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    words = (*SMALL, "trainer.max_steps=160", "study.min_length=1", "study.report=false")
    study(*words)
    with BuiltInBackend([*toy(*words), "hydra.sweep.dir=study"]) as backend:
        backend.open()
        assert (backend.workers, backend.overlaps) == (2, True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_many_cores_do_not_spend_the_budget_at_once(study, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 16)
    keys = ("study.max_runs=40", "study.margin=1e-6", "study.lr_range=[0.001,1]")
    study(*LONGER, *keys, "trainer.max_steps=80", "study.min_length=1", "study.report=false")
    assert json.loads(Path("study/sweep.json").read_text())["workers"] > 8
    lines = map(json.loads, Path("study/runs.jsonl").read_text().splitlines())
    full = [line["status"] for line in lines if line["stage"] == "confirm"]
    assert max(accumulate(1 if status == "pending" else -1 for status in full)) == 8


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_stacks_that_overlap_go_on_after_a_stop_and_train_nothing_twice(how):
    words = toy(*SMALL, "trainer.max_steps=320", "sweep.workers=2", "sweep.stack=true")
    words = ["study", *words, "study.report=false", "hydra.sweep.dir=study"]
    process = Forked(*words)
    until(lambda: len(finished("study")) > 8)
    process.send_signal(how)
    assert finish(process).status == (130 if how == signal.SIGINT else -how)
    done = finished("study")
    if how == signal.SIGINT:
        assert "running" not in {run.summary["status"] for run in at("study").runs}
    assert run_forked(*words).status == 0
    assert finished("study").items() > done.items()
    runs, found = at("study").runs, record("study")
    assert (found["runs"], found["status"]) == (len(finished("study")), "completed")
    assert found["cost"] == sum(run.summary["steps"] for run in runs) / 320 <= 8
    assert all(run.summary["stack"] for run in runs)


@pytest.mark.slow
def test_killed_at_any_stage_it_goes_on_to_the_same_answer():
    words = toy(*SMALL, "trainer.max_steps=320", "sweep.stack=true")
    words = ["study", *words, "study.report=false", "trainer.checkpoint_every=40"]
    assert run_forked(*words, "hydra.sweep.dir=whole").status == 0
    points, done = record("whole")["points"], {}
    stages = {point["stage"]: index for index, point in enumerate(points)}
    assert list(stages) == ["scan", "refine", "confirm"]
    for last in stages.values():
        process = Forked(*words, "hydra.sweep.dir=killed")
        while not Path(f"killed/{last - 1}/metrics.jsonl").exists():
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
        assert finish(process).status == -signal.SIGKILL
        assert finished("killed").items() >= done.items()
        done = finished("killed")
    assert run_forked(*words, "hydra.sweep.dir=killed").status == 0
    assert done
    assert finished("killed").items() >= done.items()
    assert record("killed") == record("whole")

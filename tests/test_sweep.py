from pathlib import Path

import pytest
import yaml
from PIL import Image

import runner

from support import at, launch, toy

HELD_OUT = ("data.val=9", "data.test=9")
FAILING = ("model._target_=parts.net", "model.fail=false,true")


def configs(result):
    return [yaml.safe_load((run.folder / "config.yaml").read_text()) for run in result.runs]


def test_a_swept_run_equals_the_same_run_alone(sweep, train):
    shared = ("data._target_=parts.noisy", "model._target_=parts.net")
    result = sweep(*shared, "scheduler=one_cycle,cosine")
    for run, name in zip(result.runs, ["one_cycle", "cosine"], strict=True):
        assert run.record == train(*shared, f"scheduler={name}").record


def test_a_key_applies_to_the_options_that_have_it(sweep):
    result = sweep(*HELD_OUT, "scheduler=cosine,wsd", "scheduler.decay=10%,50%")
    assert [config["scheduler"].get("decay") for config in configs(result)] == [None, "10%", "50%"]
    assert result.entries.keys() == {"cosine", "wsd decay=10%", "wsd decay=50%"}


def test_a_users_target_takes_only_the_keys_that_it_has(sweep):
    result = sweep("scheduler._target_=parts.square,parts.triangle", "scheduler.top=0.2,0.4")
    assert result.entries.keys() == {"square", "triangle top=0.2", "triangle top=0.4"}


@pytest.mark.parametrize(
    "words",
    [
        "scheduler=linear,warmup_linear",
        "scheduler.warmup=3,50%,1ep",
        "optimizer.lr=0.001,1e-3",
        "scheduler=piecewise scheduler.spec=0.1:2,0.01 optimizer.lr=1,2",
    ],
)
def test_identical_jobs_count_once(sweep, words):
    assert len(sweep(*words.split()).runs) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("scheduler=cosine,linear scheduler.decay=1,2", "scheduler.decay=1 is not a key"),
        ("scheduler=glob(nothing*)", "no jobs"),
        ("scheduler.warmup=1,2,99", "scheduler.warmup=99"),
        ("model=linear,gru,nonsense", "model=nonsense"),
        ("model._target_=parts.net,parts.nothing", "parts.nothing"),
        ("seed=0,1 compare.metric=val/f1", "val/acc"),
        ("seed=0,1 compare.metric=test/acc", "val/acc"),
        ("seed=0,1 compare.tune=[optimizer.rl]", "optimizer.lr"),
        ("seed=0,1 hydra.sweep.subdir=same", "hydra.job.num"),
    ],
)
def test_every_job_is_checked_before_the_first_trains(sweep, words, message):
    assert message in sweep(*words.split(), status=2).err
    assert not list(Path().iterdir())


def test_a_failure_and_a_divergence_leave_the_rest_ranked(sweep):
    words = (*HELD_OUT, "optimizer=sgd", "optimizer.lr=0.1,1e38", "scheduler=constant")
    result = sweep(*words, *FAILING, status=1)
    reasons = [(run["status"], run["reason"]) for run in result.comparison["excluded"]]
    assert [status for status, _ in reasons] == ["failed", "diverged", "failed"]
    assert "ZeroDivisionError" in reasons[0][1]
    assert "parts.py" in result.err
    assert result.entries["constant"]["lr"] == 0.1
    assert sweep(*words, FAILING[0]).comparison["excluded"][0]["status"] == "diverged"


def test_a_sweep_in_which_nothing_completes_fails(sweep):
    result = sweep("model=mlp", "optimizer=sgd", "optimizer.lr=1e38", "seed=0,1", status=1)
    assert result.entries["one_cycle"]["verdict"] == "unknown"


@pytest.mark.parametrize("launcher", ["runner", "basic"])
def test_fail_fast_stops_but_still_compares(sweep, launcher):
    words = ("seed=0,1", *FAILING, "sweep.fail_fast=true", f"hydra/launcher={launcher}")
    result = sweep(*words, status=1)
    statuses = [run["status"] for run in result.comparison["excluded"]]
    assert statuses == ["failed", "not started", "not started"]
    assert result.entries["one_cycle"]["n"] == 1


@pytest.mark.slow
def test_each_optimizer_is_tuned_around_its_own_rate(sweep):
    optimizers = "optimizer=torch_adamw,reference_adamw,sgd"
    entries = sweep(*HELD_OUT, optimizers, "lr_scale=0.3,1,3", "seed=0,1,2").entries
    peaks = {label: [trial["lr"] for trial in e["trials"]] for label, e in entries.items()}
    adamw = pytest.approx([0.0003, 0.001, 0.003])
    sgd = pytest.approx([0.03, 0.1, 0.3])
    assert peaks == {"torch_adamw": adamw, "reference_adamw": adamw, "sgd": sgd}
    assert {entry["n"] for entry in entries.values()} == {3}


@pytest.mark.figures
@pytest.mark.slow
def test_each_budget_has_its_own_ranking(sweep):
    result = sweep(*HELD_OUT, "scheduler=cosine,wsd", "trainer.max_steps=5,10", "seed=0,1")
    rankings = result.comparison["rankings"]
    assert [ranking["setting"]["examples_seen"] for ranking in rankings] == [20, 40]
    assert [{e["label"] for e in r["entries"]} for r in rankings] == [{"cosine", "wsd"}] * 2
    assert "By budget" in (result.folder / "report.html").read_text()


@pytest.mark.slow
def test_other_launchers_and_sweepers_give_the_same_entries(sweep):
    words = (*HELD_OUT, "scheduler=cosine,wsd", "scheduler.decay=2", "seed=0,1")

    def entries(result):
        return {label: {**entry, "runs": None} for label, entry in result.entries.items()}

    expected = entries(sweep(*words))
    assert entries(sweep(*words, "hydra/launcher=basic")) == expected
    assert (
        entries(sweep(*words, "hydra/sweeper=basic", "hydra.sweeper.max_batch_size=4")) == expected
    )
    joblib = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.sweep.dir=joblib")
    result = launch("-m", *toy(*words), *joblib, folder="joblib")
    assert result.status == 0, result.err
    assert entries(result) == expected


def test_a_preset_sweeps_without_dash_m_and_can_be_narrowed(cli):
    Path("mine/experiment").mkdir(parents=True)
    params = {"scheduler": "cosine,wsd", "scheduler.decay": "1,2", "seed": "range(2)"}
    preset = {"hydra": {"mode": "MULTIRUN", "sweeper": {"params": params}}}
    Path("mine/experiment/study.yaml").write_text("# @package _global_\n" + yaml.dump(preset))
    words = ("-cd", "mine", *toy("+experiment=study"))
    assert len(cli(*words, "hydra.sweep.dir=a", folder=Path("a")).runs) == 6
    assert len(cli(*words, "scheduler=cosine", "hydra.sweep.dir=b", folder=Path("b")).runs) == 2


def test_a_key_that_holds_the_runs_folder_does_not_split_an_entry(sweep):
    result = sweep(
        "model._target_=parts.anything", "model.at=${hydra:runtime.output_dir}", "seed=0,1"
    )
    assert [config["model"]["at"] for config in configs(result)] == [
        str(run.folder) for run in result.runs
    ]
    assert result.entries["one_cycle"]["n"] == 2


@pytest.mark.figures
def test_preview_draws_and_counts_but_trains_nothing(cli):
    words = toy("scheduler=one_cycle,wsd,plateau", "seed=0,1", "trainer.max_steps=50", "data.val=3")
    result = cli("preview", *words)
    assert result.status == 0
    for text in ("warmup 30% = 15", "decay 20% = 10", "6 runs, 300 updates", "█"):
        assert text in result.out
    assert result.out.count("depends on training") == 1
    (picture,) = (path for path in Path().rglob("*") if path.is_file())
    assert Image.open(picture).format == "PNG"


def test_an_interrupted_sweep_advises_only_finishing_it(sweep, cli, interrupt):
    words = ("data.val=6", "scheduler=cosine,linear", "optimizer.lr=0.1,0.2")
    sweep(*words, folder="both")
    interrupt(2)
    out = sweep(*words, "seed=0,1", folder="both", status=130).out
    assert "Finish the remaining runs" in out
    assert "runner study" not in out


def test_the_library_sweeps_too(cli):
    found = runner.run_sweep(*toy("data.val=6", "scheduler=cosine,wsd"), "hydra.sweep.dir=sweep")
    assert found == at("sweep").comparison
    assert len(found["rankings"][0]["entries"]) == 2

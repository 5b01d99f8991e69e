"""Runs of a sweep that train together: stacks, shared prefixes and workers."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx

from runner.stacking.engine import StackedEngine
from runner.store.history import History
from runner.training import eager_engine
from runner.training.eager_engine import EagerEngine
from runner.training.run import Run

from forked_command import Forked, run_forked
from support import at, finish, largest_gap, slow, start, toy
from wandb_file import read_runs

NOISY = ("data._target_=parts.noisy", "data.size=30", "trainer.val_fraction=0.2")
HARD = (
    *NOISY,
    "model._target_=parts.net",
    "trainer.gradient_accumulation_steps=2",
    "trainer.batch_size=5",
)
EXACT = ("trainer.precision=fp64", "trainer.max_steps=100")
STACK = "sweep.stack=true"
TWO_SEEDS = ("seed=0,1", "optimizer.lr=0.003", "lr_scale=1,3")


def assert_stacked_runs_equal_lone_ones(sweep, *words):
    stacked = sweep(*EXACT, *words, STACK)
    alone = sweep(*EXACT, *words, "sweep.stack=false", "sweep.share_prefix=false")
    warnings = stacked.err.replace("warning: Reading", "")
    if not torch.version.cuda:
        # A CPU that imitates a GPU has no graphs.
        warnings = warnings.replace("warning: The stack runs more slowly", "")
    assert "warning" not in warnings
    for ours, theirs in zip(stacked.runs, alone.runs, strict=True):
        assert ours.summary["stack"]["runs"] == len(alone.runs)
        assert theirs.summary["stack"] is None
        assert largest_gap(ours.weights, theirs.weights) < 1e-8
        assert ours.rows == [approx(row, abs=1e-8) for row in theirs.rows]
        assert ours.summary["metrics"] == approx(theirs.summary["metrics"], abs=1e-8)
    return stacked


@pytest.mark.parametrize(
    "optimizer",
    [
        "optimizer.weight_decay=0,0.3",
        *slow(
            "optimizer.amsgrad=true optimizer.betas=[0.9,0.999],[0.5,0.6]",
            "optimizer=reference_adamw optimizer.eps=1e-6,1e-2",
            "optimizer=reference_adamw optimizer.correct_bias=false "
            "trainer.clip_grad_norm=null,0.5",
            "optimizer=sgd optimizer.weight_decay=0.1 optimizer.momentum=0,0.8",
            "optimizer=sgd optimizer.nesterov=true lr_scale=1,2",
        ),
    ],
)
def test_a_stacked_run_equals_the_same_run_alone(sweep, optimizer):
    schedules = (
        "scheduler=one_cycle,plateau",
        "scheduler.patience=1",
        "scheduler.cycle_momentum=true",
    )
    words = (
        *HARD,
        *schedules,
        "model.norm=false",
        "optimizer.lr=0.02",
        "trainer.clip_grad_norm=0.7",
    )
    result = assert_stacked_runs_equal_lone_ones(sweep, *words, *optimizer.split())
    assert any(len(set(run.column("lr"))) in range(2, 30) for run in result.runs)


@pytest.mark.parametrize(
    "problem",
    [
        "model=cnn",
        *slow(
            "model._target_=parts.net optimizer=sgd",
            "model._target_=parts.signal_net optimizer=sgd",
            "model=mlp data=arrays data.path=d.npz task=regression",
            "model=resnet model.channels=2 data=arrays data.path=d.npz optimizer=sgd",
            "model=gpt model.width=8 model.layers=1 data._target_=parts.tokens optimizer=sgd",
            "model._target_=parts.Tied data._target_=parts.tokens trainer.batch_size=1",
        ),
    ],
)
def test_other_models_and_tasks_stack(sweep, problem):
    np.savez("d.npz", x=np.random.default_rng(0).normal(size=(12, 8, 8)), y=np.arange(12) % 3)
    assert_stacked_runs_equal_lone_ones(sweep, *problem.split(), *TWO_SEEDS)


def test_one_run_diverging_leaves_the_others_untouched(sweep):
    words = (*HARD, "optimizer=sgd", "trainer.max_steps=20", STACK)
    calm, wild = (sweep(*words, f"optimizer.lr=0.1,{rate},0.2") for rate in ("0.01", "1e38"))
    assert wild.run(1).summary["status"] == "diverged"
    assert len(wild.run(1).rows) == wild.run(1).summary["steps"] < 20
    assert [wild.run(n).record for n in (0, 2)] == [calm.run(n).record for n in (0, 2)]


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (f"model=gru {STACK}", "model=gru: it does not run under torch.vmap"),
        (f"callbacks.a._target_=parts.Average {STACK}", "callbacks"),
        (f"model._target_=parts.hooked {STACK}", "gradient hooks"),
        (f"optimizer=prodigy {STACK}", "optimizer=prodigy has no stacked form"),
        ("model=mlp model.hidden=600 trainer.max_steps=100", "would not gain"),
        (f"model._target_=stacking_parts.Taught {STACK}", "writes to its frozen weights"),
        ("model=mlp", "too short to gain"),
    ],
)
def test_the_plan_says_why_runs_train_alone(sweep, monkeypatch, words, reason):
    monkeypatch.setattr("runner.sweep.capacity._KEPT_BY_MALLOC", 2**23)
    result = sweep(*words.split(), "lr_scale=0.5,1")
    assert reason in result.out.partition("Not stacked: ")[2].splitlines()[0]
    assert [run.summary["stack"] for run in result.runs] == [None, None]


@pytest.mark.parametrize(("model", "stacked"), [("cnn", True), ("mlp", False)])
def test_beyond_a_cpus_cache_only_convolutions_are_stacked(sweep, monkeypatch, model, stacked):
    for limit in ("_CACHE", "_FILLS_A_CORE"):
        monkeypatch.setattr(f"runner.sweep.capacity.{limit}", 2)
    result = sweep(f"model={model}", "seed=0,1", "trainer.max_steps=100", "sweep.workers=1")
    assert [bool(run.summary["stack"]) for run in result.runs] == [stacked] * 2


def test_a_stack_that_would_not_fit_is_split(sweep, monkeypatch):
    # A run takes 0.3 MB, and a stack may take a third of what is free.
    words = ("model=mlp", "lr_scale=1,2,3,4", STACK)
    monkeypatch.setattr("runner.sweep.capacity.free_memory", lambda: 3 * 2**20)
    assert [run.summary["stack"]["runs"] for run in sweep(*words).runs] == [2] * 4
    monkeypatch.setattr("runner.sweep.capacity.free_memory", lambda: 2**20)
    assert "would not fit in memory" in sweep(*words).out


def test_each_stacked_run_has_its_own_wandb_run(sweep):
    result = sweep("logger=wandb", "optimizer.lr=0.1,0.2", "seed=0,1", "trainer.max_steps=100")
    assert "4 runs train in 1 stack" in result.out
    for run in result.runs:
        (offline,) = read_runs(run.folder)
        assert offline.history[-1]["train/loss"] == run.rows[-1]["train/loss"]


@pytest.mark.parametrize("together", [STACK, "sweep.stack=false"])
def test_a_failure_in_one_run_is_its_own(sweep, together):
    words = ("scheduler._target_=parts.flat,parts.breaks_in_training,parts.sags",)
    words += ("trainer.max_steps=20",)
    result = sweep(*words, together, status=1)
    (unit,) = json.loads((result.folder / "sweep.json").read_text())["units"]
    assert (unit["runs"], unit["stacked"]) == ([0, 1, 2], together == STACK)
    assert [run.summary["status"] for run in result.runs] == ["completed", "failed", "completed"]
    assert "parts.py" in result.err
    alone = sweep(*words, "sweep.stack=false", "sweep.share_prefix=false", status=1)
    assert [result.run(n).record for n in (0, 2)] == [alone.run(n).record for n in (0, 2)]


def test_a_curve_that_is_known_to_raise_is_kept_out_of_the_stack(sweep):
    curves = "scheduler._target_=parts.breaks_late,parts.flat,parts.sags"
    result = sweep(curves, "trainer.max_steps=7", STACK, status=1)
    assert [run.summary["status"] for run in result.runs] == ["failed", "completed", "completed"]
    assert [bool(run.summary["stack"]) for run in result.runs] == [False, True, True]


def test_a_stack_that_fails_falls_back_to_lone_runs(sweep):
    words = ("model._target_=parts.ReadsItsWeights", "data.size=10", "lr_scale=1,2")
    result = sweep(*words, STACK)
    assert "2 runs train in 1 stack" in result.out
    assert "2 runs that trained together go on alone" in result.err
    alone = sweep(*words, "sweep.stack=false")
    assert [run.record for run in result.runs] == [run.record for run in alone.runs]


@pytest.mark.parametrize("together", [STACK, "sweep.stack=false"])
def test_the_length_of_a_block_changes_nothing(sweep, monkeypatch, together):
    words = (*HARD, "optimizer=sgd", "optimizer.lr=0.1,1e38,0.2", "trainer.max_steps=20", together)
    words += ("trainer.eval_every=9", "trainer.keep_checkpoints=[4]")
    single, lengths, take = sweep(*words), set(), Run.record
    for engine in (EagerEngine, StackedEngine):
        five = property(lambda self: 5, lambda self, value: None)
        monkeypatch.setattr(engine, "max_block_size", five, raising=False)
    monkeypatch.setattr(Run, "record", lambda run, got: lengths.add(len(got)) or take(run, got))
    blocks = sweep(*words)
    # Steps 1-4, 5-9, 10-14, 15-18 and 19-20.
    assert lengths == {4, 5, 2}
    assert [run.rows for run in blocks.runs] == [run.rows for run in single.runs]
    assert [blocks.run(n).record for n in (0, 2)] == [single.run(n).record for n in (0, 2)]


COOLDOWNS = (
    "scheduler=wsd",
    "scheduler.decay=5%,10%,20%",
    "scheduler.annealing_func=linear,1-sqrt",
)
FORKED = (*NOISY, "model._target_=parts.net", "sweep.stack=false")


def test_cooldowns_share_their_trunk_and_equal_lone_runs_bit_for_bit(sweep, monkeypatch):
    words = (*FORKED, *COOLDOWNS, "trainer.max_steps=100")
    update, updates = eager_engine.update, []
    monkeypatch.setattr(eager_engine, "update", lambda *given: updates.append(1) or update(*given))
    shared = sweep(*words)
    # The trunk to 96, then from the step after each cooldown begins: 2 × (4 + 9 + 19).
    assert len(updates) == 96 + 64
    assert "160 are computed for their 600" in shared.out
    alone = sweep(*words, "sweep.share_prefix=false")
    assert [run.record for run in shared.runs] == [run.record for run in alone.runs]
    assert {tuple(run.checkpoints) for run in shared.runs} == {(100,)}


@pytest.mark.slow
def test_budgets_share_a_trunk_if_the_warmup_is_in_steps(sweep):
    words = (*FORKED, "scheduler=wsd,constant", "trainer.max_steps=15,30,60")
    assert "scheduler.warmup=1 would let them" in sweep(*words).out
    shared = sweep(*words, "scheduler.warmup=3")
    assert "78 are computed for their 210" in shared.out
    alone = sweep(*words, "scheduler.warmup=3", "sweep.share_prefix=false")
    assert [run.record for run in shared.runs] == [run.record for run in alone.runs]


@pytest.mark.parametrize("kind", ["int", *slow("tensor", "array", "buffer")])
def test_state_that_no_checkpoint_holds_is_not_lost_at_a_fork(sweep, kind):
    words = (
        f"model.kind={kind}",
        "model._target_=parts.Annealed",
        "scheduler=wsd",
        "scheduler.decay=2,4",
        "trainer.max_steps=9",
    )
    shared, alone = sweep(*words), sweep(*words, "sweep.share_prefix=false")
    assert [run.record for run in shared.runs] == [run.record for run in alone.runs]


@pytest.mark.parametrize("together", [*slow(STACK), "sweep.stack=false"])
def test_stopping_after_every_step_changes_nothing(sweep, cli, interrupt, together):
    words = (*HARD, "scheduler=wsd", "scheduler.decay=2,4,6", "trainer.max_steps=9", together)
    whole = sweep(*words)
    interrupt(1)
    result = sweep(*words, status=130)
    assert {run.summary["status"] for run in result.runs} == {"interrupted"}
    for step in range(2, 9):
        interrupt(step, signal.SIGTERM)
        assert cli("resume", result.folder).status == 143
    assert cli("resume", result.folder).status == 0
    assert [run.record for run in result.runs] == [run.record for run in whole.runs]
    assert [bool(run.summary["stack"]) for run in result.runs] == [together == STACK] * 3


def test_a_diverged_run_does_not_hold_back_a_stack_that_is_killed(sweep, cli, monkeypatch):
    words = (*HARD, "optimizer=sgd", "optimizer.lr=0.1,1e38", "trainer.max_steps=20", STACK)
    append = History.append

    def copy_at_step_15(self, row):
        append(self, row)
        if row["step"] == 15:
            shutil.copytree("whole", "killed")

    with monkeypatch.context() as patch:
        patch.setattr(History, "append", copy_at_step_15)
        whole = sweep(*words, "trainer.checkpoint_every=7", folder="whole")
    assert "killed/0 after step 14" in cli("resume", "killed").out
    assert at("killed").run(0).record == whole.run(0).record
    assert at("killed").run(1).summary["status"] == "diverged"


def test_a_stack_goes_back_to_the_checkpoint_that_all_its_runs_have(sweep, cli, interrupt):
    words = (*HARD, "lr_scale=1,2", "trainer.max_steps=9", "trainer.checkpoint_every=2", STACK)
    interrupt(5)
    result = sweep(*words, status=130)
    (result.folder / "1/checkpoints/step_5.pt").unlink()
    resumed = cli("resume", result.folder)
    assert resumed.out.count("after step 4") == 2
    assert "goes back to step 4" in resumed.err
    assert [run.record for run in result.runs] == [run.record for run in sweep(*words).runs]


@pytest.mark.parametrize("optimizer", ["torch_adamw", *slow("reference_adamw", "sgd")])
def test_a_stacked_run_can_go_on_alone(sweep, cli, interrupt, optimizer):
    words = (
        *HARD,
        "model.norm=false",
        f"optimizer={optimizer}",
        "lr_scale=1,2",
        "trainer.precision=fp64",
        STACK,
    )
    interrupt(3)
    result = sweep(*words, status=130)
    assert cli("resume", result.run(1).folder).status == 0
    assert cli("resume", result.folder).status == 0
    for ours, theirs in zip(result.runs, sweep(*words).runs, strict=True):
        assert largest_gap(ours.weights, theirs.weights) < 1e-12
    assert result.run(1).summary["changes"][0]["key"] == "sweep.stack"


def in_workers(*words, begin=Forked, **options):
    return begin("-m", *toy(*words, "sweep.workers=2", "hydra.sweep.dir=workers"), **options)


@pytest.mark.slow
@pytest.mark.parametrize("threads", ["1", "4"], ids=["forked", "spawned"])
def test_workers_give_the_runs_of_one_process(sweep, threads):
    words = (*HARD, "seed=0,1,2", "lr_scale=1,2", STACK, "logger=wandb")
    limits = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, "MKL_DYNAMIC": "false"}
    result = finish(in_workers(*words, begin=start, env=limits), "workers")
    assert result.status == 0, result.err
    for ours, theirs in zip(result.runs, sweep(*words, "logger=none").runs, strict=True):
        assert largest_gap(ours.weights, theirs.weights) < 1e-2
        assert ours.column("train/loss") == approx(theirs.column("train/loss"), abs=1e-5)
        assert ours.summary["threads"] == max(1, int(threads) // 2)
        assert read_runs(ours.folder)[0].exit_code == 0


TRIPPED = ("callbacks.trip._target_=parts.Trip", "callbacks.trip.seed=${seed}", "seed=0,1,2")


@pytest.mark.slow
def test_a_worker_that_dies_costs_only_its_own_run(cli):
    result = finish(in_workers(*TRIPPED, env={"TRIP": "SIGKILL@2@0"}), "workers")
    assert result.status == 1
    assert "A worker died" in result.err
    assert result.entries["one_cycle"]["n"] == 2
    assert cli("resume", "workers", "sweep.workers=1").status == 0


@pytest.mark.slow
def test_ctrl_c_stops_every_worker_and_starts_nothing_more(sweep):
    words = ("callbacks.slow._target_=parts.Slow", "trainer.max_steps=400", "seed=0,1,2")
    process = in_workers(*words, env={"PAUSE": "0.05"})
    while len([p for p in Path().glob("workers/*/metrics.jsonl") if p.stat().st_size]) < 2:
        assert process.poll() is None
        time.sleep(0.02)
    os.killpg(process.pid, signal.SIGINT)
    result = finish(process, "workers")
    assert result.status == 130
    statuses = [run["status"] for run in result.comparison["excluded"]]
    assert statuses == ["interrupted", "interrupted", "not started"]
    assert run_forked("resume", "workers").status == 0
    assert [run.record for run in result.runs] == [run.record for run in sweep(*words).runs]


@pytest.mark.slow
def test_kills_change_nothing_in_stacks_forks_or_workers():
    words = [*HARD, "scheduler=wsd", "scheduler.decay=5%,10%,20%", "trainer.max_steps=600"]
    words += ["sweep.report=false"]
    words = ["-m", *toy(*words, "seed=0,1", "trainer.checkpoint_every=20", "sweep.workers=2")]
    for together in (STACK, "sweep.stack=false"):
        assert run_forked(*words, together, "hydra.sweep.dir=whole").status == 0
        for goal in (0.1, 0.3, 0.6, 0.82, 0.9):
            process, size = Forked(*words, together, "hydra.sweep.dir=killed"), _size("whole")
            while _size("killed") < goal * size and process.poll() is None:
                time.sleep(0.002)
            process.kill()
            assert finish(process).status == -signal.SIGKILL
        assert run_forked("resume", "killed").status == 0
        assert [r.record for r in at("killed").runs] == [r.record for r in at("whole").runs]
        plans = [
            json.loads(Path(name, "sweep.json").read_text())["units"]
            for name in ("whole", "killed")
        ]
        assert plans[0] == plans[1]
        shutil.rmtree("whole"), shutil.rmtree("killed")


def _size(folder):
    return sum(path.stat().st_size for path in Path(folder).glob("*/metrics.jsonl"))

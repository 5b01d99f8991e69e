"""Stacks across seeds, whose update is recorded once and replayed."""

import json
import os
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import stateful_helpers
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from runner.stacking.conv1d import conv1d
from runner.stacking.optimizer import StackedOptimizer
from runner.training.run import Run

from support import finish, largest_gap, launch, slow, start, toy
from test_devices import CUDA, needs_gpu
from test_sweep_packing import HARD, STACK, assert_stacked_runs_equal_lone_ones

TOKENS = "data._target_=parts.tokens data.size=20"
ACCUMULATING = "trainer.gradient_accumulation_steps=2 trainer.clip_grad_norm=0.5"
# Adam would blow up the rounding in the gradient of a bias that batch norm or softmax cancels.
PROBLEMS = {
    "batch_norm": f"{' '.join(HARD)} trainer.clip_grad_norm=0.5 optimizer=sgd",
    "adamw": f"{' '.join(HARD)} trainer.clip_grad_norm=0.5 model.norm=false",
    "conv2d": f"model._target_=stacking_parts.Pictures data._target_=stacking_parts.images "
    f"{ACCUMULATING}",
    "attention": f"model._target_=stacking_parts.Attends {TOKENS} optimizer=sgd",
    "draws": "model._target_=stacking_parts.Noises trainer.sampler=balanced trainer.save=trainable",
    "empty_batches": "model._target_=parts.token_model "
    "task._target_=stacking_parts.mean_times_count "
    f"{TOKENS} trainer.batch_size=1 {ACCUMULATING}",
    "empty_updates": f"model._target_=parts.token_model {TOKENS} trainer.batch_size=1 "
    "optimizer=sgd optimizer.weight_decay=0.1",
}
OTHER_PROBLEMS = [name for name in PROBLEMS if name not in ("batch_norm", "draws")]


def forms(result):
    units = json.loads((result.folder / "sweep.json").read_text())["units"]
    return [unit["form"] for unit in units if unit["stacked"]]


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("problem", ["batch_norm", "draws", *slow(*OTHER_PROBLEMS)])
def test_each_seed_of_a_stack_equals_its_run_alone(sweep, problem, device):
    words = (*PROBLEMS[problem].split(), "seed=3,4", "optimizer.lr=0.02")
    words += (f"trainer.device={device}",)
    result = assert_stacked_runs_equal_lone_ones(sweep, *words)
    assert forms(result) == ["recorded"]
    assert largest_gap(result.run(0).weights, result.run(1).weights) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("problem", ["batch_norm", "adamw", "conv2d", "empty_batches"])
def test_each_seed_of_a_compiled_stack_equals_its_run_alone(sweep, monkeypatch, problem):
    # Generating C++ takes a minute, so the other problems stop at torch's traced graph.
    if problem != "batch_norm":
        traced = partial(torch.compile, backend="aot_eager", fullgraph=True, dynamic=False)
        monkeypatch.setattr(torch, "compile", lambda program, **_: traced(program))
    words = (*PROBLEMS[problem].split(), "seed=3,4", "optimizer.lr=0.02", "sweep.compile=true")
    assert forms(assert_stacked_runs_equal_lone_ones(sweep, *words)) == ["compiled"]


def own_model(name, *keys):
    return f"model._target_=stacking_parts.{name}", *(f"model.{key}" for key in keys)


COUNTERS = ("", "_in_a_list", "_in_slots", "_in_a_tensor", "_with_an_iterator", "_after_an_import")
UNRECORDABLE = [
    "CountsInAnAttribute",
    "CountsInItsClass",
    "DrawsInPython",
    *(f"Switches helper=count{how}" for how in (*COUNTERS, "_by_name")),
    *(f"Switches helper=draw_from_{what}" for what in ("numpy", "random")),
    *(f"Switches helper=draw_from_the_global_{what}" for what in ("numpy", "random")),
    *(f"Switches helper=read_{what}" for what in ("the_clock", "the_environment", "a_file")),
    *(f"Unrecordable kind={kind}" for kind in ("reads_data", "permutes")),
    *(f"Unrecordable kind=drawn_{x}" for x in ("tensor", "hook", "function", "global")),
]


@pytest.mark.parametrize(
    "model", ["CallsAHelper", "Unrecordable kind=drawn_number", *slow(*UNRECORDABLE)]
)
def test_what_a_recording_would_get_wrong_is_stacked_seed_by_seed(sweep, train, model):
    words = (*own_model(*model.split()), "trainer.max_steps=14", "trainer.precision=fp64")
    result = sweep(*words, "seed=0,1", "lr_scale=1,2", STACK)
    assert largest_gap(result.run(3).weights, train(*words, "seed=1", "lr_scale=2").weights) < 1e-12
    assert "Not stacked across seeds: " in result.out
    assert forms(result) == ["called", "called"]
    assert result.run(3).summary["stack"]


@pytest.mark.parametrize(
    "helper", ["count", "draw_from_torch", *slow("draw_from_numpy", "draw_from_random")]
)
def test_each_run_of_a_sweep_finds_a_helper_as_a_new_process_would(sweep, train, helper):
    words = (*own_model("Switches", f"helper={helper}", "reset=false"), "trainer.max_steps=14")
    words += ("trainer.precision=fp64",)
    stateful_helpers.reset()
    alone = train(*words, "seed=1", "lr_scale=2")
    stateful_helpers.reset()
    result = sweep(*words, "seed=0,1", "lr_scale=1,2", STACK)
    assert largest_gap(result.run(3).weights, alone.weights) < 1e-12


def test_a_helper_that_reads_only_constants_is_recorded(sweep):
    result = sweep(*own_model("Switches", "helper=read_a_setting"), "seed=0,1", STACK)
    assert forms(result) == ["recorded"]
    assert all(run.summary["stack"] for run in result.runs)


@pytest.mark.parametrize(
    "words",
    [
        (*own_model("ShortBatches"), "data.size=14"),
        (
            *own_model("Switches", "helper=read_the_phase"),
            "scheduler._target_=stacking_parts.sets_the_phase",
        ),
    ],
    ids=["on a short batch", "by another part"],
)
def test_a_value_that_changes_only_later_is_not_frozen(sweep, words):
    result, alone = (sweep(*words, "seed=0,1", f"sweep.stack={on}") for on in (True, False))
    assert [run.record for run in result.runs] == [run.record for run in alone.runs]
    assert "go on alone" in result.err


def test_runs_that_would_call_a_helper_unequally_often_are_not_stacked(sweep, train):
    words = (*own_model("CallsAHelper"), "trainer.max_steps=12", "data.val=4")
    words += ("trainer.precision=fp64",)
    result = sweep(*words, "trainer.eval_every=1,12", STACK)
    assert largest_gap(result.run(1).weights, train(*words, "trainer.eval_every=12").weights) < 1e-9


def test_a_helpers_state_is_not_lost_where_runs_fork(sweep, train):
    words = (*own_model("CallsAHelper"), "scheduler=wsd", "trainer.max_steps=20")
    result = sweep(*words, "scheduler.decay=2,4", "sweep.stack=false")
    assert result.run(0).record == train(*words, "scheduler.decay=2").record


@pytest.mark.parametrize(
    "kind",
    [
        "noise",
        *slow("transposed_noise", "view", "flatten", "unused_output", "group_norm", "encoder"),
    ],
)
def test_a_model_that_can_tell_how_it_is_computed_still_equals_its_run_alone(sweep, kind):
    words = (
        "model._target_=stacking_parts.Telling",
        f"model.kind={kind}",
        "data.val=20",
        "data.size=16",
    )
    words += ("trainer.batch_size=8", "trainer.eval_every=50", "optimizer=sgd", "lr_scale=0.1,0.2")
    assert_stacked_runs_equal_lone_ones(sweep, *words)


OFTEN = ("model._target_=stacking_parts.EvaluatesOtherwise", "seed=0,1", "data.val=12")
OFTEN += ("trainer.max_steps=20", "trainer.eval_every=1")


def test_frequent_evaluations_are_replayed_without_the_models_python(sweep):
    words = (*OFTEN, "model.how=plainly", "metrics=[f1]")
    assert assert_stacked_runs_equal_lone_ones(sweep, *words).out.count("evaluating") < 20


@pytest.mark.parametrize("how", ["tolist", "mask", "dropout"])
def test_an_evaluation_that_a_recording_would_get_wrong_calls_the_model(sweep, how):
    result = assert_stacked_runs_equal_lone_ones(sweep, *OFTEN, f"model.how={how}")
    assert forms(result) == ["recorded"]


def test_a_replayed_evaluation_goes_by_the_names_in_a_batch(sweep):
    parts = ("data._target_=stacking_parts.named_pairs", "task._target_=stacking_parts.predict_y")
    model = ("model._target_=torch.nn.Linear", "model.in_features=5", "model.out_features=5")
    words = (*parts, *model, "seed=0,1", "trainer.max_steps=8", "trainer.eval_every=1")
    assert forms(assert_stacked_runs_equal_lone_ones(sweep, *words)) == ["recorded"]


def test_a_mostly_frozen_model_is_stacked_seed_by_seed(sweep):
    result = sweep("model._target_=parts.mostly_frozen", "seed=0,1", "lr_scale=1,2", STACK)
    assert forms(result) == ["called", "called"]
    assert all(run.summary["stack"] for run in result.runs)


@pytest.mark.parametrize("more", ["", *slow("sweep.compile=true")])
def test_a_stack_of_seeds_resumes_exactly(sweep, cli, interrupt, monkeypatch, more):
    # Where there is nothing to compile with, it goes on without.
    monkeypatch.setattr(torch, "compile", lambda *_, **__: None)
    monkeypatch.setattr("runner.stacking.replay._compiled", {})
    words = (*HARD, "seed=0,1,2", "trainer.max_steps=8", STACK, *more.split())
    whole = sweep(*words)
    assert ("The stack runs uncompiled" in whole.err) == bool(more)
    interrupt(4)
    result = sweep(*words, status=130)
    assert cli("resume", result.folder).status == 0
    assert [run.record for run in result.runs] == [run.record for run in whole.runs]
    assert [run.summary["stack"]["runs"] for run in result.runs] == [3] * 3


def test_a_signal_within_a_block_ends_it_after_that_update(sweep, monkeypatch):
    rates_for, take, lengths = Run.rates_for, Run.record, []

    def signalling(run, step):
        if (step, run.slot) == (7, 0):
            os.kill(os.getpid(), signal.SIGTERM)
        return rates_for(run, step)

    monkeypatch.setattr("runner.stacking.engine._SECONDS_PER_BLOCK", 1000)
    monkeypatch.setattr(Run, "rates_for", signalling)
    monkeypatch.setattr(Run, "record", lambda run, got: lengths.append(len(got)) or take(run, got))
    result = sweep("seed=0,1", "trainer.max_steps=90", "trainer.eval_every=90", STACK, status=143)
    assert lengths == [1, 1, 6, 6]
    assert [run.checkpoints for run in result.runs] == [[7], [7]]


@pytest.mark.parametrize(("threshold", "form"), [(10**7, "compiled"), (10**8, "recorded")])
def test_auto_compiles_by_the_work_ahead(sweep, monkeypatch, threshold, form):
    # Two runs of 0.3 MB and 100 updates: 6e7.
    monkeypatch.setattr("runner.sweep.packing._WORK_TO_COMPILE", threshold)
    monkeypatch.setattr("runner.stacking.replay._compile", lambda _: None)
    words = ("model=mlp", "seed=0,1", "trainer.max_steps=100", "sweep.workers=1")
    assert forms(sweep(*words)) == [form]


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("more", ["", "trainer.precision=bf16", "sweep.compile=true"])
def test_a_gpt_with_dropout_stacks_on_the_gpu_and_resumes(sweep, cli, interrupt, more):
    words = (*TOKENS.split(), "model=gpt", "model.width=32", "model.dropout=0.2", "seed=0,1")
    words += ("trainer.device=cuda", "trainer.deterministic=true", *more.split())
    interrupt(4)
    result = sweep(*words, STACK, status=130)
    assert cli("resume", result.folder).status == 0
    whole, alone = sweep(*words, STACK), sweep(*words, "sweep.stack=false")
    assert [run.summary["stack"]["runs"] for run in result.runs] == [2, 2]
    assert [run.record for run in result.runs] == [run.record for run in whole.runs]
    for ours, theirs in zip(whole.runs, alone.runs, strict=True):
        losses = torch.tensor([run.column("train/loss") for run in (ours, theirs)])
        torch.testing.assert_close(*losses, rtol=0, atol=0.02 if "bf16" in more else 1e-3)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.version.cuda or not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("problem", ["model=cnn", PROBLEMS["conv2d"], f"model=gpt {TOKENS}"])
def test_each_update_of_a_stack_is_one_cuda_graph(sweep, monkeypatch, problem):
    replay, calls = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: calls.append(1) or replay(g))
    sweep(*problem.split(), "seed=0,1", "trainer.max_steps=50", "trainer.device=cuda", STACK)
    # Two trials replay two updates each, and each new graph is checked by one replay.
    assert 50 < len(calls) < 60


COMPILING = ("-m", *toy("seed=0,1,2,3", STACK, "sweep.compile=true", "hydra.sweep.dir=s"))


@pytest.mark.slow
def test_a_stack_trains_with_no_compiler(sweep, tmp_path):
    env = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    result = launch(*COMPILING, env=env, folder="s")
    assert result.status == 0, result.err
    assert "The stack runs uncompiled" in result.err
    assert [r.record for r in result.runs] == [r.record for r in sweep("seed=0,1,2,3", STACK).runs]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_signal_does_not_wait_for_the_compiler(tmp_path, workers):
    compiler = tmp_path / "endless"
    compiler.write_text("#!/bin/sh\ntouch started\nwhile [ ! -e ended ]; do sleep 0.1; done\n")
    compiler.chmod(0o755)
    env = {"CXX": str(compiler), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    process = start(*COMPILING, f"sweep.workers={workers}", env=env)
    try:
        while not Path("started").exists():
            assert process.poll() is None
            time.sleep(0.05)
        process.terminate()
        assert process.wait(60) == 143
    finally:
        Path("ended").touch()
    assert "Traceback" not in finish(process).err


def test_a_stack_drops_a_momentum_that_would_become_denormal(sweep, monkeypatch):
    momenta, export = [], StackedOptimizer.export

    def spy(self, row):
        saved = export(self, row)
        momenta.append(saved[""]["state"][1]["momentum_buffer"].abs().max().item())
        return saved

    monkeypatch.setattr(StackedOptimizer, "export", spy)
    words = ("model._target_=stacking_parts.DiesAtOnce", "optimizer=sgd", "trainer.max_steps=128")
    sweep(*words, "optimizer.momentum=0.5,0.9", STACK)
    # The first gradient times 0.5**127 = 6e-39, and times 0.9**127 = 2e-6.
    assert momenta[-2] == 0 and 1e-9 < momenta[-1] < 2e-6


def test_a_sweep_without_a_report_keeps_its_tables(sweep):
    result = sweep("seed=0,1", "scheduler=cosine,wsd", "sweep.report=false")
    made = {path.name for path in result.folder.iterdir() if path.is_file()}
    assert {"comparison.json", "comparison.csv", "comparison.tex"} <= made
    assert not made & {"report.html", "comparison.png"}


@given(*(st.integers(1, most) for most in (9, 5, 4)), st.integers(0, 5), st.booleans())
def test_a_convolution_as_a_matrix_product_equals_torchs(length, kernel, stride, padding, bias):
    assume(length + 2 * padding >= kernel)
    layer = torch.nn.Conv1d(2, 3, kernel, stride, padding, bias=bias).double()
    x = torch.randn(4, 2, length, dtype=torch.float64, requires_grad=True)

    def with_gradients(y):
        return y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])

    ours = conv1d(x, layer.weight, layer.bias, stride, padding)
    torch.testing.assert_close(with_gradients(ours), with_gradients(layer(x)))

    with torch.no_grad():
        rows = torch.stack([x, -x], dim=2)
        own = partial(conv1d, weight=layer.weight, bias=layer.bias, stride=stride, padding=padding)
        torch.testing.assert_close(own(x), layer(x))
        torch.testing.assert_close(torch.vmap(own, 2)(rows), torch.stack([layer(x), layer(-x)]))

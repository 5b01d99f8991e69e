"""Precisions, and the path that a GPU takes. The CPU stands in wherever it can."""

import os
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from pytest import approx

from runner.cli import program
from runner.training import eager_engine
from runner.training.devices import Placement

from support import largest_gap, launch, toy

needs_gpu = pytest.mark.skipif(
    not torch.cuda.is_available() and not os.environ.get("REQUIRE_GPU"), reason="there is no GPU"
)
CUDA = pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])

TOKENS = ("data._target_=parts.tokens", "model._target_=parts.token_model", "data.size=40")
TOKENS += ("trainer.batch_size=1", "trainer.gradient_accumulation_steps=2", "trainer.max_steps=120")
TOKENS += ("trainer.val_fraction=0.1", "trainer.eval_every=70", "trainer.clip_grad_norm=0.5")
OVERFLOWING = ("trainer.precision=fp16", "trainer.batch_size=1", "trainer.max_steps=12")


@pytest.fixture(params=["cpu", CUDA])
def ahead(request, monkeypatch, train):
    """Trains without reading results back at each update, as a GPU does."""

    def call(*words, **keys):
        with monkeypatch.context() as patch:
            patch.setattr(Placement, "is_async", True)
            return train(*words, f"trainer.device={request.param}", **keys)

    return call


def test_running_ahead_agrees_with_the_plain_cpu_path(train, ahead):
    words = (*TOKENS, "trainer.precision=fp64", "optimizer.lr=0.02")
    run, plain = ahead(*words), train(*words)
    assert None in plain.column("train/cur_loss")
    assert run.rows == [approx(row, abs=1e-7) for row in plain.rows]
    assert largest_gap(run.weights, plain.weights) < 1e-7


def test_a_divergence_that_is_seen_late_ends_the_history_at_its_step(train, ahead):
    words = ("model=mlp", "optimizer.lr=1e30", "trainer.max_steps=90", "trainer.eval_every=90")
    run = ahead(*words, status=1)
    assert run.column("step") == train(*words, status=1).column("step")
    assert run.summary["steps"] == len(run.rows) < 5


def test_an_update_that_overflows_fp16_changes_no_weight(train, ahead):
    words = (*OVERFLOWING, "data._target_=parts.large_blobs", "scheduler=constant")
    first = ahead(*words, "trainer.max_steps=1")
    assert first.column("train/skipped") == [1]
    assert largest_gap(first.weights, train("optimizer.lr=0").weights) == 0
    run, plain = ahead(*words), train(*words)
    assert run.column("train/skipped") == plain.column("train/skipped")
    assert largest_gap(run.weights, plain.weights) < 0.02


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_each_precision_follows_fp64_and_clips_unscaled_gradients(train, ahead, precision):
    words = (
        "data.size=600",
        "trainer.batch_size=200",
        "optimizer=sgd",
        "trainer.clip_grad_norm=0.2",
    )
    exact = train(*words, "trainer.precision=fp64")
    run = ahead(*words, f"trainer.precision={precision}")
    tolerance = {"fp32": 1e-5, "bf16": 2e-2, "fp16": 3e-3}[precision]
    assert run.column("train/grad_norm") == approx(exact.column("train/grad_norm"), rel=tolerance)
    assert 0 < largest_gap(run.weights, exact.weights) < tolerance / 10
    assert {weight.dtype for weight in run.weights.values()} == {torch.float32}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_running_ahead_resumes_exactly(ahead, interrupt, precision):
    words = ("data._target_=parts.noisy", "model._target_=parts.net", "trainer.max_steps=120")
    words += (
        "trainer.deterministic=true",
        f"trainer.precision={precision}",
        "trainer.eval_every=120",
    )
    interrupt(3)
    assert ahead(*words, folder="run", status=130).checkpoints == [50]
    assert ahead(*words, folder="run").record == ahead(*words).record


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_an_update_reads_nothing_back(ahead, monkeypatch, precision):
    update, calls = eager_engine.update, []

    def watched(learner, given):
        step = given.number
        # The first update also makes the optimizer's state.
        cuda = torch.cuda.is_available() and step > 1
        with pytest.MonkeyPatch.context() as patch:
            for name in ("item", "tolist", "__bool__", "__float__", "__int__") * (step > 1):
                patch.setattr(torch.Tensor, name, None, raising=False)
            try:
                cuda and torch.cuda.set_sync_debug_mode("error")
                calls.append(step)
                return update(learner, given)
            finally:
                cuda and torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(eager_engine, "update", watched)
    run = ahead(*TOKENS, "trainer.max_steps=20", f"trainer.precision={precision}")
    assert run.column("step") == calls == list(range(1, 21))


def test_running_out_of_memory_suggests_the_same_update_in_smaller_batches(train, monkeypatch):
    def full(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(torch.nn.Linear, "forward", full)
    error = train("trainer.batch_size=9", "trainer.gradient_accumulation_steps=2", status=1).err
    assert "trainer.batch_size=3 trainer.gradient_accumulation_steps=6" in error
    assert "Traceback" not in error


@pytest.mark.parametrize(("kind", "kept"), [(torch.AcceleratorError, "failed"), (OSError, "more")])
def test_a_summary_leaves_out_only_cudas_advice(train, monkeypatch, kind, kept):
    monkeypatch.setattr(eager_engine, "update", Mock(side_effect=kind("failed\nand more")))
    assert train(status=1).summary["error"].endswith(kept)


@pytest.mark.gpu
@pytest.mark.slow
@needs_gpu
def test_the_runs_after_a_real_device_side_assert_finish():
    words = ("model._target_=parts.Strays", "+model.by=1000,0", "seed=0,1", "sweep.stack=true")
    words += ("trainer.device=cuda", "trainer.max_steps=30", "hydra.sweep.dir=sweep")
    result = launch("-m", *toy(*words), folder="sweep")
    assert [run.summary["status"] for run in result.runs] == ["failed"] * 2 + ["completed"] * 2
    assert "device-side assert" in result.run(0).summary["error"]
    assert "During handling" not in result.err


@pytest.mark.parametrize("on", [False, True])
def test_the_switches_hold_during_a_run_and_no_longer(train, monkeypatch, on):
    def switches():
        backends = torch.backends
        deterministic = torch.are_deterministic_algorithms_enabled()
        return backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, deterministic

    before, seen, update = switches(), set(), eager_engine.update
    monkeypatch.setattr(
        eager_engine, "update", lambda *given: seen.add(switches()) or update(*given)
    )
    train(f"trainer.tf32={on}", f"trainer.deterministic={on}")
    assert seen == {(on, on, on)}
    assert switches() == before


def test_torchs_newer_tf32_switch_may_have_been_set(train):
    matmul = torch.backends.cuda.matmul
    matmul.fp32_precision = "tf32"
    try:
        train()
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.allow_tf32 = False


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_range_test_runs_where_results_stay_on_the_device(cli, monkeypatch, device):
    monkeypatch.setattr(Placement, "is_async", True)
    assert "Suggested rate" in cli("find-lr", *toy(f"trainer.device={device}")).out


def test_a_task_may_make_its_count_on_the_cpu(train, ahead):
    run, plain = (call("task._target_=parts.Tempered") for call in (ahead, train))
    assert run.column("train/loss") == approx(plain.column("train/loss"), abs=1e-5)


def test_a_callbacks_tensors_come_back_on_their_device(ahead, interrupt):
    words = ("callbacks.a._target_=parts.Shadow", "trainer.deterministic=true")
    interrupt(3)
    ahead(*words, folder="run", status=130)
    assert ahead(*words, folder="run").record == ahead(*words).record


def resident_peak():
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def test_the_summary_has_throughput_and_peak_memory(ahead):
    before = resident_peak()
    summary = ahead("model=mlp", "model.hidden=1000").summary
    assert summary["examples_per_second"] > summary["examples_seen"] / (
        summary["timing"]["seconds"] + 0.001
    )
    if summary["device"] == "cpu":
        # The kernel's two counts are kept apart, and lag each other a little.
        assert 0.95 * before < summary["peak_memory_bytes"] < 1.5 * resident_peak()
    else:
        assert summary["peak_memory_bytes"] == torch.cuda.max_memory_allocated(0)


@pytest.mark.slow
def test_a_compiled_model_keeps_its_names_and_its_results(train, ahead):
    run, plain = ahead("trainer.compile=true", "model=mlp"), train("model=mlp")
    assert largest_gap(run.weights, plain.weights) < 1e-4


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_data_that_does_not_fit_on_the_gpu_gives_the_same_run(train, monkeypatch, workers):
    words = ("trainer.device=cuda", "trainer.deterministic=true", "data.val=5")
    resident = train(*words)
    monkeypatch.setattr(Placement, "free_memory", lambda self: 0)
    assert train(*words, f"trainer.num_workers={workers}").record == resident.record


@pytest.mark.gpu
@needs_gpu
def test_a_stack_on_the_gpu_equals_lone_runs(sweep):
    words = ("trainer.device=cuda", "trainer.precision=fp64", "model=cnn", "lr_scale=1,2")
    stacked, alone = (sweep(*words, f"sweep.stack={stack}") for stack in ("true", "false"))
    for ours, theirs in zip(stacked.runs, alone.runs, strict=True):
        assert ours.summary["stack"]
        assert largest_gap(ours.weights, theirs.weights) < 1e-8


@pytest.mark.gpu
@pytest.mark.slow
@needs_gpu
def test_a_resnet_in_bf16_stacks_on_the_gpu(sweep):
    words = ("trainer.device=cuda", "trainer.precision=bf16", "model=resnet", "seed=0,1")
    words += ("data._target_=stacking_parts.images", "trainer.batch_size=22", "optimizer.lr=1e-3")
    stacked, alone = (sweep(*words, f"sweep.stack={stack}") for stack in ("true", "false"))
    for ours, theirs in zip(stacked.runs, alone.runs, strict=True):
        assert ours.summary["stack"]
        assert ours.column("train/loss") == approx(theirs.column("train/loss"), abs=0.05)


@pytest.mark.parametrize(
    "more",
    [
        ("task.class_weights=balanced", "trainer.sampler=balanced", "trainer.ema=0.5"),
        ("data.kind=labels", "task=multilabel", "param_groups=layer_decay"),
        ("data._target_=cooking.stream", "task.class_weights=[1,3]", "metrics=[top1,auroc]"),
    ],
)
def test_the_recipes_agree_with_the_plain_cpu_path(train, ahead, more):
    words = ("data._target_=cooking.uneven", "trainer.precision=fp64", "trainer.max_steps=60")
    words += ("metrics=[auroc]", "trainer.select=best", "trainer.early_stopping=2")
    words += ("optimizer.lr=0.3", "trainer.eval_every=4", *more)
    run, plain = ahead(*words), train(*words)
    assert run.summary["metrics"] == approx(plain.summary["metrics"], abs=1e-6)
    assert largest_gap(run.weights, plain.weights) < 1e-8


@pytest.mark.parametrize(
    ("given", "spins"),
    [({}, "30000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "ACTIVE"}, None)],
)
def test_the_command_shortens_spinning_unless_the_user_has_chosen(monkeypatch, given, spins):
    monkeypatch.setattr("os.environ", dict(given))
    for name in ("gc", "console"):
        monkeypatch.setattr(f"runner.cli.{name}", Mock())
    monkeypatch.setattr("runner.cli.main", lambda words: os.environ.get("GOMP_SPINCOUNT"))
    with pytest.raises(SystemExit) as ended:
        program()
    assert ended.value.code == spins

"""Class weights, averaging, the best checkpoint, early stopping, samplers and tokens."""

from collections import Counter
from pathlib import Path

import pytest
import torch
import yaml
from pytest import approx
from sklearn.utils.class_weight import compute_class_weight
from test_torchrun import assert_same
from torch import nn
from torch.optim import swa_utils

from runner.optim.layer_decay import by_layer

from cooking import sample
from forked_command import run_forked, run_ranks
from parts import net
from support import at, largest_gap, slow, toy

UNEVEN = ("data._target_=cooking.uneven", "trainer.precision=fp64")
# It overfits within a few updates.
OVERFITS = (
    *UNEVEN,
    "data.size=16",
    "optimizer.lr=0.2",
    "scheduler=constant",
    "trainer.max_steps=40",
)
OVERFITS += ("model._target_=parts.net", "trainer.eval_every=2")
EVERYTHING = ("metrics=[auroc,f1]", "trainer.monitor=val/auroc", "trainer.select=best")
EVERYTHING += ("trainer.early_stopping=3", "trainer.ema=0.5", "task.label_smoothing=0.1")
EVERYTHING += ("param_groups=layer_decay", "trainer.gradient_accumulation_steps=2")
DRAWN = ("task.class_weights=balanced", "trainer.sampler=balanced")


@pytest.mark.parametrize("weights", ["balanced", "[1,2,3,4,5,6,0.5]"])
@pytest.mark.parametrize(("batch", "accumulation"), [(60, 1), (7, 9), (1, 60)])
def test_weights_and_smoothing_give_torchs_full_batch_gradient(train, weights, batch, accumulation):
    words = (
        *UNEVEN,
        "data.kind=many",
        "optimizer=sgd",
        "optimizer.momentum=0",
        "scheduler=constant",
    )
    words += (f"task.class_weights={weights}", "task.label_smoothing=0.2", "trainer.max_steps=1")
    words += (f"trainer.batch_size={batch}", f"trainer.gradient_accumulation_steps={accumulation}")
    before, run = (train(*words, "optimizer.weight_decay=0", f"optimizer.lr={lr}") for lr in (0, 1))

    x, y = sample("many", 60, 0)
    each = compute_class_weight("balanced", classes=y.unique().numpy(), y=y.numpy())
    each = torch.tensor(each if weights == "balanced" else eval(weights), dtype=torch.float64)
    start = [value.requires_grad_() for value in before.weights.values()]
    logits = nn.functional.linear(x, *start)
    loss = nn.functional.cross_entropy(logits, y, each, label_smoothing=0.2)
    for old, new, gradient in zip(
        start, run.weights.values(), torch.autograd.grad(loss, start), strict=True
    ):
        assert (old - new - gradient).abs().max() < 1e-12
    assert run.column("train/loss") == [approx(loss.item(), abs=1e-12)]
    assert run.column("train/acc") == [approx((logits.argmax(1) == y).double().mean().item())]


def test_multilabel_is_torchs_binary_cross_entropy(train):
    run = train(*UNEVEN, "data.kind=labels", "task=multilabel")
    x, y = sample("labels", 71, 2)
    logits = nn.functional.linear(x, *run.weights.values())
    loss = nn.functional.binary_cross_entropy_with_logits(logits, y.double())
    found = run.summary["metrics"]
    assert found["test/loss"] == approx(loss.item(), abs=1e-12)
    assert found["test/acc"] == approx(((logits > 0) == y).double().mean().item())


def loss_under(weights, size, seed):
    model = net((5,), 2).double().eval()
    model.load_state_dict(weights)
    x, y = sample("binary", size, seed)
    return nn.functional.cross_entropy(model(x), y).item()


def test_uncorrected_averaged_weights_are_torchs_and_training_does_not_see_them(train):
    run = train(
        *OVERFITS,
        "trainer.ema=0.9",
        "trainer.ema_bias_correction=false",
        "trainer.recompute_batch_norm=false",
        "callbacks.k._target_=cooking.Keeps",
    )
    model = net((5,), 2).double()
    averaged = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
    for weights in torch.load("kept.pt"):
        model.load_state_dict(weights)
        averaged.update_parameters(model)
    assert largest_gap(run.weights, averaged.module.state_dict()) == 0
    assert run.column("val/loss")[-1] == approx(loss_under(run.weights, 83, 1), abs=1e-12)
    assert run.column("train/cur_loss") == train(*OVERFITS).column("train/cur_loss")


@pytest.mark.parametrize("averaging", ["trainer.ema=0.9", "optimizer=schedule_free"])
def test_batch_norm_statistics_are_those_of_the_averaged_weights(train, averaging):
    words = (*OVERFITS, averaging, "trainer.batch_size=16", "model.dropout=0")
    run, model = train(*words), net((5,), 2, dropout=0).double()
    model.load_state_dict(run.weights)
    swa_utils.update_bn([sample("binary", 16, 0)[0]], model)
    assert largest_gap(run.weights, model.state_dict()) < 1e-12
    assert run.column("val/loss")[-1] == approx(loss_under(run.weights, 83, 1), abs=1e-12)
    stale = train(*words, "trainer.recompute_batch_norm=false")
    assert largest_gap(stale.weights, run.weights) > 0.01
    assert stale.column("train/cur_loss") == run.column("train/cur_loss")


def test_a_stored_run_goes_on_averaging_as_it_began(train, cli, interrupt):
    words = (*OVERFITS, "trainer.ema=0.9", "trainer.max_steps=6")
    old = ("trainer.ema_bias_correction=false", "trainer.recompute_batch_norm=false")
    interrupt(3)
    run = train(*words, *old, status=130)
    # As a release without these keys wrote it.
    config = yaml.safe_load((run.folder / "config.yaml").read_text())
    del config["trainer"]["ema_bias_correction"], config["trainer"]["recompute_batch_norm"]
    (run.folder / "config.yaml").write_text(yaml.safe_dump(config))
    assert cli("resume", run.folder).status == 0
    assert run.record == train(*words, *old).record != train(*words).record


@pytest.mark.parametrize("more", [(), ("trainer.ema=0.5",), ("optimizer=schedule_free",)])
def test_the_best_evaluation_gives_the_model_the_test_and_the_summary(train, more):
    run = train(*OVERFITS, "trainer.select=best", *more)
    best = min((row for row in run.rows if "val/loss" in row), key=lambda row: row["val/loss"])
    summary, found = run.summary, run.summary["metrics"]
    assert (summary["selected_step"], summary["steps"]) == (best["step"], 40)
    assert best["step"] < 40
    assert (found["val/loss"], found["train/loss"]) == (best["val/loss"], best["train/loss"])
    assert found["val/loss"] == approx(loss_under(run.weights, 83, 1), abs=1e-12)
    assert found["test/loss"] == approx(loss_under(run.weights, 71, 2), abs=1e-12)


def test_early_stopping_counts_evaluations_since_the_best_and_ends_completed(train):
    words = (
        "data._target_=parts.blobs",
        "data.val=3",
        "trainer.max_steps=9",
        "trainer.eval_every=1",
    )
    words += ("callbacks.c._target_=cooking.Says", "callbacks.c.values=[5,4,4,3,3.5,3,9,1,0]")
    run = train(*words, "trainer.monitor=own/error", "trainer.early_stopping=3")
    assert (run.summary["status"], run.summary["steps"], len(run.rows)) == ("completed", 7, 7)
    assert "Stopped early" in run.out
    more = ("trainer.monitor=own/error", "trainer.monitor_mode=max", "trainer.select=best")
    assert train(*words, *more).summary["selected_step"] == 7


@pytest.mark.parametrize(
    ("how", "together"),
    [
        (("sweep.stack=true", "optimizer.lr=0.01,0.1,0.3"), "in 1 stack"),
        (
            ("sweep.stack=false", "scheduler=wsd", "scheduler.decay=10%,50%,80%"),
            "share their first",
        ),
    ],
)
@pytest.mark.parametrize("select", ["best", *slow("last")])
def test_runs_that_train_together_stop_and_select_as_they_do_alone(sweep, how, together, select):
    words = (*OVERFITS, "trainer.early_stopping=4", f"trainer.select={select}", *DRAWN, *how)
    words += ("sweep.workers=1", "metrics=[auroc]", "scheduler.warmup=0")
    swept, alone = sweep(*words), sweep(*words, "sweep.stack=false", "sweep.share_prefix=false")
    assert together in swept.out
    assert min(run.summary["steps"] for run in swept.runs) < 40
    for ours, theirs in zip(swept.runs, alone.runs, strict=True):
        assert ours.summary["selected_step"] == theirs.summary["selected_step"]
        assert ours.summary["steps"] == theirs.summary["steps"]
        assert ours.summary["metrics"] == approx(theirs.summary["metrics"], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "data", [DRAWN, ("data._target_=cooking.stream", "task.class_weights=[1,3]")]
)
def test_with_everything_on_a_run_stopped_at_any_step_resumes_bit_for_bit(train, interrupt, data):
    words = (*OVERFITS, *EVERYTHING, *data)
    whole = train(*words)
    assert whole.summary["selected_step"] < whole.summary["steps"] < 40
    for step in range(1, whole.summary["steps"]):
        interrupt(step)
        train(*words, folder="broken", status=130)
    resumed = train(*words, folder="broken")
    assert resumed.record == whole.record
    assert resumed.summary["metrics"] == whole.summary["metrics"]

    # As after a kill between its last checkpoint and its end.
    summary = resumed.folder / "summary.json"
    summary.write_text(summary.read_text().replace('"completed"', '"running"'))
    assert train(*words, folder="broken").record == whole.record


@pytest.mark.slow
@pytest.mark.parametrize(
    "data", [DRAWN, ("data._target_=cooking.stream", "task.class_weights=[1,3]")]
)
def test_with_everything_on_two_processes_equal_one(train, data):
    words = (*OVERFITS, *EVERYTHING, *data, "model.norm=false", "model.dropout=0")
    result = run_ranks(*toy(*words, "trainer.batch_size=2", "hydra.run.dir=two"))
    assert result.status == 0, result.err
    assert_same(at("two"), train(*words))


@pytest.mark.slow
@pytest.mark.parametrize("data", [DRAWN, ("data._target_=cooking.stream",)])
def test_with_everything_on_kills_change_nothing(train, data):
    words = (*OVERFITS, *EVERYTHING, *data, "callbacks.die._target_=cooking.Dies")
    words += ("trainer.checkpoint_every=3",)
    whole = train(*words)
    # Between two checkpoints, just after one, and in the last update.
    for step in (5, 7, whole.summary["steps"]):
        killed = run_forked(*toy(*words, "hydra.run.dir=killed"), env={"DIE_AT": str(step)})
        assert killed.status == -9
    assert train(*words, folder="killed").record == whole.record


def test_a_branch_of_a_run_that_stopped_early_goes_on(train):
    parent = train(*OVERFITS, "trainer.early_stopping=2")
    branch = train(*OVERFITS, "trainer.early_stopping=2", f"branch_from={parent.folder}")
    assert branch.summary["steps"] >= parent.summary["steps"] + 6


def seen(train, *words):
    Path("seen").unlink(missing_ok=True)
    train("task._target_=cooking.notes_batches", "trainer.batch_size=500", *words)
    return list(map(int, Path("seen").read_text().split()))


def test_a_sampler_draws_classes_alike_or_by_the_datas_weights(train):
    balanced = ("data._target_=cooking.uneven", "data.size=2000", "trainer.sampler=balanced")
    drawn = seen(train, *balanced)
    assert sample("binary", 2000, 0)[1].double().mean() < 0.25
    assert (len(drawn), sum(drawn) / 4000) == (4000, approx(0.5, abs=0.03))
    assert drawn[:2000] != drawn[2000:]
    assert drawn == seen(train, *balanced) != seen(train, *balanced, "seed=1")

    weights = [n % 3 for n in range(10)]
    words = ("data._target_=cooking.numbered", f"data.weights={weights}", "trainer.max_epochs=150")
    counts = Counter(seen(train, *words, "trainer.sampler=weights", "trainer.val_fraction=0.3"))
    assert len(counts) < 7
    shares = {row: weights[row] / sum(weights[r] for r in counts) for row in counts}
    assert {row: count / 1050 for row, count in counts.items()} == approx(shares, abs=0.04)


def test_layer_decay_lowers_each_layers_rate_and_spares_biases_their_decay(train):
    words = (*UNEVEN, "model._target_=parts.net", "model.norm=false", "optimizer=sgd")
    words += ("trainer.max_steps=1", "scheduler=constant", "optimizer.weight_decay=0.5")
    start = train(*words, "optimizer.lr=0").weights
    even = train(*words, "param_groups=no_decay").weights
    run = train(*words, "param_groups=layer_decay", "param_groups.layer_decay.factor=0.25")
    for name, value in run.weights.items():
        share = 0.25 if name.startswith("0.") else 1
        assert torch.allclose(value - start[name], share * (even[name] - start[name]), atol=1e-14)


def test_embeddings_blocks_and_the_head_are_the_layers():
    model = nn.Module()
    model.tokens, model.places = nn.Embedding(3, 2), nn.Embedding(3, 2)
    model.blocks = nn.ModuleList(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in "ab")
    model.norm, model.head = nn.LayerNorm(2), nn.Linear(2, 3)
    model.head.weight = model.tokens.weight
    groups = by_layer([{"params": list(model.parameters())}], model, 0.5, 8)
    rates = {p: group["lr"] for group in groups for p in group["params"]}
    parts = (model.tokens, model.places, *model.blocks, model.norm)
    assert [{rates[p] for p in part.parameters()} for part in parts] == [{1}, {1}, {2}, {4}, {8}]


TOKENS = (
    "data._target_=parts.tokens",
    "model._target_=parts.token_model",
    "trainer.val_fraction=0.1",
)


def test_tokens_become_updates_rounded_up(train, sweep, cli, interrupt):
    # An update has 4 examples of 6 tokens.
    in_tokens = (
        "trainer.max_steps=0.24ktok",
        "scheduler.warmup=49tok",
        "trainer.eval_every=1.2e2 tok",
    )
    in_updates = train(
        *TOKENS, "trainer.max_steps=10", "scheduler.warmup=3", "trainer.eval_every=5"
    )
    interrupt(4)
    run = train(*TOKENS, *in_tokens, status=130)
    assert "warmup 49tok = 3" in run.out
    assert cli("resume", run.folder).status == 0
    assert run.record == in_updates.record
    compared = cli("compare", run.folder, in_updates.folder, "--out", "out", folder=Path("out"))
    assert [run["status"] for run in compared.comparison["excluded"]] == ["duplicate"]

    interrupt(2)
    swept = sweep(*TOKENS, *in_tokens, "trainer.batch_size=4,8", status=130)
    assert cli("resume", swept.folder).status == 0
    assert [run.summary["steps"] for run in swept.runs] == [10, 5]
    assert len(swept.entries) == 2
    assert sweep(*TOKENS, *in_tokens, "trainer.batch_size=4,8", folder=swept.folder).runs[1:]


@pytest.mark.parametrize(
    ("more", "named"),
    [
        (["task.class_weights=balanced", "model.num_classes=4"], "class 3 has no training example"),
        (["trainer.sampler=balanced", "model.num_classes=4"], "class 3 has no training example"),
        (["task.class_weights=[1,2]"], "has 2 classes, and the model 3"),
        (["task.class_weights=[1,0,1]"], "above 0"),
        (["task.class_weights=balance"], "Use balanced"),
        (["trainer.sampler=weights"], "returns no 'weights'"),
        (["data._target_=cooking.numbered", "data.weights=[1,2]"], "10 finite numbers"),
        (["trainer.sampler=balanced", *TOKENS], "one class for each example"),
        (["trainer.ema=1"], "trainer.ema=1"),
        (["trainer.ema=0.9", "optimizer=schedule_free"], "averages the weights itself"),
        (["param_groups=layer_decay", "optimizer=prodigy"], "chooses its own"),
        (["scheduler.warmup=2tok"], "not sequences of token ids"),
        ([*TOKENS, "trainer.max_steps=48tok", "scheduler=wsd", "scheduler.warmup=1ktok"], "1ktok"),
    ],
)  # fmt: skip
def test_a_mistake_is_refused_and_leaves_nothing(train, more, named):
    run = train(*more, status=2)
    assert named in run.err
    assert not run.folder.exists()

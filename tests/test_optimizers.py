import math
from functools import partial
from pathlib import Path

import dadaptation
import prodigyopt
import pytest
import schedulefree
import torch
from pytest import approx
from torch.optim import lr_scheduler
from transformers.optimization import Adafactor

from runner import models
from runner.optim import ReferenceAdamW

import parts
from support import largest_gap

SHARED = ("model=mlp", "model.hidden=8", "trainer.precision=fp64", "trainer.shuffle=false")
ADAPTIVE = {"weight_decay": 0.01, "decouple": True, "use_bias_correction": True}


def muon(model):
    hidden = [model.stem.weight, model.middle.weight]
    rest = [model.stem.bias, model.middle.bias, *model.head.parameters()]
    keys = {"weight_decay": 0.01, "adjust_lr_fn": "match_rms_adamw"}
    return [torch.optim.Muon(hidden, **keys), torch.optim.AdamW(rest)]


MAKERS = {
    "torch_adamw": torch.optim.AdamW,
    "reference_adamw": partial(ReferenceAdamW, weight_decay=0.01),
    "sgd": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "adafactor": partial(Adafactor, lr=0.05, relative_step=False),
    "dadapt_adam": partial(dadaptation.DAdaptAdam, **ADAPTIVE),
    "prodigy": partial(prodigyopt.Prodigy, safeguard_warmup=True, **ADAPTIVE),
    "schedule_free": partial(schedulefree.AdamWScheduleFree, weight_decay=0.01),
    "muon": None,
}


@pytest.fixture
def model(train):
    """The model that the runs here start from."""
    model = models.mlp((5,), 3, hidden=8).double()
    model.load_state_dict(train(*SHARED, "optimizer.lr=0").weights)
    return model


def bare_loop(model, optimizers, schedulers, updates=50):
    """Returns the first optimizer's first group as it was for each update."""
    inputs, targets = parts.points(12, 0)
    groups = []
    for step in range(updates):
        rows = slice(step % 3 * 4, step % 3 * 4 + 4)
        model.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs[rows].double()), targets[rows]).backward()
        groups.append(dict(optimizers[0].param_groups[0]))
        for stepper in (*optimizers, *schedulers):
            stepper.step()
    return groups


@pytest.mark.parametrize("name", MAKERS)
def test_fifty_updates_equal_a_bare_loop_with_the_makers_class(train, model, name):
    keys = ("scheduler=linear", "scheduler.warmup=0", "trainer.max_steps=50", "data.val=3")
    run = train(*SHARED, f"optimizer={name}", *keys)
    optimizers = muon(model) if name == "muon" else [MAKERS[name](model.parameters())]
    getattr(optimizers[0], "train", list)()
    schedulers = [lr_scheduler.LambdaLR(each, lambda t: 1 - t / 50) for each in optimizers]
    groups = bare_loop(model, optimizers, schedulers)
    getattr(optimizers[0], "eval", list)()
    assert largest_gap(run.weights, model.state_dict()) < 1e-9
    assert run.column("lr/d*lr") == approx([g["d"] * g["lr"] for g in groups if "d" in g])


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.slow
def test_the_shipped_settings_train_the_default_task(cli, name):
    words = (f"optimizer={name}", "trainer.max_epochs=10", "logger=none", "hydra.run.dir=run")
    assert cli(*words, folder=Path("run")).summary["metrics"]["test/acc"] > 0.5


def test_schedule_free_is_evaluated_at_the_weights_that_it_saves(train, model):
    run = train(*SHARED, "optimizer=schedule_free", "optimizer.lr=0.1", "data.val=6")
    model.load_state_dict(run.weights)
    inputs, targets = parts.points(6, 1)
    loss = torch.nn.functional.cross_entropy(model(inputs.double()), targets)
    assert run.column("val/loss")[-1] == approx(loss.item(), rel=1e-12)


def test_adafactor_reports_the_rate_that_it_used(train, model):
    shared = (*SHARED, "optimizer=adafactor", "scheduler=adafactor")
    run = train(
        *(*shared, "optimizer.warmup_init=true", "optimizer.scale_parameter=false"),
        *("trainer.gradient_accumulation_steps=8", "trainer.max_steps=3"),
    )
    assert run.column("lr") == approx([1e-6, 2e-6, 3e-6])
    scaled = train(*shared, "trainer.max_steps=50")
    assert scaled.column("lr")[0] == approx(0.01 * model.stem.weight.square().mean().sqrt().item())
    bare_loop(model, [Adafactor(model.parameters())], [])
    assert largest_gap(scaled.weights, model.state_dict()) < 1e-9


def test_a_missing_extra_gives_the_install_command(train, monkeypatch):
    monkeypatch.setattr("runner.training.checks.job.find_spec", lambda name: None)
    assert "pip install prodigyopt" in train("optimizer=prodigy", status=2).err


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("OneCycleLR", "{}", {"max_lr": 0.05, "total_steps": 20}),
        ("CosineAnnealingLR", "{}", {"T_max": 20}),
        ("CosineAnnealingWarmRestarts", "{T_0:3,T_mult:2}", {"T_0": 3, "T_mult": 2}),
        (
            "CyclicLR",
            "{base_lr:0.01,step_size_up:4}",
            {"base_lr": 0.01, "max_lr": 0.05, "step_size_up": 4},
        ),
        ("torch.optim.lr_scheduler.StepLR", "{step_size:6}", {"step_size": 6}),
    ],
)
def test_torchs_schedulers_give_torchs_rates_and_weights(train, model, name, ours, theirs):
    keys = ("scheduler=torch", f"scheduler.name={name}", f"scheduler.args={ours}")
    run = train(*SHARED, *keys, "optimizer.lr=0.05", "trainer.max_steps=20")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = getattr(lr_scheduler, name.rpartition(".")[2])(optimizer, **theirs)
    assert run.column("lr") == [g["lr"] for g in bare_loop(model, [optimizer], [scheduler], 20)]
    assert largest_gap(run.weights, model.state_dict()) < 1e-9


def test_torchs_plateau_sees_each_evaluation(train):
    keys = ("scheduler=torch", "scheduler.name=ReduceLROnPlateau", "scheduler.args.patience=1")
    run = train(
        *keys, "data.val=9", "optimizer.lr=2", "trainer.max_steps=30", "trainer.eval_every=2"
    )
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2)
    scheduler, expected = lr_scheduler.ReduceLROnPlateau(optimizer, patience=1), []
    for loss in run.column("val/loss"):
        expected += [optimizer.param_groups[0]["lr"]] * 2
        scheduler.step(loss)
    assert run.column("lr") == expected
    assert expected[-1] < 2


def test_a_torch_scheduler_may_step_once_an_epoch(train):
    keys = ("scheduler=torch", "scheduler.name=StepLR", "scheduler.args.step_size=1")
    run = train(*keys, "scheduler.interval=epoch", "optimizer.lr=1")
    assert run.column("lr") == [1, 1, 1, 0.1, 0.1, 0.1]


def test_a_sequence_runs_its_phases_in_turn(train):
    phases = (
        "[{name:constant,length:50%,warmup:2},{name:linear,length:2,warmup:0,peak:40%,min_lr:0.1}]"
    )
    run = train(
        "scheduler=sequence", f"scheduler.phases={phases}", "optimizer.lr=1", "trainer.max_steps=7"
    )
    assert run.column("lr") == approx([0, 0.5, 1, 1, 0.4, 0.25, 0.1])


@pytest.mark.parametrize("name", ["torch_adamw", "sgd"])
def test_one_cycle_moves_momentum_as_torchs_does(train, model, name):
    keys = ("scheduler.cycle_momentum=true", "scheduler.warmup=6", "trainer.max_steps=20")
    run = train(*SHARED, f"optimizer={name}", "optimizer.lr=0.05", *keys)
    optimizer = MAKERS[name](model.parameters())
    bare_loop(
        model, [optimizer], [lr_scheduler.OneCycleLR(optimizer, 0.05, 21, pct_start=1 / 3)], 20
    )
    assert largest_gap(run.weights, model.state_dict()) < 1e-9


@pytest.mark.parametrize(
    "head",
    [
        ["param_groups.head.optimizer=sgd", "param_groups.head.scheduler={name:cosine,warmup:0}"],
        [
            "+optimizer@param_groups.head.optimizer=sgd",
            "+scheduler@param_groups.head.scheduler=cosine",
            "param_groups.head.scheduler.warmup=0",
        ],
    ],
)
def test_two_optimizers_each_follow_their_own_schedule(train, model, head):
    main = ("scheduler=linear", "scheduler.warmup=0", "trainer.max_steps=50")
    run = train(*SHARED, *main, "param_groups.head.match=[head.*]", *head)
    body = torch.optim.AdamW([*model.stem.parameters(), *model.middle.parameters()])
    top = MAKERS["sgd"](model.head.parameters())
    schedulers = [lr_scheduler.LinearLR(body, 1, 0, 50), lr_scheduler.CosineAnnealingLR(top, 50)]
    bare_loop(model, [body, top], schedulers)
    assert largest_gap(run.weights, model.state_dict()) < 1e-9
    assert run.column("lr/head") == approx(
        [0.05 + 0.05 * math.cos(math.pi * t / 50) for t in range(50)]
    )


@pytest.mark.parametrize("rate", ["10%", "0.1"])
@pytest.mark.parametrize(
    "schedule",
    ["scheduler=one_cycle", "scheduler.min_lr=0.3", "scheduler=piecewise scheduler.spec=1:2,0.5"],
)
def test_groups_at_ten_to_one_stay_so(train, schedule, rate):
    group = f"param_groups.slow={{match:[*.bias],lr:{rate}}}"
    run = train(*schedule.split(), "optimizer.lr=1", "lr_scale=2", group)
    assert run.column("lr/slow") == approx([lr / 10 for lr in run.column("lr")])
    assert max(run.column("lr")) == 2


def test_the_preset_spares_biases_from_decay(train, model):
    keys = ("scheduler=constant", "trainer.max_steps=50", "optimizer.weight_decay=3")
    run = train(*SHARED, "+param_groups=no_decay", *keys)
    weights, biases = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    groups = [{"params": weights, "weight_decay": 3}, {"params": biases, "weight_decay": 0}]
    bare_loop(model, [torch.optim.AdamW(groups)], [])
    assert largest_gap(run.weights, model.state_dict()) < 1e-9


def test_frozen_parameters_stay_frozen_in_a_group(train):
    frozen = "model._target_=parts.mostly_frozen"
    before = train(frozen, "optimizer.lr=0").weights
    after = train(frozen, "optimizer.lr=0", "param_groups.all={match:[*],lr:0.1}").weights
    assert [name for name in before if not before[name].equal(after[name])] == ["2.bias"]


def test_parameters_that_no_optimizer_holds_do_not_pass_in_silence(train):
    assert "only the model's are trained" in train("task._target_=parts.Tempered").err
    words = ("model._target_=parts.mostly_frozen", "callbacks.a._target_=parts.Thaws")
    assert "0.weight was unfrozen" in train(*words, status=2).err


def test_a_torch_scheduler_that_never_acts_gets_a_warning(train):
    words = ("scheduler=torch", "scheduler.name=MultiStepLR")
    assert "never changes the rate" in train(*words, "scheduler.args.milestones=[0.3]").err
    assert train(*words, "scheduler.args.milestones=[3]").err == ""

import pytest
import torch
from pytest import approx

import parts
from support import largest_gap

PLAIN_SGD = ("optimizer=sgd", "optimizer.momentum=0", "optimizer.lr=1", "scheduler=constant")


def scripted(rows, accumulation=1):
    """One item a batch, each (count, mean loss, mean gradient, accuracy)."""
    return (
        *("data._target_=parts.table", f"data.train={rows}", "model._target_=parts.Weight"),
        *("task._target_=parts.scripted", "trainer.shuffle=false", "trainer.precision=fp64"),
        *("trainer.batch_size=1", f"trainer.gradient_accumulation_steps={accumulation}"),
        *("trainer.max_epochs=1", *PLAIN_SGD),
    )


@pytest.mark.parametrize("accumulation", [1, 4])
def test_accumulation_does_not_stretch_the_schedule(train, accumulation):
    run = train(
        *("scheduler=linear", "scheduler.warmup=2", "optimizer.lr=1", "trainer.max_steps=6"),
        f"trainer.gradient_accumulation_steps={accumulation}",
    )
    assert run.column("lr") == [0, 0.5, 1, 0.75, 0.5, 0.25]


def test_updates_and_examples_are_counted(train):
    run = train(
        *("data.size=9", "trainer.batch_size=2", "trainer.gradient_accumulation_steps=2"),
        "trainer.max_epochs=3",
    )
    assert run.column("step") == list(range(1, 10))
    assert run.column("epoch") == [1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert run.summary["examples_seen"] == 27
    assert (run.summary["planned_steps"], run.summary["examples_per_update"]) == (9, 4)


def test_too_little_data_still_makes_one_update_an_epoch(train):
    assert train("trainer.gradient_accumulation_steps=4").column("epoch") == [1, 2]


def test_batches_are_weighted_by_their_count(train):
    run = train(*scripted([[10, 1, 1, 0], [100, 3, 3, 0]], accumulation=2))
    assert run.column("train/cur_loss") == approx([310 / 110])
    assert run.weights["w"].item() == approx(-310 / 110)


def test_a_short_last_update_is_not_divided_by_the_accumulation(train):
    run = train(*scripted([[4, 2, 3, 0]] * 5, accumulation=2), "optimizer.lr=0")
    assert run.column("train/cur_loss") == [2, 2, 2]
    assert run.column("train/grad_norm") == [3, 3, 3]


@pytest.mark.parametrize(("gradients", "norm", "moved"), [((20, -19), 0.5, 0.5), ((20, 0), 10, 1)])
def test_clipping_applies_once_to_the_whole_gradient(train, gradients, norm, moved):
    run = train(*scripted([[1, 0, g, 0] for g in gradients], 2), "trainer.clip_grad_norm=1")
    assert run.weights["w"].item() == approx(-moved)
    assert run.column("train/grad_norm") == [norm]


def test_a_batch_with_nothing_counted_adds_nothing(train):
    run = train(*scripted("[[0,nan,nan,0],[2,1,3,0]]", accumulation=2))
    assert run.weights["w"].item() == -3
    assert run.column("train/loss") == [1]


def test_an_update_with_nothing_counted_changes_nothing(train):
    run = train(*scripted([[1, 1, 3, 0], [0, 0, 0, 0]]), "optimizer.momentum=0.9")
    assert run.weights["w"].item() == -3
    assert run.column("train/cur_loss") == [1, None]
    assert run.column("train/loss") == [1, 1]


def test_accuracy_is_weighted_by_count(train):
    rows = [[256, 0, 0, 0.7], [256, 0, 0, 0.8], [10, 0, 0, 0.9]]
    metrics = train(*scripted(rows), f"data.val={rows}").summary["metrics"]
    assert (metrics["train/acc"], metrics["val/acc"]) == approx((0.7529, 0.7529), abs=1e-4)


def test_running_means_start_again_each_epoch(train):
    run = train(*scripted([[1, 1, 0, 0], [1, 3, 0, 0]]), "trainer.max_epochs=2")
    assert run.column("train/loss") == [1, 2, 1, 2]


@pytest.mark.parametrize(
    "problem",
    [
        ("data.size=400", "model=mlp"),
        ("data.size=230", "model=mlp"),
        ("data._target_=parts.tokens", "model._target_=parts.token_model"),
    ],
    ids=["even", "short last update", "unequal token counts"],
)
def test_accumulating_four_batches_equals_one_large_one(train, problem):
    shared = (*problem, "trainer.precision=fp64", "trainer.max_steps=100", "optimizer.lr=0.01")
    whole = train(*shared, "trainer.batch_size=100")
    split = train(*shared, "trainer.batch_size=25", "trainer.gradient_accumulation_steps=4")
    assert largest_gap(whole.weights, split.weights) < 1e-9
    assert whole.column("train/loss") == approx(split.column("train/loss"), abs=1e-9)
    assert whole.column("train/loss")[-1] < whole.column("train/loss")[0] - 0.1


def test_the_loop_equals_a_bare_one(train):
    shared = ("trainer.precision=fp64", "trainer.shuffle=false", "scheduler=linear")
    start = train(*shared, "optimizer.lr=0").weights
    run = train(*shared, "optimizer.lr=0.1", "scheduler.warmup=0", "trainer.clip_grad_norm=0.5")
    model = torch.nn.Linear(5, 3).double()
    model.load_state_dict({name.removeprefix("head."): value for name, value in start.items()})
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 6)
    inputs, targets = parts.points(12, 0)
    for x, y in [*zip(inputs.double().split(4), targets.split(4), strict=True)] * 2:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
    assert largest_gap(run.weights, model.state_dict(prefix="head.")) < 1e-12


RANDOM = ("data._target_=parts.noisy", "model._target_=parts.net", "trainer.val_fraction=0.3")


def test_a_seed_settles_everything_whatever_the_workers(train):
    first = train(*RANDOM)
    assert train(*RANDOM).record == first.record
    assert train(*RANDOM, "trainer.num_workers=2").record == first.record
    assert train(*RANDOM, "seed=1").rows != first.rows


def test_evaluating_does_not_disturb_training(train):
    often, seldom = (train(*RANDOM, f"trainer.eval_every={every}") for every in (1, "100%"))
    assert largest_gap(often.weights, seldom.weights) == 0


def test_each_epoch_takes_every_example_once_in_a_new_order(train):
    run = train(
        *scripted([[row] for row in range(8)]),
        "task._target_=parts.seen",
        "trainer.shuffle=true",
        "trainer.max_epochs=2",
    )
    taken = run.column("train/cur_loss")
    assert sorted(taken[:8]) == sorted(taken[8:]) == [2**row for row in range(8)]
    assert taken[:8] != taken[8:]


def test_validation_noise_is_not_redrawn_but_training_noise_is(train):
    run = train(*RANDOM[::2], "optimizer.lr=0", "trainer.batch_size=12", "trainer.max_epochs=4")
    assert len(run.column("val/loss")) == 4
    assert len(set(run.column("val/loss"))) == 1
    assert len(set(run.column("train/cur_loss"))) == 4


def test_held_out_examples_come_from_the_unaugmented_copy(train):
    shared = ("trainer.val_fraction=0.3", "optimizer.lr=0")
    augmented = train(*shared, "data._target_=parts.noisy", "data.plain_copy=true")
    assert augmented.column("val/loss") == train(*shared).column("val/loss")


def test_held_out_splits_are_apart_and_the_same_for_every_seed(train):
    def splits(seed):
        run = train(
            *scripted([[row] for row in range(10)]),
            *("task._target_=parts.seen", "trainer.batch_size=10", f"seed={seed}"),
            *("trainer.val_fraction=0.2", "trainer.test_fraction=0.3"),
        )
        return [int(run.summary["metrics"][f"{name}/loss"]) for name in ("train", "val", "test")]

    assert splits(0) == splits(1)
    assert [taken.bit_count() for taken in splits(0)] == [5, 2, 3]
    assert sum(splits(0)) == 2**10 - 1


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        (["trainer.max_steps=31"], [*range(3, 31, 3), 31]),
        (["trainer.max_steps=11"], [2, 4, 6, 8, 10, 11]),
        (["trainer.max_steps=11", "trainer.eval_every=2ep"], [6, 11]),
    ],
)
def test_when_evaluations_happen(train, keys, steps):
    assert [row["step"] for row in train("data.val=3", *keys).rows if "val/acc" in row] == steps


@pytest.mark.parametrize("bad", ["[1,inf,0,0]", "[1,1,nan,0]"])
def test_a_non_finite_loss_or_gradient_ends_the_run(train, bad):
    run = train(*scripted(f"[[1,1,1,0],{bad},[1,1,1,0]]"), status=1)
    assert (run.summary["status"], run.summary["steps"]) == ("diverged", 2)
    assert run.column("step") == [1, 2]
    assert None in run.rows[-1].values()
    assert "Diverged" in run.out


def test_fp16_skips_an_overflow_and_uses_up_its_step(train):
    run = train(
        "trainer.precision=fp16",
        "scheduler=linear",
        "scheduler.warmup=0",
        "optimizer.lr=6",
        "trainer.batch_size=1",
        "trainer.max_steps=6",
        "optimizer=sgd",
    )
    skipped = [row["train/grad_norm"] is None for row in run.rows]
    assert 0 < sum(skipped) < 6
    assert run.column("train/skipped") == [sum(skipped[: n + 1]) for n in range(6)]
    assert run.column("lr") == approx([6, 5, 4, 3, 2, 1])


def test_callbacks_run_around_each_update_and_after_whole_epochs(train):
    parts.Calls.log.clear()
    run = train(
        *scripted([[1, 0, 1, 0], [1, 0, 2, 0]]),
        *("trainer.max_steps=3", "callbacks.calls._target_=parts.Calls"),
    )
    assert parts.Calls.log == [
        *(("before", 1, 1, 1.0, 0), ("after", "from step 1", -1)),
        *(("before", 2, 1, 1.0, -1), ("after", "from step 2", -3), ("epoch", 1)),
        *(("before", 3, 2, 1.0, -3), ("after", "from step 3", -4)),
    ]
    assert run.column("w") == [-1, -3, -4]


def test_plateau_sees_each_evaluation_once(train):
    run = train(
        *scripted([[1, 1, 0, 0]]),
        *("data.val=[[1,1,0,0]]", "scheduler=plateau", "scheduler.patience=1"),
        *("trainer.max_steps=12", "trainer.eval_every=2"),
    )
    assert run.column("lr") == approx([1] * 6 + [0.1] * 4 + [0.01] * 2)


@pytest.mark.parametrize("tensor", [False, True])
def test_a_users_groups_keep_their_ratio(train, monkeypatch, tensor):
    used, step = [], torch.optim.SGD.step

    def spy(self):
        used.append([float(group["lr"]) for group in self.param_groups])
        step(self)

    monkeypatch.setattr(torch.optim.SGD, "step", spy)
    run = train(
        *("optimizer._target_=parts.sgd_with_groups", f"optimizer.tensor={tensor}"),
        *("optimizer.lr=1", "scheduler=linear", "scheduler.warmup=0", "trainer.max_steps=4"),
    )
    assert run.column("lr") == [1, 0.75, 0.5, 0.25]
    assert used == [approx([rate, rate / 10]) for rate in (1, 0.75, 0.5, 0.25)]


def test_accuracy_over_a_vocabulary_takes_the_first_of_equal_logits():
    from runner.tasks import classification

    logits = torch.zeros(4, 100)
    logits[:3, [7, 90]] = 1
    result = classification()(lambda x: x, (logits, torch.tensor([7, 7, 90, 0])))
    assert result.metrics["acc"] == 3


@pytest.mark.parametrize(
    ("keys", "average"),
    [
        ("trainer.ema=0.5", (-1 - 2 * 2 - 4 * 3) / 7),
        ("trainer.ema=0.999999", -2),
        ("trainer.ema=0", -3),
        ("trainer.ema=0.5 trainer.ema_bias_correction=false", (-1 - 2) / 4 - 3 / 2),
    ],
)
def test_the_average_weighs_each_update_by_its_age_alone(train, interrupt, keys, average):
    # The weight is -1, -2 and -3 after the three updates.
    words = (*scripted([[1, 0, 1, 0]] * 3), *keys.split())
    interrupt(2)
    train(*words, folder="run", status=130)
    assert train(*words, folder="run").weights["w"].item() == approx(average, abs=1e-5)

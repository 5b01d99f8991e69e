"""`trainer.stop_if_dead`: the rule on made-up histories, then in real runs."""

import pytest
from pytest import approx

from runner.training.dead_run import DeadRunDetector
from runner.training.devices import Placement

LENGTH = 2000


def ended_at(loss, nonzero, lr=lambda step: 1.0, warmup=1):
    detector = DeadRunDetector()
    for step in range(1, LENGTH + 1):
        if detector.see(loss(step), nonzero(step), lr(step), step <= warmup, LENGTH):
            return step
    return None


def at_chance(step):
    return 2.3 + 0.02 * (-1) ** step


def dies_after(last):
    return lambda step: 0.9 if step <= last else 0.002


def test_a_dead_run_is_ended_a_tenth_of_its_length_after_it_died():
    assert ended_at(at_chance, dies_after(50)) == 250
    assert ended_at(lambda step: 1.0 if 20 < step <= 700 else 2.3, dies_after(700)) == 900


def test_a_warmup_never_counts_whether_declared_or_not():
    assert ended_at(at_chance, dies_after(50), warmup=600) == 800
    assert ended_at(at_chance, dies_after(50), lr=lambda step: min(step, 600)) == 800


@pytest.mark.parametrize(
    ("loss", "nonzero"),
    [
        (lambda step: 2.3 - 1e-6 * step, lambda step: 0.9),
        (lambda step: 2.3 if step < 1900 else 0.1, lambda step: 0.5),
        (lambda step: 1.0 if 20 < step < 300 else 2.4, lambda step: 0.9 if step < 300 else 0.3),
        (lambda step: 0.05, lambda step: 1.0),
        (lambda step: 0.05, lambda step: 0.001),
        (lambda step: 2.3 if step < 20 else 2.0, dies_after(20)),
        (lambda step: 2.3 if step < 20 else 1e4 / step, dies_after(20)),
        (at_chance, lambda step: 0.9 if step % 150 == 1 else 0.0),
    ],
    ids=[
        "slow",
        "a plateau before a late drop",
        "learned, then got worse",
        "a flat fine-tune",
        "a flat fine-tune with sparse gradients",
        "few units left, but better than at its start",
        "few units left, and coming down from a blow-up",
        "units that come back now and then",
    ],
)
def test_a_run_that_may_still_learn_goes_on(loss, nonzero):
    assert ended_at(loss, nonzero) is None


CNN = (
    "data=mnist1d",
    "model=cnn",
    "model.channels=10",
    "scheduler=cosine",
    "trainer.batch_size=100",
)
CNN += ("trainer.max_steps=240", "trainer.stop_if_dead=true")


def test_a_dead_cnn_ends_at_one_step_alone_in_a_stack_and_after_a_resume(
    train, sweep, interrupt, monkeypatch
):
    alone = train(*CNN, "optimizer.lr=1", status=1)
    assert (alone.summary["status"], "dead" in alone.summary["error"]) == ("diverged", True)
    # The warmup is 12 updates, and a window 100.
    assert 112 <= alone.summary["steps"] == len(alone.rows) < 240

    slow, dead = sweep(*CNN, "optimizer.lr=1e-6,1", "sweep.stack=true").runs
    assert (slow.summary["status"], slow.summary["steps"]) == ("completed", 240)
    assert dead.summary["stack"]
    assert dead.summary["error"] == alone.summary["error"]
    assert dead.column("train/loss") == approx(alone.column("train/loss"), rel=0.01)

    interrupt(80)
    train(*CNN, "optimizer.lr=1", folder="stopped", status=130)
    assert train(*CNN, "optimizer.lr=1", folder="stopped", status=1).rows == alone.rows

    # As on a GPU, which reads its results back 50 updates at a time.
    monkeypatch.setattr(Placement, "is_async", True)
    assert train(*CNN, "optimizer.lr=1", status=1).summary["steps"] == alone.summary["steps"]


def test_an_mlp_that_blows_up_is_left_to_recover(train):
    run = train(*CNN[3:], "data=mnist1d", "model=mlp", "optimizer.lr=1", "trainer.max_steps=400")
    losses = run.column("train/cur_loss")
    assert sum(losses[20:120]) / 100 > 5 * losses[0]
    assert sum(losses[-20:]) / 20 < losses[0]


def test_without_the_key_a_dead_run_goes_on_and_a_resume_may_add_it(train, interrupt):
    assert train(*CNN, "trainer.stop_if_dead=false", "optimizer.lr=1").summary["steps"] == 240
    interrupt(3)
    train(folder="run", status=130)
    assert train("trainer.stop_if_dead=true", folder="run").record == train().record

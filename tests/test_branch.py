import shutil

import pytest

from support import largest_gap

RANDOM = ("data._target_=parts.noisy", "model._target_=parts.net", "trainer.val_fraction=0.3")
SHARED = (*RANDOM, "trainer.eval_every=2", "scheduler.warmup=2", "optimizer.lr=0.1")
COOLDOWN = (*SHARED, "scheduler=wsd", "scheduler.decay=4")


@pytest.fixture
def trunk(train):
    words = ("scheduler=constant", "trainer.max_steps=8", "trainer.keep_checkpoints=[5]")
    return train(*SHARED, *words, folder="trunk")


@pytest.mark.parametrize(
    ("point", "step", "length"), [("trunk", 8, 12), ("trunk/checkpoints/step_5.pt", 5, 9)]
)
def test_a_cooldown_from_a_constant_run_equals_wsd_from_the_start(
    train, trunk, point, step, length
):
    words = (*COOLDOWN, f"trainer.max_steps={length}")
    branch = train(*words, f"branch_from={point}")
    assert branch.record == train(*words).record
    assert (branch.summary["parent"]["folder"], branch.summary["parent"]["step"]) == (
        str(trunk.folder),
        step,
    )
    assert trunk.checkpoints == [5, 8]
    assert "The rate jumps" not in branch.err


def test_a_branch_resumes_without_its_parent(train, trunk, cli, monkeypatch):
    words = (*COOLDOWN, "trainer.max_steps=12", "callbacks.trip._target_=parts.Trip")
    whole = train(*words)
    monkeypatch.setenv("TRIP", "raise@9")
    branch = train(*words, "branch_from=trunk", status=1)
    monkeypatch.delenv("TRIP")
    shutil.rmtree("trunk")
    assert cli("resume", branch.folder).status == 0
    assert branch.record == whole.record


def test_a_branch_takes_its_own_optimizer_settings(train, trunk):
    words = (*SHARED, "scheduler=constant", "trainer.max_steps=9", "branch_from=trunk")
    plain, decayed = train(*words), train(*words, "optimizer.weight_decay=5.01")
    gap = plain.weights["0.weight"] - decayed.weights["0.weight"]
    assert largest_gap({"w": gap}, {"w": 0.1 * 5 * trunk.weights["0.weight"]}) < 1e-6


def test_a_jump_in_the_rate_is_pointed_out(train, trunk):
    assert (
        "jumps"
        in train(*SHARED, "scheduler=cosine", "trainer.max_steps=12", "branch_from=trunk").err
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("branch_from=nowhere", "neither a run's folder"),
        ("branch_from=trunk/checkpoints/step_4.pt", "step_5.pt, step_8.pt"),
        ("branch_from=trunk trainer.max_steps=8", "trainer.max_steps=10"),
        ("branch_from=trunk seed=1", "seed: 0 -> 1"),
        ("branch_from=trunk optimizer=sgd", "optimizer._target_"),
        ("branch_from=trunk model.dropout=0", "model.dropout"),
    ],
)
def test_a_branch_that_cannot_work_is_refused(train, trunk, words, message):
    branch = train(*COOLDOWN, "trainer.max_steps=12", *words.split(), status=2)
    assert message in branch.err
    assert not branch.folder.exists()


def test_branches_of_several_seeds_make_one_entry(sweep):
    sweep(*SHARED, "scheduler=constant", "trainer.max_steps=8", "seed=0,1", folder="trunks")
    words = (
        "trainer.max_steps=12",
        "branch_from=trunks/${seed}",
        "scheduler.decay=2,4",
        "seed=0,1",
    )
    entries = sweep(*COOLDOWN, *words).entries
    assert {label: entry["n"] for label, entry in entries.items()} == {
        "wsd decay=2": 2,
        "wsd decay=4": 2,
    }

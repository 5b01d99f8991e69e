"""A worker's later stacks replay what its earlier ones recorded."""

import pytest
import stateful_helpers
from pytest import approx

from runner.stacking.engine import StackedEngine

from support import largest_gap, slow
from test_stack_replay import PROBLEMS, own_model
from test_sweep_packing import STACK

SHORT = ("trainer.precision=fp64", "trainer.max_steps=12", "sweep.workers=1", "optimizer.lr=0.02")


@pytest.fixture
def in_pairs(sweep, monkeypatch):
    """Trains stacks of two, checks each run against itself alone, and counts the stacks that had
    to record."""
    record, recorders = StackedEngine._record, []

    def spy(engine, batches):
        # Not a probe, which uses SGD at no rate.
        if engine._job.optimizer.keys.get("lr") == 0.02 and engine not in recorders:
            recorders.append(engine)
        return record(engine, batches)

    monkeypatch.setattr(StackedEngine, "_record", spy)
    monkeypatch.setattr("runner.sweep.packing._MAX_RUNS_TOGETHER", 2)

    def run(*words):
        stacked = sweep(*words, *SHORT, STACK)
        alone = sweep(*words, *SHORT, "sweep.stack=false", "sweep.share_prefix=false")
        for ours, theirs in zip(stacked.runs, alone.runs, strict=True):
            assert ours.summary["stack"]["runs"] == 2
            assert largest_gap(ours.weights, theirs.weights) < 1e-9
            assert ours.rows == [approx(row, abs=1e-9) for row in theirs.rows]
        return len(recorders)

    return run


@pytest.mark.parametrize("problem", ["batch_norm", *slow("adamw", "attention", "empty_updates")])
def test_three_stacks_of_other_seeds_share_one_recording(in_pairs, problem):
    assert in_pairs(*PROBLEMS[problem].split(), "seed=0,1,2,3,4,5") == 1


def test_a_kept_recording_takes_the_new_runs_clipping_and_average(in_pairs):
    assert in_pairs("trainer.clip_grad_norm=0.01,0.1", "trainer.ema=0.5,0.9") == 1


@pytest.mark.parametrize(
    "words",
    [
        "model._target_=stacking_parts.Noises seed=0,1 lr_scale=1,2",
        "trainer.clip_grad_norm=null,0.01 lr_scale=1,2",
        "optimizer=sgd optimizer.nesterov=false,true lr_scale=1,2",
    ],
    ids=["frozen weights", "clipping", "the optimizer's rule"],
)
def test_a_stack_that_computes_something_else_records_anew(in_pairs, words):
    assert in_pairs(*words.split()) == 2


def test_a_recording_is_dropped_once_a_value_that_it_froze_has_changed(sweep, train, monkeypatch):
    build, stacks = StackedEngine.__init__, []

    def changing(engine, members, *others):
        if members[0].lr_scale == 3:
            stacks.append(members)
            monkeypatch.setitem(stateful_helpers.settings, "scale", 400)
        build(engine, members, *others)

    monkeypatch.setattr(StackedEngine, "__init__", changing)
    monkeypatch.setattr("runner.sweep.packing._MAX_RUNS_TOGETHER", 2)
    words = (*own_model("Switches", "helper=read_a_setting"), *SHORT)
    result = sweep(*words, "lr_scale=1,2,3,4", STACK)
    assert len(stacks) == 1 and result.run(3).summary["stack"]
    assert largest_gap(result.run(3).weights, train(*words, "lr_scale=4").weights) < 1e-9

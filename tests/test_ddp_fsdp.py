"""`trainer.parallel`: several processes on loopback, against one process with the whole batch."""

import json
import pickle
import shutil
import time
from pathlib import Path

import pytest
import torch
from distributed_parts import give_all
from pytest import approx

from forked_command import run_ranks
from support import TESTS, at, largest_gap, torchrun, toy

pytestmark = pytest.mark.slow

# 37 examples to train on, 12 an update: an epoch's last update has one, which leaves ranks empty.
# They count from 0 to 6 tokens each. The 5 that are held out divide unevenly too.
WORK = ("data._target_=parts.tokens", "data.size=42", "trainer.val_fraction=0.11")
WORK += (
    "model._target_=distributed_parts.Awkward",
    "trainer.precision=fp64",
    "trainer.max_steps=10",
)
WORK += ("trainer.batch_size=2", "trainer.clip_grad_norm=0.5", "optimizer.weight_decay=0.1")
WORK += ("optimizer.lr=0.02", "trainer.eval_every=4")
BY_PARTS = "task._target_=distributed_parts.by_parts"
STATEFUL = ("trainer.ema=0.5", "trainer.select=best", "callbacks.trip._target_=parts.Trip")
CASES = {
    "plain": (),
    "by parts": (BY_PARTS,),
    "running ahead": (BY_PARTS,),
    "reentrant": ("model.reentrant=true",),
    "reentrant by hand": ("model.reentrant='by hand'",),
    "recomputed": ("model.reentrant=false",),
    "sparse": ("model.sparse=true", "optimizer=sgd", "optimizer.weight_decay=0"),
    "recipes": (
        *STATEFUL,
        "metrics=[perplexity]",
        "param_groups=no_decay",
        "trainer.save=trainable",
    ),
    "callback": ("callbacks.a._target_=distributed_parts.Watching",),
    "reference_adamw": ("optimizer=reference_adamw",),
    "schedule_free": ("optimizer=schedule_free", "scheduler=constant"),
}


def words_for(processes, *more):
    return (*WORK, f"trainer.gradient_accumulation_steps={6 // processes}", *more)


def run_on(processes, parallel, folder, *more, **env):
    words = toy(*words_for(processes, f"trainer.parallel={parallel}", *more))
    return [*words, f"hydra.run.dir='{folder}'"], env


def give(processes, commands):
    """Each command's status and errors, by its name."""
    Path("commands.json").write_text(json.dumps(commands))
    result = run_ranks(processes=processes, before=give_all)
    assert result.status == 0, result.err[-3000:]
    return json.loads(Path("ended.json").read_text())


def assert_same(ours, theirs, tolerance=1e-10):
    assert largest_gap(ours.weights, theirs.weights) < tolerance
    assert {type(weight) for weight in ours.weights.values()} == {torch.Tensor}
    assert ours.rows == [approx(row, abs=tolerance) for row in theirs.rows]
    assert ours.summary["metrics"] == approx(theirs.summary["metrics"], abs=tolerance)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize("processes", [1, 2, 3])
def test_the_weights_are_those_of_one_process(train, processes, parallel):
    # Two processes take every case. Other numbers change only how batches and weights divide.
    names = CASES if processes == 2 else ("plain", "running ahead", "recipes")
    cases = {name: CASES[name] for name in names}
    commands = {
        name: run_on(processes, parallel, name, *more, AHEAD="1" * (name == "running ahead"))
        for name, more in cases.items()
    }
    assert give(processes, commands) == {name: [0, ""] for name in cases}
    for name, more in cases.items():
        whole = train(*WORK, *more, "trainer.batch_size=12")
        assert whole.summary["train_examples"] == 37
        assert_same(at(name), whole)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_fp16_skips_the_same_updates_as_on_one_process(train, parallel):
    words = ("data._target_=parts.large_blobs", "trainer.precision=fp16", "trainer.max_steps=12")
    two = toy(*words, "trainer.batch_size=1", f"trainer.parallel={parallel}", "hydra.run.dir=two")
    assert give(2, {"two": (two, {})}) == {"two": [0, ""]}
    skipped = at("two").column("train/skipped")
    assert 0 < skipped[-1] < 12
    assert skipped[0] == 1
    one = train(*words, "trainer.batch_size=1", "trainer.gradient_accumulation_steps=2")
    assert largest_gap(at("two").weights, one.weights) < 0.02


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_checkpoint_of_two_processes_resumes_on_any_number(train, cli, parallel):
    whole = train(*WORK, *STATEFUL, "trainer.batch_size=12")
    commands = {
        "unbroken": run_on(2, parallel, "unbroken", *STATEFUL),
        "stopped": run_on(2, parallel, "stopped", *STATEFUL, TRIP="SIGINT@6"),
    }
    assert [status for status, _ in give(2, commands).values()] == [0, 130]
    assert Path("stopped/checkpoints/step_6.shards/.metadata").exists() == (parallel == "fsdp")
    for name in ("1", "2", "3 ddp", "3 fsdp"):
        shutil.copytree("stopped", name)

    assert "after step 6" in cli("resume", "1", "trainer.gradient_accumulation_steps=6").out
    assert give(2, {"2": (["resume", "2"], {})}) == {"2": [0, ""]}
    three = "trainer.gradient_accumulation_steps=2"
    kinds = {k: (["resume", f"3 {k}", three, f"trainer.parallel={k}"], {}) for k in ("ddp", "fsdp")}
    assert give(3, kinds) == {"ddp": [0, ""], "fsdp": [0, ""]}

    assert at("2").record == at("unbroken").record
    for name in ("1", "3 ddp", "3 fsdp"):
        assert at(name).summary["changes"][0]["after_step"] == 6
        assert_same(at(name), whole)
        assert {path.stem for path in Path(name, "checkpoints").iterdir()} == {"step_10"}


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_checkpoint_that_the_first_release_wrote_under_torchrun_resumes(parallel):
    shutil.copytree(TESTS / "stored/format_1_910d26d", "project")
    words = ["resume", "project/stopped_on_two", f"trainer.parallel={parallel}"]
    assert give(2, {"resumed": (words, {})}) == {"resumed": [0, ""]}
    resumed = at("project/stopped_on_two")
    assert all(change["after_step"] == 5 for change in resumed.summary["changes"])
    assert_same(resumed, at("project/finished_on_two"))


def test_shards_that_are_damaged_or_would_run_code_are_not_loaded(cli):
    more = ("callbacks.trip._target_=parts.Trip", "trainer.checkpoint_every=2")
    give(2, {"run": run_on(2, "fsdp", "run", *more, TRIP="SIGINT@4")})
    shard = Path("run/checkpoints/step_4.shards/__1_0.distcp")
    shard.write_bytes(shard.read_bytes().replace(b"data", b"date", 1))
    shutil.copytree("run", "forged")
    result = cli("resume", "run", "trainer.gradient_accumulation_steps=6")
    assert "step_4.pt is damaged" in result.err
    assert "after step 2" in result.out

    class Touch:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    from runner.training.checkpoint import files

    path = Path("forged/checkpoints/step_2.pt")
    state = files.read(path)
    del state["shards"]
    Path("forged/checkpoints/step_2.shards/.metadata").write_bytes(pickle.dumps(Touch()))
    files.save(Path("forged"), state, sharded=True)
    result = cli("resume", "forged", "trainer.gradient_accumulation_steps=6")
    assert (result.status, Path("ran").exists()) == (2, False)
    assert "its index names" in result.err


def test_what_fsdp_cannot_do_is_refused_with_the_cause():
    cases = {
        "every batch must take one path": ("model.routed=true",),
        "cannot shard the model": ("model.scalar=true",),
        "uses a block's weights outside it": ("task._target_=distributed_parts.penalised",),
        "the task uses a block's weights": ("task._target_=distributed_parts.weighing",),
        "writes to its weights": ("model.writes=rows",),
        "would lose what it wrote": ("model.writes=data",),
        "optimizer=prodigy": ("optimizer=prodigy", "optimizer.lr=1"),
    }
    commands = {cause: run_on(2, "fsdp", n, *more) for n, (cause, more) in enumerate(cases.items())}
    ended = give(2, commands | {"sound": run_on(2, "fsdp", "sound")})
    assert ended.pop("sound") == [0, ""]
    for cause, (status, errors) in ended.items():
        assert (status, cause in errors) == (2, True), errors
        assert "trainer.parallel=ddp" in errors


def test_ddp_takes_complex_weights_and_says_nothing(train):
    more = ("model._target_=distributed_parts.Complex", "optimizer=sgd")
    result = torchrun(*run_on(2, "ddp", "two", *more)[0], env={"OMP_NUM_THREADS": "1"})
    assert (result.status, result.err) == (0, "")
    whole = train(*WORK, *more, "trainer.batch_size=12")
    assert (at("two").weights["table"] - whole.weights["table"]).abs().max() < 1e-10


def test_a_signal_to_one_rank_stops_a_run_with_no_callback_and_it_resumes_exactly():
    more = (
        "task._target_=distributed_parts.signalling",
        "trainer.max_steps=300",
        "trainer.eval_every=300",
    )
    commands = {"run": run_on(2, "ddp", "run", *more, CALLS="60")}
    assert give(2, commands)["run"][0] == 130
    assert 20 <= at("run").summary["steps"] < 300
    give(2, {"run": (["resume", "run"], {}), "whole": run_on(2, "ddp", "whole", *more)})
    assert at("run").record == at("whole").record


def test_runs_share_their_first_updates_under_fsdp(sweep):
    swept = ("scheduler=wsd", "scheduler.warmup=2", "scheduler.decay=2", "trainer.max_steps=8,10")
    words = toy(*words_for(2, "trainer.parallel=fsdp", *swept), "sweep.report=false")
    assert give(2, {"two": (["-m", *words, "hydra.sweep.dir=two"], {})}) == {"two": [0, ""]}
    assert json.loads(Path("two/sweep.json").read_text())["units"][0]["runs"] == [0, 1]
    alone = sweep(*WORK, *swept, "trainer.batch_size=12", "sweep.share_prefix=false")
    for ours, theirs in zip(at("two").runs, alone.runs, strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_an_error_in_one_ranks_backward_pass_ends_all_with_its_cause(parallel):
    words, _ = run_on(2, parallel, "run", "task._target_=distributed_parts.fails_going_back")
    result = run_ranks(*words, "trainer.gradient_accumulation_steps=1")
    assert all(node.status for node in result.nodes)
    assert "the user's own mistake" in "".join(node.err for node in result.nodes)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_killing_one_rank_ends_the_others_and_the_run_resumes(parallel):
    """Each on a node of its own, so that no torchrun ends them."""
    more = ("callbacks.trip._target_=parts.OnRank", "trainer.checkpoint_every=3")
    words, _ = run_on(3, parallel, "run", *more)
    result = run_ranks(*words, processes=3, env={"TRIP": "SIGKILL@8", "TRIP_RANK": "2"})
    # Rank 2 wrote its last line just before it was killed.
    assert time.time() - Path("rank2.log").stat().st_mtime < 60
    for node in result.nodes[:2]:
        assert node.status
        assert "lost another process" in node.err
    assert at("run").checkpoints == [3, 6]
    give(3, {"run": (["resume", "run"], {}), "whole": run_on(3, parallel, "whole", *more)})
    assert at("run").record == at("whole").record

"""Several processes on loopback, started by torchrun or as it would start them."""

from pathlib import Path

import pytest
from pytest import approx

from forked_command import run_ranks
from support import at, finish, largest_gap, start, torchrun, toy
from wandb_file import read_runs

ON_RANK = "callbacks.trip._target_=parts.OnRank"
HARD = ("data._target_=parts.noisy", "data.size=20", "trainer.val_fraction=0.2", ON_RANK)
HARD += ("model._target_=parts.net", "trainer.max_steps=12", "trainer.checkpoint_every=3")


def assert_same(ours, theirs):
    assert largest_gap(ours.weights, theirs.weights) < 1e-9
    assert ours.rows == [approx(row, abs=1e-9) for row in theirs.rows]
    assert ours.summary["metrics"] == approx(theirs.summary["metrics"], abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [1, 2])
def test_two_processes_equal_one_with_twice_the_batch(train, nodes):
    # 201 examples to train on: the last update has one, so a rank's share of it is empty.
    words = ("data._target_=parts.tokens", "data.size=224", "model._target_=parts.token_model")
    words += ("trainer.val_fraction=0.1", "trainer.precision=fp64", "trainer.max_steps=100")
    words += (
        "scheduler=plateau",
        "scheduler.patience=2",
        "scheduler.threshold=0.3",
        "optimizer.lr=0.02",
    )
    words += ("trainer.clip_grad_norm=0.3", ON_RANK)
    result = torchrun(*toy(*words, "trainer.batch_size=50", "logger=wandb"), nodes=nodes)
    assert result.status == 0, result.err
    (folder,) = Path("outputs").iterdir()
    assert_same(at(folder), train(*words, "trainer.batch_size=100"))
    assert len(set(at(folder).column("lr"))) > 1
    assert Path("rank0.log").read_text() == Path("rank1.log").read_text()
    assert len(read_runs(folder)) == 1
    assert result.out.count("Completed") == 1


@pytest.mark.slow
def test_a_sweep_runs_each_job_on_all_ranks_and_outlives_a_failure_on_one(sweep):
    words = ("model._target_=parts.Branching", "data.val=5", "data.test=1", "data.size=40", ON_RANK)
    words += ("callbacks.trip.seed=${seed}", "seed=0,1", "trainer.precision=fp64", "optimizer=sgd")
    words += ("optimizer.weight_decay=0.1", "optimizer.lr=0.1,1e300", "scheduler=cosine")
    trip = {"TRIP": "raise@2@0", "TRIP_RANK": "1"}
    result = run_ranks("-m", *toy(*words, "trainer.batch_size=2", "hydra.sweep.dir=two"), env=trip)
    statuses = [run.summary["status"] for run in at("two").runs]
    assert statuses == ["failed", "failed", "completed", "diverged"], result.err
    assert "Rank 1 failed: ZeroDivisionError" in at("two").run(0).summary["error"]
    assert result.status == 1
    assert at("two").entries["cosine"]["n"] == 1
    assert_same(at("two").run(2), sweep(*words).run(2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "rank", "nodes"), [("SIGKILL", 1, 2), ("SIGKILL", 0, 1), ("SIGTERM", 1, 1)]
)
def test_all_ranks_end_with_one_and_the_run_resumes_exactly(action, rank, nodes):
    words = toy(*HARD, "trainer.batch_size=2")
    assert run_ranks(*words, "hydra.run.dir=whole").status == 0
    trip = {"TRIP": f"{action}@8", "TRIP_RANK": str(rank)}
    assert torchrun(*words, "hydra.run.dir=run", nodes=nodes, env=trip).status != 0
    assert at("run").checkpoints == ([6, 8] if action == "SIGTERM" else [3, 6])
    result = run_ranks("resume", "run")
    assert result.status == 0, result.err
    assert at("run").record == at("whole").record


@pytest.mark.slow
def test_a_run_saved_on_two_processes_continues_on_one(train, cli):
    words = (*HARD, "model.dropout=0", "model.norm=false", "trainer.precision=fp64")
    trip = {"TRIP": "SIGINT@5", "TRIP_RANK": "0"}
    run_ranks(*toy(*words, "trainer.batch_size=3", "hydra.run.dir=run"), env=trip)
    assert "processes: 2 -> 1" in cli("resume", "run").err
    assert "after step 5" in cli("resume", "run", "trainer.gradient_accumulation_steps=2").out
    assert_same(at("run"), train(*words, "trainer.batch_size=6"))


@pytest.mark.slow
def test_a_preempted_submitit_job_continues_where_it_stopped(sweep):
    words = (
        *HARD[:3],
        "callbacks.trip._target_=parts.Trip",
        "callbacks.trip.seed=${seed}",
        "seed=0,1",
    )
    launcher = ("hydra/launcher=submitit_local", "hydra.sweep.dir=cluster")
    result = finish(start("-m", *toy(*words), *launcher, env={"TRIP": "SIGUSR2@4@1"}), "cluster")
    assert result.status == 0, result.err
    logs = "".join(path.read_text() for path in Path("cluster/.submitit").rglob("*.out"))
    assert "after step 4" in logs
    local = sweep(*words)
    assert [run.record for run in result.runs] == [run.record for run in local.runs]
    assert result.entries["one_cycle"]["mean"] == local.entries["one_cycle"]["mean"]


def test_the_slurm_preset_requeues(cli):
    shown = cli("--cfg", "hydra", "+experiment=slurm").out
    assert "SlurmLauncher" in shown
    assert "max_num_timeout: 20" in shown


@pytest.mark.slow
def test_lazy_layers_start_from_the_same_weights_on_every_rank(train):
    words = ("model._target_=parts.lazy", "trainer.precision=fp64")
    result = run_ranks(*toy(*words, "trainer.batch_size=2"), "hydra.run.dir=two")
    assert result.status == 0, result.err
    assert_same(at("two"), train(*words))

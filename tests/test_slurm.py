"""Sweeps and studies on a real SLURM."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
from slurm import PATH, PROGRAMS, running

from forked_command import Forked
from support import PROJECT, TESTS, at, finish, largest_gap, launch, start, toy, until

missing = [program for program in PROGRAMS if not shutil.which(program, path=PATH)]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        bool(missing) and not os.environ.get("CI"),
        reason="needs Debian's slurmctld, slurmd, slurm-client and munge",
    ),
]

LAUNCHER = ("+experiment=slurm", "hydra.launcher.gpus_per_node=null")
LAUNCHER += ("hydra.launcher.cpus_per_task=1", "hydra.sweep.dir=cluster", "sweep.report=false")
WORK = ("data._target_=parts.noisy", "data.size=20", "trainer.val_fraction=0.2")
WORK += ("model._target_=parts.net", "trainer.max_steps=12")
TRIPPING = (*WORK, "callbacks.trip._target_=parts.Trip", "callbacks.trip.seed=${seed}", "seed=0,1")
WAITING = Path("waiting")


@pytest.fixture
def slurm():
    with running() as cluster:
        yield cluster


def submit(slurm, *words, command="-m", **env):
    return Forked(command, *toy(*words), *LAUNCHER, env=slurm.env | env)


def assert_as_here(result, here):
    assert result.status == 0, result.err
    assert [run.record for run in result.runs] == [run.record for run in here.runs]


@pytest.mark.parametrize("cause", ["scontrol requeue", "scancel --signal=USR2"])
def test_a_requeued_job_ends_with_the_unbroken_runs_weights(slurm, sweep, cause):
    """SIGUSR2 is SLURM's warning of the time limit."""
    command = submit(slurm, *TRIPPING, TRIP="await@5@1")
    until(WAITING.exists)
    job = f"{slurm.jobs()[0].partition('_')[0]}_1"
    slurm(*cause.split(), job)
    until(lambda: job in slurm.jobs("PENDING"))
    assert (at("cluster/1").summary["status"], at("cluster/1").checkpoints) == ("interrupted", [5])
    slurm.restart(job)
    assert_as_here(finish(command, "cluster"), sweep(*TRIPPING))
    logs = "".join(path.read_text() for path in Path("cluster/.submitit").rglob("*.out"))
    assert "after step 5" in logs


def test_a_cancelled_job_fails_its_run_alone_and_resume_submits_it_again(slurm, sweep):
    command = submit(slurm, *TRIPPING, TRIP="await@5@1")
    until(WAITING.exists)
    job = f"{slurm.jobs()[0].partition('_')[0]}_1"
    slurm("scancel", job)
    result = finish(command, "cluster")
    assert result.status == 1
    assert [run.summary["status"] for run in result.runs] == ["completed", "failed"]
    assert f"SLURM job {job} ended before the run did" in result.err
    assert result.entries["one_cycle"]["n"] == 1

    refused = finish(Forked("resume", "cluster", "hydra.launcher.partition=none", env=slurm.env))
    assert (refused.status, "invalid partition" in refused.err.lower()) == (2, True)
    assert finish(Forked("resume", "cluster", env=slurm.env)).status == 2
    resumed = finish(
        Forked("resume", "cluster", "hydra.launcher.partition=main", env=slurm.env), "cluster"
    )
    assert_as_here(resumed, sweep(*TRIPPING))
    assert "hydra.launcher.cpus_per_task=1" in resumed.out.partition("python -m runner study")[2]
    assert len(slurm.jobs()) == 3


def test_killing_the_command_and_giving_it_again_submits_nothing_twice(slurm, sweep):
    first = submit(slurm, *TRIPPING, TRIP="wait@5@1")
    until(WAITING.exists)
    first.kill()
    finish(first)
    here = finish(Forked("resume", "cluster", "hydra/launcher=runner", env=slurm.env))
    assert (here.status, "SLURM still has" in here.err) == (2, True)
    second = submit(slurm, *TRIPPING)
    assert any("in SLURM's queue" in line for line in second.stdout)
    WAITING.unlink()
    assert_as_here(finish(second, "cluster"), sweep(*TRIPPING))
    assert len(slurm.jobs()) == 2


def test_a_stack_is_one_job_and_so_is_a_tree(slurm, sweep):
    words = (
        *WORK,
        "scheduler=wsd",
        "scheduler.warmup=2",
        "scheduler.decay=2,4",
        "optimizer.lr=0.01",
    )
    words += ("optimizer=sgd,prodigy", "sweep.stack=true")
    result = finish(submit(slurm, *words), "cluster")
    assert "2 runs train in 1 stack" in result.out
    assert "2 runs share their first updates" in result.out
    assert len(slurm.jobs()) == 2
    assert [bool(run.summary["stack"]) for run in result.runs] == [True, False, True, False]
    assert_as_here(result, sweep(*words))


def test_a_study_finishes(slurm):
    words = (*WORK, "scheduler=cosine,constant", "study.max_runs=24", "study.lr_range=[0.003,0.1]")
    words += ("sweep.stack=true", "study.report=false")
    result = finish(submit(slurm, *words, command="study"), "cluster", timeout=600)
    assert result.status == 0, result.err
    assert "best" in {
        e["verdict"] for e in json.loads(Path("cluster/study.json").read_text())["entries"]
    }
    assert {run.summary["status"] for run in result.runs} == {"completed"}
    assert 0 < len(slurm.jobs()) < len(result.runs)


def logged():
    lines = Path("cluster/runs.jsonl").read_text().splitlines()
    return {run["number"]: run for run in map(json.loads, lines)}


# It notes each start, and waits while there is a file `hold_N` for its run.
WRAPPER = """echo "$(basename "$1") $SLURM_JOB_ID" >> starts
trap 'echo val loss 0; exit 0' TERM
while [ -e "hold_$(basename "$1")" ]; do sleep 0.1; done
shift; exec "$@"
"""


def script_study(budget, *command):
    Path("wrapper.sh").write_text(WRAPPER)
    keys = ("scheduler=cosine", f"study.max_runs={budget}", "sweep.workers=2", "study.report=false")
    return "study", *keys, *LAUNCHER, "--", "sh", "wrapper.sh", "{dir}", *command


def starts():
    lines = Path("starts").read_text().splitlines() if Path("starts").exists() else []
    return [tuple(line.split()) for line in lines]


def test_a_study_of_a_script_outlives_a_kill_and_a_requeue_and_submits_nothing_twice(slurm):
    plain = (sys.executable, PROJECT / "examples/own_script/plain.py", "--steps=50")
    words = script_study(4, *plain, "--lr={lr}", "--seed={seed}", "--schedule={scheduler}")
    Path("hold_1").touch()
    first = start(*words, env=slurm.env)
    job = until(lambda: dict(starts()).get("1"))
    first.kill()
    finish(first)
    # Its command answers SIGTERM with a perfect score, which must not count.
    slurm("scontrol", "requeue", job)
    until(lambda: job in slurm.jobs("PENDING"))
    here = launch("resume", "cluster", "hydra/launcher=runner", env=slurm.env)
    assert (here.status, "SLURM still has" in here.err) == (2, True)

    second = start("resume", "cluster", env=slurm.env)
    assert any("in SLURM's queue" in line for line in second.stdout)
    Path("hold_1").unlink()
    slurm.restart(job)
    assert finish(second).status == 0
    assert sorted(number for number, _ in starts()) == ["0", "1", "1", "2", "3"]
    assert len(slurm.jobs()) == 4
    assert all(run["metrics"]["val/loss"] > 0 for run in logged().values())


def test_a_cancelled_job_fails_its_run_and_ctrl_c_cancels_the_others(slurm):
    for number in range(3):
        Path(f"hold_{number}").touch()
    words = script_study(
        8, "echo", "{lr}", "{seed}", "{scheduler}", "--hf_token=madeup.sesame.word"
    )
    setup = 'hydra.launcher.setup=["export HF_TOKEN=open.sesame.x1","printenv HF_TOKEN > got"]'
    study = start("study", setup, *words[1:], env=slurm.env)
    until(lambda: len(starts()) == 2)
    assert until(lambda: Path("got").read_text()) == "open.sesame.x1\n"
    slurm("scancel", dict(starts())["0"])
    until(lambda: len(starts()) == 3)
    study.send_signal(signal.SIGINT)
    assert "its SLURM job ended first" in finish(study).err
    until(lambda: len(slurm.jobs("CANCELLED")) == 3)
    assert [logged()[number]["status"] for number in range(3)] == ["failed", "pending", "pending"]
    files = [path for path in Path("cluster").rglob("*") if path.is_file()]
    assert [path.name for path in files if b"sesame" in path.read_bytes()] == [".secrets.json"]


def test_the_docs_script_trains_on_two_nodes_and_outlives_a_requeue(slurm, train):
    script = re.search(
        r"```sh\n(#!/bin/bash.*?)```", (PROJECT / "docs/hardware.md").read_text(), re.S
    )
    # These nodes have one core and no GPU.
    Path("train.sh").write_text(re.sub(r"#SBATCH --(gpus|cpus).*\n", "", script[1]))
    words = (*WORK, "model.norm=false", "model.dropout=0", "trainer.precision=fp64")
    words += ("callbacks.trip._target_=parts.OnRank",)
    slurm.environ |= {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), PATH]),
        "PYTHONPATH": os.pathsep.join(map(str, (TESTS, PROJECT))),
        **{"GLOO_SOCKET_IFNAME": "lo", "TRIP": "await@5", "TRIP_RANK": "0"},
    }
    two = toy(*words, "trainer.batch_size=2", "trainer.parallel=fsdp")
    (job,) = slurm("sbatch", "--parsable", "train.sh", *two)
    until(WAITING.exists)
    slurm("scontrol", "requeue", job)
    until(lambda: job in slurm.jobs("PENDING"))
    run = at(f"outputs/{job}")
    assert run.checkpoints == [5]
    slurm.restart(job)
    until(lambda: job in slurm.jobs("COMPLETED"), 240)
    assert run.summary["processes"] == 2
    assert largest_gap(run.weights, train(*words).weights) < 1e-10

"""The real client, against a server of our own on loopback."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from wandb_server import Server

from runner.tracking import wandb_logger

from forked_command import Forked, run_forked
from support import at, finish, inherited_environment, toy, until

pytestmark = pytest.mark.slow

WORK = ("logger=wandb", "logger.every=1", "data.val=3", "trainer.max_steps=12")
WORK += ("callbacks.trip._target_=parts.Trip", "callbacks.trip.seed=${seed}")
RUN = (*toy(*WORK), "hydra.run.dir=run")
STEPS = list(range(1, 13))
WAITING = Path("waiting")


def be_impatient():
    """So that a test need not wait a minute for a server that is gone."""
    wandb_logger._SECONDS_TO_CLOSE = 3


@pytest.fixture
def server():
    yield (started := Server())
    started.stop()


def shell(command, server):
    paths = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    env = inherited_environment(paths | server.env)
    done = subprocess.run(command, shell=True, env=env, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done


def sync(result, server):
    shell(re.search(r"wandb sync .*", result.out)[0], server)


def assert_whole(server, folder="run"):
    run = server.runs[at(folder).summary["wandb"]["id"]]
    rows = [{k: v for k, v in row.items() if k[0] != "_"} for row in run.history]
    assert (run.steps, rows) == (STEPS, at(folder).rows)
    assert (run.summary["status"], run.exit_code) == ("completed", 0)


def test_a_run_arrives_whole(server):
    result = run_forked(*RUN, env=server.env)
    assert (result.status, result.err) == (0, "")
    assert_whole(server)
    ((name, run),) = server.runs.items()
    assert json.loads(run.keys["config"])["trainer"]["value"]["max_steps"] == 12
    assert f"/team/runner/runs/{name}" in result.out
    assert "wandb sync" not in result.out


@pytest.mark.parametrize(
    ("action", "first", "then"),
    [
        ("SIGINT", None, None),
        ("SIGKILL", None, None),
        ("SIGINT", "offline", None),
        ("SIGINT", None, "offline"),
    ],
)
def test_a_resumed_run_is_one_run_with_every_row(server, action, first, then):
    trip = {"TRIP": f"{action}@8", "WANDB_MODE": first}
    assert run_forked(*RUN, "trainer.checkpoint_every=3", env=server.env | trip).status
    result = run_forked("resume", "run", env=server.env | {"WANDB_MODE": then})
    assert (result.status, result.err) == (0, "")
    assert ("wandb sync" in result.out) == bool(then)
    if then:
        sync(result, server)
    assert len(server.runs) == 1
    assert_whole(server)


def test_training_goes_on_while_the_server_is_away_and_no_row_is_lost(server):
    command = Forked(*RUN, env=server.env | {"TRIP": "wait@4"})
    until(WAITING.exists)
    server.stop()
    WAITING.unlink()
    until(lambda: at("run").summary["status"] == "completed")
    server.start()
    result = finish(command)
    assert (result.status, result.err) == (0, "")
    assert_whole(server)


@pytest.mark.parametrize("mishap", ["goes away", "refuses the key"])
def test_a_run_that_was_not_sent_says_so_and_its_sync_line_sends_it(server, mishap):
    words = (*toy(*WORK, "seed=0,1"), "hydra.sweep.dir=sweep", "sweep.report=false")
    command = Forked("-m", *words, before=be_impatient, env=server.env | {"TRIP": "wait@4@0"})
    until(WAITING.exists)
    server.stop() if mishap == "goes away" else setattr(server, "refusing", True)
    WAITING.unlink()
    result = finish(command)
    assert (result.status, result.err.count("warning")) == (0, 1), result.err
    assert "has not sent all" in result.err
    server.start() if mishap == "goes away" else setattr(server, "refusing", False)
    sync(result, server)
    for folder in ("sweep/0", "sweep/1"):
        assert_whole(server, folder)


def test_a_key_that_is_refused_leaves_an_offline_run(server):
    server.refusing = True
    result = run_forked(*RUN, env=server.env)
    assert (result.status, result.err.count("warning")) == (0, 1), result.err
    assert "Logging offline" in result.err
    server.refusing = False
    sync(result, server)
    assert_whole(server)


def test_the_runs_of_a_stack_arrive_whole(server):
    words = (*toy(*WORK[:4], "seed=0,1,2"), "sweep.stack=true", "sweep.report=false")
    result = run_forked("-m", *words, "hydra.sweep.dir=sweep", env=server.env)
    assert (result.status, result.err) == (0, "")
    for number in range(3):
        assert at(f"sweep/{number}").summary["stack"]
        assert_whole(server, f"sweep/{number}")


@pytest.mark.parametrize("several", [False, True], ids=["a run", "a sweep"])
def test_an_agent_gives_the_id_and_the_keys(server, several):
    words = ["-m", *toy(*WORK[:4], "seed=0,1"), "hydra.sweep.dir=sweep"] if several else RUN
    words = [word.replace("${seed}", "0") for word in words]
    command = ["${env}", "python", "-m", "runner", *words, "${args_no_hyphens}"]
    server.sweep = json.dumps({"method": "grid", "command": command})
    keys = {"optimizer.lr": {"value": 0.07}}
    server.trials.append({"type": "run", "run_id": "given", "program": "", "args": keys})
    shell("wandb agent --count 1 team/runner/tuning", server)
    assert server.runs["given"].keys["sweep"] == "tuning"
    assert len(server.runs) == (3 if several else 1)
    for folder in ["sweep/0", "sweep/1"] if several else ["run"]:
        assert (at(folder).summary["wandb"]["id"] == "given") != several
        assert max(at(folder).column("lr")) == pytest.approx(0.07, rel=0.05)
        assert_whole(server, folder)


def test_wandbs_own_settings_are_obeyed(server):
    Path("elsewhere").mkdir()
    asked = {"WANDB_NAME": "mine", "WANDB_RUN_GROUP": "ours", "WANDB_RUN_ID": "chosen"}
    asked |= {"WANDB_DIR": "elsewhere", "WANDB_MODE": "offline"}
    sync(run_forked(*RUN, env=server.env | asked), server)
    assert not Path("run/wandb").exists()
    assert_whole(server)
    keys = server.runs["chosen"].keys
    assert (keys["displayName"], keys["groupName"]) == ("mine", "ours")


@pytest.mark.parametrize("mode", ["disabled", "offline"])
def test_wandbs_commands_set_the_mode(server, mode):
    shell(f"wandb {mode}", server)
    result = run_forked(*RUN, "logger.mode=online", env=server.env)
    assert (result.status, "warning" in result.err, server.runs) == (0, False, {})
    assert Path("run/wandb").exists() == (mode == "offline")

import socket
import subprocess
from pathlib import Path

import pytest
import wandb

from runner.config.sections import LoggerKeys
from runner.tracking import wandb_logger

from forked_command import run_forked
from support import launch, toy
from wandb_file import read_runs

LOGGED = ("logger=wandb", "data.val=3", "data.test=3")
TRIP = "callbacks.trip._target_=parts.Trip"


def test_wandb_holds_the_values_of_the_history(train):
    run = train(*LOGGED, "trainer.max_steps=25", "trainer.eval_every=12", "optimizer.lr=0.02")
    (offline,) = read_runs(run.folder)
    assert [row["_step"] for row in offline.history] == [1, 10, 12, 20, 24, 25]
    for row in offline.history:
        assert {k: v for k, v in row.items() if k[0] != "_"} == run.rows[row["_step"] - 1]
    assert offline.config["optimizer"]["lr"] == 0.02
    assert offline.summary["test/acc"] == run.summary["metrics"]["test/acc"]
    assert offline.exit_code == 0
    assert f"wandb sync {run.folder.name}/wandb/offline-run-*" in run.out


def test_the_last_row_is_sent_without_an_evaluation(train):
    (offline,) = read_runs(train("logger=wandb").folder)
    assert [row["_step"] for row in offline.history] == [1, 6]


def test_only_the_first_run_takes_a_given_id(train, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "given")
    first, second = (read_runs(train("logger=wandb").folder)[0].info.run_id for _ in range(2))
    assert first == "given" != second


@pytest.mark.parametrize("remote", ["", "../elsewhere.git"])
def test_each_run_of_a_sweep_has_the_commit_though_git_is_asked_once(remote, monkeypatch):
    def git(*words):
        return subprocess.check_output(["git", *words], text=True).strip()

    def recorded(name):
        (folder := Path(name).absolute()).mkdir()
        names = {"name": name, "group": None, "config": {}, "stands_alone": False}
        run = connection.open(LoggerKeys(mode="offline"), folder, **names)
        run.close({}, 0)
        run.settle()
        found = read_runs(folder)[0].info.git
        return found.commit, found.remote_url

    git("init", "-q")
    git("-c", "user.name=a", "-c", "user.email=a@b", "commit", "--allow-empty", "-m", "first")
    if remote:
        git("remote", "add", "origin", remote)
    connection, commit = wandb_logger.Wandb(), git("rev-parse", "HEAD")
    assert recorded("0") == (commit, remote)
    monkeypatch.setenv("PATH", "")
    assert recorded("1") == (commit, remote)


def test_wandb_can_be_turned_off(train, monkeypatch):
    assert not (train("logger=none").folder / "wandb").exists()
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert not (train("logger=wandb").folder / "wandb").exists()


@pytest.mark.figures
def test_a_sweep_is_one_group_with_a_run_for_each_job_and_one_for_the_comparison(sweep):
    result = sweep(
        *LOGGED,
        "model._target_=parts.net",
        "model.fail=false,true",
        "scheduler=cosine,wsd",
        status=1,
    )
    runs = [read_runs(run.folder)[0] for run in result.runs]
    assert [(run.info.display_name, run.exit_code) for run in runs] == [
        ("model.fail=False cosine", 0),
        ("model.fail=False wsd", 0),
        ("model.fail=True cosine", 1),
        ("model.fail=True wsd", 1),
    ]
    (comparison,) = read_runs(result.folder)
    assert len({run.info.run_id for run in (*runs, comparison)}) == 5
    assert len({run.info.run_group for run in (*runs, comparison)}) == 1
    assert comparison.info.run_group.startswith(result.folder.name)
    assert comparison.history[0]["table.nrows"] == 2
    assert comparison.history[0]["comparison._type"] == "image-file"
    (files,) = result.folder.glob("wandb/offline-run-*/files")
    image = files / comparison.history[0]["comparison.path"]
    assert image.read_bytes() == (result.folder / "comparison.png").read_bytes()
    assert list(result.folder.rglob("offline-run-*/files/requirements.txt")) == [
        files / "requirements.txt"
    ]


def test_a_resumed_run_keeps_its_id_and_sends_each_step_once(train, cli, monkeypatch):
    monkeypatch.setenv("TRIP", "SIGINT@4")
    run = train("logger=wandb", "logger.every=1", TRIP, status=130)
    assert cli("resume", run.folder).status == 0
    parts = read_runs(run.folder)
    assert len({part.info.run_id for part in parts}) == 1
    assert [row["_step"] for part in parts for row in part.history] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("broken", [(wandb, "init"), (wandb.Run, "log"), (wandb.Run, "finish")])
def test_training_goes_on_with_one_warning_when_wandb_fails(train, monkeypatch, broken):
    def fail(*arguments, **keys):
        raise RuntimeError("out of order")

    monkeypatch.setattr(*broken, fail)
    run = train("logger=wandb")
    assert run.summary["status"] == "completed"
    assert run.err.count("warning") == 1
    assert "out of order" in run.err


def be_impatient():
    wandb_logger._SECONDS_TO_OPEN = 3


def against(server, **more):
    """The environment of a user whose wandb server is this socket of ours."""
    address = f"http://127.0.0.1:{server.getsockname()[1]}"
    return {"WANDB_MODE": None, "WANDB_BASE_URL": address, "HOME": str(Path.cwd()), **more}


@pytest.mark.slow
def test_the_first_run_asks_for_no_key():
    with socket.create_server(("127.0.0.1", 0)) as server:
        environment = against(server, WANDB_API_KEY=None, NETRC=None)
        run = launch(*toy("logger=wandb"), "hydra.run.dir=run", folder="run", env=environment)
    assert (run.status, run.err) == (0, "")
    assert run.summary["wandb"]["mode"] == "offline"


@pytest.mark.slow
@pytest.mark.parametrize("listening", [False, True], ids=["refuses", "hangs"])
def test_a_sweep_goes_offline_with_one_warning_when_the_server_is_down(listening):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listening:
            server.listen()
        environment = against(server, WANDB_API_KEY="a" * 40)
        words = (*toy("logger=wandb", "seed=0,1"), "hydra.sweep.dir=sweep", "sweep.report=false")
        result = run_forked("-m", *words, folder="sweep", env=environment, before=be_impatient)
    assert result.status == 0
    assert result.err.count("warning") == 1
    assert [len(read_runs(run.folder)[0].history) for run in result.runs] == [2, 2]

import json
import os
import random
import resource
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml

from forked_command import Forked, run_forked
from support import PROJECT, at, finish, largest_gap, launch, slow, toy

TRIP = "callbacks.trip._target_=parts.Trip"
# Ten examples in updates of four, four and two, for three epochs.
HARD = (
    *("data._target_=parts.noisy", "data.size=14", "trainer.val_fraction=0.25"),
    *("model._target_=parts.net", "trainer.batch_size=2", "trainer.gradient_accumulation_steps=2"),
    *("trainer.max_epochs=3", "callbacks.average._target_=parts.Average", TRIP),
)
NEEDS = {
    "scheduler=piecewise": ["scheduler.spec=0.1:4, 0.01"],
    "scheduler=adafactor": ["optimizer=adafactor"],
    "scheduler=sequence": [
        "scheduler.phases=[{name:one_cycle,length:4,cycle_momentum:true},"
        "{name:plateau,patience:0,threshold:0.5}]"
    ],
    "scheduler=torch": ["scheduler.name=OneCycleLR"],
    "scheduler=plateau": ["scheduler.patience=1", "scheduler.threshold=0.5"],
}


def options(group):
    names = sorted(path.stem for path in (PROJECT / "conf" / group).glob("*.yaml"))
    chosen = [f"{group}={name}" for name in names if name != "custom"]
    return [[option, *NEEDS.get(option, [])] for option in chosen]


@pytest.fixture
def stopped(train, interrupt):
    def call(step, *words, **keys):
        interrupt(step)
        return train(TRIP, *words, status=130, **keys)

    return call


STOPPED = [
    *options("scheduler"),
    *options("optimizer"),
    [
        "scheduler.name=ReduceLROnPlateau",
        "scheduler=torch",
        "scheduler.args={patience:0,threshold:0.5}",
    ],
    ["param_groups.head={match:[4.*],optimizer:schedule_free,scheduler:cosine}"],
    ["trainer.num_workers=2"],
    ["trainer.precision=fp16"],
    ["trainer.precision=bf16"],
]
QUICK = ("scheduler=one_cycle", "scheduler=sequence", "optimizer=schedule_free")


@pytest.mark.parametrize(
    "words",
    [*(w for w in STOPPED if w[0] in QUICK), *slow(*(w for w in STOPPED if w[0] not in QUICK))],
    ids=lambda words: words[0],
)
def test_stopping_after_every_step_changes_nothing(train, stopped, cli, interrupt, words):
    whole, run = train(*HARD, *words), stopped(1, *HARD, *words)
    for step in range(2, 9):
        assert (run.summary["status"], run.summary["steps"]) == ("interrupted", step - 1)
        interrupt(step, signal.SIGTERM)
        assert cli("resume", run.folder).status == 143
    assert cli("resume", run.folder).status == 0
    assert len(run.rows) == 9
    assert run.record == whole.record
    assert run.summary["metrics"] == whole.summary["metrics"]


def test_the_rate_neither_lags_nor_resets(train, stopped):
    words = ("scheduler=multistep", "scheduler.milestones=[2]", "optimizer.lr=1")
    stopped(2, *words, folder="run")
    assert train(TRIP, *words, folder="run").column("lr")[:3] == [1, 1, 0.1]


def test_plateau_remembers(train, stopped):
    words = ("scheduler=plateau", "scheduler.patience=2", "optimizer.lr=1", "trainer.eval_every=1")
    words += ("callbacks.flat._target_=parts.Logs", "callbacks.flat.name=val/error")
    stopped(3, *words, "scheduler.monitor=val/error", folder="run")
    run = train(TRIP, *words, "scheduler.monitor=val/error", folder="run")
    assert run.column("lr") == [1, 1, 1, 1, 0.1, 0.1]


def test_a_failed_run_goes_back_to_its_checkpoint_with_each_step_once(train, monkeypatch):
    whole = train(*HARD)
    monkeypatch.setenv("TRIP", "raise@8")
    run = train(*HARD, "trainer.checkpoint_every=2", folder="run", status=1)
    assert (len(run.rows), run.checkpoints) == (7, [4, 6])
    monkeypatch.delenv("TRIP")
    assert "after step 6" in train(*HARD, folder="run").out
    assert run.record == whole.record
    assert run.checkpoints == [9]


@pytest.mark.parametrize(
    "change",
    [
        "optimizer.lr=0.5",
        "seed=1",
        "trainer.max_epochs=5",
        "trainer.batch_size=3",
        "scheduler.warmup=1",
        "data.size=20",
        "trainer.precision=fp64",
    ],
)
def test_a_changed_experiment_is_refused_naming_the_key(train, stopped, cli, change):
    run = stopped(2, folder="run")
    before = {path: path.read_bytes() for path in run.folder.rglob("*.*")}
    for result in (train(TRIP, change, folder="run", status=2), cli("resume", "run", change)):
        named = [line.split(":")[0].strip() for line in result.err.splitlines() if "->" in line]
        assert named == [change.partition("=")[0]]
    assert {path: path.read_bytes() for path in run.folder.rglob("*.*")} == before


def test_data_that_changed_size_is_refused(train, stopped, monkeypatch):
    import parts

    stopped(2, folder="run")
    monkeypatch.setattr(parts.blobs, "__defaults__", (16, 0, 0))
    assert "training examples: 12 -> 16" in train(TRIP, folder="run", status=2).err


def test_other_spellings_and_the_other_two_kinds_of_key_may_change(train, stopped):
    shared = (TRIP, "trainer.precision=fp64")
    whole = train(*shared, "scheduler=linear")
    stopped(2, *shared, "scheduler=linear", folder="run")
    run = train(
        *(*shared, "scheduler=warmup_linear", "scheduler.warmup=1", "trainer.max_steps=6"),
        *("trainer.batch_size=2", "trainer.gradient_accumulation_steps=2", "logger.every=3"),
        folder="run",
    )
    assert largest_gap(run.weights, whole.weights) < 1e-12
    change = {"after_step": 2, "key": "trainer.batch_size", "from": 4, "to": 2}
    assert change in run.summary["changes"]


def test_a_key_that_an_old_folder_lacks_is_no_change(train, stopped):
    path = stopped(2, folder="run").folder / "config.yaml"
    config = yaml.safe_load(path.read_text())
    del config["trainer"]["shuffle"], config["optimizer"]["amsgrad"], config["lr_scale"]
    path.write_text(yaml.safe_dump(config))
    assert "after step 2" in train(TRIP, folder="run").out


def flip_a_weight(data):
    middle = data.index(b"data/0") + 100
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize("damage", [lambda data: data[:-200], lambda data: b"", flip_a_weight])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, stopped, cli, damage):
    run = stopped(5, *HARD, "trainer.checkpoint_every=3")
    newest = run.folder / "checkpoints/step_5.pt"
    newest.write_bytes(damage(newest.read_bytes()))
    result = cli("resume", run.folder)
    assert "step_5.pt is damaged" in result.err
    assert "after step 3" in result.out
    assert run.record == train(*HARD).record


@pytest.mark.parametrize("tear", [lambda data: data + b'{"step": 6, "ep', lambda data: data[:-9]])
def test_a_torn_last_line_is_dropped(train, stopped, cli, tear):
    run = stopped(5, *HARD, "trainer.checkpoint_every=3")
    history = run.folder / "metrics.jsonl"
    history.write_bytes(tear(history.read_bytes()))
    assert cli("resume", run.folder).status == 0
    assert run.record == train(*HARD).record


def test_a_newer_format_is_refused(stopped, cli):
    path = stopped(2, folder="run").folder / "checkpoints/step_2.pt"
    torch.save({**torch.load(path, weights_only=True), "format": 99}, path)
    result = cli("resume", "run")
    assert result.status == 2
    assert "format 99" in result.err
    assert path.exists()


class Bomb:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_loading_unpickles_nothing(stopped, cli):
    path = stopped(2, folder="run").folder / "checkpoints/step_2.pt"
    torch.save({**torch.load(path, weights_only=True), "extra": Bomb()}, path)
    assert "is damaged" in cli("resume", "run").err
    assert not Path("ran").exists()


@pytest.mark.parametrize("room", [500, 5000], ids=["history", "checkpoint"])
@pytest.mark.slow
def test_a_full_disk_is_a_clear_error_and_the_run_resumes(train, stopped, cli, capfd, room):
    run = stopped(2, *HARD, "trainer.checkpoint_every=2")
    fill = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room + 1500, room + 1500))
    words = ["trainer.checkpoint_every=100"] if room == 500 else []
    result = run_forked("resume", run.folder, *words, before=fill)
    assert result.status == 1
    assert "Could not write" in result.err
    assert "Traceback" not in result.err
    assert run.checkpoints == [2]
    assert "after step 2" in cli("resume", run.folder).out
    assert run.record == train(*HARD).record


def test_a_read_only_folder_is_a_clear_error(stopped, cli, monkeypatch):
    run, opened = stopped(2), Path.open

    # Permissions do not bind root, which CI is.
    def refuse(path, mode="r", *arguments, **keys):
        if mode[0] != "r":
            raise OSError(30, "Read-only file system")
        return opened(path, mode, *arguments, **keys)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", refuse)
        result = cli("resume", run.folder)
    assert result.status == 1
    assert "Read-only file system" in result.err
    assert "Traceback" not in result.err
    assert cli("resume", run.folder).status == 0


@pytest.mark.slow
def test_a_moved_project_resumes_from_any_folder(tmp_path):
    Path("project").mkdir()
    Path("project/size.txt").write_text("12")
    Path("project/own.py").write_text(
        "import parts\ndef data(): return parts.blobs(int(open('size.txt').read()))"
    )
    words = toy("data._target_=own.data", TRIP, "hydra.run.dir=outputs/run")
    first = launch(*words, cwd="project", env={"TRIP": "SIGTERM@2"})
    assert first.status == 143
    assert "python -m runner resume outputs/run" in first.out
    shutil.move("project", "moved")
    result = launch("resume", "moved/outputs/run", folder="moved/outputs/run")
    assert result.summary["status"] == "completed", result.err


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)


def waiting(*words):
    process = Forked(*toy(TRIP, *words), "hydra.run.dir=run", env={"TRIP": "wait@3"})
    wait_until(Path("waiting").exists, process)
    return process


@pytest.mark.slow
def test_a_second_process_is_refused_and_a_killed_one_leaves_no_lock(train):
    process = waiting("trainer.num_workers=1")
    try:
        assert "another process" in train(TRIP, folder="run", status=2).err
        # Its worker lives on, stopped, with whatever it inherited.
        os.killpg(process.pid, signal.SIGSTOP)
        process.kill()
        process.wait()
        assert train(TRIP, folder="run").summary["status"] == "completed"
    finally:
        os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.slow
def test_a_signal_to_every_process_lets_the_update_finish():
    process = waiting("trainer.num_workers=2")
    os.killpg(process.pid, signal.SIGTERM)
    time.sleep(0.3)
    Path("waiting").unlink()
    result = finish(process, "run")
    assert (result.status, result.summary["status"], result.checkpoints) == (
        143,
        "interrupted",
        [3],
    )


@pytest.mark.slow
def test_a_second_interrupt_exits_at_once():
    process = waiting()
    process.send_signal(signal.SIGINT)
    while "Stopping" not in process.stderr.readline():
        assert process.poll() is None
    process.send_signal(signal.SIGINT)
    assert finish(process).status == 130


SWEEP = (*HARD, "callbacks.trip.seed=${seed}", "seed=0,1,2")


@pytest.mark.parametrize("launcher", ["runner", "basic"])
def test_an_interrupted_sweep_starts_nothing_more_and_resumes(sweep, cli, monkeypatch, launcher):
    whole = sweep(*SWEEP)
    monkeypatch.setenv("TRIP", "SIGINT@4@1")
    result = sweep(*SWEEP, f"hydra/launcher={launcher}", status=130)
    assert [run["status"] for run in result.comparison["excluded"]] == [
        "interrupted",
        "not started",
    ]
    assert f"python -m runner resume {result.folder.name}" in result.out
    monkeypatch.delenv("TRIP")
    first = (result.folder / "0/summary.json").read_bytes()
    moved = at(shutil.move(result.folder, "moved"))
    assert "after step 4" in cli("resume", "moved").out
    assert (moved.folder / "0/summary.json").read_bytes() == first
    assert [run.record for run in moved.runs] == [run.record for run in whole.runs]
    assert moved.entries["one_cycle"]["n"] == 3


def test_the_same_sweep_again_retries_what_failed_and_may_grow(sweep, monkeypatch):
    monkeypatch.setenv("TRIP", "raise@2")
    sweep(TRIP, "seed=1,2", folder="sweep", status=1)
    monkeypatch.delenv("TRIP")
    result = sweep(TRIP, "seed=0,1,2", folder="sweep")
    assert [run.summary["seed"] for run in result.runs] == [1, 2, 0]
    assert result.entries["one_cycle"]["n"] == 3


def test_a_changed_sweep_is_refused(sweep, train):
    manifest = (sweep("seed=0,1", folder="sweep").folder / "sweep.json").read_text()
    assert "optimizer.lr" in sweep("seed=0,1", "optimizer.lr=1", folder="sweep", status=2).err
    assert "holds a sweep" in train(folder="sweep", status=2).err
    assert Path("sweep/sweep.json").read_text() == manifest


def test_only_trainable_weights_may_be_saved(train, stopped):
    words = (TRIP, "model._target_=parts.mostly_frozen")
    everything = train(*words).weights
    saved = stopped(2, *words, "trainer.save=trainable", folder="run").folder / "checkpoints"
    assert "0.weight" not in torch.load(saved / "step_2.pt", weights_only=True)["engine"]["model"]
    weights = train(*words, "trainer.save=trainable", folder="run").weights
    assert weights.keys() == {"1.running_mean", "1.running_var", "1.num_batches_tracked", "2.bias"}
    assert largest_gap(weights, {name: everything[name] for name in weights}) == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["run", "sweep"])
def test_twenty_kills_change_nothing(kind):
    words = [*HARD, "trainer.checkpoint_every=3", "callbacks.slow._target_=parts.Slow"]
    words += ["trainer.max_epochs=100"] if kind == "run" else ["trainer.max_epochs=25"]
    words = (
        toy(*words) if kind == "run" else ["-m", *toy(*words, "seed=0,1,2,3", "sweep.report=false")]
    )
    assert run_forked(*words, f"hydra.{kind}.dir=whole").status == 0

    def rows():
        return sum(p.read_bytes().count(b"\n") for p in Path("killed").rglob("metrics.jsonl"))

    moments = random.Random(0)
    for number, goal in enumerate(sorted(moments.sample(range(1, 270), 20))):
        again = ["resume", "killed"] if number % 2 else [*words, f"hydra.{kind}.dir=killed"]
        before, process = rows(), Forked(*again, env={"PAUSE": "0.01"})
        wait_until(lambda: before != rows() >= goal, process)  # noqa: B023
        time.sleep(moments.uniform(0, 0.02))
        process.kill()
        assert finish(process).status == -signal.SIGKILL
    assert run_forked("resume", "killed").status == 0
    for whole in Path("whole").rglob("summary.json"):
        killed = "killed" / whole.relative_to("whole")
        assert at(killed.parent).record == at(whole.parent).record
        assert json.loads(killed.read_text())["status"] == "completed"

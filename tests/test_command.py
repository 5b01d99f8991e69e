"""`python -m runner study ... -- COMMAND`."""

import json
import signal
import sys
from pathlib import Path

import psutil
import pytest

import runner
from runner.importers.printed_score import last_printed

from scripts import loss
from support import TESTS, finish, launch, start, until

KEYS = ("scheduler=good,bad", "study.report=false", "hydra.sweep.dir=study")


def command(habit="prints"):
    script = (sys.executable, "-S", str(TESTS / "scripts.py"))
    return ("--", *script, "{lr}", "{scheduler}", "{seed}", "{dir}", habit)


def study():
    return json.loads(Path("study/study.json").read_text())


def calls():
    return [line.split() for line in Path("calls").read_text().splitlines()]


def as_a_function():
    def train(params):
        return loss(params["lr"], params["scheduler"], params["seed"])

    return runner.run_study(*KEYS[:2], train=train)


def hanging():
    return [int(pid) for path in Path("study").glob("*/pids") for pid in path.read_text().split()]


def alive(pids):
    states = {p.pid: p.info["status"] for p in psutil.process_iter(["status"])}
    return [pid for pid in pids if states.get(pid, psutil.STATUS_ZOMBIE) != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize(
    ("habit", "workers"), [("prints", 1), ("logs", 3), ("folds", 2), ("saves", 2)]
)
def test_a_command_and_a_function_give_the_same_study(cli, habit, workers):
    result = cli("study", *KEYS, f"sweep.workers={workers}", *command(habit))
    assert (result.status, study()["recommended"]) == (0, "good")
    assert study() == as_a_function()
    assert f"scripts.py {study()['entries'][0]['lr']} good 0 " in result.out
    assert "epoch 1" in Path("study/0/output.log").read_text()


def test_values_reach_the_script_as_they_were_typed_and_an_idle_key_is_pointed_out(cli):
    words = ("{lr}", "{seed}", "{ema}", "{clip}", "{version}")
    code = "import sys; open('calls', 'a').write(' '.join(sys.argv[3:]) + '\\n'); "
    code += "print('val_loss', abs(float(sys.argv[1]) - 0.01) + int(sys.argv[2]) % 3 / 1000 + 2)"
    keys = ("ema=True,False", "clip=None", "version=1.10", KEYS[1])
    result = cli("study", *keys, "--", sys.executable, "-Sc", code, *words)
    assert set(map(tuple, calls())) == {("True", "None", "1.10"), ("False", "None", "1.10")}
    assert " True None 1.10\n" in result.out
    assert "repeat one another's scores exactly" in result.out


def test_each_gpu_gets_a_worker(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    cli("study", *KEYS, "study.max_runs=8", *command())
    assert {call[3] for call in calls()} == {"3", "5"}


def test_a_value_is_one_word_and_meets_no_shell(cli):
    odd = "a b; touch x $(touch y) {lr}"
    code = "import sys; assert sys.argv[1] == sys.argv[4][::-1]; print('val/loss=' + sys.argv[2])"
    words = (sys.executable, "-Sc", code, "<{name}>", "{lr}", "{seed}", f"<{odd}>"[::-1])
    assert cli("study", f"name='{odd}'", "study.max_runs=2", KEYS[1], "--", *words).status == 0
    assert [path.name for path in Path().iterdir()] == ["outputs"]


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--"], "no command"),
        (["--", "python", "{scheduler}", "{seed}"], "ignores lr"),
        (["--", "python", "{scheduler}", "{lr}"], "ignores seed"),
        (["--", "python", "{seed}", "{lr}"], "ignores scheduler"),
        ([*command(), "--wd={decay}"], "decay has no value"),
        (["--", "python train.py", "{seed}", "{lr}", "{scheduler}"], "words of their own"),
        (["study.timeout=-1", *command()], "study.timeout"),
    ],
)
def test_a_mistake_is_refused_before_any_run(cli, words, named):
    result = cli("study", *KEYS, *words)
    assert (result.status, named in result.err) == (2, True), result.err
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("habit", "status", "named", "most_runs"),
    [
        ("ignores-rate", 2, "ignores its lr", 12),
        ("ignores-seed", 2, "ignores its seed", 40),
        ("silent", 1, "gave no score", 4),
        ("crashes", 1, "crashed with exit status 1", 4),
    ],
)
def test_a_broken_script_is_named_for_what_it_is(cli, habit, status, named, most_runs):
    result = cli("study", *KEYS, *command(habit))
    assert (result.status, named in result.err) == (status, True), result.err
    assert ("the user's own mistake" in result.err) == (habit == "crashes")
    assert len(calls()) <= most_runs
    assert not study()["decided"]


def test_a_script_that_crashes_at_some_rates_loses_only_those(cli):
    assert cli("study", *KEYS, *command("crashes-when-high")).status == 1
    assert (study()["decided"], study()["recommended"]) == (True, "good")
    assert {p["status"] for p in study()["points"] if p["lr"] > 1} == {"failed"}


@pytest.mark.slow
def test_a_script_that_hangs_is_killed_with_all_that_it_started(cli):
    result = cli("study", *KEYS, "study.timeout=2", "sweep.workers=4", *command("hangs"))
    assert (result.status, "ran past study.timeout=2 seconds" in result.err) == (1, True)
    assert hanging()
    assert not alive(hanging())


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_stop_leaves_nothing_running_and_resume_ends_as_an_unbroken_study(cli, number):
    Path("hang").touch()
    process = start("study", *KEYS, *command())
    pids = until(hanging)
    process.send_signal(number)
    assert finish(process).status != 0
    until(lambda: not alive(pids))
    Path("hang").unlink()
    assert cli("resume", "study").status == 0
    assert study() == as_a_function()
    assert len(calls()) == study()["runs"] + 1


def test_it_imports_no_torch():
    result = launch("study", *KEYS, "study.max_runs=4", *command(), python=["-X", "importtime"])
    assert (result.status, result.imported & {"psutil", "torch"}) == (0, {"psutil"})


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("val/loss=0.31", 0.31),
        ("val_loss: 0.5\nval_loss: 0.31, val_acc: 0.9", 0.31),
        ("step 5 | train loss 0.2 | val loss 0.31 | lr 1e-3", 0.31),
        ("Validation Loss: 3.1e-1.", 0.31),
        ("{'eval_loss': '0.31', 'epoch': 3}", 0.31),
        ("val_loss=0.9\rval_loss=0.31]", 0.31),
        ("val loss tensor(0.3100)", 0.31),
        ("val_loss 0.31\nbest_val_loss 0.2\nbest val loss 0.2\nval_loss_ema 0.1", 0.31),
        ("interval loss 0.2\ntest loss 0.1\nloss 0.3", None),
        ("val_loss 0.31\nNew best model (val_loss=0.2)\nsaved epoch=3-val_loss=0.25.ckpt", 0.31),
        ("val_loss 0.31 (best 0.2)\nno improvement in val loss 5 epochs\nema val_loss=0.5", 0.31),
        ("val_loss: 0.50 -> 0.31", 0.31),
        ("val_loss=0.5\nfinal_val_loss=0.31", 0.31),
        *[
            (f"{name} 0.31", 0.31)
            for name in ("Val | Loss:", "[val] loss", "Loss/val", "val_loss │")
        ],
        ("val_loss: 0,31", None),
        ("val_loss=0.2\nval_loss=inf", float("inf")),
    ],
)
def test_a_score_is_read_as_scripts_print_it(text, value):
    assert last_printed(text, "val/loss") == value

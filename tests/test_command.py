"""`python -m runner study ... -- COMMAND`."""

import json
import re
import signal
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import pytest

import runner
from runner.config.overrides import filled
from runner.study.backends.command_checks import require_effects
from runner.study.backends.function import FunctionBackend
from runner.study.store import LoggedRun, TrialLog

from scripts import loss
from support import TESTS, finish, launch, start, toy, until

KEYS = ("scheduler=good,bad", "study.report=false", "hydra.sweep.dir=study")
SHORT = "study.max_runs=8"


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

    return runner.run_study(*KEYS[:2], SHORT, train=train)


def hanging():
    return [int(pid) for path in Path("study").glob("*/pids") for pid in path.read_text().split()]


def alive(pids):
    states = {p.pid: p.info["status"] for p in psutil.process_iter(["status"])}
    return [pid for pid in pids if states.get(pid, psutil.STATUS_ZOMBIE) != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize(
    ("habit", "workers"), [("prints", 1), ("logs", 3), ("folds", 2), ("saves", 2)]
)
def test_a_command_and_a_function_give_the_same_study(cli, habit, workers):
    # Overlapping runs depend on the order in which others end, so only a decision is sure.
    budget = [SHORT] if workers == 1 else ["study.margin=0.1"]
    result = cli("study", *KEYS, *budget, f"sweep.workers={workers}", *command(habit))
    assert workers == 1 or study()["decided"]
    assert (result.status, study()["recommended"]) == (0, "good")
    for point in study()["points"]:
        assert point["score"] == loss(point["lr"], point["label"], point["seed"])
    assert workers > 1 or study() == as_a_function()
    assert f"scripts.py {study()['entries'][0]['lr']} good 0 " in result.out
    assert "epoch 1" in Path("study/0/output.log").read_text()


def test_values_reach_the_script_as_they_were_typed(cli):
    words = ("{lr}", "{seed}", "{ema}", "{clip}", "{version}")
    code = "import sys; open('calls', 'a').write(' '.join(sys.argv[3:]) + '\\n'); "
    code += "best = 1 if sys.argv[3] == 'True' else 2; "
    code += "print('val_loss', abs(float(sys.argv[1]) - 0.01) + int(sys.argv[2]) % 3 / 1000 + best)"
    keys = ("ema=True,False", "clip=None", "version=1.10", KEYS[1], SHORT)
    result = cli("study", *keys, "--", sys.executable, "-Sc", code, *words)
    assert set(map(tuple, calls())) == {("True", "None", "1.10"), ("False", "None", "1.10")}
    assert " True None 1.10\n" in result.out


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
        (["seed=3", "--", "python", "{scheduler}", "{lr}"], "ignores seed"),
        (["study.length=50", *command()], "ignores length"),
        ([*command(), "--warmup={length*0.1}"], "study.length=N"),
        (["study.length=50", "length=3", *command(), "{length}"], "your key `length`"),
        ([*command(), "{lr/10}"], "{key*NUMBER}"),
        ([*command(), "{0.1*lr}"], "{key*NUMBER}"),
        ([*command(), "{scheduler*2}"], "not a number"),
        (["study.score=loss .*", *command()], "0 groups"),
        (["study.score=loss (.*", *command()], "not a regular expression"),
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
        ("constant", 2, "ignores its lr", 30),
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
    assert (
        cli("study", *KEYS, "study.max_runs=16", "lr=0.01", *command("crashes-when-high")).status
        == 1
    )
    assert study()["recommended"] == "good"
    assert {p["status"] for p in study()["points"] if p["lr"] > 0.05} == {"failed"}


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
    process = start("study", *KEYS, SHORT, *command())
    pids = until(hanging)
    process.send_signal(number)
    assert finish(process).status != 0
    until(lambda: not alive(pids))
    Path("hang").unlink()
    assert cli("resume", "study").status == 0
    assert study() == as_a_function()
    assert len(calls()) == study()["runs"] + 1


def test_it_imports_neither_torch_nor_pandas():
    result = launch("study", *KEYS, "study.max_runs=4", *command(), python=["-X", "importtime"])
    assert (result.status, result.imported & {"psutil", "torch", "pandas"}) == (0, {"psutil"})


@pytest.mark.parametrize(
    ("score", "ignored"),
    [
        (lambda rate, seed, length: 2 + seed + length, "lr"),
        (lambda rate, seed, length: 2 + rate + length, "seed"),
        (lambda rate, seed, length: 2 + rate + seed, "length"),
        (lambda rate, seed, length: 2 + rate + seed + length, None),
        # A perfect accuracy at one rate.
        (lambda rate, seed, length: 1 if rate == 0.01 else rate + seed + length, None),
    ],
)
def test_a_key_that_never_changes_the_score_is_refused(score, ignored):
    trials = [(1e-4, 0, 1), (1, 0, 1), *((0.01, s, n) for s in range(3) for n in (0.5, 1))]
    if ignored == "lr":
        trials = [(1e-4, 0, 1), (0.01, 0, 1), (1, 0, 1), (0.01, 1, 1)]
    runs = [
        LoggedRun(0, {"lr": t[0], "seed": t[1]}, t[2], metrics={"m": score(*t)}) for t in trials
    ]
    with pytest.raises(ValueError, match=f"ignores its {ignored}") if ignored else nullcontext():
        require_effects(runs, "m")


def test_a_number_is_scaled_without_dust_and_a_whole_one_stays_whole():
    words = ["{lr*0.1}", "--w={length*0.02}", "{length*1e-3}", "{lr*2},{lr}", '{"a": {length}}']
    expected = ["0.0003", "--w=101", "5", "0.006,0.003", '{"a": 5030}']
    assert filled(words, {"lr": 0.003, "length": 5030}, {}) == expected


def script(*lines, keys=(), words=()):
    """Writes train.py, and returns the words of a small study of it."""
    start = "import math, os, sys\nlr, name, seed, folder = float(sys.argv[1]), *sys.argv[2:5]\n"
    start += "print(name, folder, file=open('calls', 'a'))\n"
    start += "loss = 1 + (name != 'good') + (math.log10(lr) + 3) ** 2 + int(seed) % 7 / 100\n"
    Path("train.py").write_text(start + "\n".join(lines) + "\n")
    own = (sys.executable, "-SB", "train.py", "{lr}", "{scheduler}", "{seed}", "{dir}", *words)
    return "study", *KEYS, SHORT, *keys, "--", *own


PRINT = "print('val_loss', loss)"


def scores():
    return {point["folder"]: point["score"] for point in study()["points"]}


@pytest.mark.parametrize("workers", [1, 2])
def test_an_unclear_score_stops_the_study_and_the_pattern_costs_no_run(cli, workers):
    lines = ("print({'val_loss': loss})", "print('restored, val_loss: 0.25')")
    asked = cli(*script(*lines, keys=[f"sweep.workers={workers}"]))
    assert (asked.status, len(calls())) == (2, workers)
    right, wrong = re.findall(r"add study.score='(.*)'", asked.err)
    assert cli("resume", "study", f"study.score={right}").status == 0
    assert len(calls()) == study()["runs"]
    assert min((first := scores()).values()) >= 1

    # Another pattern reads the finished runs anew. With none, the last one holds.
    cli("resume", "study", f"study.score='{wrong}'")
    assert {scores()[folder] for folder in first} == {0.25}
    cli(*script(*lines))
    assert set(scores().values()) == {0.25}


def test_no_pattern_that_is_offered_holds_a_secret(cli):
    lines = ("print('val_loss', loss)", "print('as', sys.argv[-1], 'val_loss 0.25')")
    asked = cli(*script(*lines, words=["--hf_token", "madeup.sesame.word"]))
    assert (asked.status, "sesame" in asked.out + asked.err) == (2, False)


def test_it_says_once_which_line_it_reads_and_keeps_to_it(cli):
    words = script(PRINT, "if not folder.endswith('/0'): print('smoothed val_loss 0.25')")
    assert cli(*words).out.count("Reading val/loss") == 1
    assert cli("resume", "study", "study.max_runs=12").status == 0
    assert min(scores().values()) >= 1


def test_a_crash_after_a_nan_is_a_failure_and_is_tried_again_once_mended(cli):
    lines = (
        "print('val_loss=nan')",
        "if name == 'bad': import missing",
        "print(f'val_loss={loss}')",
    )
    assert cli(*script(*lines)).status == 1
    assert {p["status"] for p in study()["points"] if p["label"] == "bad"} == {"failed"}
    assert not study()["decided"]
    assert cli(*script(lines[0], lines[2])).status == 0
    assert {point["status"] for point in study()["points"]} == {"completed"}


def test_a_script_that_raises_because_of_its_nan_has_diverged(cli):
    nan = "if name == 'bad': print('val_loss nan'); raise ValueError('the loss is NaN')"
    assert cli(*script(nan, PRINT)).status == 0
    assert {p["status"] for p in study()["points"] if p["label"] == "bad"} == {"diverged"}


def test_two_logs_that_both_end_in_nan_have_diverged(cli):
    lines = (
        "for logger in (folder + '/a', folder + '/b'):",
        "    os.mkdir(logger)",
        "    value = loss if name == 'good' else math.nan",
        "    print(f'step,val_loss\\n1,{value}', file=open(logger + '/metrics.csv', 'w'))",
    )
    assert cli(*script(*lines)).status == 0
    assert {p["status"] for p in study()["points"] if p["label"] == "bad"} == {"diverged"}


def test_a_script_may_delete_its_folder(cli):
    assert cli(*script("import shutil; shutil.rmtree(folder)", PRINT)).status == 0
    assert study()["recommended"] == "good"


def test_a_script_that_damages_the_plan_stops_the_study(cli):
    result = cli(*script("open('study/study_plan.json', 'w').close()", PRINT))
    assert (result.status, "damaged" in result.err) == (2, True)


def test_a_score_from_before_the_end_of_training_is_said_to_be_and_one_from_its_start_fails(cli):
    def printing(step):
        return script(f"print('step {step}: val loss', loss)", "print('iter 100: loss 0.1')")

    assert (cli(*printing(0)).status, study()["recommended"]) == (1, None)
    assert "step 60 of 100" in cli(*printing(60)).out


def test_a_logged_score_from_before_the_end_of_training_is_said_to_be(cli):
    rows = "f'step,train_loss,val_loss\\n60,5,{loss}\\n100,5,\\n'"
    assert "step 60 of 100" in cli(*script(f"open(folder + '/metrics.csv', 'w').write({rows})")).out


def test_an_unfinished_run_finds_its_checkpoint_and_another_in_its_place_does_not():
    found = []

    def train(params):
        found.append((checkpoint := Path(params["dir"], "last.ckpt")).exists())
        checkpoint.touch()
        return 1

    for rate in (0.1, 0.1, 0.2):
        runs = [LoggedRun(0, {"scheduler": "good", "lr": rate, "seed": 0})]
        with FunctionBackend(KEYS, train) as backend:
            backend.open()
            TrialLog(backend.space.folder, runs)
            list(backend.train(runs))
    assert found == [False, True, False]


@pytest.mark.parametrize("mended", ["command", "script"])
def test_a_mended_command_starts_in_empty_folders(cli, mended):
    save = "assert os.listdir(folder) == ['output.log']; open(folder + '/last.ckpt', 'w')"
    crash = "assert sys.argv[5:]"
    assert cli(*script(save, crash, PRINT)).status == 1
    words = script(save, crash, PRINT, words=["x"]) if mended == "command" else script(save, PRINT)
    assert cli(*words).status == 0
    assert Path("study/replaced/1/0/last.ckpt").exists()


@pytest.mark.parametrize("how", ["resume", "reuse"])
def test_edited_code_stops_the_study_until_a_run_of_each_entry_repeats_its_score(cli, how):
    def go_on(*keys):
        if how == "resume":
            return cli("resume", "study", *keys)
        return cli(*script(*lines, keys=["study.reuse=[study]", "hydra.sweep.dir=new", *keys]))

    Path("model.py").write_text("BAD = 0")
    cli(*script(*(lines := ("import model", "loss += model.BAD * (name == 'bad')", PRINT))))
    before, log = len(calls()), Path("study/runs.jsonl").read_text()
    Path("model.py").write_text("BAD = 0.1")
    assert ((stopped := go_on()).status, len(calls())) == (2, before)
    assert "model.py" in stopped.err
    assert "study.on_code_change=check" in stopped.err
    assert (go_on("study.on_code_change=check").status, len(calls())) == (2, before + 2)
    assert Path("study/runs.jsonl").read_text() == log

    Path("model.py").write_text("BAD = 0  # A remark.")
    assert go_on("study.on_code_change=check").status == 0
    assert go_on().status == 0
    Path("model.py").write_text("BAD = 0.2")
    assert go_on().status == 2
    assert go_on("study.on_code_change=ignore").status == 0


def test_an_edit_while_it_runs_stops_it_but_a_file_that_the_script_writes_does_not(cli):
    Path("keys.yaml").write_text("width: 1")
    Path("calls").touch()
    edit = "if folder.endswith('/2'): open('keys.yaml', 'w').write('width: 22')"
    result = cli(*script(edit, PRINT, words=["--log=calls", "keys.yaml"]))
    assert (result.status, len(calls())) == (2, 3)
    assert "ran: keys.yaml." in result.err
    assert cli("resume", "study", "study.on_code_change=check").status == 0
    assert cli("resume", "study").status == 0


def resnet(params, width=1):
    return loss(params["lr"], params["scheduler"], params["seed"]) * width


def vit(params):
    return 2 * resnet(params)


def scaled(params, **keys):
    return resnet(params, len(str(keys)))


@dataclass
class Settings:
    width: int


def configured(config):
    return lambda params: resnet(params, **getattr(config, "__dict__", config))


def of_width(width):
    return lambda params: resnet(params, width)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (resnet, vit),
        (lambda params: resnet(params), lambda params: vit(params)),
        (partial(resnet, width=1), partial(resnet, width=2)),
        (of_width(1), of_width(2)),
        (configured({"width": 1}), configured({"width": 2})),
        (configured(Settings(1)), configured(Settings(2))),
        (partial(scaled), partial(scaled, more=2)),
        (partial(scaled, more=None), partial(scaled, more=2)),
        (partial(scaled, more=[1]), partial(scaled, more=[1, 2])),
        (partial(scaled, more=range(1)), partial(scaled, more={1, 2})),
    ],
)
def test_another_function_gets_neither_the_folder_nor_the_runs_of_the_first(first, second):
    found = runner.run_study(*KEYS, SHORT, train=first)
    for keys in ([], ["study.reuse=[study]", "hydra.sweep.dir=new"]):
        with pytest.raises(ValueError, match="another study"):
            runner.run_study(*KEYS, SHORT, *keys, train=second)
    assert runner.run_study(*KEYS, SHORT, train=first) == found


def test_a_run_is_given_its_length_as_a_whole_number():
    lengths = []

    def train(params):
        lengths.append(params["length"])
        return resnet(params)

    params = {"scheduler": "good", "lr": 0.1, "seed": 0}
    with FunctionBackend([*KEYS, "study.length=100"], train) as backend:
        backend.open()
        list(backend.train([LoggedRun(0, params, share) for share in (1, 2 / 3, 0.29, 0.001)]))
    assert list(map(repr, lengths)) == ["100", "66", "29", "1"]


def test_an_edit_to_a_part_of_our_own_trainer_is_checked_too(cli, monkeypatch):
    def edit(scale, more=""):
        code = "from torch.nn import Linear, Sequential\n"
        code += f"def net(): return Sequential(Linear(5, {scale}), Linear({scale}, 3))\n{more}"
        Path("edited_net.py").write_text(code)
        sys.modules.pop("edited_net", None)

    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    edit(4)
    keys = toy(
        "model._target_=edited_net.net", "data.val=6", "scheduler=cosine,linear", "sweep.stack=true"
    )
    assert cli("study", *keys, *KEYS[1:], "study.max_runs=4").status == 0
    edit(5)
    assert "study.on_code_change=check" in cli("resume", "study").err
    reusing = cli("study", *keys, "study.reuse=[study]", "study.max_runs=4")
    assert "study.on_code_change=check" in reusing.err
    assert "another study" in cli("resume", "study", "study.on_code_change=check").err
    edit(4, "UNUSED = 1")
    result = cli("resume", "study", "study.on_code_change=check", "study.max_runs=6")
    assert result.status == 0, result.err


def test_a_script_that_reopens_its_output_loses_none_of_it(cli):
    """As a shell's `> /dev/stderr` does, which empties a file."""
    early = "print('-' * 200_000); print('val_loss', 9.0)"
    wait = "import time; time.sleep(0.3 * (not os.path.exists('study/1')))"
    late = "print('val_loss', loss, file=open('/dev/stdout', 'w'))"
    assert cli(*script(early, wait, late)).status == 0
    assert study()["recommended"] == "good"
    assert 9.0 not in scores().values()
    assert Path("study/0/output.log").read_text().startswith("-" * 200_000 + "\nval_loss 9.0\nval")

"""No command overwrites or deletes a file of the user's, or work that it cannot make again."""

import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

import runner

from support import at, toy

STUDY = ("scheduler=cosine,linear", "study.max_runs=2", "hydra.sweep.dir=out")
SCRIPT = (sys.executable, "-c", "print('val_loss', {lr})", "{scheduler}", "{seed}")
COMMANDS = {
    "run": (*toy(), "hydra.run.dir=out"),
    "sweep": ("-m", *toy("seed=0,1"), "hydra.sweep.dir=out"),
    "study": ("study", *toy("data.val=3"), *STUDY),
    "script": ("study", *STUDY, "--", *SCRIPT),
    "compare": ("compare", "runs.csv", "--out", "out"),
    "preview": ("preview", *toy(), "hydra.sweep.dir=out"),
    "find-lr": ("find-lr", *toy("optimizer=sgd"), "hydra.run.dir=out", "--steps", "20"),
}


@pytest.fixture(autouse=True)
def table():
    rows = [f"{name},{seed},{0.1 * seed + len(name)}" for name in ("a", "bb") for seed in range(3)]
    Path("runs.csv").write_text("\n".join(["scheduler,seed,val_loss", *rows]))


def put(*names, text="mine"):
    for name in names:
        (path := Path("out", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def contents(folder="out"):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *((command, "methods.md") for command in ("sweep", "study", "script", "compare")),
        ("run", "summary.json"),
        ("run", "checkpoints/best.pt"),
        ("sweep", "report.html"),
        ("sweep", "1/metrics.jsonl"),
        ("study", "study.json"),
        ("script", "0/output.log"),
        ("script", "runs.jsonl"),
        ("compare", "comparison.json"),
        ("compare", "comparison.pdf"),
        ("preview", "preview.png"),
        ("find-lr", "find_lr.png"),
        ("find-lr", "find_lr.json"),
    ],
)
def test_a_folder_with_a_file_that_would_be_overwritten_is_refused_untouched(cli, command, name):
    put(name)
    before, result = contents(), cli(*COMMANDS[command])
    assert result.status == 2
    assert any(part in result.err for part in Path(name).parts)
    assert contents() == before


def test_a_study_of_a_function_refuses_before_it_calls_it():
    put("report.html")
    with pytest.raises(ValueError, match=r"report\.html"):
        runner.run_study(*STUDY, train=pytest.fail)
    assert list(contents().values()) == [b"mine"]


def test_a_study_does_not_grow_into_a_folder_of_the_users(cli):
    cli(*COMMANDS["script"])
    put("2/output.log")
    assert cli("resume", "out", "study.max_runs=4").status == 2
    assert Path("out/2/output.log").read_text() == "mine"


def test_a_file_that_only_has_one_of_our_names_does_not_make_the_folder_ours(cli):
    put("sweep.json", "study_plan.json", text='{"method": "grid"}')
    put("methods.md")
    before = contents()
    assert cli(*COMMANDS["compare"]).status == 2
    assert contents() == before


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(name, marks=[pytest.mark.figures] if name == "preview" else [])
        for name in COMMANDS
    ],
)
def test_other_files_are_left_alone_and_our_own_are_written_again(cli, command):
    put("slurm-17.out", "notes.txt", "2026/notes.txt", ".draft.partial", ".data.bin.7.partial")
    before = contents()
    first = cli(*COMMANDS[command])
    written = contents().keys()
    assert (first.status, cli(*COMMANDS[command]).status) == (0, 0), first.err
    assert before.items() < contents().items()
    assert contents().keys() == written


@pytest.mark.parametrize("command", ["sweep", "script"])
def test_compare_may_report_into_a_folder_of_ours(cli, command):
    cli(*COMMANDS[command])
    Path("out/comparison.csv").unlink()
    assert cli("compare", "out", "--out", "out").status == 0
    assert Path("out/comparison.csv").exists()


def test_a_report_that_the_user_has_edited_is_kept(cli):
    for text in ("first draft", "second draft", None):
        assert cli(*COMMANDS["compare"]).status == 0
        if text:
            put("methods.md", text=text)
    kept = {path.read_text() for path in Path("out").glob("methods.*.md")}
    assert kept == {"first draft", "second draft"}
    assert "seeds" in Path("out/methods.md").read_text()
    assert len(list(Path("out").glob("*edited*"))) == 2


def test_a_run_does_not_take_over_a_studys_folder(cli):
    cli(*COMMANDS["script"])
    before = contents()
    assert cli(*COMMANDS["run"]).status == 2
    assert contents() == before


@pytest.mark.parametrize(("words", "beside"), [([], ["model.pt"]), (["optimizer.lr=0.5"], [])])
def test_a_copy_of_a_runs_config_does_not_make_a_folder_ours(train, words, beside):
    put("notes.txt", *beside)
    shutil.copy(train().folder / "config.yaml", "out")
    before = contents()
    train(*words, folder="out", status=2)
    assert contents() == before


def test_a_run_that_was_killed_before_its_first_summary_starts_again(train):
    put("notes.txt")
    shutil.copy(train().folder / "config.yaml", "out")
    assert train(folder="out").summary["status"] == "completed"


def test_weights_that_were_put_beside_a_run_that_failed_to_start_are_kept(train):
    train("model._target_=parts.net", "model.fail=true", folder="out", status=1)
    put("model.pt")
    train(folder="out", status=2)
    assert Path("out/model.pt").read_text() == "mine"


def test_what_a_killed_process_left_half_written_is_removed(train):
    put(".summary.json.41.partial", text="{")
    train(folder="out")
    assert not list(Path("out").glob("*.partial"))


@pytest.fixture
def stopped(train, interrupt):
    interrupt(5, signal.SIGTERM)
    words = ("trainer.checkpoint_every=2", "trainer.keep_checkpoints=[1]")
    assert train(*words, folder="out", status=143).checkpoints == [1, 4, 5]


@pytest.mark.parametrize("rows", [0, 2])
def test_checkpoints_are_not_given_up_for_a_history_that_was_cut(stopped, cli, rows):
    history = Path("out/metrics.jsonl")
    whole = history.read_text()
    history.write_text("".join(whole.splitlines(keepends=True)[:rows]))
    before, result = contents(), cli("resume", "out")
    assert (result.status, "metrics.jsonl" in result.err) == (2, True)
    assert contents() == before
    history.write_text(whole)
    assert "after step 5" in cli("resume", "out").out


def test_whole_checkpoints_that_this_torch_cannot_load_are_not_given_up(stopped, cli, monkeypatch):
    def refuse(*arguments, **keys):
        raise RuntimeError("this file is from a later version")

    monkeypatch.setattr(torch, "load", refuse)
    result = cli("resume", "out")
    assert (result.status, "later version" in result.err) == (2, True)
    assert at("out").checkpoints == [1, 4, 5]


def test_pruning_checkpoints_leaves_the_users_files_beside_them(stopped, cli):
    names = ("checkpoints/step_4.onnx", "checkpoints/step_4.best.pt", "checkpoints/best.pt")
    put(*names)
    assert cli("resume", "out").status == 0
    assert not Path("out/checkpoints/step_4.pt").exists()
    assert [Path("out", name).read_text() for name in names] == ["mine"] * 3

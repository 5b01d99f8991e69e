"""--help, --version, and what a mistyped command, flag, option or key is told."""

import re
import shlex
import tomllib
from dataclasses import fields
from pathlib import Path

import pytest

from runner.cli.commands import COMMANDS
from runner.config.sections import CompareKeys, StudyKeys, SweepKeys

from support import PROJECT, launch


def test_each_command_has_its_own_help_with_an_example(cli):
    texts = {name: cli(name, "--help") for name in (*COMMANDS, "-m")}
    for name, result in texts.items():
        assert (result.status, result.err) == (0, "")
        assert f"usage: python -m runner {name} " in result.out
        assert f"\n  python -m runner {name} " in result.out.partition("xamples:")[2]
        assert len(result.out.splitlines()) < 60


def test_the_main_help_lists_commands_and_options(cli):
    text = cli("--help").out
    assert all(f"python -m runner {name}" in text for name in COMMANDS)
    assert "cosine_with_restarts" in text


@pytest.mark.parametrize(
    ("command", "section", "schema"),
    [("study", "study", StudyKeys), ("-m", "sweep", SweepKeys), ("-m", "compare", CompareKeys)],
)
def test_help_describes_every_key(cli, command, section, schema):
    described = re.findall(rf"^  {section}\.(\w+)=\S+ +\S", cli(command, "-h").out, re.M)
    fix = "Describe the key in a comment after its default, in conf/config.yaml."
    assert sorted(described) == sorted(field.name for field in fields(schema)), fix


def test_the_examples_in_help_are_taken(cli):
    for name in ("study", "-m", "preview"):
        example = cli(name, "--help").out.partition("xamples:\n")[2].splitlines()[0]
        assert cli("preview", *shlex.split(example)[4:]).status == 0


def test_help_is_quick_and_leaves_a_scripts_own_flag_to_it(cli):
    result = launch("study", "--help", python=["-X", "importtime"])
    assert "study.max_runs" in result.out
    assert not result.imported & {"torch", "hydra", "numpy"}
    assert "ignores lr" in cli("study", "--", "python", "--help", "--version").err


@pytest.mark.parametrize("words", ["--version", "study --version"])
def test_the_version_is_ours(cli, words):
    ours = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["version"]
    assert cli(*words.split()).out == f"runner {ours}\n"


MEANT = {
    "stduy": "python -m runner study",
    "Study scheduler=wsd": "python -m runner study scheduler=wsd",
    "find_lr": "python -m runner find-lr",
    "comapre outputs": "python -m runner compare outputs",
    "sweep seed=0,1": "python -m runner -m seed=0,1",
    "train seed=1": "python -m runner seed=1",
    "help": "python -m runner --help",
    "seed=1 study": "python -m runner study seed=1",
    "study cosine": "scheduler=cosine",
    "optimizer=adam": "optimizer=torch_adamw",
    "optimizer=AdamW": "optimizer=torch_adamw",
    "optimizer=SGD": "optimizer=sgd",
    "scheduler=CosineAnnealingLR": "scheduler=cosine",
    "scheduler=OneCycleLR": "scheduler=one_cycle",
    "scheduler=ReduceLROnPlateau": "scheduler=plateau",
    "model=resnet18": "model=resnet",
    "data=csv": "data=table",
    "study scheduler=cosine,wds": "scheduler=wsd",
    "trainer.precision=bfloat16": "bf16",
    "study --max-runs 10": "study.max_runs=10",
    "study --max_runs=10": "study.max_runs=10",
    "study --max-run 10 -- python t.py {lr} {seed}": "study.max_runs=10",
    "study --study.margin 1%": "study.margin=1%",
    "--lr 0.1": "optimizer.lr=0.1",
    "--epochs 3": "trainer.max_epochs=3",
    "preview --scheduler wsd": "scheduler=wsd",
    "--multi-run seed=0,1": "--multirun",
    "find-lr --step 30": "--steps",
    "compare runs --metrc val/acc": "--metric",
    "resume run --device cpu": "trainer.device=cpu",
    "learning_rate=0.1": "optimizer.lr",
    "epochs=3": "trainer.max_epochs",
    "batch-size=3": "trainer.batch_size",
    "trainer.lr=0.1": "optimizer.lr",
    "optimizer.learning_rate=0.1": "optimizer.lr",
    "scheduler.warmup_steps=5": "scheduler.warmup",
    "study max_runs=10": "study.max_runs",
    "study study.workers=2": "sweep.workers",
}


@pytest.mark.parametrize("words", MEANT)
def test_a_near_miss_gets_a_suggestion(cli, words):
    result = cli(*words.split())
    assert result.status == 2
    assert f"Did you mean {MEANT[words]}?" in result.err
    assert not list(Path().iterdir())


@pytest.mark.parametrize("words", ["xyzzy", "--xyzzy 1", "optimizer=xyzzy", "trainer.xyzzy=1"])
def test_nothing_is_suggested_where_nothing_is_near(cli, words):
    result = cli(*words.split())
    assert (result.status, "xyzzy" in result.err, "Did you" in result.err) == (2, True, False)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("data.path=t.csv", "Use data=table,"),
        ("data.path=t.npz", "Use data=arrays,"),
        ("data.path=t.txt", "Use data=text,"),
        ("data.path=some/where data.crop=2", "Use data=image_folder,"),
        ("study data.path=t.csv data.target=y", "Use data=table,"),
        ("data.context=8", "data=text or data=text_stream"),
        ("model.heads=2", "Use model=gpt,"),
        ("scheduler=cosine scheduler.decay=5", "Use scheduler=wsd"),
        ("-m optimizer.momentum=0.5,0.9", "optimizer=muon or optimizer=sgd"),
        ("task=regression task.label_smoothing=0.1", "task=classification"),
    ],
)
def test_a_key_of_another_option_names_that_option(cli, words, named):
    result = cli(*words.split())
    assert (result.status, named in result.err) == (2, True), result.err

"""Input that could give a wrong verdict or a wrong run without a word."""

import json
import logging
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx

import runner
from runner.data.hashing import content_hashes

from made_up import write_run
from support import at, largest_gap, toy


def test_the_order_comes_from_the_seeds_that_entries_share(cli):
    for seed in range(6):
        write_run(Path(f"runs/b{seed}"), "linear", seed=seed, val=[0.4, 0.41, 0.39, 2, 2, 2][seed])
    for seed in range(3):
        write_run(Path(f"runs/a{seed}"), "cosine", seed=seed, val=0.5)
    entries = cli("compare", "runs", "--out", "out", folder=Path("out")).entries
    assert {k: e["verdict"] for k, e in entries.items()} == {"linear": "best", "cosine": "worse"}
    assert entries["cosine"]["diff"] == approx(0.1)


def save_data(seed, changed_row=None):
    x = np.random.default_rng(seed).normal(size=(24, 5))
    if changed_row is not None:
        x[changed_row, 2] += 0.5
    np.savez("a.npz", x=x, y=np.arange(24) % 3)


ARRAYS = ("data=arrays", "data.path=a.npz", "trainer.val_fraction=0.2")


def rankings(cli, *folders):
    return cli("compare", *folders, "--out", "out", folder=Path("out")).comparison["rankings"]


@pytest.mark.parametrize("other", [{"seed": 1}, {"seed": 0, "changed_row": 7}])
def test_runs_on_replaced_data_are_ranked_apart(train, cli, other):
    save_data(0)
    first = train(*ARRAYS, "scheduler=cosine"), train(*ARRAYS, "scheduler=linear")
    save_data(**other)
    second = train(*ARRAYS, "scheduler=cosine")
    found = rankings(cli, *(run.folder for run in (*first, second)))
    assert [len(ranking["entries"]) for ranking in found] == [2, 1]


def test_a_run_without_a_fingerprint_is_ranked_with_those_that_have_one(train, cli):
    save_data(0)
    old, new = train(*ARRAYS, "scheduler=cosine"), train(*ARRAYS, "scheduler=linear")
    summary = old.summary
    del summary["data_fingerprint"]
    (old.folder / "summary.json").write_text(json.dumps(summary))
    assert [len(ranking["entries"]) for ranking in rankings(cli, old.folder, new.folder)] == [2]


def test_nothing_goes_on_with_replaced_data(train, sweep, cli, interrupt):
    save_data(0)
    interrupt(3)
    run = train(*ARRAYS, status=130)
    interrupt(3)
    swept = sweep(*ARRAYS, "seed=0,1", status=130)
    before = run.summary
    shutil.copy("a.npz", "first.npz")
    save_data(1)
    refusals = [cli("resume", each.folder) for each in (run, swept)]
    refusals.append(train(*ARRAYS, f"branch_from={run.folder}", status=2))
    assert [(r.status, "data has changed" in r.err) for r in refusals] == [(2, True)] * 3
    assert run.summary == before
    assert len(swept.runs) == 1
    shutil.copy("first.npz", "a.npz")
    assert cli("resume", run.folder).status == 0


@pytest.mark.parametrize(
    ("part", "target"), [("callbacks.c", "awkward.Fails"), ("model", "awkward.fails_to_load")]
)
def test_a_rate_that_raised_on_some_seeds_is_not_eligible(sweep, part, target):
    keys = (f"{part}._target_={target}", f"{part}.seed=${{seed}}", f"{part}.lr=${{optimizer.lr}}")
    result = sweep(*keys, "data.val=6", "optimizer.lr=1e-5,0.1", "seed=0,1,2", status=1)
    survivor, slow = (result.run(n).summary["metrics"]["val/loss"] for n in (3, 0))
    assert survivor < slow
    (entry,) = result.entries.values()
    assert (entry["lr"], entry["n"]) == (1e-5, 3)
    assert "some of its seeds failed" in result.out


def test_a_seed_that_failed_for_everyone_counts_against_no_one(cli):
    for name, value in (("cosine", 0.4), ("linear", 0.5)):
        for seed in range(4):
            status = "failed" if seed == 3 else "completed"
            write_run(Path(f"runs/{name}{seed}"), name, seed=seed, val=value, status=status)
    entries = cli("compare", "runs", "--out", "out", folder=Path("out")).entries
    assert {label: entry["n"] for label, entry in entries.items()} == {"cosine": 3, "linear": 3}


def test_a_fingerprint_leaves_no_file_open_for_the_workers_to_share(train):
    model = ("model._target_=torch.nn.Linear", "+model.in_features=5", "+model.out_features=3")
    run = train("data._target_=awkward.opens_late", *model, "trainer.num_workers=1")
    assert run.summary["data_fingerprint"]


def test_a_fingerprint_reads_a_dataclass_and_not_where_a_file_lies():
    @dataclass
    class Item:
        path: str
        size: int

    here, there, other = Item("/a/x.png", 1), Item("/b/x.png", 1), Item("/a/x.png", 2)
    assert list(content_hashes(here)) == list(content_hashes(there)) != list(content_hashes(other))


def test_a_metric_that_stopped_being_logged_is_not_ranked_as_final(sweep):
    words = ("callbacks.c._target_=awkward.LogsUntil", "callbacks.c.step=2,6", "data.val=6")
    result = sweep(*words, "compare.metric=val/x_loss")
    assert [entry["mean"] for entry in result.entries.values()] == [approx(1 / 6)]
    assert "last logged val/x_loss at step 2 of 6" in result.out


FORKS = ("scheduler=wsd", "scheduler.warmup=0", "trainer.max_steps=8")


@pytest.mark.parametrize(
    "words",
    [
        "task._target_=awkward.NoisyTask",
        "task._target_=awkward.NoisyTask task.kind=random",
        "task._target_=awkward.noisy_closure task.kind=numpy",
        "callbacks.c._target_=awkward.Shakes callbacks.c.kind=legacy",
        "callbacks.c._target_=awkward.ShakesAndSaves",
        "data._target_=awkward.own_noise",
        "data._target_=awkward.own_noise data.kind=numpy data.chance=0.3",
    ],
)
def test_a_part_with_its_own_generator_gives_the_lone_run_in_a_sweep(train, sweep, words):
    together = sweep(*FORKS, *words.split(), "scheduler.decay=2,4")
    assert together.run(1).record == train(*FORKS, *words.split(), "scheduler.decay=4").record


def test_a_run_that_ends_on_the_trunk_is_not_spoilt_by_anothers_evaluations(train, sweep):
    words = ("task._target_=awkward.NoisyTask", "scheduler=constant", "data.val=6")
    words += ("trainer.max_steps=6",)
    together = sweep(*words, "trainer.eval_every=1,6")
    assert together.run(1).record == train(*words, "trainer.eval_every=6").record


def test_schedules_that_part_for_one_update_share_no_more_than_they_have_in_common(train, sweep):
    words = ("scheduler._target_=awkward.dips", "trainer.max_steps=700", "sweep.stack=false")
    together = sweep(*words, "scheduler.at=0,0.501")
    assert together.run(1).column("lr").count(0.0005) == 1
    assert together.run(1).record == train(*words, "scheduler.at=0.501").record


@pytest.mark.parametrize(
    ("task", "outputs", "targets", "status"),
    [
        ("regression", "[3,5]", "[5,3]", 2),
        ("regression", "[15]", "[5,3]", 0),
        ("regression", "[3,1]", "[3]", 0),
        ("classification", "[3,5,2]", "[5,3]", 2),
        ("classification", "[15,2]", "[5,3]", 0),
    ],
)
def test_outputs_and_targets_must_line_up(train, task, outputs, targets, status):
    data = ("data._target_=awkward.shaped", f"data.targets={targets}")
    model = ("model._target_=awkward.outputs", f"model.shape={outputs}")
    whole = f"data.whole={task == 'classification'}"
    err = train(f"task={task}", *data, whole, *model, status=status).err
    assert ("(4, 3, 5" in err and "(4, 5, 3)" in err) == bool(status)


def test_a_void_label_is_refused_and_can_be_ignored(train):
    assert "task.ignore_index=255" in train("data._target_=awkward.with_void", status=2).err
    ignoring = train("data._target_=awkward.with_void", "task.ignore_index=255")
    assert "ignore_index" not in ignoring.err
    assert ignoring.weights["head.weight"].shape == (5, 5)
    assert ignoring.record == train("data._target_=awkward.with_void", "data.void=-100").record


@pytest.mark.parametrize(("labels", "void"), [([0, 1, 2, 255], 255), ([1, 2, 3, -1], -1)])
def test_an_array_of_labels_may_have_a_void(train, labels, void):
    x, words = np.random.default_rng(0).normal(size=(24, 5)), ("data=arrays", "data.path=a.npz")
    np.savez("a.npz", x=x, y=np.array([0, 1, 2, -100] * 6))
    expected = train(*words).record
    np.savez("a.npz", x=x, y=np.array(labels * 6))
    assert f"task.ignore_index={void}" in train(*words, status=2).err
    assert train(*words, f"task.ignore_index={void}").record == expected


@pytest.mark.parametrize(
    ("model", "shape", "channels"),
    [
        ("cnn", "[100,3]", 3),
        ("gru", "[100,3]", 3),
        ("cnn", "[16,16,5]", 5),
        ("resnet", "[16,16,5]", 5),
    ],
)
def test_channels_that_seem_to_come_last_must_be_named(train, model, shape, channels):
    words = ("data._target_=awkward.shaped", f"data.inputs={shape}", "data.whole=true")
    words += (f"model={model}", "trainer.max_steps=1")
    assert "model.channel_axis=last" in train(*words, status=2).err
    first = next(iter(train(*words, "model.channel_axis=last").weights.values()))
    assert first.shape[1] == channels


def test_channels_last_is_the_transpose_of_channels_first(train):
    x, words = np.random.default_rng(0).normal(size=(12, 3, 20)), ("data=arrays", "model=cnn")
    np.savez("first.npz", x=x, y=np.arange(12) % 3)
    np.savez("last.npz", x=x.transpose(0, 2, 1), y=np.arange(12) % 3)
    last = train(*words, "data.path=last.npz", "model.channel_axis=last")
    assert largest_gap(last.weights, train(*words, "data.path=first.npz").weights) < 1e-6


@pytest.mark.parametrize("given", ["torch_adamw", "{name:torch_adamw,eps:1e-8}"])
def test_a_groups_optimizer_has_one_rate_however_it_is_named(train, given):
    words = ("data=mnist1d", "scheduler=constant", "param_groups.g.match=[*bias]")
    for word in (
        f"param_groups.g.optimizer={given}",
        "+optimizer@param_groups.g.optimizer=torch_adamw",
    ):
        assert train(*words, "trainer.max_steps=1", word).column("lr/g") == [0.03]


@pytest.mark.parametrize("late", [False, True])
def test_a_part_that_exits_fails_its_own_run(sweep, late):
    words = ("callbacks.c._target_=awkward.Exits", "callbacks.c.seed=${seed}")
    result = sweep(*words, f"callbacks.c.late={late}", "seed=0,1", status=1)
    assert [run.summary["status"] for run in result.runs] == ["failed", "completed"]
    assert "sys.exit(0)" in result.run(0).summary["error"]


@pytest.mark.parametrize("has_handler", [False, True])
def test_the_library_leaves_the_callers_random_states_and_logging_alone(
    cli, monkeypatch, has_handler
):
    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed():
        random.seed(5), np.random.seed(5), torch.manual_seed(5)

    root, handlers = logging.getLogger(), [logging.FileHandler("mine.log", "w")] * has_handler
    monkeypatch.setattr(root, "handlers", list(handlers))
    monkeypatch.setattr(root, "level", logging.ERROR)
    seed()
    expected = draws()
    seed()
    runner.run(*toy())
    assert (draws(), root.level, root.handlers) == (expected, logging.ERROR, handlers)
    root.error("still open")
    assert Path("mine.log").read_text() == "still open\n" * has_handler


def test_find_lr_starts_from_the_checkpoint_that_it_is_given(train, cli, monkeypatch):
    words = ("trainer.batch_size=12", "optimizer.lr=0.1", "trainer.max_steps=30")
    parent, readings = train(*words), []
    monkeypatch.setattr("runner.report.range_test.save", lambda found, _: readings.append(found))
    result = cli("find-lr", *toy(*words), f"branch_from={parent.folder}", "--steps", 20)
    losses = parent.column("train/cur_loss")
    assert losses[-1] < losses[0] / 2
    assert readings[0].losses[0] == approx(losses[-1], rel=0.01)
    assert "seed=0,1,2" not in result.out


def test_a_folders_name_is_not_cut_out_of_other_values(train, cli, tmp_path):
    for name in "ab":
        train("model._target_=parts.anything", f"model.path={tmp_path}/{name}/x", folder=name)
    assert len(rankings(cli, "a", "b")) == 2


@pytest.mark.parametrize(
    "value", ["${hydra:runtime.output_dir}/x", "['${hydra:runtime.output_dir}']"]
)
def test_a_key_that_holds_the_runs_own_folder_makes_no_new_experiment(train, cli, value):
    for seed, name in enumerate(["é1", "é2"]):
        train("model._target_=parts.anything", f"model.out={value}", f"seed={seed}", folder=name)
    ((entry,),) = (ranking["entries"] for ranking in rankings(cli, "é1", "é2"))
    assert entry["n"] == 2
    assert at("é1").summary["status"] == "completed"

"""Token files, tables, image folders and configs, as people really have them."""

import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pytest import approx

from runner import data, schedules
from runner.optim import Scheduler

from awkward import named
from support import largest_gap, launch, toy


def ids_in(path, **keys):
    inputs, targets = data.text(path, context=1000, **keys)["train"][0]
    return [int(inputs[0]), *targets[targets != -100].tolist()]


@pytest.mark.parametrize(
    ("saved", "read", "vocabulary"),
    [
        ("uint32", "uint16", 50257),
        ("uint32", "uint16", 200_000),
        ("uint32", "uint16", 7),
        ("int64", "uint16", 50257),
        ("int64", "uint32", 50257),
        ("uint16", "uint8", 65),
    ],
)
def test_ids_are_never_read_at_the_wrong_width(saved, read, vocabulary):
    ids = np.random.default_rng(0).integers(vocabulary, size=200)
    ids.astype(saved).tofile("ids.bin")
    with pytest.raises(ValueError, match=f"data.dtype={saved}"):
        ids_in("ids.bin", dtype=read)
    assert ids_in("ids.bin", dtype=saved) == ids.tolist()


@pytest.mark.parametrize(("magic", "dtype"), [(20240520, "uint16"), (20240801, "uint32")])
def test_an_llm_c_header_is_read(magic, dtype):
    ids = np.random.default_rng(0).integers(50257, size=200).astype(dtype)
    content = struct.pack("<256i", magic, 1, 200, *[0] * 253) + ids.tobytes()
    Path("ids.bin").write_bytes(content)
    assert ids_in("ids.bin") == ids.tolist()
    Path("ids.bin").write_bytes(content[:-4])
    with pytest.raises(ValueError, match="claims 200"):
        ids_in("ids.bin")


@pytest.mark.parametrize(("high", "pixels", "read"), [(200, False, 200), (51, True, 0.2)])
def test_a_key_says_whether_bytes_are_pixels(high, pixels, read):
    np.savez("a.npz", x=np.full((4, 2), high, np.uint8), y=[0, 1, 0, 1])
    assert data.arrays("a.npz", pixels=pixels)["train"][0][0].tolist() == approx([read] * 2)


def save_images(root):
    for name in ("cats/1", "cats/2", "dogs/1"):
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(f"{root}/{name}.png")


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("cats/up", ".."),
        ("up", "."),
        ("up", ".."),
        ("cats/also", "../dogs"),
        ("cats/0.png", "../dogs/1.png"),
    ],
)
def test_each_image_counts_once_whatever_links_to_it(link, target):
    save_images("set")
    Path("set", link).symlink_to(target)
    images = data.image_folder("set")["train"]
    assert (images.classes, images.labels.tolist()) == (["cats", "dogs"], [0, 0, 1])


def test_folders_that_link_to_each_other_are_read_once():
    save_images("set")
    Path("set/cats/more").symlink_to("../dogs")
    Path("set/dogs/more").symlink_to("../cats")
    assert data.image_folder("set")["train"].labels.tolist() == [0, 0, 1]


@pytest.mark.parametrize("inside", ["wrapper", "a/b", "wrapper/train"])
def test_an_image_set_may_lie_in_a_wrapper_folder(inside):
    save_images(f"set/{inside}")
    assert data.image_folder("set")["train"].labels.tolist() == [0, 0, 1]


def preset(text, encoding="utf-8", newline=None):
    Path("conf/experiment").mkdir(parents=True, exist_ok=True)
    Path("conf/experiment/p.yaml").write_text(text, encoding, newline=newline)
    return "model._target_=awkward.echo", "+experiment=p"


def passed():
    return eval(Path("keys.txt").read_text("utf-8"))


HELPERS = (
    "base: /data\npaths: {root: '${base}/x', unused: '???'}\nmodel: {path: '${paths.root}/a'}\n"
)


def test_a_preset_may_have_keys_that_only_serve_interpolation(train, sweep, cli):
    words = preset(HELPERS)
    run = train(*words)
    assert passed() == {"path": "/data/x/a"}
    assert cli("resume", run.folder).status == 0
    assert len(sweep(*words, "base=/a,/b").comparison["rankings"]) == 2
    train(*words, "model.path=mine")
    assert passed() == {"path": "mine"}


@pytest.mark.parametrize(
    ("more", "word", "named"),
    [
        ("stray: 1", "seed=0", "stray"),
        ("", "paths.rot=/b", "paths.rot"),
        ("a: ${b}\nb: 1", "seed=0", "a="),
    ],
)
def test_a_key_that_nothing_refers_to_is_still_an_error(train, more, word, named):
    assert named in train(*preset(HELPERS + more), word, status=2).err


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("None", None),
        ("[None, 1]", [None, 1]),
        ("{a:None}", {"a": None}),
        ("'None'", "None"),
        ("NoneSuch", "NoneSuch"),
    ],
)
def test_pythons_none_is_null(train, typed, value):
    train("model._target_=awkward.echo", f"model.width={typed}")
    assert passed() == {"width": value}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_a_config_is_read_in_any_usual_encoding(train, encoding):
    train(*preset("# coding: latin-1\nmodel:\n  name: “Größe” ©±€\n", encoding, "\r\n"))
    assert passed() == {"name": "“Größe” ©±€"}


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_text_without_a_mark_is_taken_byte_for_byte(encoding):
    Path("a.txt").write_bytes(raw := "Größe ©".encode(encoding))
    assert ids_in("a.txt") == list(raw)


@pytest.mark.slow
def test_accents_work_in_the_c_locale():
    np.savez("é.npz", x=np.eye(12, 5), y=np.arange(12) % 3)
    words = (*preset("model: {name: Größe}\ndata: {path: é.npz}"), "data=arrays", "model.typed=été")
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = launch(*toy(*words), env=env)
    assert result.status == 0, result.err
    assert passed() == {"name": "Größe", "typed": "été"}


@pytest.mark.parametrize(
    "words", ["data.size=9", "data.size=13 trainer.gradient_accumulation_steps=2"]
)
def test_batch_norm_and_a_last_batch_of_one_is_refused_before_training(train, words):
    refused = train("model._target_=parts.net", *words.split(), status=2)
    assert "trainer.drop_last=true" in refused.err
    assert not refused.folder.exists()
    kept = train("model._target_=parts.net", *words.split(), "trainer.drop_last=true").summary
    assert kept["examples_seen"] == 16


def test_batch_norm_over_positions_takes_a_batch_of_one(train):
    assert train("model._target_=parts.signal_net", "data.size=9").summary["steps"] == 6


def test_drop_last_leaves_out_the_short_update_of_each_epoch(train):
    words = (
        "data._target_=parts.table",
        f"data.train={[[n] for n in range(7)]}",
        "task._target_=parts.seen",
    )
    words += ("model._target_=parts.Weight", "trainer.batch_size=3", "trainer.drop_last=true")
    run = train(*words, "trainer.shuffle=false")
    assert run.column("train/cur_loss") == [1 + 2 + 4, 8 + 16 + 32] * 2
    assert "leaves no update" in train(*words, "trainer.batch_size=8", status=2).err


def test_a_model_with_a_scalar_parameter_stacks(train, sweep):
    words = ("model._target_=awkward.Scaled", "trainer.precision=fp64")
    stacked = sweep(*words, "optimizer.lr=0.01,0.1", "sweep.stack=true").run(1)
    assert stacked.summary["stack"] == {"runs": 2, "slot": 1}
    assert largest_gap(stacked.weights, train(*words, "optimizer.lr=0.1").weights) < 1e-12


def test_a_schedule_and_a_scheduler_can_be_pickled():
    rate = pickle.loads(pickle.dumps(schedules.build("linear", total_steps=4, warmup=0)))
    assert [rate(t) for t in range(4)] == [1, 0.75, 0.5, 0.25]
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler = Scheduler(
        optimizer, schedules.build("plateau", total_steps=9, patience=1, factor=0.5)
    )
    for _ in range(2):
        optimizer.step()
        scheduler.step(1.0)
    torch.save(scheduler, "scheduler.pt")
    loaded = torch.load("scheduler.pt", weights_only=False)
    loaded.step(1.0)
    assert (loaded.optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["lr"]) == (0.5, 1)


def test_string_labels_are_passed_to_the_users_task(train):
    inputs, names = zip(*named()["train"], strict=True)
    np.savez("a.npz", x=np.stack(inputs), y=names)
    expected = train().column("train/cur_loss")
    for words in (
        ["data._target_=awkward.named"],
        ["data=arrays", "data.path=a.npz", "optimizer.lr=0.001"],
    ):
        assert train(*words, "task._target_=awkward.by_name").column("train/cur_loss") == expected
    assert (
        "labels are text"
        in train("data=arrays", "data.path=a.npz", "task=regression", status=2).err
    )


def test_whole_numbers_to_predict_point_to_regression(train):
    x, y = np.eye(60, 5), 3 * np.arange(60)
    np.savez("a.npz", x=x, y=y)
    np.savez("b.npz", x=x, y=y, x_val=x[:2], y_val=[1, 2])
    assert "task=regression" in train("data=arrays", "data.path=a.npz").err
    assert "task=regression" in train("data=arrays", "data.path=b.npz", status=2).err
    run = train("data=arrays", "data.path=a.npz", "task=regression")
    assert run.summary["metrics"]["train/mae"] == approx(y.mean(), abs=1)


def test_a_training_step_that_is_not_called_is_said_once(sweep):
    err = sweep("model._target_=awkward.LikeLightning", "seed=0,1").err
    assert err.count("training_step, which is not called") == 1


def test_a_glob_that_matches_nothing_is_said(train):
    err = train("param_groups.g.match=[head.bias,haed.*]").err
    assert "haed.*, which matches no parameter" in err
    assert "head.bias" not in err

import functools
import gzip
import hashlib
import http.server
import io
import os
import struct
import threading
import tracemalloc
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from runner import data
from runner.data.builtin import mnist
from runner.data.splits import make_splits

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(12, 5)).astype("f4"), np.arange(12) % 3
PIXELS = RANDOM.integers(0, 256, (12, 8, 8), np.uint8)


def arrays(train, path="d.npz", *more, status=0, **named):
    if named:
        np.savez(path, **named)
    return train("data=arrays", f"data.path={path}", *more, status=status)


@pytest.mark.parametrize(
    "named",
    [
        {"x": X.astype("f8"), "y": Y},
        {"x": X.astype(">f4"), "y": Y.astype("u1")},
        {"x": np.asfortranarray(X), "y": Y[:, None]},
        {"X_train": X, "y_train": Y + 1.0},
        {"features": X, "labels": np.array(["ant", "bee", "cat"])[Y]},
        {"x": X, "y": np.array([b"a", b"b", "é".encode()])[Y]},
        {"arr_0": X, "arr_1": np.eye(3)[Y]},
    ],
    ids=["float64", "big-endian", "column", "one-based", "names", "byte names", "one-hot"],
)
def test_arrays_as_people_save_them_give_the_same_run(train, named):
    clean = arrays(train, x=X, y=Y).record
    assert arrays(train, **named).record == clean
    Path("mapped").mkdir()
    for name, array in named.items():
        np.save(f"mapped/{name}", array)
    assert arrays(train, "mapped").record == clean


def test_bytes_are_scaled_only_if_they_look_like_pixels(train):
    assert arrays(train, x=(X > 0).astype("u1"), y=Y).record == arrays(train, x=X > 0, y=Y).record
    scaled = arrays(train, x=PIXELS, y=Y)
    assert "divided by 255" in scaled.out
    assert scaled.record == arrays(train, x=PIXELS / np.float32(255), y=Y).record


def test_token_ids_reach_an_embedding(train):
    ids = np.arange(60).reshape(12, 5) % 7
    words = ("model._target_=parts.flat_tokens", "data.tokens=true")
    assert arrays(train, "d.npz", *words, x=ids, y=Y).summary["steps"] == 6
    run = arrays(train, "d.npz", "model=gpt", "model.width=8", x=ids, y=ids % 2)
    assert len(run.weights["tokens.weight"]) == 7


@pytest.mark.parametrize("name", ["my data.npz", "a,b.npz", "größe (1).npz", "~/d.npz"])
def test_awkward_paths_work(train, monkeypatch, name):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    np.savez(Path(name).expanduser(), x=X, y=Y)
    assert arrays(train, name).summary["train_examples"] == 12


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"x": X, "y": Y[:10]}, "has 12 rows, but y in"),
        ({"x": np.where(np.arange(12)[:, None] == 7, np.nan, X), "y": Y}, "NaN in row 7"),
        ({"x": X, "y": Y, "x_test": X, "y_test": Y + 1}, "class 3, which train lacks"),
        ({"x": X, "y": Y, "x_test": X[:, :4], "y_test": Y}, "shape (4,)"),
        ({"x": X, "y": Y.astype(object)}, "pickle"),
        ({"x": X, "y": Y / 2}, "task=regression"),
        ({"a": X, "b": Y}, "it holds a, b"),
    ],
)
def test_broken_arrays_name_the_file_and_the_cause(train, named, message):
    error = arrays(train, status=2, **named).err
    assert "d.npz" in error
    assert message in error


def test_a_header_that_claims_too_much_is_refused(train):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 5)}
    )
    Path("x.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile("d.npz", "w") as archive:
        archive.write("x.npy")
    for path in ("x.npy", "d.npz"):
        assert f"{path} is truncated" in arrays(train, path, status=2).err


def test_an_archive_too_large_for_memory_is_refused(train, monkeypatch):
    monkeypatch.setattr("runner.data.files.free_memory", lambda: 100)
    assert "as .npy files" in arrays(train, status=2, x=X, y=Y).err


@pytest.mark.slow
@pytest.mark.figures
def test_regression_logs_no_accuracy_and_is_compared_on_any_metric(train, sweep):
    targets = X @ np.arange(5.0) + 1
    words = ("task=regression", "trainer.batch_size=12", "trainer.max_steps=300")
    run = arrays(
        train, "d.npz", *words, "optimizer.lr=0.3", "optimizer.weight_decay=0", x=X, y=targets
    )
    assert run.weights["head.weight"][0].tolist() == pytest.approx(range(5), abs=1e-3)
    assert not any("acc" in name for name in run.rows[0])
    keys = ("data=arrays", "data.path=d.npz", "task=regression", "trainer.val_fraction=0.3")
    result = sweep(
        *keys, "scheduler=cosine,plateau", "scheduler.monitor=val/mae", "compare.metric=val/mae"
    )
    assert result.comparison["metric"] == "val/mae"


def test_a_random_held_out_item_gets_a_warning(train):
    words = ("data._target_=parts.noisy", "trainer.val_fraction=0.3")
    assert "twice gave different values" in train(*words).err
    assert train(*words, "data.plain_copy=true").err == ""


def test_a_long_evaluation_can_be_capped(train):
    run = train(
        *("data._target_=parts.table", "data.train=[[0]]", f"data.val={[[n] for n in range(8)]}"),
        *("model._target_=parts.Weight", "task._target_=parts.seen", "trainer.batch_size=2"),
        "trainer.max_eval_batches=2",
    )
    assert run.column("val/loss") == [(1 + 4 + 16 + 64) / 2] * 2


def idx_bytes(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def write_idx(folder, pack=bytes, name=str):
    Path(folder).mkdir(parents=True)
    for file, array in zip(mnist.FILES, [PIXELS, Y.astype("u1")] * 2, strict=True):
        Path(folder, name(file)).write_bytes(pack(idx_bytes(array)))


@pytest.mark.parametrize(
    "saved",
    [
        (),
        (gzip.compress, "{}.gz".format),
        (bytes, "{}.gz".format),
        (bytes, lambda n: n.replace("-i", ".i")),
    ],
    ids=["plain", "gzipped", "unpacked by a browser", "dotted"],
)
def test_idx_files_are_read(saved):
    write_idx("digits", *saved)
    image, label = data.mnist("digits")["test"][4]
    assert torch.equal(image, torch.from_numpy(PIXELS[4:5]) / 255)
    assert label == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (idx_bytes(PIXELS)[:-5], "truncated"),
        (gzip.compress(idx_bytes(PIXELS))[:-40], "truncated"),
        (gzip.compress(struct.pack(">4I", 0x803, 2**31, 999, 999)), "header claims"),
        (idx_bytes(PIXELS[:9]), "9 images"),
        (b"<html>Not found</html>", "not an IDX file"),
    ],
    ids=range(5),
)
def test_a_broken_idx_file_is_named(train, content, message):
    write_idx("digits")
    Path("digits", mnist.FILES[0]).write_bytes(content)
    error = train("data=mnist", "data.path=digits", status=2).err
    assert mnist.FILES[0] in error
    assert message in error


def test_idx_files_are_downloaded_checked_and_kept(train, monkeypatch):
    write_idx("served", gzip.compress, "{}.gz".format)
    md5s = [hashlib.md5(Path(f"served/{name}.gz").read_bytes()).hexdigest() for name in mnist.FILES]
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory="served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        words = ("data=mnist", f"data.url=http://127.0.0.1:{server.server_port}")
        assert "MD5" in train(*words, status=2).err
        assert not list(Path("cache/runner/mnist").iterdir())
        monkeypatch.setattr(mnist, "MNIST", replace(mnist.MNIST, md5s=md5s))
        assert train(*words).out.count("Downloading") == 4
        server.shutdown()
    assert "Downloading" not in train(*words).out
    Path(f"cache/runner/mnist/{mnist.FILES[1]}.gz").unlink()
    assert "cache/runner/mnist, or name" in train(*words, status=2).err


@pytest.mark.slow
def test_the_fashion_preset_reaches_90_percent(cli):
    if not mnist.FASHION_MNIST.installed.exists() and not os.environ.get("CI"):
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    words = (
        "+experiment=fashion_mnist",
        f"data.path={mnist.FASHION_MNIST.installed}",
        "logger=none",
    )
    assert (
        cli(*words, "hydra.run.dir=run", folder=Path("run")).summary["metrics"]["test/acc"] >= 0.9
    )


def write_images(root, save=lambda image, path: image.save(path), count=12):
    for number in range(count):
        path = Path(root, ["bus", "car", "train"][number % 3], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = PIXELS[number % 12].copy()
        pixels[0] = 255
        save(Image.fromarray(pixels).convert("RGB"), path)


def transparent(image, path):
    pixels = np.array(image.convert("RGBA"))
    pixels[0] = 0
    Image.fromarray(pixels).save(path)


def rotated(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90).save(path, exif=exif)


def littered(image, path):
    image.save(path.with_suffix(".JPG"), "png")
    for name in (".DS_Store", f"._{path.name}", "Thumbs.db"):
        path.with_name(name).write_text("junk")


def images(train, root, *more, status=0):
    return train("data=image_folder", f"data.path={root}", "data.size=8", *more, status=status)


@pytest.mark.parametrize(
    "save",
    [
        lambda image, path: image.convert("L").save(path),
        lambda image, path: Image.fromarray(np.array(image.convert("L"), np.uint16) * 257).save(
            path
        ),
        transparent,
        rotated,
        littered,
    ],
    ids=["grey", "16 bits", "transparent", "rotated", "littered"],
)
def test_images_as_people_save_them_give_the_same_run(train, save):
    write_images("clean")
    write_images("theirs", save)
    run = images(train, "theirs")
    assert run.record == images(train, "clean").record
    assert run.err == ""


@pytest.mark.parametrize("model", ["cnn", "resnet", "mlp"])
def test_split_folders_of_mixed_sizes_train(train, model):
    write_images("set/train", lambda image, path: image.resize((9 + len(str(path)), 30)).save(path))
    write_images("set/Valid", count=6)
    write_images("set/test", count=3)
    Path("set/train/bus/notes.txt").write_text("a note")
    run = images(train, "set", f"model={model}")
    assert "12 train, 6 val, 3 test" in run.out
    assert "notes.txt" in run.err


def test_splits_are_found_under_longer_names_or_else_not_taken_for_classes_in_silence(train):
    for name, count in (("a/seg_train", 12), ("a/seg_test", 3), ("b/first", 3), ("b/second", 3)):
        write_images(name, count=count)
    assert "12 train, 3 test" in images(train, "a").out
    assert "The classes are first, second" in images(train, "b").err
    Path("wiki").mkdir()
    for name in ("train", "valid", "test"):
        Path(f"wiki/wiki.{name}.tokens").write_text(name)
    assert {name: len(found) for name, found in data.text("wiki", context=1).items()} == {
        "train": 2,
        "val": 2,
        "test": 2,
    }


def test_pixels_of_no_known_range_are_refused(train):
    write_images("set")
    Image.fromarray(np.ones((8, 8), "f4")).save("set/bus/float.tif")
    assert (
        "float.tif is not a readable image: its pixels have 32"
        in images(train, "set", status=2).err
    )


def test_only_training_images_are_augmented():
    write_images("set")
    splits = make_splits(data.image_folder("set", size=8), "", 0.25, 0.25)
    for split, varies in ((splits.train, True), (splits.val, False), (splits.test, False)):
        assert varies != split.batch(split.rows, 1)[0].equal(split.batch(split.rows, 2)[0])


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("set/train/car/broken.jpg", "not a readable image"),
        ("set/test/boat/1.png", "boat, which train lacks"),
        ("set/train/stray.png", "no class's folder"),
    ],
)
def test_a_broken_image_folder_names_the_file(train, path, message):
    write_images("set/train")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(Path("set/train/bus/0.png").read_bytes()[:60])
    error = images(train, "set", status=2).err
    assert path in error
    assert message in error


def predicted(split):
    targets = split.batch(split.rows)[1]
    return targets[targets != -100].tolist()


@pytest.mark.parametrize("name", ["ids.bin", "ids.npy"])
def test_token_ids_are_split_by_position_and_none_is_lost(name):
    ids = np.arange(48, dtype=np.uint16)
    np.save(name, ids) if name.endswith("npy") else ids.tofile(name)
    splits = make_splits(data.text(name, context=4), "", 0.2, 0.1)
    assert predicted(splits.train) == [n for n in range(35) if n % 5]
    assert predicted(splits.val) == [n for n in range(35, 45) if n % 5]
    assert predicted(splits.test) == [46, 47]
    assert splits.val.batch(splits.val.rows[:1])[0].tolist() == [[35, 36, 37, 38]]
    assert splits.labels == set(range(48))


PROSE = "Größe ist nicht alles.\nThe quick brown fox.\n" * 9


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": PROSE.encode("utf-8-sig")},
        {"a.txt": PROSE.encode("utf-16")},
        {"a.txt": PROSE.replace("\n", "\r\n").encode()},
        {"a.txt": PROSE[:99].encode(), "b.md": PROSE[99:].encode(), "c.png": b"\x89PNG\0"},
    ],
    ids=["mark", "utf-16", "crlf", "several"],
)
def test_text_as_people_save_it_gives_the_same_bytes(files):
    Path("text").mkdir()
    for name, content in files.items():
        Path("text", name).write_bytes(content)
    inputs, targets = data.text("text", context=len(PROSE.encode()) - 1)["train"][0]
    assert bytes([inputs[0], *targets]) == PROSE.encode()


def test_a_gpt_learns_a_text_and_cannot_see_ahead(train):
    Path("prose.txt").write_text(PROSE * 9)
    Path("noise.txt").write_bytes(bytes(RANDOM.integers(97, 101, 40_000).tolist()))
    words = ("data=text", "model=gpt", "model.width=32", "data.context=16", "trainer.batch_size=16")
    words += ("trainer.max_steps=100", "optimizer.lr=0.01", "trainer.eval_every=100%")
    prose, noise = (train(*words, f"data.path={name}.txt") for name in ("prose", "noise"))
    assert prose.summary["metrics"]["test/acc"] > 0.85
    assert noise.summary["metrics"]["test/loss"] == pytest.approx(np.log(4), abs=0.05)


def grow_npy(root, times):
    np.save(root / "x.npy", np.zeros((2000 * times, 1000), "f4"))
    np.save(root / "y.npy", np.arange(2000 * times) % 2)
    return lambda: data.arrays(str(root))


def grow_text(root, times):
    (root / "a.txt").write_bytes(b"line\r\n" * 700_000 * times)
    return lambda: data.text(str(root), context=2048)


def grow_images(root, times):
    write_images(root, count=30 * times)
    return lambda: data.image_folder(str(root), size=200)


@pytest.mark.parametrize("grow", [grow_npy, grow_text, grow_images])
def test_ten_times_the_data_takes_little_more_memory(tmp_path, grow):
    peaks = []
    for times in (1, 10):
        (root := tmp_path / str(times)).mkdir()
        load = grow(root, times)
        tracemalloc.start()
        split = make_splits(load(), "", 0.1, 0).train
        split.batch(split.rows[:4])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # Each of these grows by over 30 MB once it is read.
    assert peaks[1] - peaks[0] < 2_000_000


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("read", [data.text, data.text_stream, lambda f: data.table(f, ("y",))])
@pytest.mark.parametrize("first", ["x", "имя", "名前"])
def test_utf_16_with_no_byte_order_mark_is_named_as_the_cause(read, encoding, first):
    Path("a.txt").write_text(f"{first},y\n" + "1,2\n" * 99, encoding)
    with pytest.raises(ValueError, match="UTF-16"):
        read("a.txt")


@pytest.mark.parametrize(
    ("labels", "void"),
    [
        ([0, 1, 2, 255], 255),
        ([0, 1, 2, -1], -1),
        ([1, 2, -999], -999),
        ([*range(150), 255], 255),
        ([0, 1, 254, 255], 255),
        ([-9, -1, 0, 1, 2], -9),
        ([0, 255], None),
        ([-10, -5, 0, 5, 10], None),
        ([-1, 1], None),
        ([-2, -1, 0, 1, 2], None),
        ([10, 20, 30], None),
        (range(256), None),
    ],
)
def test_a_void_label_in_an_array_is_refused(labels, void):
    np.savez("a.npz", x=np.eye(len(labels)), y=labels)
    if void:
        with pytest.raises(ValueError, match=f"task.ignore_index={void}"):
            data.arrays("a.npz")
    found = data.arrays("a.npz", void_is_class=True) if void else data.arrays("a.npz")
    assert sorted(found["train"].tensors[1].tolist()) == list(range(len(labels)))


@pytest.mark.parametrize("void", [255, -1])
def test_a_void_label_in_the_users_dataset_is_refused(train, void):
    np.savez("a.npz", x=X, y=np.where(np.arange(12) < 2, void, Y))
    words = ("data._target_=leaky_data.from_file", "trainer.max_steps=1")
    assert f"task.ignore_index={void}" in train(*words, status=2).err
    assert len(train(*words, f"task.ignore_index={void}").weights["head.bias"]) == 3
    if void > 0:
        assert len(train(*words, "task.void_is_class=true").weights["head.bias"]) == 256

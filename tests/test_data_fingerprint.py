"""Any change of the data changes its fingerprint."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset

from runner import data
from runner.data import hashing
from runner.data.fingerprint import fingerprint
from runner.data.splits import make_splits
from runner.store.run_folder import stored_job
from runner.store.summary import read_summary
from runner.training.data_cache import DataCache

from leaky_data import in_form


def fingerprint_of(returned):
    return fingerprint(make_splits(returned, "", 0.1, 0))


def assert_each_change_shows(load, rows):
    """`load(row)` gives the data with that row changed, or with none."""
    found = [fingerprint_of(load(row)) for row in (None, None, *rows)]
    assert found[0] == found[1]
    assert len(set(found)) == 1 + len(rows)


def labels_with(changed, size):
    labels = torch.arange(size) % 3
    if changed is not None:
        labels[changed] += 1
    return labels


@pytest.mark.parametrize("form", ["list", "class", "subset", "concat", "hugging face", "stream"])
def test_one_changed_label_shows(form):
    inputs = torch.arange(600.0)[:, None]
    assert_each_change_shows(
        lambda row: {"train": in_form(form, inputs, labels_with(row, 600))}, [201, 302, 403]
    )


def test_it_shows_in_a_dataset_with_too_many_items_to_read(monkeypatch):
    monkeypatch.setattr(hashing, "_MAX_ITEMS_READ", 100)
    test_one_changed_label_shows("class")
    test_one_changed_label_shows("subset")


# Cells that a careless hash would take for equal.
CELLS = {
    "numbers": [0, 1, None, 2**40],
    "texts": ["", None, "a", "/* a\n */ x", "/* b\n */ x", "é" * 300, "é" * 301],
    "token ids": [[], None, [*range(9)], [*range(10)], [*range(9), 2**40], [*range(9), None]],
    "floats": [[0.5] * 9, [0.5] * 8 + [0.25], [0.5] * 10],
    "nested": [[[1] * 9, [2] * 10], [[1] * 9 + [2], [2] * 9]],
    "messages": [[{"by": "a", "ok": True}], [{"by": "a", "ok": False}], [{"by": "b", "ok": True}]],
}


@pytest.mark.parametrize("kind", CELLS)
def test_rows_hash_alike_exactly_if_they_are_equal(kind):
    import datasets

    rows = [{"x": cell} for cell in CELLS[kind]] * 60
    table = datasets.Dataset.from_list(rows)
    for dataset in (rows, table, table.shuffle(0), table.select([len(CELLS[kind]), 0])):
        hashes, cells = hashing.hash_dataset(dataset).rows.tolist(), list(map(repr, dataset))
        assert len(set(hashes)) == len(set(cells)) == len(set(zip(hashes, cells, strict=True)))


def test_an_item_hashes_alike_as_a_tuple_and_as_a_list():
    items = [(x, 3) for x in torch.arange(12.0).reshape(3, 4).T]
    as_tuples, as_lists = map(hashing.hash_dataset, (items, list(map(list, items))))
    assert as_tuples.rows.tolist() == as_lists.rows.tolist()
    assert len(set(as_tuples.rows)) == 4


def test_a_subset_of_tensors_hashes_as_its_own_rows_do():
    x = torch.arange(10.0)
    subset = hashing.hash_dataset(Subset(TensorDataset(x), [7, -1, 2]))
    assert subset.whole == hashing.hash_dataset(TensorDataset(x[[7, 9, 2]])).whole


@pytest.mark.parametrize("mapped", [False, True])
def test_it_shows_in_large_arrays(mapped):
    np.save("x.npy", inputs := np.arange(5_000_000, dtype="f4").reshape(500, -1))

    def load(row):
        np.save("y.npy", labels := labels_with(row, 500))
        if mapped:
            return data.arrays(".")
        return {"train": in_form("tensors", torch.from_numpy(inputs), labels)}

    assert_each_change_shows(load, [25, 27, 60])


@pytest.mark.parametrize("target", [data.text, data.text_stream])
def test_one_changed_byte_of_a_long_text_shows(monkeypatch, target):
    monkeypatch.setattr("runner.data.fingerprint._BYTES", 2**14)
    monkeypatch.setattr("runner.data.builtin.text_stream._BLOCK", 2**13)
    text = np.random.default_rng(0).integers(97, 123, 100_000, np.uint8)

    def load(place):
        Path("a.txt").write_bytes(np.where(np.arange(len(text)) == place, 32, text).tobytes())
        return target("a.txt")

    assert_each_change_shows(load, [20_001, 50_002])


def test_one_changed_image_shows():
    def load(row):
        for number in range(200):
            Path(f"set/{number % 2}").mkdir(parents=True, exist_ok=True)
            colour = (number, int(number == row), 0)
            Image.new("RGB", (4, 4), colour).save(f"set/{number % 2}/{number}.bmp")
        return data.image_folder("set", size=4)

    assert_each_change_shows(load, [10, 100, 102])


def test_a_change_in_a_file_that_an_item_names_shows():
    def load(row):
        for number in range(200):
            Path(f"{number}.wav").write_text(f"{number} {number == row}")
        return {"train": [(Path(f"{number}.wav"), number % 2) for number in range(200)]}

    assert_each_change_shows(load, [1, 2, 3])


def test_the_fingerprint_that_stored_runs_hold_stays_the_same():
    """It covers the split too. The rows are several chunks' worth, and a thousand come twice."""
    rows = torch.arange(40_000) % 39_000
    returned = {"train": in_form("tensors", rows[:, None].float(), rows % 3)}
    assert fingerprint_of(returned) == "d2f1ac8d3761-94edc3421d5b9513"


def save_arrays(changed=None):
    np.savez("a.npz", x=np.arange(600, dtype="f4")[:, None], y=labels_with(changed, 600) % 3)


FROM_FILE = ("data._target_=leaky_data.from_file", "trainer.max_steps=4")


def test_a_run_neither_resumes_nor_is_ranked_with_others_after_a_label_changed(
    train, cli, interrupt
):
    save_arrays()
    first = train(*FROM_FILE, "scheduler=cosine")
    interrupt(2)
    stopped = train(*FROM_FILE, status=130)
    save_arrays(changed=301)
    assert "data has changed" in cli("resume", stopped.folder).err
    second = train(*FROM_FILE, "scheduler=linear")
    compared = cli("compare", first.folder, second.folder, "--out", "out", folder=Path("out"))
    assert len(compared.comparison["rankings"]) == 2

    # The last release recorded the first part alone, which cannot tell these two apart.
    summary = first.summary | {"data_fingerprint": first.summary["data_fingerprint"][:12]}
    (first.folder / "summary.json").write_text(json.dumps(summary))
    compared = cli("compare", first.folder, second.folder, "--out", "out", folder=Path("out"))
    assert len(compared.comparison["rankings"]) == 1


def test_a_sweeps_workers_do_not_hash_the_data_again(train, monkeypatch):
    save_arrays()
    run = train(*FROM_FILE, "trainer.val_fraction=0.1")
    job, cache = stored_job(run.folder, read_summary(run.folder)), DataCache()
    first = cache.data(job)
    monkeypatch.setattr("runner.data.split_plan.hash_dataset", None)
    again = pickle.loads(pickle.dumps(cache)).data(job)
    assert again is not first
    assert again.fingerprint == run.summary["data_fingerprint"]
    assert again.val.rows.equal(first.val.rows)

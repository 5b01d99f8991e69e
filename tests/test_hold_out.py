"""Copies of an example stay on one side of every split that the runner makes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from runner import data
from runner.data.splits import make_splits

from leaky_data import Arrays, in_form

INPUTS, LABELS = torch.arange(50.0)[:, None], torch.arange(50) % 2


def originals(splits, original_of=lambda row: row % 50):
    """For train, val and test, which of the 50 originals each has."""
    parts = (splits.train, splits.val, splits.test)
    return [{original_of(row) for row in part.rows.tolist()} for part in parts]


def assert_apart(returned, **keys):
    splits = make_splits(returned, "", 0.2, 0.1)
    assert list(map(len, originals(splits, **keys))) == [35, 10, 5]
    assert not [warning for warning in splits.warnings if "repeats" in warning]


@pytest.mark.parametrize("form", ["tensors", "list", "class", "subset", "concat", "hugging face"])
def test_copies_stay_together(form):
    assert_apart({"train": in_form(form, INPUTS.repeat(4, 1), LABELS.repeat(4))})


def test_so_do_augmented_copies_and_copies_of_objects():
    noisy = Arrays(INPUTS, LABELS, noise=1)
    assert_apart({"train": ConcatDataset([noisy] * 4)})
    assert_apart({"train": Subset(noisy, list(range(50)) * 4)})
    assert_apart({"train": [(object(), number % 10) for number in range(50)] * 4})


def test_so_do_rows_of_arrays_and_image_files():
    np.save("x.npy", INPUTS.repeat(4, 1))
    np.save("y.npy", LABELS.repeat(4))
    assert_apart(data.arrays("."))
    for row in range(200):
        Path(f"set/{row // 100}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), row // 4).save(f"set/{row // 100}/{row:03}.png")
    assert_apart(data.image_folder("set", size=4), original_of=lambda row: row // 4)


def test_so_do_labelled_texts(monkeypatch):
    import datasets

    columns = {"text": [f"text {row % 50}" for row in range(200)], "id": range(200)}
    rows = datasets.Dataset.from_dict({**columns, "label": LABELS.repeat(4)})
    datasets.DatasetDict(train=rows).save_to_disk("texts")
    monkeypatch.setattr("runner.data.builtin.dataset_dict.pretrained", lambda *_: None)
    assert_apart(data.dataset_dict("texts", ""))


def test_an_oversampled_example_does_not_fill_val():
    rows = [*range(50), *[7] * 150]
    splits = make_splits({"train": in_form("class", INPUTS[rows], LABELS[rows])}, "", 0.1, 0)
    assert len(splits.val) == len({rows[row] for row in splits.val.rows} - {7}) == 20


def test_rows_that_are_equal_by_chance_are_split_like_any_others():
    inputs = torch.randint(2, (2000, 4), generator=torch.Generator().manual_seed(0)).float()
    splits = make_splits({"train": in_form("tensors", inputs, inputs[:, 0].long())}, "", 0.2, 0)
    assert (len(splits.val), len(inputs[splits.train.rows].unique(dim=0))) == (400, 16)


def test_too_few_distinct_examples_are_split_by_row_with_a_warning():
    splits = make_splits({"train": [(row % 3, row % 3) for row in range(60)]}, "", 0.1, 0)
    assert (len(splits.val), "6 of 6 val examples are repeats" in splits.warnings[0]) == (6, True)


def test_a_val_of_the_users_that_repeats_train_gets_a_warning():
    train = in_form("class", INPUTS, LABELS)
    (warning,) = make_splits({"train": train, "val": list(train)[:9]}, "", 0, 0).warnings
    assert "9 of 9 val examples are repeats" in warning


def test_a_key_lets_copies_fall_on_both_sides(train):
    np.savez("a.npz", x=INPUTS.repeat(4, 1), y=LABELS.repeat(4))
    words = ("data=arrays", "data.path=a.npz", "trainer.val_fraction=0.1", "trainer.max_steps=1")
    assert train(*words).summary["warnings"] == []
    (warning,) = train(*words, "trainer.group_duplicates=false").summary["warnings"]
    assert "20 of 20 val examples are repeats" in warning


TEXT = np.random.default_rng(0).integers(97, 123, 20_011, np.uint8).tobytes()


def passages(split):
    return [bytes(row) for row in split.batch(split.rows)[0].tolist()]


@pytest.mark.parametrize("context", [16, 64])
def test_a_text_is_not_trained_on_copies_of_its_held_out_end(context):
    Path("a.txt").write_bytes(TEXT * 4)
    splits = make_splits(data.text("a.txt", context), "", 0.05, 0.05)
    # The last tenth is 40% of one copy.
    held_out, rest = TEXT[int(0.605 * len(TEXT)) : -64], TEXT[: int(0.595 * len(TEXT))]
    trained = passages(splits.train)
    assert not [passage for passage in trained if passage in held_out]
    assert sum(passage in rest for passage in trained) > 3.9 * len(rest) / (context + 1)


def test_a_text_that_only_repeats_itself_is_kept_with_a_warning():
    Path("a.txt").write_text("The quick brown fox. " * 999)
    splits = make_splits(returned := data.text("a.txt"), "", 0.1, 0)
    assert len(splits.train) + len(splits.val) == len(returned["train"])
    assert "repeats" in splits.warnings[0]


def test_a_copy_of_a_text_file_is_read_once():
    Path("texts").mkdir()
    for name in ("a", "a (copy)"):
        Path(f"texts/{name}.txt").write_bytes(TEXT)
    assert len(data.text("texts")["train"]) == len(data.text("texts/a.txt")["train"])
    both, one = (list(data.text_stream(path)["train"]) for path in ("texts", "texts/a.txt"))
    assert len(both) == len(one)

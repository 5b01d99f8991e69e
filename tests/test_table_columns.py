"""What `data=table` makes of columns that leak the target, or that are easy to misread."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from runner import data
from runner.base.errors import ConfigError
from runner.data.labels import void_label

from support import PROJECT, TESTS, at, largest_gap, toy

RANDOM = np.random.default_rng(0)
N = np.arange(200)
# Noise for features, sorted by label.
NOISE = pd.DataFrame({"a": RANDOM.normal(size=200), "b": RANDOM.normal(size=200), "y": N // 100})
SECONDS = RANDOM.exponential(9999, 200).cumsum()
TIMES = pd.Timestamp("2024-01-20") + pd.to_timedelta(SECONDS.round(), "s")
TABLE = ("data=table", "data.path=t.csv", "data.target=y", "trainer.val_fraction=0.2")


def load(table, **keys):
    table.to_csv("t.csv", index=False)
    found = data.table("t.csv", ("y",), **{"fractions": (0.2, 0.1), **keys})
    return {split: [each.tolist() for each in part.tensors] for split, part in found.items()}


def whole(table, **keys):
    """The inputs and the targets, with nothing held out."""
    return list(map(np.array, load(table, fractions=(0, 0), **keys)["train"]))


NUMBERING = {
    "id": N + 1,
    "countdown": 5000 - 7 * N,
    "customerID": N**3,
    "mail": [f"a{n}@b" for n in N],
    "timestamp": 1.7e9 + SECONDS,
    "t": SECONDS,
    "when": TIMES,
    "day": TIMES.strftime("%d/%m/%Y"),
    "patient": N // 4,
    "datum": pd.date_range("2024-01-01", periods=200).strftime("%d.%m.%Y"),
    "time": 10 * N + np.random.default_rng(1).normal(0, 15, 200),
    "invoice": np.random.default_rng(1).integers(1, 12, 200).cumsum(),
    "nr": 10 * N,
    "at": 1000 * (1.7e9 + SECONDS),
    "batch": N // 130,
    "plate": N // 67,
    "tray": N // 20,
    "lot": np.array([7, 3, 9, 1, 4])[N // 40],
    "week": [f"week {n // 30}" for n in N],
}


@pytest.mark.parametrize("name", NUMBERING)
def test_a_column_that_numbers_the_rows_is_left_out(capsys, name):
    assert load(NOISE.assign(**{name: NUMBERING[name]})) == load(NOISE)
    assert f"data.keep=[{name}]" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["id", "customerID", "timestamp", "invoice", "nr", "at"])
def test_it_is_left_out_of_a_shuffled_table_too_and_can_be_kept(name):
    table = NOISE.assign(**{name: NUMBERING[name]}).sample(frac=1, random_state=0)
    assert whole(table)[0].shape == (200, 2)
    assert whole(table, keep=(name.upper(),))[0].shape == (200, 3)


def test_a_feature_that_the_table_is_sorted_by_is_used(capsys):
    table = NOISE.assign(y=(NOISE.a + NOISE.b > 0) * 1, age=RANDOM.integers(18, 80, 200))
    for name in ("a", "age"):
        assert whole(table.sort_values(name))[0].shape == (200, 3)
    assert capsys.readouterr().err == ""


def test_so_is_one_that_orders_the_rows_within_each_class():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"age": random.integers(18, 80, 5000), "y": random.integers(2, size=5000)})
    table["income"] = random.lognormal(10, 0.5, 5000).round()
    assert whole(table.sort_values(["y", "age"]))[0].shape == (5000, 2)


def test_so_is_one_of_a_few_values_that_all_but_decides_the_target(capsys):
    grade = N // 40
    assert whole(NOISE.assign(grade=grade, y=(grade > 2) ^ (N % 40 == 7)))[0].shape == (200, 3)
    graded = NOISE.assign(grade=grade, y=(grade + NOISE.a > 2) * 1, flag=N > 190)
    assert whole(graded.sort_values(["y", "flag", "grade"]))[0].shape == (200, 5)
    assert capsys.readouterr().err == ""


def with_changes(values, rows=(5, 50, 150)):
    return pd.Series(values).mask(np.isin(N, rows), pd.Series(values)[::-1].to_numpy())


WORDS, THREE = np.array(["cat", "dog"])[NOISE.y], NOISE.assign(y=N % 3)
PRICES = NOISE.assign(y=np.exp(RANDOM.normal(size=200)))
COPIES = {
    "as words": (NOISE, WORDS),
    "three rows changed": (NOISE, with_changes(WORDS)),
    "as other numbers": (NOISE, with_changes(5 - 3 * NOISE.y)),
    "with gaps": (NOISE, np.where(N % 3, WORDS, "")),
    "filled for one class": (NOISE, np.where(NOISE.y, NOISE.a, np.nan)),
    "of a rare class": (NOISE.assign(y=N % 10 == 0), with_changes(N % 10 == 0, (10, 20, 30))),
    "of many small classes": (NOISE.assign(y=N % 67), [f"class {n % 67}" for n in N]),
    "one-hot": (THREE, N % 3 == 1),
    "finer classes": (THREE, [f"kind {n % 12}" for n in N]),
    "with a little noise": (THREE, N % 3 + NOISE.a / 1000),
    "in other units": (PRICES, with_changes(PRICES.y * 1.17)),
    "its logarithm": (PRICES, np.log(PRICES.y)),
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_of_the_target_is_refused_until_it_is_dropped_or_kept(how):
    table, copy = COPIES[how]
    keys = {"classify": table is not PRICES}
    with pytest.raises(ValueError, match=r"data.drop=\[copy\].*data.keep=\[copy\]"):
        load(table.assign(copy=copy), **keys)
    assert load(table.assign(copy=copy), drop=("copy",), **keys) == load(table, **keys)
    assert whole(table.assign(copy=copy), keep=("copy",), **keys)[0].shape[1] > 2


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits", "diabetes"])
def test_real_tables_lose_no_column(capsys, name):
    from sklearn import datasets

    table = getattr(datasets, f"load_{name}")(as_frame=True).frame.rename(columns={"target": "y"})
    assert whole(table, classify=name != "diabetes")[0].shape[1] == table.shape[1] - 1
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("ids", [{}, {"id": range(800)}, {"id": np.tile(N, 4)}])
def test_equal_rows_stay_on_one_side(ids):
    found = load(pd.concat([NOISE] * 4).assign(**ids))
    distinct = {name: set(map(tuple, x)) for name, (x, _) in found.items()}
    assert [len(distinct[name]) for name in ("train", "val", "test")] == [140, 40, 20]
    assert [np.mean(y) for _, y in found.values()] == [0.5] * 3


def test_so_do_those_of_a_table_of_flags_that_was_repeated_whole():
    flags = pd.DataFrame(
        np.random.default_rng(0).integers(2, size=(300, 9)), columns=[*"abcdefghy"]
    )
    found = load(pd.concat([flags] * 10))
    assert not {*map(tuple, found["train"][0])} & {*map(tuple, found["val"][0])}


def test_a_table_of_a_few_categories_is_split_by_row():
    table = pd.DataFrame({name: RANDOM.choice([*"pqrs"], 1000) for name in "aby"})
    assert len(set(map(tuple, load(table)["train"][0]))) == 16


@pytest.mark.parametrize("void", [255, -1, 9, 7])
def test_a_void_label_is_refused_until_it_is_ignored_or_called_a_class(void):
    table = NOISE.assign(y=np.array([0, 1, 2, void])[N % 4])
    with pytest.raises(ValueError, match=f"task.ignore_index={void}"):
        load(table)
    assert whole(table, ignored=void)[1].tolist() == table.y.tolist()
    assert set(whole(table, void_is_class=True)[1]) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("labels", "void"),
    [
        ([0, 1, 9], 9),
        ([1, 2, 3, 4, 5, 9], 9),
        ([1, 2, 3, 8, 9], 9),
        ([*range(30), 99], 99),
        *[(labels, None) for labels in ([0, 9], [0, 1, 3], [0, 1, 2, 4], [*range(10)])],
        *[(labels, None) for labels in ([3, 4, 5, 6, 9], [1, 2, 3, 5, 6, 7], [1, 3, 9])],
    ],
)
def test_a_void_label_stands_apart_from_classes_that_are_numbered_in_turn(labels, void):
    assert void_label(labels) == void


def test_among_words_only_an_empty_cell_is_missing():
    regions, walls = np.array(["EU", "NA", "AS"]), np.array(["Brick", "None", "NA", "nan", ""])
    x, y = whole(pd.DataFrame({"wall": walls[N % 5], "y": regions[N % 3]}))
    assert y.tolist() == np.array([1, 2, 0])[N % 3].tolist()
    assert x.tolist() == np.eye(5)[N % 5].tolist()


def test_among_numbers_na_is_missing():
    table = NOISE.assign(a=NOISE.a.mask(N % 9 == 0), y=(N % 3).astype(object))
    table.loc[N % 7 == 0, "y"] = np.nan
    assert load(table.astype(object).fillna("NA")) == load(table)
    assert len(whole(table)[1]) == 171


@pytest.mark.parametrize("form", ["({})", "{}-", "($ {})", "–{}", "{} −"])
def test_a_spreadsheets_negative_numbers_are_numbers(form):
    table = NOISE.round(4)
    written = table.a.map(lambda x: form.format(-x) if x < 0 else x)
    assert load(table.assign(a=written)) == load(table)


@pytest.mark.parametrize("share", [0.03, 0.5, 1])
@pytest.mark.parametrize("form", ["{}.52 CR", "EUR {}.52", "{}.52 metres"])
def test_numbers_that_cannot_be_read_are_refused_with_the_cell(form, share):
    table = NOISE.assign(a=[form.format(n) if n < 200 * share else NOISE.a[n] for n in N])
    with pytest.raises(ValueError, match=form.format(0)):
        load(table)


@pytest.mark.parametrize("codes", [["00501", "01002", "10001"], ["7", "07", "007"]])
def test_codes_with_leading_zeros_are_categories(codes):
    column = np.array(codes)[N % 3]
    x, _ = whole(pd.DataFrame({"zip": column, "y": N % 2}))
    assert x.tolist() == np.eye(3)[N % 3].tolist()
    assert len(set(whole(NOISE.assign(y=column), void_is_class=True)[1])) == 3


def test_two_encodings_of_an_accent_are_one_category():
    table = pd.DataFrame({"town": np.array(["K\xf6ln", "Ko\u0308ln", "Oslo"])[N % 3], "y": N % 2})
    table.to_json("t.jsonl", orient="records", lines=True)
    encoding = data.table("t.jsonl", ("y",))["train"].table_encoding
    assert encoding.transform(table[:3]).tolist() == [[1, 0], [1, 0], [0, 1]]


def test_a_column_that_is_constant_in_train_stays_small_in_val():
    Path("d").mkdir()
    NOISE.assign(c=0.1).to_csv("d/train.csv", index=False)
    NOISE.assign(c=0.2).to_csv("d/val.csv", index=False)
    assert data.table("d", ("y",))["val"].tensors[0][:, 2].tolist() == pytest.approx([0.1] * 200)


def test_every_warning_is_kept_in_each_runs_summary_and_shown_in_the_report(sweep):
    NOISE.assign(id=N, y=NOISE.y.mask(N == 3)).to_csv("t.csv", index=False)
    swept = sweep(*TABLE, "trainer.max_steps=1", "seed=0,1")
    for run in swept.runs:
        dropped, left_out = run.summary["warnings"]
        assert ("1 train row with no y" in dropped, "data.keep=[id]" in left_out) == (True, True)
    assert swept.err.count("data.keep=[id]") == 1
    page = (swept.folder / "report.html").read_text()
    assert ("1 train row with no y" in page, "data.keep=[id]" in page) == (True, True)


def test_a_study_shows_them_too(cli):
    NOISE.assign(id=N).to_csv("t.csv", index=False)
    words = (
        "scheduler=cosine,linear",
        "study.max_runs=4",
        "trainer.max_steps=2",
        "sweep.workers=1",
    )
    cli("study", *toy(*TABLE, *words), "hydra.sweep.dir=s")
    assert "data.keep=[id]" in Path("s/report.html").read_text()


def test_the_docs_code_predicts_new_rows_as_the_run_would(train):
    towns = np.array(["Oslo", "NA", "00501", ""])[N % 4]
    table = NOISE.assign(id=N, town=towns, y=np.where(NOISE.a > 0.3, "Sold", "Kept"))
    table.loc[N % 9 == 0, "b"] = np.nan
    Path("d").mkdir()
    for name, rows in (("d/train", table[:150]), ("d/test", table[150:])):
        rows.to_csv(f"{name}.csv", index=False)
    words = ("data.path=d", "model=mlp", "trainer.batch_size=50", "optimizer.lr=0.01")
    run = train(*TABLE, *words, "trainer.max_steps=20", folder="RUN")
    new = table[150:][["town", "b", "a"]].rename(columns=str.upper)
    new.to_csv("new.csv", index=False, sep=";")
    shutil.rmtree("d")

    blocks = re.findall(r"```python\n(.*?)```", (PROJECT / "docs/recipes.md").read_text(), re.S)
    exec(next(block for block in blocks if "TableEncoding" in block), names := {})
    truth = table.y[150:].to_numpy()
    loss = torch.nn.functional.cross_entropy(names["logits"], torch.tensor(truth == "Sold").long())
    assert loss.item() == pytest.approx(run.summary["metrics"]["test/loss"], abs=1e-6)
    assert np.mean(names["predicted"] == truth) == run.summary["metrics"]["test/acc"] > 0.8

    encoding = names["encoding"]
    assert encoding.transform(new).equal(encoding.transform("new.csv"))
    assert encoding.transform(new.assign(TOWN="Atlantis"))[:, 3:].count_nonzero() == 0
    with pytest.raises(ValueError, match="lacks the column town"):
        encoding.transform(new[["A", "B"]])


def test_a_run_of_the_last_release_resumes_on_its_table_as_it_was_read_then(cli):
    shutil.copytree(TESTS / "stored/72a2167_table", ".", dirs_exist_ok=True)
    summary = at("stopped").summary
    summary["origin"]["working_folder"] = str(Path.cwd())
    Path("stopped/summary.json").write_text(json.dumps(summary))
    resumed = cli("resume", "stopped", folder=Path("stopped"))
    assert resumed.status == 0, resumed.err
    assert largest_gap(resumed.weights, at("finished").weights) < 1e-12
    assert resumed.summary["metrics"] == pytest.approx(at("finished").summary["metrics"])


def test_columns_whose_names_differ_only_in_case_are_not_taken_for_one():
    with pytest.raises(ConfigError, match="y and Y"):
        load(NOISE.assign(Y=N % 2))

"""`data=table`."""

from pathlib import Path

import numpy as np
import openpyxl
import pyarrow
import pytest
import torch
from pyarrow import parquet
from sklearn.metrics import roc_auc_score

from runner import data

HEADER = ["age", "city", "income", "churn"]
GENERATOR = np.random.default_rng(0)
ROWS = [
    [int(GENERATOR.integers(18, 80)), ["Oslo", "Lyon", "Köln", ""][n % 7 % 4],
     round(GENERATOR.normal(50, 9), 2) if n % 11 else "", "no" if n % 10 else "yes"]
    for n in range(200)
]  # fmt: skip
TABLE = ("data=table", "data.path=t.csv", "data.target=churn", "trainer.val_fraction=0.2")


def text(rows=ROWS, header=HEADER, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in (header, *rows))


def load(content=None, name="t.csv", target=("churn",), **keys):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    found = data.table(name, target, **{"fractions": (0.2, 0.1), **keys})
    return {split: [each.tolist() for each in part.tensors] for split, part in found.items()}


def test_splits_are_stratified_and_inputs_are_fitted_on_train():
    found = load(text())
    assert {k: (len(y), sum(y)) for k, (_, y) in found.items()} == {
        "train": (140, 14),
        "val": (40, 4),
        "test": (20, 2),
    }
    # Age; three cities and none; income, and whether it is missing.
    x = np.array(found["train"][0])
    assert x.shape == (140, 7)
    assert (x[:, 0].mean(), x[:, 0].std()) == pytest.approx((0, 1))
    assert (x[:, 1:5].sum(axis=1) == 1).all()
    known = x[x[:, 6] == 0, 5]
    assert (known.mean(), known.std(), set(x[x[:, 6] == 1, 5])) == (
        pytest.approx(0),
        pytest.approx(1),
        {0},
    )


SAVED = {
    "semicolons and decimal commas": text(separator=";").replace(".", ","),
    "UTF-16 with tabs": text(separator="\t").encode("utf-16"),
    "a code page, a title and empty rows": f"Kunden 2026,,,\n\n{text()},,,\n\n".encode("cp1252"),
    "other cases": text()
    .replace("churn", "Churn")
    .replace("Oslo", "OSLO", 9)
    .replace("yes", "Yes", 3),
    "words for missing": text([[*r[:2], r[2] or "NA", r[3]] for r in ROWS]).replace("NA", "?", 5),
    "pandas' index": text([[n, *row] for n, row in enumerate(ROWS)], ["", *HEADER]),
    "numbers as names": text(header=[0, 1, 2, "churn"]),
    "1 and 0": text().replace("yes", "1").replace("no", "0").replace(",0\n", ",0.0\n", 9),
    "a rare class that sorts first": text().replace("yes", "fraud").replace("no", "ok"),
    "rows with no target": text([*ROWS, [30, "Oslo", 1, ""], [30, "Oslo", 1, " "]]),
    "a dot for missing, and money": text(
        [[*r[:2], f"${r[2]}" if r[2] else ".", r[3]] for r in ROWS]
    ),
    "signs": text().replace("yes", "+").replace("no", "-"),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_as_people_save_it_gives_the_clean_tables_tensors(how):
    assert load(SAVED[how]) == load(text())


def test_excel_and_parquet_give_them_too():
    rows, book = [[cell or None for cell in row] for row in ROWS], openpyxl.Workbook()
    for row in (["Customers"], HEADER, *rows):
        book.active.append(row)
    book.save("t.xlsx")
    records = [dict(zip(HEADER, row, strict=True)) for row in rows]
    parquet.write_table(pyarrow.Table.from_pylist(records), "t.parquet")
    assert load(name="t.xlsx") == load(name="t.parquet") == load(text())


def test_changing_held_out_rows_changes_nothing_in_training(train):
    marked = load(text([[n, row[3]] for n, row in enumerate(ROWS)], ["n", "churn"]), keep=("n",))
    order = sorted((x[0], split) for split, (inputs, _) in marked.items() for x in inputs)
    changed = [
        row if split == "train" else ["unknown", "Atlantis", 1e9, row[3]]
        for row, (_, split) in zip(ROWS, order, strict=True)
    ]
    runs = []
    for rows in (ROWS, changed):
        Path("t.csv").write_text(text(rows))
        # Or the changed rows, which are copies of each other, would change the split.
        runs.append(train(*TABLE, "trainer.group_duplicates=false"))
    assert runs[0].record[1] == runs[1].record[1]
    assert runs[0].column("val/loss") != runs[1].column("val/loss")


def test_a_folder_gives_its_own_splits_and_other_tasks_get_numbers():
    Path("d").mkdir()
    Path("d/train.csv").write_text(text(ROWS[:100]))
    Path("d/test.csv").write_text(
        text([row[::-1] for row in ROWS[100:]], [n.upper() for n in HEADER[::-1]])
    )
    found = load(name="d", target=("age", "churn"), classify=False)
    assert found["test"][1] == [[row[0], row[3] == "yes"] for row in ROWS[100:]]
    assert (len(found["train"][1]), len(found["val"][1])) == (80, 20)
    assert len({x[-2] for x in found["test"][0]}) > 80

    Path("d/test.csv").write_text(text([row[:3] for row in ROWS], HEADER[:3]))
    assert sum(len(y) for _, y in load(name="d").values()) == 100
    Path("d/test.csv").write_text(text([row[1:] for row in ROWS], HEADER[1:]))
    with pytest.raises(ValueError, match="test table lacks the column age"):
        load(name="d")


def test_the_label_that_is_ignored_is_the_one_in_the_file():
    content = text([[n, [1, 5, 7, -100][n % 4]] for n in range(8)], ["x", "churn"])
    assert load(content, fractions=(0, 0), ignored=1)["train"][1] == [1, 0, 2, -100] * 2


@pytest.mark.parametrize(
    ("name", "values", "named"),
    [
        ("town", [f"town {n * 7 % 170}" for n in range(200)], "a rare one"),
        ("size", [n % 5 if n % 3 else "many" for n in range(200)], "read as categories"),
        ("height", [n % 9 or "tall" if n < 9 else n % 9 for n in range(200)], "like tall"),
    ],
)
def test_a_suspect_column_gets_a_warning_and_can_be_dropped(capsys, name, values, named):
    clean = load(text())
    assert capsys.readouterr().err == ""
    load(text([[*row, v] for row, v in zip(ROWS, values, strict=True)], [*HEADER, name]))
    assert named in capsys.readouterr().err
    assert load(drop=(name,)) == clean


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["data.target=chrun"], "Did you mean churn?"),
        (["data.target=???"], "data.target"),
        (["data.target=income"], "task=regression"),
        (["data.target=city", "task=regression"], "which is no number"),
        (["data.target=[age,churn]"], "task=multilabel"),
        (["data.target=[age,churn]", "task=multilabel"], "targets of 0 or 1"),
        (["data.drop=[age,city,income]"], "no column to learn from"),
        (["data.drop=[town]"], "data.drop names town"),
        (["data.path=d"], "the class maybe, which train lacks"),
    ],
)
def test_a_mistake_is_refused_before_training(train, words, named):
    Path("t.csv").write_text(text())
    Path("d").mkdir()
    Path("d/train.csv").write_text(text())
    Path("d/val.csv").write_text(text([[1, "Oslo", 2, "maybe"]]))
    run = train(*TABLE, *words, status=2)
    assert named in run.err
    assert not run.folder.exists()


@pytest.mark.slow
def test_the_preset_finds_a_rare_class_nearly_as_well_as_the_truth_does(cli):
    x = torch.randn(8000, 4, generator=torch.Generator().manual_seed(0))
    rare = x[:, 0] + x[:, 1] + x[:, 3] > 2.5
    rows = [
        [*row, "rare" if y else "usual"] for row, y in zip(x[:, :3].tolist(), rare, strict=True)
    ]
    Path("t.csv").write_text(text(rows, ["a", "b", "c", "y"]))
    words = ("data.path=t.csv", "data.target=y", "logger=none", "hydra.run.dir=run")
    run = cli("+experiment=imbalanced_table", *words, folder=Path("run"))
    assert run.summary["metrics"]["test/auroc"] > roc_auc_score(rare, x[:, 0] + x[:, 1]) - 0.04
    assert run.summary["selected_step"] < run.summary["steps"] < run.summary["planned_steps"]
    assert "no effect" not in run.err

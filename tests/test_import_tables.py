"""`compare` on a table with a row for each run."""

import csv
import json
import math
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow
import pytest
from pyarrow import parquet
from pytest import approx
from scipy import stats

import runner
from runner.base.metrics import direction
from runner.importers.column_names import standard_name

from support import launch

HEADER = ["scheduler", "lr", "seed", "val_loss"]
NOISE = np.random.default_rng(0).normal(0, 0.01, size=(2, 2, 4)).round(4)
ROWS = [
    [name, lr, seed, round(0.3 + 0.1 * e + 0.2 * (r == e) + float(NOISE[e, r, seed]), 4)]
    for e, name in enumerate(("cosine", "linear"))
    for r, lr in enumerate((0.001, 0.01))
    for seed in range(4)
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
BEST = {"cosine": [row[3] for row in ROWS[4:8]], "linear": [row[3] for row in ROWS[8:12]]}


def text(rows=ROWS, header=HEADER, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in (header, *rows))


@pytest.fixture
def compare(cli):
    def call(content, *flags, name="runs.csv", status=0):
        if content is not None:
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        result = cli("compare", name, *flags, "--out", "out", folder=Path("out"))
        assert result.status == status, result.err
        return result

    return call


def assert_the_clean_verdict(result, test=stats.ttest_rel):
    (best, other), expected = result.entries.values(), test(BEST["linear"], BEST["cosine"])
    assert [(e["label"].lower(), e["lr"], e["n"], e["verdict"]) for e in (best, other)] == [
        ("cosine", 0.01, 4, "best"),
        ("linear", 0.001, 4, "worse"),
    ]
    assert best["ci95"] == approx(stats.ttest_1samp(BEST["cosine"], 0).confidence_interval())
    assert other["diff_ci95"] == approx(expected.confidence_interval())
    assert other["p_value"] == approx(expected.pvalue)


def welch(a, b):
    return stats.ttest_ind(a, b, equal_var=False)


EXPORT = ["Name", "State", "Created", "Runtime", "ID", "scheduler", "lr", "seed", "val/loss"]
SAVED = {
    "clean": text(),
    "semicolons and decimal commas": text(separator=";").replace(".", ","),
    "quoted decimal commas": text([[f'"{c}"'.replace(".", ",") for c in row] for row in ROWS]),
    "tabs": text(separator="\t"),
    "spaces after commas": text(separator=", "),
    "a byte-order mark and CRLF": text().replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": text(separator="\t").encode("utf-16"),
    "a Windows code page": ("Résultats du modèle\n" + text()).encode("cp1252"),
    "a title": "Results of 3 May, by Adam's rate,,,\n\n" + text(),
    "Excel's sep line": "sep=;\n" + text(separator=";"),
    "empty rows": text().replace("\n", "\n,,,\n\n"),
    "no last line break": text().rstrip(),
    "two files joined": text(ROWS[:5]) + text(ROWS[5:]),
    "other cases": text(header=["Scheduler", "LR", "Seed", "Val Loss"]).replace("cos", "Cos", 3),
    "other names": text(header=["lr_scheduler_type", "learning_rate", "seed", "eval/loss"]),
    "two spellings of a rate": text().replace(",0.001,", ",1e-3,", 3),
    "seeds as floats": text([[a, b, float(c), d] for a, b, c, d in ROWS]),
    "percentages": text([[*row[:3], f"{100 * row[3]:.2f}%"] for row in ROWS]),
    "rows of means": text([*ROWS, ["cosine", 0.01, "Mean", 0.3], ["cosine", 0.01, "std", 0.01]]),
    "a try with no score, then its rerun": text([["cosine", 0.01, 0, ""], *ROWS]),
    "a row of totals": text([*ROWS, ["Total", 0.088, 24, 7.1]]),
    "full-width forms": text().replace("cos", "\uff43os", 1).replace("0.01", "\uff10.01", 1),
    "a full stop": text().replace("cosine", "cosine.", 1),
    "a row twice": text([*ROWS, ROWS[5]]),
    "only some were tested": text(
        [[*row, 0.1 if row[1] == 0.001 else ""] for row in ROWS], [*HEADER, "test_loss"]
    ),
    "a training loss beside a score with no known name": text(
        [[*row, 1 - row[3]] for row in ROWS], [*HEADER[:3], "val_regret", "train_loss"]
    ),
    "other batches take other steps": text(
        [[*row, len(row[0]) + (row[1] > 0.005), 9 - (row[1] > 0.005)] for row in ROWS],
        [*HEADER, "batch", "step"],
    ),
    "NaN and empty cells": text([*ROWS, ["cosine", 1, 0, "NaN"], ["linear", 1, 0, ""]]),
    "wandb's export": text(
        [[f"warm-fog-{n}", "finished", f"2026-05-03T10:{n:02}", 60 + n, f"x{n}y", *row]
         for n, row in enumerate(ROWS)]
        + [["cut-1", "running", "", 3, "z", "linear", 0.001, 9, 0.01]],
        EXPORT,
    ),
}  # fmt: skip


@pytest.mark.parametrize("how", SAVED)
def test_a_table_as_people_save_it_gives_scipys_paired_verdict(compare, how):
    assert_the_clean_verdict(compare(SAVED[how], *["compare.mode=min"] * ("no known" in how)))


def test_excel_parquet_and_json_lines_give_the_same(compare):
    book = openpyxl.Workbook()
    for row in (["My runs"], [], [None, *HEADER], *([None, *row] for row in ROWS)):
        book.active.append(row)
    book.active.merge_cells("B4:B11")
    book.create_sheet("empty")
    book.save("runs.xlsx")
    parquet.write_table(pyarrow.Table.from_pylist(RECORDS), "runs.parquet")
    Path("runs.jsonl").write_text(LINES)
    for name in ("runs.xlsx", "runs.parquet", "runs.jsonl"):
        assert_the_clean_verdict(compare(None, name=name))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("runs.csv", text() + "linear,0.0"),
        ("runs.jsonl", LINES + '{"l'),
    ],
    ids=["csv", "jsonl"],
)
def test_a_half_written_last_line_is_left_out_and_said(compare, name, content):
    assert_the_clean_verdict(result := compare(content, name=name))
    assert "half written" in result.err


@pytest.mark.parametrize("how", ["other seeds", "no seeds"])
def test_with_no_seed_in_common_the_test_is_scipys_welch(compare, how):
    content = text([[a, b, c + 10 * (a == "linear"), d] for a, b, c, d in ROWS])
    if how == "no seeds":
        content = text([[a, b, d] for a, b, _, d in ROWS], ["scheduler", "lr", "val_loss"])
    assert_the_clean_verdict(result := compare(content), welch)
    assert "Welch" in result.out


def test_the_guess_is_printed_and_flags_replace_it(compare):
    assert "--metric val_loss --entry scheduler --lr lr --seed seed" in compare(text()).out
    flags = ("--entry", "a", "--lr", "b", "--seed", "c", "--metric", "d", "compare.mode=min")
    assert_the_clean_verdict(compare(text(header=list("abcd")), *flags))


def test_a_runs_name_may_hold_its_keys(compare):
    content = text([[f"{a}_lr{b}_s{c}", d] for a, b, c, d in ROWS], ["name", "val_loss"])
    assert "--pattern" in compare(content, status=2).err
    assert_the_clean_verdict(compare(None, "--pattern", "{scheduler}_lr{lr}_s{seed}"))


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (text([[*r, r[3]] for r in ROWS], [*HEADER[:3], "val_f1", "val_acc"]), "of: val_f1"),
        (text([[*r, 2 * r[1]] for r in ROWS], [*HEADER, "head_lr"]), "--lr one of: lr, head_lr"),
        (text([[*r, r[2] % 2] for r in ROWS], [*HEADER, "decay"]), "--entry scheduler,decay"),
        (text([[a, 1, c, f"1,{c}25"] for a, _, c, _ in ROWS[4:12]], separator=";"), "--decimal"),
        (text([[*r, r[3]] for r in ROWS], [*HEADER, "val_loss"]), "2 columns named val_loss"),
        (text([*ROWS, ["a, b", 1, 0, 1]]), "line 18"),
        (text([[*r[:3], "31%" if r[2] else 31] for r in ROWS]), "% sign"),
        (text([[*r[:3], "good"] for r in ROWS]), "no names look like the metric"),
        (text([[*r, r[2] % 2] for r in ROWS], [*HEADER, "lora_rank"]), "scheduler,lora_rank"),
        (text([[*r, r[2] % 2] for r in ROWS], [*HEADER, "loss_weight"]), "scheduler,loss_weight"),
        (text([*ROWS, ["cosine", 0.01, 0, 0.1]]), "--seed none"),
        (text([*ROWS, ["cosine", 0.01, 9, "0.3*"]]), "runs.csv:18 has val_loss 0.3*"),
        (text([[r[0], n, r[3]] for n, r in enumerate(ROWS)], ["opt", "eta", "loss"]), "of: eta"),
        (text(header=["model", *HEADER[1:]]), "--entry one of: model"),
        (text([["a", 1, 0, 0.7], ["b", 1, 0, 60]], [*HEADER[:3], "val_acc"]), "seems a percentage"),
        (text([["a", 1, 0, "NaN"], ["b", 1, 0, ""]]), "no names look like the metric"),
        (text([]), "holds no table"),
        (text(ROWS[:8]) + text([r[::-1] for r in ROWS[8:]], HEADER[::-1]), "line 10"),
        (text([[f"e{n}", 1, 0, 1] for n in range(201)]), "limit is 200"),
        (text(ROWS[:1] * 100_001), "100,000 rows"),
        (text([[1] * 2001], [f"c{n}" for n in range(2001)]), "2,000 columns"),
    ],
    ids=lambda value: value[:30] if len(value) < 40 else "",
)  # fmt: skip
def test_what_is_ambiguous_or_too_large_is_refused_with_the_cause(compare, content, named):
    assert named in compare(content, status=2).err
    assert not Path("out").exists()


@pytest.mark.parametrize(("name", "package"), [("a.xlsx", "openpyxl"), ("a.parquet", "pyarrow")])
def test_a_missing_extra_gives_the_line_that_installs_it(compare, monkeypatch, name, package):
    assert "not a readable table" in compare("damaged", name=name, status=2).err
    for module in (package, f"{package}.parquet"):
        monkeypatch.setitem(sys.modules, module, None)
    assert f"python -m pip install {package}" in compare(None, name=name, status=2).err


def test_one_run_for_each_rate_is_ranked_with_nothing_known_of_the_noise(compare):
    result = compare(text([row for row in ROWS if not row[2]]))
    assert [entry["verdict"] for entry in result.entries.values()] == ["best", "unknown"]
    assert "nothing is known of the noise" in result.out


def test_a_run_that_stopped_short_is_excluded_and_one_that_diverged_costs_its_rate(compare):
    rows = [[*row, 1000] for row in ROWS] + [["linear", 0.001, 4, 0.01, 300]]
    rows += [["linear", 1, 0, 0.01, 1000], ["linear", 1, 1, math.nan, 20]]
    assert_the_clean_verdict(result := compare(text(rows, [*HEADER, "step"])))
    reasons = sorted(run["reason"] for run in result.comparison["excluded"])
    assert reasons == ["its val/loss is not finite", "stopped short, at 300 of the others' 1,000"]


def test_other_models_are_ranked_apart_and_higher_accuracy_is_better(compare):
    rows = [[*row[:3], 100 - 50 * row[3], model] for row in ROWS for model in ("small", "big")]
    rankings = compare(text(rows, [*HEADER[:3], "val_acc", "model"])).comparison["rankings"]
    assert [(r["setting"], r["entries"][0]["label"], r["entries"][0]["lr"]) for r in rankings] == [
        ({"model": "small"}, "cosine", 0.01),
        ({"model": "big"}, "cosine", 0.01),
    ]


@pytest.mark.slow
def test_our_own_sweep_as_a_table_gives_the_verdict_of_its_folders(sweep, compare):
    grid = ("scheduler=cosine,linear,constant", "optimizer.lr=0.03,0.3", "seed=0,1,2")
    swept = sweep(*grid, "data.val=6", "data.test=6")
    rows = []
    for run in swept.runs:
        given = dict(word.split("=") for word in run.summary["origin"]["overrides"])
        rows.append([*map(given.get, ("scheduler", "optimizer.lr", "seed"))])
        rows[-1] += run.summary["metrics"].values()
    found = compare(text(rows, [*HEADER[:3], *run.summary["metrics"]]))
    fields = ("lr", "n", "mean", "ci95", "diff", "diff_ci95", "p_value", "verdict")
    assert found.comparison["metric"] == "test/loss"
    for theirs, ours in zip(found.entries.items(), swept.entries.items(), strict=True):
        assert [theirs[0], *map(theirs[1].get, fields)] == [ours[0], *map(ours[1].get, fields)]

    # Beside our folders, a table's entries join the same report.
    mixed = compare(text(), swept.folder).comparison["rankings"]
    assert [len(ranking["entries"]) for ranking in mixed] == [3, 2]


@pytest.mark.slow
def test_formulas_and_html_stay_text_and_torch_is_not_imported():
    names = {"cosine": "=HYPERLINK(1)", "linear": "<script>alert(1)</script>$\\x{"}
    Path("runs.csv").write_text(text([[names[row[0]], *row[1:]] for row in ROWS]))
    result = launch("compare", "runs.csv", "--out", "out", python=["-X", "importtime"])
    assert (result.status, result.imported & {"matplotlib", "torch"}) == (0, {"matplotlib"})
    page = Path("out/report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page
    assert "<script>alert" not in page
    with Path("out/comparison.csv").open(encoding="utf-8-sig") as file:
        row = next(csv.DictReader(file))
    assert (row["label"], row["scheduler"]) == ("'=HYPERLINK(1)",) * 2


@pytest.mark.parametrize(
    ("name", "better"),
    [
        *[(name, "max") for name in ("neg_mean_loss", "val/neg_log_loss", "-loss", "1 - error")],
        *[(name, "max") for name in ("neg_root_mean_squared_error", "-val_loss")],
        *[(name, "min") for name in ("1-acc", "one_minus_auc", "neg_mean_accuracy", "dice_loss")],
        # The first two may be losses on negative examples.
        *[(name, None) for name in ("val/neg_loss", "neg_sampling_loss", "inv_loss", "1/loss")],
        *[(name, None) for name in ("acc_drop", "error_reduction", "val_acc_std")],
    ],
)
def test_a_negated_name_turns_the_direction_or_leaves_it_to_the_user(name, better):
    assert direction(name) == direction(standard_name(name)) == better


@pytest.mark.parametrize("name", ["neg_mean_loss", "-val_loss"])
def test_a_negated_loss_is_ranked_highest_first(compare, name):
    result = compare(text([[*row[:3], -row[3]] for row in ROWS], [*HEADER[:3], name]))
    assert [(e["label"], e["lr"]) for e in result.entries.values()] == [
        ("cosine", 0.01),
        ("linear", 0.001),
    ]


def test_the_library_takes_the_mode(compare):
    content = text([[*row[:3], -row[3]] for row in ROWS], [*HEADER[:3], "neg_loss"])
    assert "compare.mode" in compare(content, status=2).err
    (ranking,) = runner.compare("runs.csv", mode="max")["rankings"]
    assert (ranking["entries"][0]["label"], ranking["entries"][0]["lr"]) == ("cosine", 0.01)


@pytest.mark.parametrize("name", ["training_iteration", "iter", "last_epoch", "epochs_trained"])
def test_trials_that_a_tuner_cut_short_are_excluded(compare, name):
    rows = [[*row, 10, 10] for row in ROWS] + [["linear", 0.1, s, 0.01, 10, 1] for s in range(4)]
    assert_the_clean_verdict(result := compare(text(rows, [*HEADER, "config/epoch", name])))
    assert [run["status"] for run in result.comparison["excluded"]] == ["unfinished"] * 4

import csv
import multiprocessing
import os
import shutil
from itertools import combinations, count
from pathlib import Path

import pytest
from PIL import Image
from pytest import approx

from runner.report import style
from runner.report.parallel_plots import in_parallel

from made_up import write_run
from support import launch


@pytest.fixture
def add():
    numbers = count()

    def add(scheduler="cosine", lr=0.01, seed=0, **results):
        write_run(Path("runs", str(next(numbers))), scheduler, lr, seed, **results)

    return add


@pytest.fixture
def compare(cli):
    def call(*words, status=0):
        result = cli("compare", "runs", "--out", "out", *words, folder=Path("out"))
        assert result.status == status, result.err
        return result

    return call


def test_rates_are_chosen_on_val_and_scored_on_test(add, compare):
    for seed, noise in enumerate([0, 0.01, -0.01]):
        for lr, val, test in [(0.01, 0.9, 0.1), (0.03, 0.5, 0.6), (0.1, 0.7, 0.2)]:
            add("cosine", lr, seed, val=val, test=test + noise)
        add("linear", 0.01, seed, val=0.5, test=0.9 - noise)
        add("linear", 0.03, seed, val=0.6, test=0.1)
    result = compare()
    best, other = result.entries.values()
    assert result.comparison["metric"] == "test/loss"
    assert (best["label"], best["lr"], best["lr_at_edge"], best["n"]) == ("cosine", 0.03, False, 3)
    assert best["ci95"] == approx([0.6 - 0.024841, 0.6 + 0.024841], abs=1e-6)
    assert (other["verdict"], other["diff"], other["lr_at_edge"]) == ("worse", approx(0.3), True)
    assert "cosine wins with test/loss 0.6, 0.3 ahead of linear" in result.out
    assert "python -m runner study scheduler=cosine,linear 'study.reuse=[runs]'" in result.out


def test_a_rate_at_which_any_seed_diverged_is_not_eligible(add, compare):
    for seed in (0, 1):
        add(lr=0.01, seed=seed, val=0.5, test=0.5)
        add(lr=0.1, seed=seed, val=0.1, test=0.1, status=["completed", "diverged"][seed])
        add("linear", seed=seed, status="diverged")
    entries = compare().entries
    assert entries["cosine"]["lr"] == 0.01
    assert (entries["linear"]["verdict"], entries["linear"]["mean"]) == ("unknown", None)


def test_rates_are_judged_on_the_seeds_that_they_share(add, compare):
    add(lr=0.01, seed=0, val=0.5, test=0.5)
    add(lr=0.01, seed=1, val=9.0, test=0.7)
    add(lr=0.1, seed=0, val=0.6, test=0.6)
    entry = compare().entries["cosine"]
    assert (entry["lr"], entry["n"], entry["mean"]) == (0.01, 2, approx(0.6))


def test_the_sentence_and_the_table_give_the_same_gap(add, compare):
    for seed, value in enumerate([0.2, 0.4, 0.9]):
        add("cosine", seed=seed, val=value, test=value)
    for seed, value in enumerate([0.5, 0.8]):
        add("linear", seed=seed, val=value, test=value)
    out = compare().out
    assert "0.35 ahead of linear on the seeds that they share" in out
    assert "+0.35" in out


def test_an_accuracys_interval_ends_at_one(add, compare):
    for seed, accuracy in enumerate([0.99, 0.9]):
        add(seed=seed, val=0.2, test=0.2, test_acc=accuracy)
    # 0.945 ± 12.706 × 0.045.
    assert compare("--metric", "val/acc").entries["cosine"]["ci95"] == approx(
        [0.37322, 1], abs=1e-5
    )


def test_an_accuracy_is_a_percentage_also_beside_a_loss_above_one(add, compare):
    add(val=2.5, test=2.5, test_acc=0.375)
    assert "37.50%" in compare().out


def test_the_advice_is_one_command_however_many_rankings(add, compare):
    for steps in range(10, 16):
        for name in ("cosine", "linear"):
            add(name, steps=steps, val=0.2, test=0.2)
    out = compare("--metric", "val/acc").out
    assert out.count("python -m runner") == 1
    assert "compare.metric=val/acc" in out


@pytest.mark.figures
@pytest.mark.slow
def test_no_tick_label_prints_over_another(add, compare, monkeypatch):
    for seed in (0, 1):
        for name, shift in (("cosine", 0), ("linear", 1e-6)):
            for lr in (0.00001234, 0.00001567, 0.00002345, 0.00003456, 0.00004567):
                value = 123456.789 + shift + seed * 2e-6 + lr
                add(name, lr, seed, val=value, test=value)
    figures, png = [], style.png
    monkeypatch.setattr(style, "png", lambda made, **k: figures.append(made) or png(made, **k))
    compare()
    for figure in figures:
        figure.draw_without_rendering()
    panels = [axes for figure in figures for axes in figure.axes]
    assert len(panels) >= 8
    for axes in panels:
        boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
        assert boxes
        assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))


def test_it_says_when_loss_and_accuracy_disagree(add, compare):
    add("cosine", val=0.2, test=0.2, test_acc=0.8)
    add("linear", val=0.3, test=0.3, test_acc=0.9)
    assert "linear comes first" in compare().out.partition("Loss and accuracy disagree")[2]
    assert list(compare("--metric", "val/acc").entries) == ["linear", "cosine"]


def test_without_a_test_split_it_scores_on_val_and_warns(add, compare):
    add(val=0.2)
    result = compare()
    assert result.comparison["metric"] == "val/loss"
    assert "flatters" in result.out


def test_two_spellings_make_one_entry_and_a_repeated_run_counts_once(add, compare):
    for seed, warmup in [(0, "10%"), (1, 2), (1, "10%")]:
        add(seed=seed, val=0.2, test=0.2, keys={"warmup": warmup})
    result = compare()
    assert result.entries["cosine"]["n"] == 2
    assert [run["status"] for run in result.comparison["excluded"]] == ["duplicate"]


def test_by_and_tune_regroup_the_runs(add, compare):
    for name in ("cnn", "mlp"):
        for momentum in (0.5, 0.9):
            keys = {"model": {"_target_": f"runner.models.{name}"}}
            add(val=momentum, test=momentum, optimizer={"momentum": momentum}, **keys)
    assert [r["setting"]["model"] for r in compare().comparison["rankings"]] == ["cnn", "mlp"]
    entries = compare("compare.by=[data]", "compare.tune=[optimizer.momentum]").entries
    assert entries.keys() == {"cnn", "mlp"}
    assert entries["mlp"]["tuned"] == {"optimizer.momentum": 0.5}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("summary.json", '{"format": 1, "sta'),
        ("summary.json", '{"accuracy": 3}'),
        ("summary.json", '{"format": 1, "status": "completed", "steps": 1, "metrics": []}'),
        ("summary.json", '{"format": 2}'),
        ("config.yaml", "!!python/object/apply:os.mkdir [ran]"),
        ("config.yaml", "other: project"),
    ],
)
def test_a_half_written_or_foreign_folder_is_named_and_skipped(add, compare, name, content):
    add(val=0.2, test=0.2)
    add(seed=1, val=0.2, test=0.2)
    Path("runs/1", name).write_text(content)
    Path("photos").mkdir()
    result = compare("photos", "missing")
    assert result.entries["cosine"]["n"] == 1
    for skipped in ("runs/1 skipped", "photos skipped", "missing skipped"):
        assert skipped in result.out
    assert not Path("ran").exists()


def test_nothing_usable_is_an_error(add, compare):
    add(status="running")
    assert "runs/0 running" in compare(status=2).err
    assert not Path("out").exists()


@pytest.mark.figures
@pytest.mark.slow
def test_a_missing_or_torn_history_costs_only_its_curve(add, compare):
    for seed in range(3):
        add(seed=seed, val=0.2, test=0.2)
    Path("runs/0/metrics.jsonl").unlink()
    Path("runs/1/metrics.jsonl").write_bytes(Path("runs/1/metrics.jsonl").read_bytes()[:700])
    assert compare().entries["cosine"]["n"] == 3


@pytest.mark.slow
def test_compare_imports_neither_torch_nor_the_runs_code(add):
    Path("trap.py").write_text("open('ran', 'w')")
    add(val=0.2, test=0.2, model={"_target_": "trap.Net"})
    result = launch("compare", "runs", python=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert result.status == 0
    assert "matplotlib" in imported
    assert not imported & {"torch", "trap"}


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_figures_are_drawn_side_by_side_and_a_helpers_error_is_raised_here(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr("threading.active_count", lambda: 1)
    both, here = multiprocessing.get_context("fork").Barrier(2, timeout=30), os.getpid()

    def meet():
        both.wait()
        return os.getpid()

    *processes, third, fourth = in_parallel([meet, meet, lambda: 3, lambda: 4])
    assert (processes.count(here), third, fourth) == (1, 3, 4)

    calls = []

    def fail_in_the_helper_and_when_repeated():
        calls.append(None)
        if len(calls) > 1 or meet() != here:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        in_parallel([fail_in_the_helper_and_when_repeated] * 2)


HOSTILE = ["<img src=x onerror=alert(1)>", "=1+1", r"$\frac{$", "_hidden", "\x1b[2J日本語"]


@pytest.mark.figures
def test_users_names_stay_text(add, compare):
    for index, name in enumerate(HOSTILE):
        add(name=name, keys={"warmup": index}, val=1 + index, test=1 + index)
    result = compare()
    assert list(result.entries) == HOSTILE
    assert "\x1b" not in result.out
    html = Path("out/report.html").read_text()
    assert "<img src=x" not in html
    assert "&lt;img src=x" in html
    with Path("out/comparison.csv").open(encoding="utf-8-sig") as file:
        labels = [row["label"] for row in csv.DictReader(file)]
    assert labels == [HOSTILE[0], "'=1+1", *HOSTILE[2:]]
    assert Image.open("out/comparison.png").width >= 2000


@pytest.mark.figures
@pytest.mark.parametrize("entries", [2, 15])
@pytest.mark.slow
def test_the_report_in_a_browser(add, compare, entries):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("there is no Chromium")
    from playwright.sync_api import sync_playwright

    names = [HOSTILE[0], *(f"a rather long name, number {n}" for n in range(1, entries))]
    for index, name in enumerate(names):
        for seed in (0, 1):
            loss = 0.2 + index / 20 + seed * index / 90
            add(seed=seed, name=name, keys={"warmup": index}, val=loss, test=loss)
    compare()
    flags = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    events = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page()
        page.on("request", lambda request: events.append(request.url[:5]))
        page.on("dialog", lambda dialog: events.append("dialog"))
        page.on("console", lambda message: events.append(message.text))
        page.goto(Path("out/report.html").absolute().as_uri())
        assert set(events) <= {"file:", "data:"}
        assert page.locator(".verdict").bounding_box()["y"] < 150
        assert HOSTILE[0] in page.locator(".verdict").inner_text()
        assert page.locator(".ranking tbody td:first-child").all_inner_texts() == names
        assert page.evaluate("[...document.images].map(i => i.naturalWidth > 800)") == [True] * 2
        colours = "[...document.querySelectorAll('.swatch')].map(s => s.style.background)"
        assert len(set(page.evaluate(colours))) == entries
        for width in (1200, 400):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width

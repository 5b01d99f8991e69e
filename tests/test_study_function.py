"""`runner.run_study(train=f)`, and the files that a study leaves."""

import csv
import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import runner
from runner.study import backends
from runner.study.backends.user_trainer import ExternalBackend
from runner.study.space import free_space

from made_up import write_run
from support import at

QUIET = ("study.report=false", "hydra.sweep.dir=study")
PAIR = ("scheduler=good,bad", "study.length=160")


def loss(params):
    name = str(params.get("scheduler"))
    luck = np.random.default_rng([params["seed"], len(name), int(1e9 * params["lr"])]).normal()
    bowl = min(2, 0.3 * (math.log10(params["lr"]) + 2) ** 2)
    return 1 + 0.3 * (name != "good") + bowl + 2 / params.get("length", math.inf) ** 0.5 + luck / 50


class Counting:
    def __init__(self, stop_at=None):
        self.calls, self.stop_at, self.found = [], stop_at, None

    def __call__(self, params):
        if len(self.calls) == self.stop_at:
            raise KeyboardInterrupt
        if not self.calls:
            self.found = json.loads(Path(params["dir"], "../study.json").read_text())
        self.calls.append((params["scheduler"], params["lr"], params["seed"], params.get("length")))
        return loss(params)


def record():
    return json.loads(Path("study/study.json").read_text())


def test_it_gets_the_given_keys_and_a_folder_and_imports_no_torch():
    code = """
import sys, runner
def train(params):
    assert params.keys() == {"lr", "seed", "dir", "scheduler", "warmup", "model.width"}
    assert params["model.width"] == 64
    open(params["dir"] + "/mine", "x")
    return (params["lr"] - 0.01) ** 2
words = "scheduler=a,b", "warmup=1%,5%", "model.width=64", "study.max_runs=24"
found = runner.run_study(*words, train=train)
print(sorted(entry["label"] for entry in found["entries"]), "torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    labels = ["a warmup=1%", "a warmup=5%", "b warmup=1%", "b warmup=5%"]
    assert (done.stdout.splitlines()[-1:], done.stderr) == ([f"{labels} False"], "")


def test_the_result_is_the_typed_dict_that_the_library_promises():
    found = runner.run_study(*PAIR, *QUIET, train=(train := Counting()))
    assert found == record()
    assert found.keys() == runner.StudyResult.__required_keys__
    assert (
        found["cost"]
        == sum(call[3] for call in train.calls) / 160
        < found["runs"]
        == len(train.calls)
    )
    assert (found["decided"], found["recommended"]) == (True, "good")
    assert 0.003 < found["entries"][0]["lr"] < 0.03
    assert {(curve["label"], curve["length"]) for curve in found["curves"]} == {
        (label, length) for label in ("good", "bad") for length in (1 / 16, 1 / 4, 1)
    }
    compared = json.loads(Path("study/comparison.json").read_text())
    assert compared.keys() == runner.Comparison.__annotations__.keys()


@pytest.mark.parametrize("share", [0, 0.3, 0.95])
def test_a_stopped_study_goes_on_to_the_same_answer(share, capsys):
    expected = runner.run_study(*PAIR, "study.report=false", train=(whole := Counting()))
    first, second = Counting(int(share * len(whole.calls))), Counting()
    capsys.readouterr()
    with pytest.raises(KeyboardInterrupt):
        runner.run_study(*PAIR, *QUIET, train=first)
    assert (record()["status"], record()["decided"]) == ("interrupted", False)
    assert ("Not finished: good at a rate of" in capsys.readouterr().out) == (share == 0.95)
    with Path("study/runs.jsonl").open("a") as file:
        file.write('{"folder": "torn by a ki')
    assert runner.run_study(*PAIR, *QUIET, train=second) == expected
    assert (second.found["status"], second.found["runs"]) == ("running", len(first.calls))
    assert first.calls + second.calls == whole.calls


def test_a_larger_budget_or_a_smaller_margin_goes_on_and_keeps_every_run():
    train = Counting()
    first = runner.run_study(*PAIR, "study.max_runs=2.5", *QUIET, train=train)
    second = runner.run_study(*PAIR, "study.max_runs=90", *QUIET, train=train)
    assert (first["decided"], second["decided"], second["recommended"]) == (False, True, "good")
    assert first["cost"] <= 2.5 < first["cost"] + first["cost_to_decide"]
    more = runner.run_study(*PAIR, "study.max_runs=200", *QUIET, train=train)
    assert more == second | {"max_runs": 200}
    tighter = runner.run_study(*PAIR, f"study.margin={second['bound'] / 2}", *QUIET, train=train)
    assert (tighter["decided"], tighter["max_runs"]) == (True, 200)
    assert tighter["points"][: second["runs"]] == second["points"] != tighter["points"]
    assert len(set(train.calls)) == len(train.calls) == tighter["runs"]


@pytest.mark.parametrize(("limit", "start_up"), [(600, 0), (600, 10), (1500, 30)])
def test_no_run_starts_that_would_end_after_the_time_limit(monkeypatch, limit, start_up):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])

    def train(params):
        now[0] += start_up + 100 * params["length"] / 160
        return loss(params)

    words = (f"study.max_time={limit}s", "study.margin=0.001")
    found = runner.run_study(*PAIR, *words, *QUIET, train=train)
    assert limit - 100 - start_up <= now[0] <= limit
    assert (found["recommended"], found["decided"]) == ("good", False)
    assert found["bound"] > 0


@pytest.mark.parametrize(
    ("word", "named"),
    [
        ("scheduler=good,other", "entries"),
        ("width=3", "their settings"),
        ("lr=0.1", "starting rates"),
        ("study.max_runs=3", "has spent"),
    ],
)
def test_a_folder_holds_one_study(word, named):
    words = ("scheduler=good,bad", "study.max_runs=4", *QUIET)
    first = runner.run_study(*words, train=loss)
    with pytest.raises(ValueError, match=named):
        runner.run_study(*words, word, train=loss)
    assert record() == first


@pytest.mark.parametrize(
    "word",
    [
        "lr=0.1,0.2",
        "seed=0,1",
        "lr=0",
        "optimizer.lr=1",
        "compare.metric=test/loss",
        "compare.metric=reward",
        "compare.tune=[lr,decay]",
        "compare.by=[model]",
    ],
)
def test_a_mistake_is_refused_before_any_call(word):
    with pytest.raises(ValueError, match=word.partition("=")[0]):
        runner.run_study("scheduler=good,bad", word, train=pytest.fail)
    assert not list(Path().iterdir())


def test_earlier_runs_are_not_paid_for_again():
    first = runner.run_study(*PAIR, *QUIET, train=loss)
    words = ("scheduler=bad,good", PAIR[1], "study.reuse=[study]", QUIET[0])
    again = runner.run_study(*words, train=loss)
    assert (again["recommended"], again["decided"]) == ("good", True)
    assert again["cost"] < first["cost"] / 2


def test_another_kind_of_backend_is_one_class_and_one_line(monkeypatch):
    class Lookup(ExternalBackend):
        accepts = staticmethod(lambda words, train: "lookup=true" in words)

        def __init__(self, words, train=None):
            super().__init__(words, train)
            self.space, self.function = free_space(words), "lookup"

        def train(self, runs):
            return (self._scored(run, {"val/loss": loss(run.params)}) for run in runs)

    monkeypatch.setattr(sys.modules[__name__], "Lookup", Lookup, raising=False)
    monkeypatch.setattr(backends, "BACKENDS", [f"{__name__}:Lookup", *backends.BACKENDS])
    assert runner.run_study(PAIR[0], "lookup=true", *QUIET)["recommended"] == "good"


def test_the_test_metric_never_steers_and_is_said_to_contradict(capsys):
    def both(sign):
        return lambda params: {"val/loss": loss(params), "test/loss": sign * loss(params), "a": "b"}

    agreeing = runner.run_study("scheduler=good,bad", QUIET[0], train=both(1))
    assert "contradicts" not in capsys.readouterr().out
    contrary = runner.run_study("scheduler=good,bad", QUIET[0], train=both(-1))
    assert "test/loss contradicts this: it puts bad ahead of good" in capsys.readouterr().out
    assert [p["lr"] for p in contrary["points"]] == [p["lr"] for p in agreeing["points"]]
    assert contrary["recommended"] == "good"


def test_an_exception_costs_its_rate_and_an_entry_that_only_raises_leaves_it_undecided(capsys):
    def fragile(params):
        if params["lr"] > 0.5 or params["scheduler"] == "broken":
            raise ZeroDivisionError("the user's own mistake")
        return loss(params)

    found = runner.run_study("scheduler=good,bad", *QUIET, train=fragile)
    assert (found["decided"], found["recommended"]) == (True, "good")
    assert capsys.readouterr().err.count("Traceback") == 1
    trials = [t for e in at("study").entries.values() for t in e["trials"] if t["lr"] > 0.5]
    assert {(trial["diverged"], trial["failed"] > 0) for trial in trials} == {(0, True)}
    found = runner.run_study("scheduler=good,broken", QUIET[0], train=fragile)
    assert (found["decided"], found["bound"]) == (False, None)


def test_if_the_first_runs_all_fail_it_stops_and_says_why():
    with pytest.raises(Exception, match="all failed: KeyError: 'rate'"):
        runner.run_study("scheduler=good,bad", *QUIET, train=lambda params: params["rate"])
    assert json.loads(Path("study/study.json").read_text())["status"] == "failed"
    with pytest.raises(
        Exception, match=r"train returned {.error.: 0\.1}, with no number for val/loss"
    ):
        runner.run_study("scheduler=good,bad", *QUIET, train=lambda _: {"error": 0.1})
    # With nothing to lose, the folder takes the mended question.
    words = ("scheduler=good,bad", "compare.metric=error", "compare.mode=min", *QUIET)
    found = runner.run_study(*words, train=lambda params: {"error": loss(params)})
    assert found["recommended"] == "good"


def test_a_function_that_ignores_its_seed_is_pointed_out(capsys):
    runner.run_study("scheduler=good,bad", QUIET[0], train=loss)
    assert "seed changed no score" not in capsys.readouterr().out
    runner.run_study("scheduler=good,bad", QUIET[0], train=lambda p: loss(p | {"seed": 0}))
    assert "seed changed no score" in capsys.readouterr().out


def test_the_answer_says_which_collapses_it_cannot_rule_out(capsys):
    runner.run_study(*PAIR, *QUIET, "study.max_runs=12", train=loss)
    said = " ".join(capsys.readouterr().out.split())
    runs, share = re.search(r"No collapse was seen in the (\d+) .*? up to (\d+)%", said).groups()
    # At that share, so many runs all escape it one time in twenty.
    assert int(share) == round(100 * (1 - 0.05 ** (1 / int(runs))))


def test_an_accuracys_interval_ends_at_one():
    def accuracy(params):
        return {"val/acc": min(1, 2.02 - loss(params | {"scheduler": "good"}))}

    (entry,) = runner.run_study("compare.metric=val/acc", QUIET[0], train=accuracy)["entries"]
    assert 0.9 < entry["ci95"][0] < entry["mean"] <= entry["ci95"][1] == 1


def test_a_bound_that_is_wide_for_its_score_is_said_with_the_cost_of_a_narrower_one(capsys):
    found = runner.run_study(*PAIR, *QUIET, train=lambda params: loss(params) - 1.05)
    assert found["decided"]
    assert found["bound"] > found["entries"][0]["mean"] / 10
    assert f"10% would cost about {found['cost_to_narrow']:g} full runs" in capsys.readouterr().out
    assert runner.run_study(*PAIR, QUIET[0], train=loss)["cost_to_narrow"] == 0
    assert "10%" not in capsys.readouterr().out


NAMES = ["one_cycle", "5%", "a&b", "<img src=x onerror=alert(1)>", "=1+1", r"[$\x{#~^", "é--日"]


def program(name):
    if not shutil.which(name) and not os.environ.get("CI"):
        pytest.skip(f"there is no {name}")
    return name


def typeset(name):
    command = [
        program("pdflatex"),
        "-halt-on-error",
        "-interaction=batchmode",
        "-jobname=out",
        name,
    ]
    assert subprocess.run(command, capture_output=True).returncode == 0, Path("out.log").read_text()
    text = [program("pdftotext"), "-layout", "out.pdf", "-"]
    return subprocess.run(text, capture_output=True, text=True).stdout


def hostile_study():
    quoted = ",".join("'" + name + "'" for name in NAMES)
    return runner.run_study(
        f"scheduler={quoted}",
        "study.length=160",
        "study.max_runs=14",
        "hydra.sweep.dir=study",
        train=loss,
    )


def test_the_files_for_a_paper_keep_users_names_as_text():
    assert {entry["label"] for entry in hostile_study()["entries"]} == set(NAMES)
    assert Path("study/comparison.pdf").read_bytes().startswith(b"%PDF")
    assert ElementTree.parse("study/comparison.svg").getroot().tag.endswith("svg")
    methods = Path("study/methods.md").read_text()
    for fact in ("`5%`", "`one_cycle`", "at 1/16 length", "Gaussian process"):
        assert fact in methods
    with Path("study/comparison.csv").open(encoding="utf-8-sig") as file:
        assert "'=1+1" in [row["label"] for row in csv.DictReader(file)]

    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    Path("paper.tex").write_text(preamble + r"\input{study/comparison} The end.\end{document}")
    alone, inside = typeset("study/comparison.tex"), typeset("paper.tex")
    # This font draws an underscore as a rule.
    for text in ("one cycle", "5%", "a&b", "<img src=x", "=1+1", "--U+65E5"):
        assert text in alone.replace("_", " ")
        assert text in inside.replace("_", " ")
    assert "The end." in inside


@pytest.mark.figures
def test_a_sweep_has_files_for_a_paper_too(cli):
    for index, name in enumerate(NAMES[:3]):
        for seed in (0, 1):
            folder, value = Path("runs", f"{index}{seed}"), 1 + index + seed * index / 9
            write_run(folder, seed=seed, name=name, keys={"warmup": index}, val=value, test=value)
    assert runner.compare("runs")["rankings"][0]["entries"][0]["label"] == "one_cycle"
    (out,) = Path("outputs").iterdir()
    methods = (out / "methods.md").read_text()
    for fact in ("`cnn (channels=25)`", "`mnist1d`", "20 updates of 10 examples", "over 2 seeds"):
        assert fact in methods
    assert "cnn (channels=25) on mnist1d" in (out / "report.html").read_text()
    assert {path.suffix for path in out.glob("comparison.*")} >= {".pdf", ".svg"}
    assert "a&b" in typeset(str(out / "comparison.tex"))


def test_compare_gives_a_studys_own_verdict(cli):
    found = runner.run_study("scheduler=good,bad", *QUIET, train=loss)
    assert not Path("study/report.html").exists()
    assert "Use good at a rate of" in cli("compare", "study", "--out", "out").out
    for ours, theirs in zip(at("out").entries.values(), found["entries"], strict=True):
        for key in ("label", "lr", "n", "mean", "ci95", "diff", "diff_ci95", "verdict"):
            assert ours[key] == theirs[key]
    assert Path("out/report.html").exists()

    for seed in (0, 1):
        write_run(Path("runs", str(seed)), seed=seed, val=0.2)
    grid, study = runner.compare(".")["rankings"]
    assert (grid["study"], [entry["n"] for entry in grid["entries"]]) == (None, [2])
    assert study["entries"] == list(at("out").entries.values())
    assert study["study"]["bound"] == found["bound"]
    assert "study.reuse" in cli("compare", "study", "--metric", "val/acc").err
    assert "runner.run_study" in cli("resume", "study").err


@pytest.mark.slow
def test_the_report_in_a_browser():
    from playwright.sync_api import sync_playwright

    chromium, found = shutil.which(program("chromium")), hostile_study()
    flags, events = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page()
        page.on("request", lambda request: events.append(request.url[:5]))
        page.on("dialog", lambda dialog: events.append("dialog"))
        page.goto(Path("study/report.html").absolute().as_uri())
        assert set(events) <= {"file:", "data:"}
        assert page.locator(".verdict").bounding_box()["y"] < 150
        assert f"{found['recommended']} at a rate of" in page.locator(".verdict").inner_text()
        assert set(page.locator(".ranking tbody td:first-child").all_inner_texts()) == set(NAMES)
        assert page.evaluate("[...document.images].map(i => i.naturalWidth > 800)") == [True] * 3
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_a_collapse_that_was_seen_while_tuning_counts_against_its_entry():
    """`fragile` scores 0.50, but 2.3 on one seed in ten, so 0.68. `steady` scores 0.54.

    A collapse at the last good rate of the scan looks like a cliff, until it is run again.
    """
    saw_one, misled = set(), set()

    def train(params):
        fragile, off = params["scheduler"] == "fragile", math.log10(params["lr"]) + 2
        luck = np.random.default_rng([study, fragile, params["seed"], int(1e9 * params["lr"])])
        if fragile and luck.random() < 0.1:
            saw_one.update([study] if abs(off) < 1.1 else [])
            return 2.3
        return min(2.3, (0.5 if fragile else 0.54) + 0.3 * off**2) + luck.normal(0, 0.02)

    for study in range(12):
        found = runner.run_study("scheduler=fragile,steady", QUIET[0], train=train)
        misled.update([study] if found["recommended"] == "fragile" else [])
    assert len(saw_one) >= 4
    assert not misled & saw_one

"""Forecasts: of a study with study.max_length or study.proxy, and of `compare`."""

import json
import math
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean, median

import numpy as np
import pytest
import yaml
from pytest import approx
from threadpoolctl import threadpool_limits

import runner
from runner.analysis.forecast.forecast import Forecast
from runner.analysis.observations import Observation, Trial
from runner.analysis.study_model.question import Question
from runner.analysis.study_model.target import Target, counts_training

from benchmarks.forecasts import LENGTH, WIDTH, replays
from benchmarks.scaling_families import Family, Hidden
from benchmarks.truths import TABLES, Table
from made_up import write_run
from support import toy

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning:runner")

QUIET = ("study.report=false", "hydra.sweep.dir=study")
RATES = [0.001 * 2**n for n in range(8)]


@pytest.fixture(autouse=True)
def one_thread():
    with threadpool_limits(1):
        yield


def best_rate(length, width=64):
    return 0.02 * (length / 100) ** -0.3 * 64 / width


def mean_loss(name, rate, length, width=64):
    bowl = min(3, 0.03 * math.log2(rate / best_rate(length, width)) ** 2)
    return 1 + 0.1 * (name == "b") + 3 * length**-0.3 + 2 * width**-0.4 + bowl


def luck(*which):
    return np.random.default_rng([int(1e9 * x) for x in which]).normal() * 0.004


def loss(params):
    mean = mean_loss(params["scheduler"], params["lr"], params["length"], params.get("width", 64))
    return mean + luck(params["seed"], params["lr"])


def holds(entry, length, width=64):
    (low, high), (least, most) = entry["lr_ci95"], entry["ci95"]
    truth = mean_loss(entry["label"], entry["lr"], length, width)
    return low < best_rate(length, width) < high < 10 * low and least < truth < most < least + 0.4


def grid(score, lengths=(1 / 16, 1 / 4, 1), passes=None, train=None):
    """A forecast at 4 times the longest of a grid of runs."""
    log = []
    for seed, (rate, length) in enumerate(product(RATES, lengths)):
        value = score(rate, length) + luck(seed)
        metrics = {"val/loss": value, "train/loss": train(value, length)} if train else {}
        log.append(Observation(Trial(0, rate, seed, length), "completed", value, metrics=metrics))
    target = Target("length", True, 4, 1, passes=passes)
    return Forecast(Question([0.01], 0, targets=(target,)), log)


def usual(rate, length):
    return mean_loss("a", rate, 1600 * length)


def test_a_study_forecasts_from_short_runs_and_trains_nothing_longer():
    lengths = []

    def train(params):
        lengths.append(params["length"])
        return loss(params)

    words = "scheduler=b,a", "study.length=8000", "study.max_length=0.2", "study.max_runs=16"
    result = runner.run_study(*words, "hydra.sweep.dir=study", train=train)
    assert set(lengths) == {100, 400, 1600}
    assert {point["length"] for point in result["points"]} == {0.0125, 0.05, 0.2}
    assert result["cost"] == approx(sum(lengths) / 1600) and result["cost"] <= 16
    assert (result["forecast"], result["declined"], result["recommended"]) == (True, None, "a")
    assert all(holds(entry, 8000) for entry in result["entries"])
    (trend,) = (each for each in result["trends"] if each["label"] == "a")
    assert trend["at"][:3] == [100, 400, 1600] and trend["at"][-1] == 8000
    spans = np.divide(trend["lr"]["high"], trend["lr"]["low"])
    assert spans[-1] > 1.5 * spans[2]
    assert "Forecast for length=8,000" in Path("study/report.html").read_text()
    assert runner.compare("study")["rankings"][0]["entries"][0]["lr"] == result["entries"][0]["lr"]


@pytest.mark.parametrize("max_length", [1, 0.25])
def test_a_study_forecasts_from_smaller_models(max_length):
    seen = set()

    def train(params):
        seen.add(params["width"])
        return loss(params)

    words = "scheduler=a", "width=256", "study.proxy={width:[64,16,32]}", "study.length=1600"
    result = runner.run_study(*words, f"study.max_length={max_length}", *QUIET, train=train)
    assert seen == {point["size"] for point in result["points"]} == {16, 32, 64}
    costs = [point["size"] / 64 * point["length"] / max_length for point in result["points"]]
    assert result["cost"] == approx(sum(costs))
    (entry,) = result["entries"]
    assert entry["lr_ci95"][0] < best_rate(1600, 256) < entry["lr_ci95"][1]
    assert entry["ci95"][0] < mean_loss("a", entry["lr"], 1600, 256) < entry["ci95"][1]
    # The largest runs' own best rate is 4 times too high, or more.
    assert entry["lr"] == approx(best_rate(1600, 256), rel=0.6)


def test_a_forecast_reuses_a_studys_runs_at_their_own_length():
    words = "scheduler=a", "study.length=3200", "study.report=false"
    first = runner.run_study(*words, "study.max_length=0.125", "hydra.sweep.dir=one", train=loss)
    more = "study.max_length=0.5", "study.reuse=[one]", "hydra.sweep.dir=two"
    second = runner.run_study(*words, *more, train=loss)

    def runs(result, stages):
        return {(p["lr"], p["seed"], p["length"]) for p in result["points"] if p["stage"] in stages}

    assert runs(second, ["reused"]) == runs(first, ["scan", "refine", "confirm", "trend"])
    with pytest.raises(ValueError, match=r"study\.max_length: 0\.125 -> 0\.25"):
        runner.run_study(*words, "study.max_length=0.25", "hydra.sweep.dir=one", train=loss)


def test_a_study_that_overfits_declines(cli):
    def train(params):
        return loss(params) + params["length"] / 1000

    words = "scheduler=a,b", "study.length=8000", "study.max_length=0.2", "hydra.sweep.dir=study"
    result = runner.run_study(*words, train=train)
    assert "overfits" in result["declined"]
    assert (result["recommended"], result["bound"], result["decided"]) == (None, None, False)
    assert all(e["lr"] is e["mean"] is e["lr_ci95"] is None for e in result["entries"])
    assert "Cannot forecast length=8,000" in cli("compare", "study").out


def test_an_ordinary_study_says_where_it_holds(cli):
    result = runner.run_study("scheduler=a", "study.length=160", *QUIET, train=loss)
    assert result["forecast"] is False
    assert "holds at this size of model and this length" in cli("compare", "study").out


@pytest.mark.parametrize(
    ("score", "why"),
    [
        (lambda rate, length: usual(rate, length) + 0.17 * (length == 1), "with length"),
        (lambda rate, length: usual(rate / (8 if length == 1 else 1), length), "best rate"),
        (lambda rate, length: usual(rate, length) - 0.6 * (length == 1), "best score"),
        (lambda rate, length: usual(rate / 300, length) - math.log2(rate), "end of the rates"),
    ],
)
def test_it_declines_when_the_longest_runs_leave_the_trend(score, why):
    assert why in grid(score).declined
    assert grid(score).predictions == []


def test_a_target_that_repeats_its_data_is_declined_or_gets_a_wider_band():
    def parting(val, length):
        return val - 0.3 * length

    def together(val, _):
        return val

    assert "passes" in grid(usual, passes=40, train=parting).declined
    (once,), (often,) = (grid(usual, passes=n, train=together).predictions for n in (1, 40))
    assert often.interval[1] > max(usual(best_rate(1600), 1), once.interval[1]) + 0.03
    assert not grid(usual, passes=2, train=parting).declined


def test_a_score_that_rises_is_forecast_upwards_and_stays_possible():
    falling = grid(usual)
    log = [replace(run, score=2.7 - run.score) for run in falling.log]
    rising = Forecast(replace(falling.question, sign=-1), log, is_share=True)
    best = max(run.score for run in log)
    (found,) = rising.predictions
    assert 0.9 < best < found.mean <= found.interval[1] <= 1 < 2.7 - usual(best_rate(6400), 4)
    assert found.rate_interval[0] < best_rate(6400) < found.rate_interval[1]


@pytest.mark.parametrize(("scale", "shift"), [(1, -1.68), (-1, 2.69), (-100, 269)])
def test_a_score_may_pass_0_1_or_100_unless_its_name_says_otherwise(scale, shift):
    falling = grid(usual)
    log = [replace(run, score=scale * run.score + shift) for run in falling.log]
    (found,) = Forecast(replace(falling.question, sign=np.sign(scale)), log).predictions
    assert found.interval[0] < scale * usual(found.rate, 4) + shift < found.interval[1]


@pytest.mark.parametrize(
    "penalty", [lambda n: 0.1 * max(0, math.log2(n / 800)) ** 2, lambda n: 0.08 * n / 1600]
)
def test_a_turn_between_the_two_longest_lengths_is_found(penalty):
    words = "scheduler=a", "study.length=16000", "study.max_length=0.1", *QUIET
    result = runner.run_study(*words, train=lambda p: loss(p) + penalty(p["length"]))
    assert "overfits" in result["declined"]


def test_a_cliff_that_falls_faster_than_the_best_rate_lowers_the_forecast():
    def train(params):
        stable = params["lr"] < 1.2 / params["width"]
        return loss(params | {"width": 64}) + 2 * params["width"] ** -0.4 if stable else math.nan

    words = "scheduler=a", "width=256", "study.proxy={width:[16,32,64]}", "study.length=1600"
    (entry,) = runner.run_study(*words, *QUIET, train=train)["entries"]
    assert entry["lr"] < 1.2 / 256 < best_rate(1600)
    assert entry["lr_ci95"][0] < 1.2 / 256 < entry["lr_ci95"][1]


def test_lengths_in_epochs_are_modelled_as_they_are_trained():
    words = "scheduler=a", "study.length=30", "study.max_length=0.11", *QUIET
    result = runner.run_study(*words, train=lambda p: loss(p | {"length": 100 * p["length"]}))
    assert result["trends"][0]["at"][:3] == [1, 2, 3]
    (entry,) = result["entries"]
    assert entry["lr_ci95"][0] < best_rate(3000) < entry["lr_ci95"][1]
    assert entry["ci95"][0] < mean_loss("a", entry["lr"], 3000) < entry["ci95"][1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("batch_size=512 study.proxy={batch_size:[32,64]}", "one batch size"),
        ("study.max_length=0.1", "Add study.length"),
        ("study.length=9000 study.max_length=0.03", "33.3 times the longest run"),
        ("study.length=9000 study.max_length=0.1 study.min_length=1", "too alike"),
        ("study.length=20 study.max_length=0.1", "no room for shorter runs"),
        ("study.length=900 study.max_length=2", "not a share"),
        ("width=2048 study.proxy={width:[32,64]}", "32 times the largest width"),
        ("width=512 study.proxy={width:[64]}", "no two values"),
        ("width=512 study.proxy={width:[32,big]}", "not a positive number"),
        ("width=512 study.proxy={width:[32,64],depth:[1,2]}", "not one key"),
        ("width=64 study.proxy={width:[32,64]}", "not below width=64"),
        ("width=256,512 study.proxy={width:[32,64]}", "must have one value"),
        ("width=big study.proxy={width:[32,64]}", "not a number"),
        ("study.proxy={width:[32,64]}", "has no value"),
        ("max_steps=900 study.proxy={max_steps:[32,64]}", "Use study.max_length"),
        ("k=range(25) study.length=900 study.max_length=0.5", "at most 24 entries"),
    ],
)
def test_what_cannot_be_forecast_is_refused_before_any_run(words, cause):
    with pytest.raises(ValueError, match=cause):
        runner.run_study(*words.split(), *QUIET, train=lambda _: pytest.fail("It trained."))
    assert not Path("study").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("study.proxy={optimizer.eps:[1e-10,1e-9]}", "no size of the model"),
        ("study.proxy={trainer.max_steps:[100,200]}", "Use study.max_length"),
        ("model=mlp study.proxy={model.hiden:[8,16]}", "has no value"),
        ("scheduler=adafactor optimizer=adafactor study.max_length=0.5", "its own rates"),
    ],
)
def test_our_trainer_refuses_what_it_cannot_shrink(words, cause):
    with pytest.raises(ValueError, match=cause):
        runner.run_study(*toy("trainer.max_steps=800", *words.split(), *QUIET))


def test_names_of_lengths_and_sizes_are_told_apart():
    lengths = ["steps", "trainer.max_epochs", "Tokens (B)", "maxIters", "length", "num_train_steps"]
    sizes = ["model.width", "n_params", "d_model", "context_length", "Parameters", "layers"]
    assert [name for name in lengths + sizes if counts_training(name)] == lengths


def write_table(lengths=(100, 400, 1600), name="steps", spell=str, more=lambda _: ""):
    rows = [f"schedule,lr,{name},loss" + (more(0) and ",batch_size")]
    for label, rate, length in product("ab", RATES, lengths):
        value = mean_loss(label, rate, length) + luck(rate, length, ord(label))
        rows.append(f"{label},{rate},{spell(length)},{value}{more(length)}")
    Path("runs.csv").write_text("\n".join(rows))


def test_compare_forecasts_from_a_table(cli):
    write_table()
    assert cli("compare", "runs.csv", "compare.forecast={steps:6400}", "--out", "out").status == 0
    result = json.loads(Path("out/comparison.json").read_text())
    (ranking,) = result["rankings"]
    assert (result["forecast"], result["recommended"], result["excluded"]) == (True, "a", [])
    assert [entry["verdict"] for entry in ranking["entries"]] == ["best", "worse"]
    assert all(holds(entry, 6400) for entry in ranking["entries"])

    write_table(name="Steps", spell=lambda length: f"{length / 1000:g}K")
    again = runner.compare("runs.csv", forecast={"steps": "6.4k"})["rankings"][0]["entries"]
    assert [(e["lr"], e["ci95"]) for e in again] == [
        (e["lr"], e["ci95"]) for e in ranking["entries"]
    ]


def forecast_rows(header, rows, **target):
    Path("runs.csv").write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return runner.compare("runs.csv", forecast=target)


def test_compare_takes_one_schedule_uneven_counts_and_a_stray_long_run():
    cells = list(product(RATES, (100, 400, 1600)))
    rows = [(r, 1000 * n + k, mean_loss("a", r, n) + luck(k)) for k, (r, n) in enumerate(cells)]
    result = forecast_rows("lr,tokens,loss", [*rows, (0.01, 2e6, "nan")], tokens=6.4e6)
    assert holds(result["rankings"][0]["entries"][0] | {"label": "a"}, 6400)


def test_compare_follows_entries_whose_rates_scale_differently():
    rows = [
        (name, rate, width, mean_loss("a", rate * (64 / width) ** (name == "mup"), 1600, width))
        for name, rate, width in product(("mup", "usual"), RATES, (16, 32, 64))
    ]
    rows = [(*row[:3], row[3] + luck(n)) for n, row in enumerate(rows)]
    entries = forecast_rows("method,lr,width,loss", rows, width=512)["rankings"][0]["entries"]
    rates = {entry["label"]: entry["lr"] for entry in entries}
    assert rates == approx({"mup": best_rate(1600), "usual": best_rate(1600, 512)}, rel=0.5)


def test_compare_declines_without_the_leader_or_without_a_valley():
    cells = list(enumerate(product("ab", RATES, (100, 400, 1600))))
    rows = [(*cell, mean_loss(*cell) + luck(n)) for n, cell in cells]
    result = forecast_rows(
        "schedule,lr,steps,loss", [r for r in rows if r[::2] != ("a", 1600)], steps=6400
    )
    assert "did better than the others" in result["declined"]
    flat = [(*row[:3], mean_loss("a", 0.01, row[2]) - math.log2(row[1]) / 500) for row in rows]
    assert forecast_rows("schedule,lr,steps,loss", flat, steps=6400)["recommended"] is None


def test_compare_refuses_checkpoints_and_two_keys_that_grow_together():
    cells = list(product(RATES, (100, 400, 1600)))
    with pytest.raises(ValueError, match="checkpoints"):
        forecast_rows("run,lr,step,loss", [(f"r{r}", r, n, 1 / n) for r, n in cells], step=6400)
    with pytest.raises(ValueError, match="name only one"):
        rows = [(r, n, 20 * n, 1 / n) for r, n in cells]
        forecast_rows("lr,params,tokens,loss", rows, params=6400, tokens=128000)


def test_compare_forecasts_from_our_own_runs():
    for n, (rate, steps) in enumerate(product(RATES, (10, 20, 40))):
        value = mean_loss("a", rate, 40 * steps) + luck(n)
        write_run(Path(f"runs/{n}"), lr=rate, seed=n, steps=steps, val=value)
    (ranking,) = runner.compare("runs", forecast={"trainer.max_steps": 120})["rankings"]
    assert holds(ranking["entries"][0] | {"label": "a"}, 4800)


@pytest.mark.parametrize(
    ("table", "target", "cause"),
    [
        ({}, {"steps": 1600}, "there are runs at 1600"),
        ({}, {"steps": 60000}, "at most 32 times"),
        ({}, {"tokens": 6400}, "not one column"),
        ({}, {"steps": "long"}, "not a key with a number"),
        ({}, {"steps": 6400, "epochs": 3}, "one length and one size"),
        ({"lengths": [100]}, {"steps": 400}, "two values of steps"),
        ({"spell": lambda n: f"about {n}"}, {"steps": 6400}, "not a positive number"),
        ({"more": lambda n: f",{n}"}, {"steps": 6400}, "batch_size"),
    ],
)
def test_compare_says_why_a_table_gives_no_forecast(table, target, cause):
    write_table(**table)
    with pytest.raises(ValueError, match=cause):
        runner.compare("runs.csv", forecast=target)


@pytest.mark.slow
@pytest.mark.parametrize(("exponents", "target"), [((-0.5, 0.3), LENGTH), ((-1, -1), WIDTH)])
def test_the_bands_hold_the_truth_and_are_narrow(exponents, target):
    _, marks = replays(lambda seed: Family(1000 + seed, exponents), target, [4, 10], 12)
    for at_ratio in marks:
        made = list(filter(None, at_ratio))
        assert len(made) >= 10
        assert fmean(held for each in made for held in each.rate_held) >= 0.9
        assert fmean(held for each in made for held in each.score_held) >= 0.9
    assert median(span for each in filter(None, marks[0]) for span in each.spans) < 6


def test_it_declines_on_real_runs_that_overfit():
    truth = Hidden(Table(TABLES / "mlp.csv"), 1)
    assert replays(lambda _: truth, LENGTH, [4], 3)[1] == [[None] * 3]


@pytest.mark.slow
def test_a_command_is_given_the_proxy_and_the_last_command_the_target(cli):
    code = (
        "import math, sys; lr, width, seed = map(float, sys.argv[1:]); print('val_loss', "
        "1 + 2 * width**-0.4 + min(3, 0.03 * math.log2(lr * width) ** 2) + math.sin(seed) / 200)"
    )
    command = sys.executable, "-S", "-c", code, "{lr}", "{width}", "{seed}"
    done = cli("study", "width=128", "study.proxy={width:[8,16,32]}", *QUIET, "--", *command)
    (entry,) = json.loads(Path("study/study.json").read_text())["entries"]
    assert entry["lr_ci95"][0] < 1 / 128 < entry["lr_ci95"][1] < 1 / 32
    assert f" {entry['lr']} 128 0\n" in done.out


@pytest.mark.slow
def test_our_trainer_runs_only_what_is_allowed():
    words = "model=gpt", "model.layers=1", "model.width=64", "study.proxy={model.width:[4,8]}"
    words += "data=text", "data.path=text.txt", "data.context=4", "trainer.batch_size=4"
    words += "scheduler=cosine", "scheduler.warmup=40", "trainer.max_steps=400", "logger=none"
    words += "study.max_length=0.2", "study.max_runs=8", "trainer.max_eval_batches=8"
    Path("text.txt").write_text(" ".join(map(str, range(9000))))
    result = runner.run_study(*words, *QUIET)
    assert "width=64" in result["subject"]["model"][0]
    for point in result["points"]:
        config = yaml.safe_load(Path("study", point["folder"], "config.yaml").read_text())
        steps = config["trainer"]["max_steps"]
        assert steps == int(400 * point["length"] + 1e-6) <= 80
        assert (config["scheduler"]["warmup"], config["model"]["width"]) == (
            steps // 10,
            point["size"],
        )
    assert {point["size"] for point in result["points"]} == {4, 8}
    again = runner.run_study(
        *words, "study.reuse=[study]", "study.max_time=1s", QUIET[0], "hydra.sweep.dir=b"
    )
    reused = [(p["lr"], p["size"], p["length"]) for p in again["points"] if p["stage"] == "reused"]
    assert sorted(reused) == sorted((p["lr"], p["size"], p["length"]) for p in result["points"])

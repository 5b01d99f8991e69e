"""A study that tunes more than the rate, and one of several tasks."""

import json
import math
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import pytest
from pytest import approx
from threadpoolctl import threadpool_limits

import runner
from runner.analysis.observations import Observation, Trial
from runner.analysis.study_model.answer import conclude
from runner.analysis.study_model.divergence import breakdowns_in_box
from runner.analysis.study_model.regret import Fit
from runner.analysis.study_model.scores import Points
from runner.analysis.study_model.tuned_key import TunedKey
from runner.study.planner import plan

from benchmarks.problems import MadeUp
from benchmarks.replay import ask, mark, observe, recommended, replays, run_study
from benchmarks.surfaces import IDLE, SURFACES, idle, late_gain
from benchmarks.truths import TABLES, Table
from support import at, toy

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning:runner")

QUIET = ("study.report=false", "hydra.sweep.dir=study", "study.length=160")
DECAY = "decay=tag(log,interval(0.0001,1))"


@pytest.fixture(autouse=True)
def one_thread():
    with threadpool_limits(1):
        yield


def loss(params):
    """`a` is best at a decay of 0.1, `b` at 1 or more. On the task `other`, `b` is ahead."""
    name, seed = params["optimizer"], params["seed"]
    luck = np.random.default_rng([seed, ord(name), int(1e9 * params["lr"])]).normal() / 100
    bowl = min(2, 0.3 * (math.log10(params["lr"]) + 2) ** 2)
    decay = 0.02 * (math.log10(params.get("decay", 0.1)) - {"a": -1, "b": 1}[name]) ** 2
    behind = 0.3 * ((name == "b") != (params.get("task") == "other"))
    return 1 + behind + bowl + decay + 1 / params["length"] ** 0.5 + luck


def by_label(result):
    return {entry["label"]: entry for entry in result["entries"]}


@pytest.mark.parametrize(
    ("key", "values"),
    [
        (TunedKey("k", 0.0001, 1, log=True), [0.0001, 0.001, 0.01, 1]),
        (TunedKey("k", 0.9, 0.999), [0.9, 0.9248, 0.9495, 0.999]),
        (TunedKey("k", 2, 10, whole=True), [2, 4, 6, 10]),
    ],
)
def test_a_place_in_an_interval_is_a_value_that_people_can_type(key, values):
    assert [key.value(place) for place in (0, 0.25, 0.5, 1)] == approx(values, abs=1.1e-4)
    assert all(len(repr(key.value(place))) <= 8 for place in np.linspace(0, 1, 50))


def test_each_entry_gets_its_own_best_value_and_the_range_that_is_as_good():
    words = ("optimizer=a,b", DECAY, "idle=interval(0,1)", "study.margin=0.02", QUIET[2])
    found = runner.run_study(*words, QUIET[1], train=loss)
    a, b = by_label(found)["a"], by_label(found)["b"]
    assert (found["recommended"], found["decided"], found["max_runs"]) == ("a", True, 110)
    # 0.02 × (log10 decay + 1)² is within the margin from 0.01 up. A wider one would allow 1 too.
    # The range errs on the narrow side, by as much as a study's luck has it.
    again = [(*words, f"seed={n}000", QUIET[0], f"hydra.sweep.dir={n}") for n in range(1, 5)]
    bests = [a, *(by_label(runner.run_study(*each, train=loss))["a"] for each in again)]
    lows = [each["sensitivity"]["decay"][0] for each in bests]
    assert min(lows) > 0.0006 and median(lows) < 0.025
    assert all(0.025 < each["tuned"]["decay"] < 0.5 for each in bests)
    assert (a["tuned_at_edge"], b["tuned_at_edge"]) == ([], ["decay"])
    assert a["sensitivity"]["idle"] == [0, 1]
    assert any(
        "idle makes no difference" in n for n in at("study").comparison["rankings"][0]["notes"]
    )
    assert all(0.0001 <= point["tuned"]["decay"] <= 1 for point in found["points"])
    methods = Path("study/methods.md").read_text()
    assert "`decay` from 0.0001 to 1 on a log scale" in methods
    assert f"`a` {a['cost']:.1f}" in methods
    assert a["cost"] + b["cost"] == approx(found["cost"])


def test_a_study_of_keys_goes_on_and_is_reused_but_not_under_another_interval():
    calls = []

    def train(params):
        calls.append((params["optimizer"], params["lr"], params["decay"], params["seed"]))
        return loss(params)

    first = runner.run_study("optimizer=a,b", DECAY, "study.max_runs=6", *QUIET, train=train)
    second = runner.run_study("optimizer=a,b", DECAY, "study.max_runs=12", *QUIET, train=train)
    assert first["cost"] <= 6 < second["cost"] <= 12
    assert len(set(calls)) == len(calls) == second["runs"]
    narrower = ("optimizer=a,b", "decay=tag(log,interval(0.005,1))", "study.max_runs=2")
    with pytest.raises(ValueError, match="tuned keys"):
        runner.run_study(*narrower, *QUIET, train=train)
    third = runner.run_study(*narrower, QUIET[0], QUIET[2], "study.reuse=[study]", train=train)
    reused = [point["tuned"] for point in third["points"] if point["stage"] == "reused"]
    assert reused == [p["tuned"] for p in second["points"] if p["tuned"]["decay"] >= 0.005]


def test_a_key_that_the_budget_left_untried_is_not_said_to_do_nothing():
    words = ("optimizer=a,b", "steep=interval(0,1)", "study.max_runs=2", *QUIET)
    found = runner.run_study(*words, train=lambda params: loss(params) + 5 * params["steep"])
    for entry in found["entries"]:
        low, high = entry["sensitivity"]["steep"]
        assert 0.3 <= low <= high <= 0.7


def test_a_task_whose_first_runs_all_fail_stops_the_study_at_once():
    calls = []

    def train(params):
        calls.append(params["task"])
        if params["task"] == "broken":
            raise OSError("no such data")
        return loss(params)

    words = ("optimizer=a,b", "task=usual,broken", "compare.by=[task]", *QUIET)
    with pytest.raises(Exception, match="on task=broken all failed"):
        runner.run_study(*words, train=train)
    assert calls.count("broken") == 4


def test_an_interval_on_the_rate_is_its_range_and_whole_numbers_stay_whole():
    words = (
        "optimizer=a",
        "lr=interval(0.003,0.1)",
        "heads=int(interval(1,4))",
        "study.max_runs=6",
    )
    points = runner.run_study(*words, *QUIET, train=loss)["points"]
    assert all(0.003 <= point["lr"] <= 0.1 for point in points)
    assert {repr(point["tuned"]["heads"]) for point in points} == set("1234")


@pytest.mark.parametrize("word", ["batch_size=int(interval(8,64))", "seed=int(interval(0,9))"])
def test_a_key_that_makes_runs_unlike_is_refused_before_any_call(word):
    with pytest.raises(ValueError, match=f"cannot tune {word.partition('=')[0]}"):
        runner.run_study("optimizer=a,b", word, train=pytest.fail)


def test_two_tasks_with_different_winners_have_no_one_winner(capsys):
    words = ("optimizer=a,b", "task=usual,other", "compare.by=[task]", *QUIET)
    found = runner.run_study(*words, train=loss)
    winners = {task["task"]["task"]: task["recommended"] for task in found["tasks"]}
    assert winners == {"usual": "a", "other": "b"}
    assert (found["recommended"], found["decided"], found["entries"]) == (None, True, [])
    assert at("study").comparison["recommended"] is None
    assert found["cost"] == approx(sum(point["length"] for point in found["points"]))
    for text in (capsys.readouterr().out, Path("study/comparison.tex").read_text()):
        assert "a wins on task=usual; b wins on task=other" in text


def test_an_entry_that_is_within_every_margin_is_recommended_though_the_scales_differ():
    def train(params):
        return loss(params) * {"small": 1, "large": 100}[params["size"]]

    found = runner.run_study(
        "optimizer=a,b", "size=small,large", "compare.by=[size]", *QUIET, train=train
    )
    small, large = found["tasks"]
    assert found["recommended"] == "a"
    assert large["margin"] == approx(100 * small["margin"], rel=0.05)


@pytest.mark.parametrize("budget", [4, 9.5, 30])
def test_tasks_share_the_budget_and_each_gets_an_answer(budget):
    def train(params):
        noise = np.random.default_rng(params["seed"]).normal(0, 0.2)
        return loss(params) + (noise if params["task"] == "noisy" else 0)

    words = ("optimizer=a,b", "task=noisy,usual", "compare.by=[task]", "study.margin=0.1")
    found = runner.run_study(*words, f"study.max_runs={budget}", *QUIET, train=train)
    noisy, usual = found["tasks"]
    assert budget - 2 < found["cost"] <= budget
    assert noisy["bound"] > 0.1 and usual["bound"] is not None
    assert found["recommended"] is None
    if budget == 30:
        assert usual["decided"] and noisy["cost"] > 15


def test_our_trainer_tunes_a_key_for_the_entries_that_have_it_and_a_duration_as_a_share(cli):
    shape = ("scheduler.decay=interval(0.05,1)", "scheduler.warmup=interval(0,0.2)")
    words = toy("data.val=12", "scheduler=wsd,cosine", "trainer.max_steps=80", *shape)
    result = cli(
        "study", *words, "study.max_runs=9", "study.lr_range=[0.03,0.3]", "hydra.sweep.dir=s"
    )
    assert result.status == 0, result.err
    found = json.loads(Path("s/study.json").read_text())
    wsd, cosine = by_label(found)["wsd"], by_label(found)["cosine"]
    assert (len(wsd["tuned"]), list(cosine["tuned"])) == (2, ["scheduler.warmup"])
    for point in (p for p in found["points"] if p["status"] == "completed"):
        rates = at(f"s/{point['folder']}").column("lr")
        warmup = math.ceil(round(point["tuned"]["scheduler.warmup"] * len(rates), 6))
        assert (len(rates), rates.index(max(rates))) == (80 * point["length"], warmup)
    assert f"scheduler.decay={100 * wsd['tuned']['scheduler.decay']:.10g}%" in wsd["command"]
    again = cli("study", *words, "study.max_runs=2", "study.reuse=[s]", "hydra.sweep.dir=t")
    reused = [
        p for p in json.loads(Path("t/study.json").read_text())["points"] if p["stage"] == "reused"
    ]
    ran = [p for p in found["points"] if p["status"] != "refused"]
    assert again.status == 0
    assert sorted((p["seed"], p["lr"], *p["tuned"].values()) for p in reused) == sorted(
        (p["seed"], p["lr"], *p["tuned"].values()) for p in ran
    )


def test_our_trainers_models_are_tasks(cli):
    words = toy("data.val=12", "scheduler=cosine,constant", "trainer.max_steps=3,6")
    result = cli("study", *words, "study.max_runs=8", "hydra.sweep.dir=s")
    assert result.status == 0, result.err
    tasks = json.loads(Path("s/study.json").read_text())["tasks"]
    assert [task["subject"]["updates"] for task in tasks] == [[3], [6]]
    assert [sorted(by_label(task)) for task in tasks] == [["constant", "cosine"]] * 2


@pytest.mark.slow
def test_a_script_is_tuned_on_two_tasks_with_a_table_and_figures_for_a_paper():
    Path("train.sh").write_text(
        'awk -v o="$1" -v r="$2" -v d="$3" -v s="$4" -v t="$5" \'BEGIN { srand(s + r * 1e6); '
        'print "val_loss", (log(r * d / 1e-4) / 5) ^ 2 + (o == t) / 3 + 1 + rand() / 50 }\'\n'
    )
    keys = ["optimizer=a_1,b&2", DECAY, "model=a_1,b&2", "compare.by=[model]", "study.max_runs=90"]
    command = ["sh", "train.sh", "{optimizer}", "{lr}", "{decay}", "{seed}", "{model}"]
    study = [sys.executable, "-m", "runner", "study", *keys, "hydra.sweep.dir=s", "--", *command]
    out = subprocess.run(study, capture_output=True, text=True, check=True).stdout
    tasks = json.loads(Path("s/study.json").read_text())["tasks"]
    assert [task["recommended"] for task in tasks] == ["b&2", "a_1"]
    best = tasks[0]["entries"][0]
    assert best["lr"] * best["tuned"]["decay"] == approx(1e-4, rel=1)
    assert f"sh train.sh 'b&2' {best['lr']} {best['tuned']['decay']} 0 a_1" in out
    page = Path("s/report.html").read_text()
    assert (page.count("How much each tuned key matters"), page.count('class="tasks"')) == (4, 1)
    if shutil.which("pdflatex"):
        subprocess.run(["pdflatex", "-halt-on-error", "comparison.tex"], cwd="s", check=True)
        assert "Overfull" not in Path("s/comparison.log").read_text()


def test_a_gain_that_short_runs_do_not_show_is_found_wherever_it_lies():
    marks = [replays(late_gain(at), 1)[0] for at in (0.25, 0.65, 0.75, 0.85)]
    assert [m.answer.standings[0].entry for m in marks] == [2] * 4
    assert not any(m.past_bound for m in marks)


@pytest.mark.parametrize("budget", [3, 5, 12])
def test_any_budget_is_kept_and_gives_a_true_bound(budget):
    truth = SURFACES["best at an end"]
    answer, log = run_study(truth, ask(truth, budget=budget))
    assert math.fsum(each.cost for each in log) <= budget
    assert mark(truth, answer, log).regret <= answer.bound


@pytest.mark.parametrize("status", ["refused", "failed", "diverged"])
def test_a_part_of_the_box_that_cannot_train_is_left_out(status):
    truth = SURFACES["best at an end"]
    fit = Fit(replace(ask(truth), starts=[0.01] * 2), [])
    while asked := plan(fit):
        cost = {trial: 0 if status == "refused" else trial.length for trial in asked.trials}
        new = [
            Observation(trial, status, None, cost[trial], asked.stage)
            if dict(trial.tuned)["decay"] > 0.65
            else observe(truth, 0, trial, stage=asked.stage)
            for trial in asked.trials
        ]
        fit = Fit(fit.question, [*fit.observations, *new])
    answer = conclude(fit)
    # Entry 1 scores 1.05 there, and entry 0 as much at the other end.
    assert truth.mean(recommended(answer)) - 1.05 <= answer.bound <= answer.margin


def after_a_scan(*runs):
    """Runs of 1/16 are best at a rate of 0.01, where they score 1.3, and diverge from 1 up.

    Each of the runs that follow is a rate, a length, the key's value, and a loss or None.
    """
    rates = (10 ** np.arange(-4, 1.1, 0.5)).tolist()
    scan = [(r, 1 / 16, 0.5, 1.3 + 0.3 * math.log10(r / 0.01) ** 2) for r in rates[:8]]
    scan += [(rate, 1 / 16, 0.5, None) for rate in rates[8:]]
    log = []
    for seed, (rate, length, key, score) in enumerate([*scan, *runs]):
        trial = Trial(0, rate, seed, length, (("idle", key),))
        log.append(Observation(trial, "completed" if score else "diverged", score, length))
    return Fit(ask(MadeUp([idle(1, -2)], box=(IDLE,))), log)


@pytest.mark.parametrize(("score", "misled"), [(None, False), (1.9, True)])
def test_a_full_run_that_falls_off_a_cliff_in_a_box_has_not_overfitted(score, misled):
    assert after_a_scan((0.01, 1, 0.5, 1.9), (0.01, 1, 0.3, score)).misled == misled


def test_short_runs_have_not_misled_if_some_value_of_a_key_cures_the_overfitting():
    fit = after_a_scan((0.01, 1, 0.7, 1.0), (0.01, 1, 0.5, 1.9), (0.01, 1, 0.3, 1.9))
    assert (fit.misled, fit.irregular) == (False, True)


@pytest.mark.parametrize(("rate", "overfits"), [(0.01, True), (0.02, False)])
def test_a_poor_full_run_has_overfitted_only_if_a_short_one_did_well_at_its_rate(rate, overfits):
    assert after_a_scan((0.01, 0.25, 0.9, 1.1), (rate, 1, 0.9, 1.6)).irregular == overfits


@pytest.mark.parametrize(("later", "survives"), [([], False), ([(0.1, 1, 0, 1.2)], True)])
def test_a_divergence_rules_out_higher_rates_at_its_keys_until_one_runs_well(later, survives):
    fit = after_a_scan((0.002, 1, 0, None), (0.05, 1, 0.2, 1.1), *later)
    higher = Points.along(0, np.log2([0.05]), [0.0])
    assert (breakdowns_in_box(fit.runs, 0, higher).survival[0] > 0.5) == survives


def test_where_short_runs_mislead_a_box_is_scanned_again_only_at_rates_that_could_work():
    fit = after_a_scan((0.01, 1, 0.5, 1.9), (0.01, 1, 0.6, 1.9))
    fit = replace(fit, question=replace(fit.question, starts=[0.012]))
    rates = [trial.rate for trial in plan(fit).trials if trial.length == 1]
    assert min(rates) < 0.01 / 16
    assert 0.3 < max(rates) < 1.5


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SURFACES, "shapes.csv"])
def test_the_bound_holds_over_the_whole_box(name):
    marks = replays(SURFACES.get(name) or Table(TABLES / name), 10)
    assert sum(m.past_bound for m in marks) <= 1
    # A bound that is always wide would hold too.
    assert median(m.answer.bound / m.answer.margin for m in marks) <= 1
    assert not any(m.unfair for m in marks)

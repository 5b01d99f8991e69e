"""A study on several workers, and watching one as it runs."""

import json
import sys
from contextlib import closing
from itertools import takewhile
from pathlib import Path

import pytest

import runner
from runner.analysis.observations import Observation, Trial
from runner.analysis.study_model.regret import Fit
from runner.base.code_fingerprint import fingerprint_files
from runner.study import pending
from runner.study.backends.cluster import _CommandJob
from runner.study.backends.subprocesses import Commands, Exit
from runner.study.planner import plan

from benchmarks.forecasts import LENGTH
from benchmarks.problems import PROBLEMS, MadeUp, cliff
from benchmarks.replay import ask, observe, run_study
from benchmarks.scaling_families import Family
from benchmarks.simulated_workers import CLOCKS, run_on_workers
from scripts import loss
from support import launch, until

WINNER, TIES = PROBLEMS["one clear winner"], PROBLEMS["exact ties"]
KEYS = ("scheduler=good,bad", "hydra.sweep.dir=study")


@pytest.mark.parametrize("seeded", [True, False])
def test_pending_runs_count_against_the_budget_and_none_is_asked_for_twice(seeded):
    question = ask(WINNER, budget=13, deviations=0.1, seeded=seeded)
    fit, _ = run_on_workers(WINNER, question, 6, CLOCKS["bad runs end last"])
    assert 12 < sum(run.cost for run in fit.log) <= 13
    assert fit.recommended.entry == [1]


def test_a_free_worker_gets_another_run_than_the_one_that_is_pending():
    question = ask(WINNER, workers=4)
    _, log = run_study(WINNER, question)
    fit = Fit(question, [run for run in log if run.trial.length < 1])
    unended = {}
    for _ in range(4):
        (trial,) = pending.plan(fit, unended, 1).trials
        unended[trial] = "confirm"
    assert sorted((t.entry, t.length) for t in unended) == [(entry, 1) for entry in range(4)]


def test_longer_runs_wait_for_the_last_shorter_one_of_their_entry():
    question = ask(WINNER, workers=8)
    first, *rest = (run for run in run_study(WINNER, question)[1] if run.stage == "scan")
    fit, unended = Fit(question, rest), {first.trial: "scan"}
    while asked := pending.plan(fit, unended, 8):
        unended |= dict.fromkeys(asked.trials, asked.stage)
    assert {trial.entry for trial in unended if trial.length > 1 / 16} == {1, 2, 3}


def test_the_last_two_runs_of_a_budget_wait_until_the_leader_is_known():
    log = run_study(WINNER, ask(WINNER))[1]
    short, unended = [run for run in log if run.trial.length < 1], {}
    question = ask(WINNER, budget=sum(run.cost for run in short) + 8, deviations=0.1)
    while asked := pending.plan(Fit(question, short), unended, 20):
        unended |= dict.fromkeys(asked.trials, asked.stage)
    assert [trial.length for trial in unended] == [1] * 6
    full = [observe(WINNER, 0, trial, stage="confirm") for trial in unended]
    assert pending.plan(Fit(question, short + full), {}, 20).stage == "confirm"


@pytest.mark.parametrize(("budget", "whole"), [(30, False), (70, True)])
def test_only_a_long_study_queues_more_runs_than_it_has_free_workers(budget, whole):
    log = run_study(TIES, ask(TIES, budget=budget, deviations=0.01))[1]
    fit = Fit(ask(TIES, budget=1000, deviations=0.01), log[:-1])
    assert (len(pending.plan(fit, {log[-1].trial: "confirm"}, 1).trials) > 1) == whole


def test_a_forecasts_trend_waits_for_the_runs_that_could_decline_it():
    truth = Family(0, exponents=(-0.5, 0.3))
    question = ask(truth, targets=(LENGTH,))
    before = list(takewhile(lambda run: run.stage != "trend", run_study(truth, question)[1]))
    assert pending.plan(Fit(question, before), {}, 8).stage == "trend"
    assert pending.plan(Fit(question, before[:-1]), {before[-1].trial: "confirm"}, 8) is None


def test_a_scan_is_not_extended_on_the_guessed_scores_of_its_pending_runs():
    question = ask(TIES, 0.001, workers=8)
    scan = [observe(TIES, 0, trial, stage="scan") for trial in plan(Fit(question, [])).trials]
    for ended in range(len(scan) // 2, len(scan), 4):
        unended = {run.trial: "scan" for run in scan[ended:]}
        asked = pending.plan(Fit(question, scan[:ended]), unended, 8)
        assert not asked or asked.stage != "scan"


def test_poor_full_runs_that_end_first_start_no_scan_at_full_length():
    """The best short runs are at about this rate, and score about 1.1."""
    question = ask(WINNER, workers=8)
    short = [run for run in run_study(WINNER, question)[1] if run.trial.length < 1]
    poor = [Observation(Trial(1, 0.004, seed), "completed", 1.25, 1) for seed in (100, 101)]
    fit, unended = Fit(question, short + poor), {Trial(0, 0.01, 102): "confirm"}
    assert plan(fit).stage == "scan"
    assert pending.plan(fit, unended, 8) is None


def test_a_pending_run_that_may_be_past_a_cliff_is_not_expected_to_end_well():
    """The best rate is 0.1, and every higher one diverges."""
    truth = MadeUp([cliff(1, -1)])
    rates = (0.001, 0.003, 0.01, 0.02, 0.03, 0.04, 0.05, 0.3, 1)
    log = [observe(truth, 0, Trial(0, rate, seed)) for seed, rate in enumerate(rates)]
    fit = Fit(ask(truth), log)
    expected = [pending._expected(fit, Trial(0, rate, 20), "confirm") for rate in (0.04, 0.2)]
    assert [run.status for run in expected] == ["completed", "diverged"]
    assert expected[0].score == pytest.approx(truth.mean(expected[0].trial), abs=0.05)


def test_the_study_goes_on_while_one_run_is_slow_and_waits_for_it(cli):
    """Run 1 ends only once all but the budget's last two runs have begun."""
    code = "import math, os, sys, time; lr, name, seed, folder = sys.argv[1:]\n"
    code += "while folder.endswith('/1') and not os.path.exists('study/9'): time.sleep(0.02)\n"
    code += "print('val_loss', (math.log10(float(lr)) + 2) ** 2 + len(name) + int(seed) / 97)"
    words = (sys.executable, "-Sc", code, "{lr}", "{scheduler}", "{seed}", "{dir}")
    keys = ("sweep.workers=2", "study.max_runs=12", "study.margin=1e-6", "study.timeout=30")
    assert cli("study", *KEYS, *keys, "study.report=false", "--", *words).status == 0
    lines = list(map(json.loads, Path("study/runs.jsonl").read_text().splitlines()))
    assert max(line["round"] for line in lines) > 1
    assert sorted(x["number"] for x in lines if x["status"] == "completed") == list(range(12))


@pytest.mark.parametrize(
    ("word", "named"),
    [
        ("hydra/launcher=joblib", "submitit_slurm"),
        ("hydra.launcher.partition=gpu", "submitit_slurm"),
        ("hydra/launcher=submitit_slurm hydra.launcher.partion=gpu", "partion"),
        ("+experiment=slurm hydra.launcher.nodes=2", "must be 1"),
        ("+experiment=slurm", "login node"),
    ],
)
def test_a_launcher_that_cannot_run_the_command_is_refused(cli, monkeypatch, word, named):
    monkeypatch.setenv("PATH", "")
    result = cli("study", *word.split(), "--", sys.executable, "{lr}")
    assert (result.status, named in result.err) == (2, True), result.err
    assert not list(Path().iterdir())


def test_a_job_does_not_run_a_script_that_was_edited_while_it_was_queued():
    (script := Path("train.py")).write_text("open('ran', 'a').write('x')")
    (folder := Path("0").absolute()).mkdir()
    words, code = [sys.executable, "-S", "train.py"], fingerprint_files([script])
    job = _CommandJob(words, folder, Trial(0, 0.1, 0), code, timeout=None, seconds_to_save=1)
    job()
    assert (Exit.read(folder).problem, Path("ran").read_text()) == (None, "x")
    script.write_text("open('ran', 'a').write('y')")
    job()
    assert ("train.py had changed" in Exit.read(folder).problem, Path("ran").read_text()) == (
        True,
        "x",
    )


def test_the_answer_is_brought_up_to_date_while_the_study_waits(cli):
    """Run 0 ends only once study.json counts the two runs that ended after its round began."""
    code = "import json, sys, time; lr, name, folder = sys.argv[1:]\n"
    code += "runs = lambda: json.load(open('study/study.json'))['runs']\n"
    code += "while folder.endswith('/0') and runs() < 2: time.sleep(0.05)\n"
    code += "print('val_loss', float(lr) + len(name))"
    words = (sys.executable, "-Sc", code, "{lr}", "{scheduler}", "{dir}")
    keys = ("sweep.workers=3", "study.max_runs=3", "study.timeout=20", "study.report=false")
    assert cli("study", "scheduler=a,bb,ccc", KEYS[1], *keys, "--", *words).status == 0


def test_a_command_that_ends_is_recorded_at_once_unless_it_was_told_to_stop():
    trial, folders = Trial(0, 0.1, 0), [Path(name).absolute() for name in "ab"]
    stubborn = "trap 'exit 0' TERM; touch b/ready; while :; do sleep 0.05; done"
    with closing(Commands(2, None)) as commands:
        for folder, script in zip(folders, ("true", stubborn), strict=True):
            folder.mkdir()
            commands.start(["sh", "-c", script], folder, trial)
        until(lambda: Exit.read(folders[0], trial) and Path("b/ready").exists(), seconds=20)
    assert [commands.next_exit().problem for _ in folders] == [None, None]
    assert Exit.read(folders[1]) is None


def test_a_function_refuses_a_launcher():
    with pytest.raises(ValueError, match="called in this process"):
        runner.run_study("hydra/launcher=submitit_slurm", train=lambda params: 1)


def test_status_follows_a_study_from_its_first_run_to_its_end(cli, monkeypatch):
    seen, now = [], [0.0]
    for clock in ("time.monotonic", "time.time"):
        monkeypatch.setattr(clock, lambda: now[0])

    def train(params):
        seen.append((params, cli("status", "study").out))
        now[0] += 600
        return loss(params["lr"], params["scheduler"], params["seed"])

    words = ("study.max_runs=12", "study.margin=1e-6", "study.report=false")
    found = runner.run_study(*KEYS, *words, train=train)
    (_, first), (params, last) = seen[0], seen[-1]
    assert all(text in first for text in ("is running", "no answer yet", "not known"))
    assert "Not finished: good at a rate of" in last
    assert "Cost: 11.0 of at most 12 full runs, in 11 runs." in last
    assert f"run 11: scheduler={params['scheduler']} lr={params['lr']} seed=" in last
    assert "Time left: about 10 min" in last

    done = launch("status", "study", python=["-X", "importtime"])
    assert "has finished" in done.out
    assert f"good at a rate of {found['entries'][0]['lr']:.4g}" in done.out
    assert done.imported & {"runner", "torch", "scipy", "matplotlib", "hydra"} == {"runner"}

    Path("study/study.json").write_text(json.dumps(found | {"status": "running"}))
    assert "was killed" in cli("status", "study").out
    assert cli("status", ".").status == 2


@pytest.mark.slow
def test_the_report_is_redrawn_while_the_study_runs(cli, monkeypatch):
    monkeypatch.setattr("runner.study.live_report._SECONDS", 0.1)
    # Or it would wait for every other test.
    monkeypatch.setattr("runner.study.live_report._NICENESS", 0)
    page, pages = Path("study/report.html"), []

    def train(params):
        if params["dir"].endswith("/7"):
            until(lambda: page.exists() and "Not finished: good" in page.read_text())
            pages.append(page.read_text())
        return loss(params["lr"], params["scheduler"], params["seed"])

    runner.run_study(*KEYS, "study.max_runs=8", "study.margin=1e-6", train=train)
    assert "data:image/png" in pages[0]
    assert "Undecided: good" in page.read_text()
    assert not list(Path("study").glob("*.edited*"))

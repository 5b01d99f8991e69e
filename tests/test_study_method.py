"""The study's promises, counted in memory on problems whose truth is known."""

import math
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
from pytest import approx
from scipy import stats
from threadpoolctl import threadpool_limits

from runner.analysis.observations import Observation, Trial
from runner.analysis.study_model import gaussian_process
from runner.analysis.study_model.answer import conclude
from runner.analysis.study_model.curves import curves
from runner.analysis.study_model.gaussian_process import Process
from runner.analysis.study_model.question import Question
from runner.analysis.study_model.regret import Fit
from runner.study.planner import plan

from benchmarks.problems import PROBLEMS, MadeUp, bowl
from benchmarks.replay import ask, mark, observe, replays, run_study
from benchmarks.surfaces import SURFACES
from benchmarks.truths import TABLES, Table

WINNER, TIES = PROBLEMS["one clear winner"], PROBLEMS["exact ties"]
COLLAPSE = "a collapse on one seed in ten"

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def one_thread():
    with threadpool_limits(1):
        yield


def table(name):
    return Table(TABLES / f"{name}.csv")


def at_most(outcomes, share):
    """As far as so few can tell: a true share of this size fails once in a hundred."""
    return sum(outcomes) <= stats.binom.ppf(0.99, len(outcomes), share)


def test_the_bound_holds_where_half_of_it_would_not():
    marks = replays(table("mlp"), 60)
    assert fmean(m.past_bound for m in marks) <= 0.05
    assert fmean(m.unfair for m in marks) <= 0.05
    assert fmean(m.regret > m.answer.bound / 2 for m in marks) > 0.05


def test_the_bound_holds_over_the_made_up_problems():
    problems = [truth for name, truth in PROBLEMS.items() if name != COLLAPSE]
    marks = [
        m for truth in problems for budget in (None, 12) for m in replays(truth, 1, budget=budget)
    ]
    assert fmean(m.past_bound for m in marks) <= 0.05
    assert not any(m.unfair for m in marks)


def test_runs_that_contradict_the_model_are_believed():
    """No curve of the model's is as narrow as this valley, whose bottom is 0.15 below the rest."""
    marks = replays(PROBLEMS["a narrow second valley"], 8, budget=20)
    assert not any(m.past_bound for m in marks)


def test_rivals_that_are_behind_at_every_length_are_no_sign_of_overfitting():
    truth = MadeUp([bowl(1 + n / 5, slow=0.1) for n in range(4)])
    assert not any(m.answer.short_runs_misled for m in replays(truth, 4, budget=12))


def test_one_full_run_an_entry_does_not_rule_out_a_hump():
    assert not any(m.past_bound for m in replays(PROBLEMS["a low hump"], 15, budget=8))


@pytest.mark.slow
@pytest.mark.parametrize("budget", [12, 20])
def test_a_noisy_entry_is_not_ruled_out_by_a_few_unlucky_runs(budget):
    marks = replays(PROBLEMS["one has five times the noise"], 60, budget=budget)
    assert fmean(m.past_bound for m in marks) <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(PROBLEMS.keys() - {COLLAPSE}))
def test_the_promises_hold_on_each_made_up_problem(name):
    marks = [*replays(PROBLEMS[name], 20), *replays(PROBLEMS[name], 10, budget=20)]
    assert at_most([m.past_bound for m in marks], 0.05)
    assert at_most([m.unfair for m in marks], 0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shortest", "cost", "studies"),
    [
        # A few costly studies move a mean of 100 by as much as these two have to spare.
        ("cnn", 1 / 16, 24, 200),
        ("gpt", 1 / 16, 22, 400),
        ("mlp", 1 / 16, 85, 100),
        ("cnn", 1, 60, 100),
        ("gpt", 1, 60, 100),
    ],
)
def test_the_cost_on_tables_of_real_runs(name, shortest, cost, studies):
    marks = replays(table(name), studies, shortest=shortest)
    assert fmean(m.cost for m in marks) <= cost
    assert fmean(m.answer.decided for m in marks) >= 0.9
    assert fmean(m.past_bound for m in marks) <= 0.05
    assert fmean(m.unfair for m in marks) <= 0.05
    assert at_most([not m.held for m in marks], 0.05)


def test_a_clear_winner_is_found_for_a_few_runs_an_entry():
    answer, log = run_study(WINNER, ask(WINNER))
    assert [each.verdict for each in answer.standings] == ["best", "worse", "worse", "worse"]
    best = answer.standings[0]
    assert (best.entry, answer.decided) == (1, True)
    assert best.rate == approx(10**-2.5, rel=0.6)
    assert sum(each.cost for each in log) <= 8 * 4
    seeds = [each.trial.seed for each in log]
    assert all(seeds.count(each.trial.seed) == 1 for each in log if each.stage != "scan")
    assert (best.entry, best.rate, 1) in [
        (o.trial.entry, o.trial.rate, o.trial.length) for o in log
    ]
    for standing in answer.standings:
        assert standing.full_runs >= 2
        assert standing.covered[0] < 0.0004
        assert standing.covered[1] > 3


def test_higher_is_better_gives_the_mirrored_answer():
    low, high = (run_study(WINNER, ask(WINNER, budget=12, sign=sign))[0] for sign in (1, -1))
    assert [each.rate for each in high.standings] == [each.rate for each in low.standings]
    assert (high.standings[0].mean, high.bound) == approx((-low.standings[0].mean, low.bound))


def test_a_collapse_counts_once_seen_and_is_owned_up_to_if_not():
    marks = replays(PROBLEMS[COLLAPSE], 10)
    misled = [m for m in marks if m.answer.standings[0].entry == 0]
    assert len(misled) <= 6
    for m in misled:
        found = m.answer.collapses
        assert not m.past_bound or found["could_be"] > 0.1
        assert found["seen"] or found["could_be"] == approx(1 - 0.05 ** (1 / found["runs"]))


@pytest.mark.parametrize("budget", [4, 4.5, 5, 7, 9, 13])
def test_any_budget_is_kept_and_gives_a_recommendation_and_a_true_bound(budget):
    answer, log = run_study(WINNER, ask(WINNER, budget=budget))
    assert math.fsum(each.cost for each in log) <= budget
    assert mark(WINNER, answer, log).regret <= answer.bound


def test_a_margin_that_is_out_of_reach_ends_undecided_and_says_what_it_would_cost():
    answer, _ = run_study(TIES, ask(TIES, budget=25, margin=0.001))
    assert not answer.decided
    assert answer.cost_to_reach(0.001) > 1000


def test_the_margin_is_twice_the_noise_or_as_given():
    for truth in (TIES, WINNER):
        margins = [m.answer.margin for m in replays(truth, 8, deviations=None)]
        assert fmean(margins) == approx(2 * 0.02, rel=0.25)
    share = run_study(TIES, ask(TIES, margin=0.1, relative=True))[0]
    assert share.margin == approx(0.1, rel=0.05)


@pytest.mark.parametrize("noise", [0.02, 0])
def test_losses_that_blow_up_at_most_rates_do_not_widen_the_margin(noise):
    def blows_up(lowest):
        return lambda x, length: bowl(lowest, -3.5)(x, length) if x < -2.2 else 1e12

    marks = replays(MadeUp([blows_up(1.2), blows_up(1)], own=noise), 3, deviations=None)
    assert all(m.answer.margin < 0.1 and m.regret < 0.1 for m in marks)


def test_no_noise_at_all_does_not_widen_the_margin():
    (marks,) = replays(PROBLEMS["no noise"], 1)
    assert marks.answer.decided
    assert marks.regret <= marks.answer.margin < 0.05


def test_an_entry_whose_best_rate_is_at_an_end_is_flagged_and_never_worse():
    truth = MadeUp([bowl(1, -2.5), bowl(1, 0)])
    answer, log = run_study(truth, ask(truth, start=1, lr_range=(1e-4, 0.05)))
    assert all(1e-4 <= each.trial.rate <= 0.05 for each in log)
    best, other = answer.standings
    assert (other.at_edge, other.verdict, best.at_edge) == (True, "no_better", False)


def test_an_entry_whose_better_rates_crash_is_not_called_worse():
    class Crashes(MadeUp):
        def run(self, replay, trial):
            return None if trial.entry and trial.rate > 0.005 else super().run(replay, trial)

    truth = Crashes([bowl(1), bowl(0.9, -1)])
    answer, _ = run_study(truth, ask(truth))
    assert (answer.standings[1].entry, answer.standings[1].verdict) == (1, "inconclusive")
    assert not answer.decided


def test_without_a_seed_no_run_is_repeated_and_the_noise_is_still_found():
    answer, log = run_study(WINNER, ask(WINNER, seeded=False, deviations=None))
    assert len({each.trial for each in log}) == len(log)
    assert {each.trial.seed for each in log} == {0}
    assert (answer.decided, answer.standings[0].entry) == (True, 1)
    assert answer.noise == approx(0.02, rel=0.5)


def test_a_study_goes_on_from_any_log():
    grid = [Trial(e, rate, seed) for e in range(4) for rate in (0.003, 0.03) for seed in (0, 1)]
    earlier = [observe(WINNER, 0, trial) for trial in grid]
    answer, log = run_study(WINNER, ask(WINNER), earlier=earlier)
    assert (answer.decided, answer.standings[0].entry) == (True, 1)
    assert len({each.trial for each in log}) == len(log)


@pytest.mark.parametrize(
    "score", [lambda trial: None, lambda trial: 0.0, lambda trial: 0.5, lambda t: 1e200 * t.rate]
)
@pytest.mark.parametrize("starts", [[0.01, 0.01], [0.01]])
def test_scores_that_say_nothing_end_the_study_within_its_budget(score, starts):
    fit = Fit(Question(starts, budget=12), [])
    while asked := plan(fit):
        new = [
            Observation(t, "diverged" if score(t) is None else "completed", score(t), t.length)
            for t in asked.trials
        ]
        fit = Fit(fit.question, [*fit.observations, *new])
    assert sum(each.cost for each in fit.observations) <= 12
    assert "worse" not in [each.verdict for each in conclude(fit).standings]
    assert all(np.isfinite(curve.mean).all() for curve in curves(fit))


@pytest.mark.parametrize("truth", [WINNER, SURFACES["four keys"]])
def test_a_long_studys_model_in_blocks_is_the_whole_one(truth, monkeypatch):
    question = ask(truth, budget=10)
    log = run_study(truth, question)[1]
    log = [replace(each, trial=each.trial._replace(seed=each.trial.seed % 7)) for each in log]
    whole = Fit(question, log)
    bound, (mean, covariance) = whole.model_bound, whole.process.predict(whole.grid[:20])

    def of_seven_rows(_, points):
        return [slice(start, start + 7) for start in range(0, len(points), 7)]

    monkeypatch.setattr(gaussian_process, "_MOST_IN_ONE_BLOCK", 0)
    monkeypatch.setattr(Process, "_cached_blocks", of_seven_rows)
    blocks = Fit(question, log)
    assert blocks.process.hyper.vector == approx(whole.process.hyper.vector, abs=1e-8)
    found = blocks.process.predict(whole.grid[:20])
    assert found[0] == approx(mean, abs=1e-8) and found[1] == approx(covariance, abs=1e-8)
    assert blocks.model_bound == approx(bound)


@pytest.mark.parametrize("truth", [WINNER, SURFACES["four keys"]])
def test_the_slope_of_the_posterior_is_its_numerical_one(truth):
    """Against scipy's normal density, so a mistake in any of the kernel's derivatives shows."""
    question = ask(truth, budget=10)
    log = run_study(truth, question)[1]
    log = [replace(each, trial=each.trial._replace(seed=each.trial.seed % 7)) for each in log]
    process = Fit(question, log).process._moved(0.2)

    def log_posterior(at: Process):
        density = stats.multivariate_normal(
            np.full(len(at._values), 2.0), at._factor @ at._factor.T
        )
        prior = stats.norm(at.hyper.prior_mean, at.hyper.prior_sd)
        return density.logpdf(at._values) + prior.logpdf(at.hyper.vector).sum()

    steps = 1e-5 * np.eye(len(process.hyper.vector))
    slopes = [log_posterior(process._moved(h)) - log_posterior(process._moved(-h)) for h in steps]
    assert process._slope_and_curvature[0] == approx(np.array(slopes) / 2e-5, abs=1e-3)

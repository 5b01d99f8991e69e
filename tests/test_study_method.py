"""The study's promises, counted on curves whose truth is known. No torch is needed."""

import math
from statistics import fmean

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import runner
from runner.study.race import LOOKS, Comparand, lags

from benchmarks.replay import TABLES, Table, replay_study, starting_rates

CHANCE = 2.3


def bowl(lowest, at=-2.0, steepness=0.3):
    """Like the others, a function of log10(rate), with its lowest value."""
    return lambda x: min(CHANCE, lowest + steepness * (x - at) ** 2), lowest


def two_valleys(first, second, steepness=1.5):
    low, high = bowl(first, -3)[0], bowl(second, -0.2, steepness)[0]
    return lambda x: min(low(x), high(x)), min(first, second)


def cliff(lowest, at):
    return lambda x: min(CHANCE, lowest + 0.3 * (at - x)) if x <= at else math.nan, lowest


DIVERGES = (lambda x: math.nan, math.inf)


class MadeUp:
    def __init__(self, *curves, noise=0.02, shared=0.0, tail=None, sign=1):
        self.curves = {f"e{n}": curve for n, (curve, _) in enumerate(curves)}
        self.best = {f"e{n}": lowest for n, (_, lowest) in enumerate(curves)}
        self.noise, self.shared, self.tail, self.sign = noise, shared, tail, sign

    def mean(self, entry, rate):
        return self.curves[entry](math.log10(rate))

    def trainer(self, number):
        def train(params):
            entry, rate, seed = params["scheduler"], params["lr"], params["seed"]
            own = np.random.default_rng(
                [number, int(entry[1:]), seed, int(1e6 * (30 + math.log(rate)))]
            )
            luck = own.standard_t(self.tail) if self.tail else own.normal()
            common = np.random.default_rng([number, seed]).normal()
            return self.sign * (self.mean(entry, rate) + self.noise * luck + self.shared * common)

        return train


TIES = [bowl(1, at) for at in (-2, -2.3, -1.6, -3)]
WINNER = [bowl(1.1), bowl(1, -2.5), bowl(1.12, -1), bowl(1.5)]
CASES = {
    "exact ties": MadeUp(*TIES),
    "one clear winner": MadeUp(*WINNER),
    "just over the margin": MadeUp(bowl(1), *[bowl(1.045, at) for at in (-2, -2.5, -1.2)]),
    "one entry has a second valley": MadeUp(*[two_valleys(1, 9)] * 3, two_valleys(1.05, 0.85)),
    "a narrow second valley": MadeUp(*[two_valleys(1, 9)] * 3, two_valleys(1.05, 0.85, 8)),
    "a cliff beside the best rate": MadeUp(cliff(1, -1), cliff(1, -1.3), bowl(1.05), cliff(1.1, 0)),
    "one always diverges": MadeUp(bowl(1), DIVERGES, bowl(1.2), bowl(1, -3)),
    "heavy tails": MadeUp(bowl(1), bowl(1, -3), bowl(1.05), bowl(1.3), tail=2.5),
    "no noise": MadeUp(bowl(1), bowl(1, -2.4), bowl(1.05), cliff(1, -1), noise=0),
    "the seed matters more than the entry": MadeUp(*TIES[:3], bowl(1.1), noise=0.002, shared=0.02),
    "higher is better": MadeUp(*WINNER, sign=-1),
    "two, with their best rates outside the scan": MadeUp(bowl(1, -5.2), bowl(1.1, 1.5)),
    "twelve": MadeUp(*[bowl(1 + 0.03 * (n // 2), -2 - n / 10) for n in range(12)]),
}


def replays(truth, studies, *words):
    words += ("compare.mode=max",) * (getattr(truth, "sign", 1) < 0)
    return [
        replay_study(truth, n, start, *words) for n, start in enumerate(starting_rates(studies))
    ]


def assert_at_most(outcomes, share):
    """As far as so few can tell: a true share of this size fails once in a hundred."""
    assert sum(outcomes) <= stats.binom.ppf(0.99, len(outcomes), share)


def assert_honest(marks):
    assert_at_most([m.wrong for m in marks], 0.05)
    assert_at_most([m.unfair for m in marks], 0.05)
    assert_at_most([m.within_bound is False for m in marks], 0.05)
    assert_at_most([m.held is False for m in marks], 0.05)


@pytest.mark.parametrize("studies", [12, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_the_promises_hold_on_made_up_curves(case, studies):
    truth = CASES[case]
    marks = replays(truth, studies)
    assert_honest(marks)
    assert_at_most([not m.decided for m in marks], 0.1)
    assert_at_most([not caught for m in marks for caught in m.caught], 0.2)
    assert fmean(m.runs for m in marks) <= 37.5 * len(truth.best)

    budget = 10 * len(truth.best)
    marks = replays(truth, studies, f"study.max_runs={budget}")
    assert_honest(marks)
    assert max(m.runs for m in marks) <= budget


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(TABLES.glob("*.csv")), ids=lambda path: path.stem)
def test_the_targets_hold_on_tables_of_real_runs(path):
    truth = Table(path)
    usual, small = replays(truth, 400), replays(truth, 400, "study.max_runs=40")
    for marks in (usual, small):
        assert fmean(m.wrong for m in marks) <= 0.05
        assert fmean(m.unfair for m in marks) <= 0.05
        assert fmean(m.held is False for m in marks) <= 0.05
    assert fmean(caught for m in usual for caught in m.caught) >= 0.8
    assert fmean(m.decided for m in usual) >= 0.9
    assert fmean(m.runs for m in usual) <= 150
    assert max(m.runs for m in small) <= 40


def test_the_interval_of_the_luckiest_of_twelve_equals_holds_its_mean():
    # A plain t interval misses about one time in four here.
    marks = replays(MadeUp(*[bowl(1)] * 12), 40, "study.margin=0.2", "study.lr_range=[1e-3,0.1]")
    assert_at_most([not m.held for m in marks], 0.05)


def test_a_margin_that_is_hard_to_reach_ends_undecided_rather_than_wrong():
    marks = replays(CASES["just over the margin"], 12, "study.margin=0.005")
    assert_honest(marks)
    assert not any(m.decided for m in replays(CASES["exact ties"], 5, "study.margin=0.001"))


def test_an_interval_is_scipys_at_the_looks_share_of_the_level():
    table = np.random.default_rng(0).normal(size=(3, 8))
    found = lags({n: Comparand(list(row), 0, True) for n, row in enumerate(table)}, 0, margin=1)
    # The second look spends a fifth of the 5%, on two rivals, on each side.
    expected = stats.ttest_rel(table[2], table[0]).confidence_interval(1 - 2 * 0.05 / 5 / 2)
    assert found[2].interval == approx(tuple(expected))
    assert sum(LOOKS.values()) == approx(1)


def test_looking_again_and_again_keeps_the_level():
    """Entry 0 is truly as good as any. Does any look show it to be behind another?"""
    looks, alarms = [n for n in LOOKS if n <= 50], []
    for table in np.random.default_rng(0).normal(size=(300, 4, 50)).tolist():
        fields = [{e: Comparand(row[:n], 0, True) for e, row in enumerate(table)} for n in looks]
        alarms.append(any(lag.interval[1] < 0 for f in fields for lag in lags(f, 0, 1).values()))
    assert_at_most(alarms, 0.05)


def study(truth, *words, number=0):
    names = f"scheduler={','.join(truth.best)}"
    return runner.run_study(names, "study.report=false", *words, train=truth.trainer(number))


def test_the_race_uses_fresh_seeds_and_the_scan_covers_the_range():
    found = study(CASES["one clear winner"], "lr=0.02")
    seeds = [{p["seed"] for p in found["points"] if (p["stage"] == "race") == r} for r in (0, 1)]
    assert not seeds[0] & seeds[1]
    for entry in found["entries"]:
        scan = [p for p in found["points"] if (p["label"], p["stage"]) == (entry["label"], "scan")]
        rates = sorted(point["lr"] for point in scan)
        assert (rates[0], rates[-1]) == (0.0001, 10)
        assert 0.02 in rates
        assert all(1.3 < b / a < 5 for a, b in zip(rates, rates[1:], strict=False))  # noqa: RUF007
    assert [entry["verdict"] for entry in found["entries"]] == ["best", "worse", "worse", "worse"]
    assert (found["recommended"], found["runs"]) == ("e1", len(found["points"]))


def test_the_margin_is_twice_the_noise_or_as_given():
    assert fmean(m.margin for m in replays(CASES["exact ties"], 12)) == approx(0.04, rel=0.2)
    assert study(CASES["exact ties"], "study.margin=0.07")["margin"] == 0.07
    assert study(CASES["exact ties"], "study.margin=5%")["margin"] == approx(0.05, rel=0.05)


def test_an_entry_whose_best_rate_is_at_an_end_is_flagged_and_never_worse():
    found = study(MadeUp(bowl(1, -2.5), bowl(1, 0)), "study.lr_range=[1e-4,0.05]", "lr=1")
    assert all(1e-4 <= point["lr"] <= 0.05 for point in found["points"])
    best, other = found["entries"]
    assert (other["lr"], other["lr_at_edge"], other["verdict"]) == (0.05, True, "no_better")
    assert not best["lr_at_edge"]


def test_a_rate_at_which_one_seed_diverges_is_given_up_even_in_the_race():
    sound, chosen = MadeUp(bowl(1), bowl(1.3)).trainer(0), []

    def train(params):
        if params["seed"] == 1003 and params["scheduler"] == "e0" and not chosen:
            chosen.append(params["lr"])
            return math.nan
        return sound(params)

    best = runner.run_study("scheduler=e0,e1", "study.report=false", train=train)["entries"][0]
    assert best["label"] == "e0"
    assert abs(math.log(best["lr"] / chosen[0])) > math.log(1.5)
    assert best["n"] >= 6


@pytest.mark.parametrize("budget", range(4, 44, 3))
def test_any_budget_is_kept_and_claims_no_more_than_it_can(budget):
    calls, train = [], CASES["one clear winner"].trainer(0)
    words = ("scheduler=e0,e1,e2,e3", f"study.max_runs={budget}", "study.report=false")
    found = runner.run_study(*words, train=lambda params: calls.append(1) or train(params))
    assert found["runs"] == len(calls) <= budget
    assert not found["decided"]
    assert found["bound"] is None or found["bound"] > found["margin"]
    assert "worse" not in [entry["verdict"] for entry in found["entries"]]


def test_losses_that_blow_up_at_most_rates_do_not_widen_the_margin():
    def blows_up(lowest):
        return lambda x: bowl(lowest, -3.5)[0](x) if x < -2.2 else 1e12, lowest

    for noise in (0.02, 0):
        marks = replays(MadeUp(blows_up(1.2), blows_up(1), noise=noise), 6)
        assert all(m.margin < 0.1 and m.regret < 0.1 for m in marks)
    assert study(MadeUp(bowl(1), (lambda x: 1e200 * (3 + x * x), 0)))["recommended"] == "e0"


def test_an_entry_whose_better_rates_raised_is_not_called_worse():
    sound = MadeUp(bowl(1), bowl(0.9, -1)).trainer(0)

    def train(params):
        if params["scheduler"] == "e1" and params["lr"] > 0.005:
            raise MemoryError
        return sound(params)

    found = runner.run_study("scheduler=e0,e1", "study.report=false", train=train)
    assert found["entries"][1]["label"] == "e1"
    assert found["entries"][1]["verdict"] != "worse"

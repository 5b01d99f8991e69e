import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import stats

from runner.analysis.statistics import compare_with_best, interval


def by_seed(table):
    return [dict(enumerate(row)) for row in np.asarray(table, float).tolist()]


@given(st.integers(2, 6), st.integers(2, 8), st.sampled_from([1, -1]), st.integers(0, 10**6))
def test_intervals_and_p_values_match_scipys(entries, seeds, sign, seed):
    table = np.random.default_rng(seed).normal(np.arange(entries)[:, None], 0.5, (entries, seeds))
    (best, first), *others = compare_with_best(by_seed(table), sign)
    assert (best, first.verdict) == (np.argmin(sign * table.mean(axis=1)), "best")
    pairs = entries * (entries - 1) / 2
    for index, gap in others:
        paired = stats.ttest_rel(table[index], table[best])
        assert gap.p_value == approx(min(1, pairs * paired.pvalue))
        assert gap.interval == approx(tuple(paired.confidence_interval(1 - 0.05 / pairs)))
        assert gap.verdict == ("worse" if pairs * paired.pvalue < 0.05 else "inconclusive")
        alone = stats.ttest_1samp(table[index], 0).confidence_interval()
        assert interval(table[index].tolist()) == approx(tuple(alone))


@pytest.mark.parametrize("trials", [300, pytest.param(4000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("noisy", [1, 10])
@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize("entries", [2, 4, 8])
def test_equal_entries_are_seldom_called_worse(entries, seeds, noisy, trials):
    generator = np.random.default_rng([entries, seeds, noisy])
    tables = generator.normal(size=(trials, entries, seeds))
    tables[:, 0] *= noisy
    tables += generator.normal(size=(trials, 1, seeds))
    alarms = sum(
        any(g.verdict == "worse" for _, g in compare_with_best(by_seed(t), 1)) for t in tables
    )
    assert alarms / trials <= 0.05 + 3 * math.sqrt(0.05 * 0.95 / trials)


def test_differences_without_spread_are_inconclusive():
    gap = compare_with_best(by_seed([[0.941, 0.952, 0.933], [0.940, 0.951, 0.932]]), -1)[1][1]
    assert (gap.verdict, gap.p_value) == ("inconclusive", None)


def test_one_shared_seed_tells_nothing():
    assert compare_with_best([{0: 1, 1: 1.1}, {1: 5, 2: 5.1}], 1)[1][1].verdict == "unknown"


def test_an_entry_that_leads_on_the_shared_seeds_comes_first():
    scores = [{0: 2, 1: 2.01, 2: 2.02, 3: -9}, {0: 1, 1: 1, 2: 1}]
    assert [(entry, gap.verdict) for entry, gap in compare_with_best(scores, 1)] == [
        (1, "best"),
        (0, "worse"),
    ]

import math
import random

import pytest

from testbed.analysis.statistics import Estimate, estimate, interval, saving, share, share_interval, ties


def test_the_interval_is_students_over_repeats_whose_own_outliers_do_not_count():
    result = interval([[100, 100, 900], [102], [104]])
    half = 4.3027 * 2 * 0.4487**0.5  # the median of three standard normal samples has a variance of 0.4487
    assert (result.low, result.median, result.high) == pytest.approx((102 - half, 102, 102 + half), abs=1e-3)
    assert result.over == "repeats"


def test_one_repeat_says_what_its_interval_covers():
    assert interval([[100, 101, 102]]).over == "iterations"
    assert interval([[100]]).low is None


def test_a_gain_under_two_percent_has_no_share():
    assert share(100, 99, 98.1) is None
    assert share(100, 99, 110) is None
    assert share(100, 99, 97.5) == pytest.approx(0.4)


NOISES = {
    "normal": lambda dice: dice.gauss(0, 4),
    "flat": lambda dice: dice.uniform(-7, 7),
    "skewed": lambda dice: 3 * (dice.lognormvariate(0, 0.7) - 1),
}
"""Each has a median of 0."""


def drawn(dice, median, repeats, noise="normal"):
    return [[median + NOISES[noise](dice)] for _ in range(repeats)]


def time_coverage(repeats, noise, trials=2000):
    dice = random.Random(repeats)
    found = (interval(drawn(dice, 900, repeats, noise)) for _ in range(trials))
    return sum(each.low <= 900 <= each.high for each in found) / trials


def share_coverage(repeats, policy_ms=760, trials=1000):
    dice, covered = random.Random(1), 0
    for _ in range(trials):
        times = [estimate(drawn(dice, ms, count)) for ms, count in zip((900, policy_ms, 700), repeats, strict=True)]
        low, high = share_interval(*times) or (-math.inf, math.inf)
        covered += low <= (900 - policy_ms) / 200 <= high
    return covered / trials


@pytest.mark.parametrize("repeats", range(2, 21))
def test_intervals_cover_the_truth_19_times_in_20(repeats):
    assert 0.935 <= time_coverage(repeats, "normal") <= 0.985
    assert 0.935 <= share_coverage([repeats] * 3) <= 0.99


@pytest.mark.parametrize("noise", ["flat", "skewed"])
@pytest.mark.parametrize("repeats", [3, 7, 8, 20])
def test_the_noise_need_not_be_normal(repeats, noise):
    assert 0.92 <= time_coverage(repeats, noise) <= 0.985


@pytest.mark.parametrize("repeats", [(2, 20, 20), (20, 2, 20), (20, 20, 2), (2, 5, 3), (10, 3, 10)])
def test_policies_may_have_different_numbers_of_repeats(repeats):
    assert share_coverage(repeats) >= 0.935


@pytest.mark.parametrize("repeats", [2, 3, 20])
def test_times_that_agree_exactly_have_intervals_without_width(repeats):
    times = [[[ms]] * repeats for ms in (900.1, 760.1, 700.1)]
    found = interval(times[0])
    assert (found.low, found.median, found.high) == (900.1, 900.1, 900.1)
    assert share_interval(*map(estimate, times)) == (share(900.1, 760.1, 700.1),) * 2


def test_times_that_differ_in_the_last_digit_keep_the_share_within_its_interval():
    times = [estimate([[ms], [math.nextafter(ms, 0)]]) for ms in (900.1, 760.1, 700.1)]
    low, high = share_interval(*times)
    assert low <= share(*(each.value for each in times)) <= high < low + 1e-12


def test_a_saving_against_an_exact_time_has_students_interval():
    assert saving(Estimate(90, 1, 2), Estimate(100)) == pytest.approx((0.1, 0.1 - 0.04303, 0.1 + 0.04303), abs=1e-5)


def test_a_tie_needs_intervals_that_rule_out_two_percent():
    assert ties(Estimate(100, 0.01, 2), Estimate(101, 0.01, 2)) is True
    assert ties(Estimate(100, 4, 2), Estimate(101, 4, 2)) is None
    assert ties(Estimate(100, 4, 2), Estimate(110, 4, 2)) is False

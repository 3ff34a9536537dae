import random

import pytest

from testbed.results.statistics import estimate, interval, share, share_interval


def test_the_interval_is_students_over_repeats_whose_own_outliers_do_not_count():
    result = interval([[100, 100, 900], [102], [104]])
    half = 4.3027 * 2 / 3**0.5
    assert (result.low, result.median, result.high) == pytest.approx((102 - half, 102, 102 + half), abs=1e-3)
    assert result.over == "repeats"


def test_one_repeat_says_what_its_interval_covers():
    assert interval([[100, 101, 102]]).over == "iterations"
    assert interval([[100]]).low is None


def test_a_gain_under_two_percent_has_no_share():
    assert share(100, 99, 98.1) is None
    assert share(100, 99, 110) is None
    assert share(100, 99, 97.5) == pytest.approx(0.4)


def test_intervals_cover_the_truth_about_19_times_in_20():
    dice, trials = random.Random(1), 1000
    times = shares = 0
    for _ in range(trials):
        samples = [[[dice.gauss(mean, 4)] for _ in range(3)] for mean in (900, 760, 700)]
        found = interval(samples[0])
        times += found.low <= 900 <= found.high
        low, high = share_interval(*map(estimate, samples))
        shares += low <= 0.7 <= high
    assert 0.92 <= times / trials <= 0.98
    assert 0.92 <= shares / trials <= 0.99

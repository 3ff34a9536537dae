import random

import pytest

from testbed.analysis.statistics import RESOLUTION, agree, interval


def test_repeats_agree_only_iteration_by_iteration():
    assert agree([(100, 150, 100), (100.01, 150.1, 100)])
    assert not agree([(100, 150, 100), (100, 100, 150)])
    assert not agree([(100, 100, 100), (100.1, 100.1, 100.1)])
    assert not agree([(100, 100), (100, 100, 100)])


@pytest.mark.parametrize("within", [0, 0.5])
@pytest.mark.parametrize("between", [0.0001, 0.001, 0.005, 0.02])
def test_stopping_when_two_repeats_agree_keeps_the_interval_honest(between, within):
    """The worst case is noise that differs between runs and never shows within one."""
    draw, trials, covered = random.Random(1), 3000, 0
    for _ in range(trials):
        levels = [draw.gauss(100, 100 * between) for _ in range(3)]
        repeats = [[draw.gauss(level, 100 * between * within) for _ in range(3)] for level in levels]
        found = interval(repeats[:2] if agree(repeats[:2]) else repeats, RESOLUTION["virtual"])
        covered += found.low <= 100 <= found.high
    assert covered / trials >= 0.93

import numpy as np
import pytest
from scipy.optimize import nnls

from testbed.collectives.costs import fit


@pytest.mark.parametrize("seed", range(20))
def test_agrees_with_non_negative_least_squares(seed):
    sizes = 4 ** np.arange(8, 15)
    times = (seed % 2 * 1e-4 + sizes * 1e-9) * np.random.default_rng(seed).uniform(0.7, 1.3, len(sizes))
    (latency_s, ns_per_byte), _ = nnls(np.column_stack([1 / times, sizes * 1e-9 / times]), np.ones(len(sizes)))
    costs = fit("all-reduce", 4, list(zip(sizes.tolist(), times.tolist(), strict=True)), "test")
    assert (costs.latency_s, costs.seconds_per_byte * 1e9) == pytest.approx((latency_s, ns_per_byte))
    assert costs.worst_error == pytest.approx(max(abs((latency_s + ns_per_byte * 1e-9 * sizes) / times - 1)))


def test_falling_times_still_cost_something_per_byte():
    costs = fit("broadcast", 2, [(8, 2e-3), (16, 1e-3)], "test")
    assert costs.seconds_per_byte > 0
    assert costs.latency_s == pytest.approx(1.2e-3, rel=1e-4)


@pytest.mark.parametrize("points", [[], [(8, 1.0)], [(8, 1.0), (8, 2.0)]])
def test_needs_two_sizes(points):
    assert fit("all-reduce", 2, points, "test") is None

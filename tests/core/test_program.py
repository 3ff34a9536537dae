import statistics

import pytest

import testbed
from testbed.core.program import Pace
from tests.support import layers_of, scenario_of


def test_jitter_has_the_mean_and_the_spread_that_were_set():
    draws = [Pace(jitter=0.2, seed="1").factor(0, 4, iteration, "forward") for iteration in range(20_000)]
    assert (statistics.mean(draws), statistics.stdev(draws)) == pytest.approx((1, 0.2), abs=0.005)


def predicted_ms(**options):
    scenario = scenario_of(layers_of([4] * 4), policies=["serial", "net-fair", "app-priority"], **options)
    return [policy.predicted_ms for policy in testbed.predict(scenario).policies]


def test_all_wait_for_a_straggler():
    assert predicted_ms(straggler=1.5) == pytest.approx([1.5 * 120] * 3, rel=1e-4)


def test_a_seed_gives_every_policy_the_same_draws():
    first, again, other = (predicted_ms(compute_jitter="20%", seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert first == pytest.approx(first[:1] * 3, rel=1e-4)
    assert min(first + other) > 120


@pytest.mark.parametrize("text", ["5", "0.05", "101%", "-5%", "five"])
def test_jitter_must_be_a_percentage(text):
    with pytest.raises(testbed.InputError, match=r"--compute-jitter: .* is not a percentage"):
        testbed.load_scenario(compute_jitter=text)

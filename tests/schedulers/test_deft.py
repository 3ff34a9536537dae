import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import testbed
from testbed.schedulers import deft
from testbed.schedulers.deft import Problem, fill
from testbed.schema.workload import GradientStatistics
from testbed.simulator.predict import Simulator
from tests.support import layers_of, policy_of, scenario_of

EXAMPLE = GradientStatistics(loss=0.2, learning_rate=0.01, mean=1, deviation=160)


def test_the_worked_example_settles_at_two_updates_in_three_iterations():
    cycle = Problem([[17, 18, 19, 20]], range(4), 20, [10] * 4).solve()
    assert (cycle.period, sorted(cycle.merges)) == (3, [1, 2])
    assert cycle.iterations[0].fresh == [(3, 0)]
    assert (cycle.iterations[1].forward, cycle.iterations[1].backward) == ([(2, 0)], [(0, 0), (1, 0)])


def test_the_guards_worked_example():
    losses = [deft.next_loss(0.2, EXAMPLE, batch) for batch in (256, 512)]
    assert losses == pytest.approx([0.192211, 0.190156], abs=1e-6)


@given(times=st.lists(st.integers(1, 50), max_size=8), capacity=st.integers(0, 200))
def test_a_knapsack_is_as_full_as_brute_force_makes_it(times, capacity):
    subsets = (sum(some) for count in range(len(times) + 1) for some in itertools.combinations(times, count))
    chosen = fill(range(len(times)), times, capacity + 0.1)
    assert sum(times[item] for item in chosen) == max(total for total in subsets if total <= capacity)


def forecast(coverage, **settings):
    """24 layers, with 720 ms of compute."""
    layers = layers_of([round(coverage * 0.72 / 24 / 1.2547e-9)] * 24)
    scenario = scenario_of(layers, topology="dual-rail")
    return Simulator(scenario).forecast(policy_of("deft", lossless=False, **settings))[0]


@pytest.mark.parametrize("coverage", [0.5, 1.4, 2])
def test_compute_hardly_waits_and_updates_are_as_many_as_the_links_allow(coverage):
    one, two = forecast(coverage), forecast(coverage, links=2)
    assert max(one.iteration_s, two.iteration_s) < 1.03 * 0.72
    updates = [each.timeline.updates_per_s * each.iteration_s for each in (one, two)]
    assert updates[0] == pytest.approx(one.plan.chosen["updates"] / one.plan.period)
    assert min(1, 0.85 / coverage) - 1e-9 <= updates[0] <= min(1, 1.03 / coverage) + 1e-9
    assert updates[0] - 1e-9 <= updates[1] <= min(1, 1.3 / coverage) + 1e-9


def test_the_guard_trades_time_for_updates():
    slow_descent = {**dict(EXAMPLE), "mean": 0.01, "deviation": 0}
    passed, held = forecast(2, statistics=slow_descent), forecast(2, statistics={**slow_descent, "mean": 1})
    assert [each.plan.chosen["guard"] for each in (passed, held)] == ["passed", "passed"]
    assert passed.plan.chosen["capacity"] == 1
    assert held.plan.chosen["updates"] == held.plan.period
    assert held.iteration_s == pytest.approx(2 * passed.iteration_s, rel=0.01)
    failed = forecast(4, statistics={**slow_descent, "mean": 1}).plan
    assert (failed.chosen["guard"], len(failed.cautions), held.plan.cautions) == ("failed", 1, ())
    assert forecast(2).plan.chosen["guard"] == "no statistics"


def test_two_links_need_a_second_one():
    with pytest.raises(testbed.InputError, match="needs a second link on every worker"):
        testbed.compare(policies=["deft-two-links"])


def test_a_second_link_carries_what_the_first_cannot():
    one, two = forecast(1.15), forecast(1.15, links=2)
    assert {span.lane for span in two.timeline.transfers} == {0, 1}
    assert two.timeline.updates_per_s > 1.1 * one.timeline.updates_per_s

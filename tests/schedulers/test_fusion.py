import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from testbed.schedulers import fusion
from testbed.schedulers.fusion import AscWfbp, Group, MgWfbp, Wfbp
from testbed.schema.costs import FITTED_BYTES, CostCurve
from testbed.simulator.predict import Simulator
from tests.support import layer_lists, layers_of, policy_of, scenario_of

READY_S, SIZES, CURVE = (1, 2, 3, 4, 10), (1,) * 5, CostCurve.linear(2, 1)


def last_end_s(groups, ready_s, sizes, curve):
    """When the last group ends, under the assumptions that the search makes."""
    earlier_s = last_s = start = 0
    for stop, together in groups:
        size, start = sum(sizes[start:stop]), stop
        own_s = max(earlier_s if together else last_s, ready_s[stop - 1]) + curve.alone(size)
        added_s = max(curve.pair(size) - curve.alone(size), size * curve.seconds_per_byte)
        earlier_s, last_s = last_s, max(own_s, last_s + added_s) if together else own_s
    return last_s


@pytest.mark.parametrize(
    ("scheduler", "stops", "end_s"),
    [(Wfbp, [1, 2, 3, 4, 5], 16), (MgWfbp, [4, 5], 13), (AscWfbp, [1, 3, 4, 5], 14)],
)
def test_the_worked_example_on_one_lane(scheduler, stops, end_s):
    (groups,) = scheduler.groupings(READY_S, SIZES, CURVE)
    assert [group.stop for group in groups] == stops
    assert last_end_s([Group(stop) for stop in stops], READY_S, SIZES, CURVE) == pytest.approx(end_s)


def test_asc_runs_groups_at_once_only_where_the_contention_allows():
    for curve, together in ((CostCurve.linear(2, 1, 1.5), True), (CostCurve.linear(0.001, 1, 2.2), False)):
        (groups,) = AscWfbp.groupings(READY_S, SIZES, curve)
        assert [group.together for group in groups[1:]] == [together] * (len(groups) - 1)


def every_plan(count, lanes):
    for cuts in itertools.product([None, False, True][: lanes + 1], repeat=count - 1):
        stops = [at for at, cut in enumerate(cuts, 1) if cut is not None]
        yield list(map(Group, [*stops, count], [False, *(cut for cut in cuts if cut is not None)]))


rising = st.lists(st.floats(1e-5, 0.01), min_size=4, max_size=4).map(
    lambda steps: tuple(itertools.accumulate(steps))
)
curves = st.one_of(
    st.builds(CostCurve.linear, st.floats(0, 0.01), st.floats(1e-10, 1e-8), st.floats(1, 2.5)),
    st.builds(CostCurve, bytes=st.just(FITTED_BYTES), alone_s=rising, pair_s=rising),
)


@given(
    tensors=st.lists(st.tuples(st.floats(0, 0.01), st.integers(1, 4_000_000)), min_size=1, max_size=6),
    curve=curves,
    lanes=st.integers(1, 2),
)
def test_the_search_equals_brute_force(tensors, curve, lanes):
    ready_s, sizes = list(itertools.accumulate(gap for gap, _ in tensors)), [size for _, size in tensors]
    best_s = min(last_end_s(plan, ready_s, sizes, curve) for plan in every_plan(len(sizes), lanes))
    found = fusion.fastest(ready_s, sizes, curve, lanes)
    assert last_end_s(found, ready_s, sizes, curve) == pytest.approx(best_s, abs=1e-7)


def test_a_second_lane_can_beat_every_plan_on_one():
    ready_s, sizes, curve = (0, 1.5, 3), (1, 1, 1), CostCurve.linear(2, 1)
    ends_s = [last_end_s(fusion.fastest(ready_s, sizes, curve, lanes), ready_s, sizes, curve) for lanes in (1, 2)]
    assert ends_s == pytest.approx([7, 6], abs=1e-3)


@given(layers=layer_lists, delay=st.sampled_from(["0", "50us", "2ms"]))
def test_no_rule_is_predicted_to_beat_the_search(layers, delay):
    simulator = Simulator(scenario_of(layers, delay=delay, workers=8))
    searched_s, *others_s = (
        simulator.forecast(policy_of(name))[0].iteration_s
        for name in ("fusion-optimal", "wfbp", "mg-wfbp", "asc-wfbp")
    )
    assert searched_s <= 1.01 * min(others_s)


def test_plans_follow_the_measured_costs_and_single_tensors():
    scenario = scenario_of(layers_of([1000] * 300, backward_ms=1), buckets="2")
    counts = [
        len(
            Simulator(scenario, {0: (CostCurve.linear(startup_s, 1e-9),)}).plans_of(policy_of("mg-wfbp"))[0].buckets
        )
        for startup_s in (1e-5, 0.002)
    ]
    assert counts == [300, 1]


def test_a_curve_gives_its_fit_and_its_contention():
    curve = CostCurve.linear(1.4e-3, 1.7e-9, 1.5)
    assert (curve.startup_s, curve.contention(10**6)) == pytest.approx((1.4e-3, 1.5))
    assert curve.alone(10**9) == pytest.approx(1.4e-3 + 1.7)

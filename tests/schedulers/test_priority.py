import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import testbed
from testbed.queues.base import Fifo
from testbed.schema.costs import CostCurve
from testbed.simulator.predict import Simulator
from tests.support import layer_lists, layers_of, policy_of, scenario_of


def forecast(layers, rate="1gbit", **settings):
    scenario = scenario_of(layers, rate=rate)
    return Simulator(scenario).forecast(policy_of("priority", **settings))[0]


def test_the_input_layer_overtakes_a_large_one_that_was_ready_first():
    order = forecast(layers_of([1_000_000, 20_000_000]), partition="1MB").plan.order
    # A piece takes 12.5 ms, and layer 0 is ready 20 ms after layer 1.
    assert [piece.bucket for (piece,) in order] == [1, 1, 0] + [1] * 19
    assert order[1][0].stop == pytest.approx(20 / 12.547 * 1e6, rel=1e-3)


@pytest.mark.parametrize(("credit", "most"), [("1MB", 1), ("2MB", 2), ("3.5MB", 4)])
def test_credit_bounds_what_is_in_flight(credit, most):
    spans = forecast(layers_of([20_000_000]), partition="1MB", credit=credit).timeline.transfers
    in_flight = [sum(other.start_s <= span.start_s < other.end_s - 1e-9 for other in spans) for span in spans]
    assert max(in_flight) == most


def test_pieces_are_sized_for_the_link():
    layers = layers_of([50_000_000] * 4, forward_ms=1000, backward_ms=2000)
    slow, fast = (forecast(layers, rate).plan.chosen["partition_bytes"] for rate in ("1gbit", "10gbit"))
    assert fast == pytest.approx(10 * slow)


def test_tiny_layers_are_fused():
    assert len(forecast(layers_of([1000] * 1600)).plan.buckets) == 16


def test_a_partition_that_is_far_too_small_is_refused():
    with pytest.raises(testbed.InputError, match="choose a larger one"):
        forecast(layers_of([500_000_000]), partition="1kB")


@pytest.mark.parametrize(("workers", "delay"), [(16, "50us"), (4, "1ms")])
def test_with_delay_no_simple_setting_beats_the_default(workers, delay):
    simulator = Simulator(testbed.load_scenario(workload="bert", workers=workers, delay=delay))
    default_s = simulator.forecast(policy_of("priority"))[0].iteration_s
    for size in ("4MB", "16MB", "64MB"):
        assert default_s < 1.01 * simulator.forecast(policy_of("priority", partition=size, lanes=1))[0].iteration_s


def test_each_part_can_be_switched_off_and_then_gains_less():
    layers = layers_of([1_000_000, 1_000_000, 1_000_000, 7_000_000])
    whole = forecast(layers)
    for part in ("priority", "partition", "credit", "cross_barrier"):
        assert forecast(layers, **{part: False}).iteration_s > 1.05 * whole.iteration_s
    assert len(forecast(layers, partition=False).plan.order) == 4
    unordered = forecast(layers, priority=False).plan.order
    assert [piece.bucket for (piece,) in unordered] == sorted(
        (piece.bucket for (piece,) in unordered), reverse=True
    )


def test_tuning_finds_larger_pieces_where_each_has_a_cost():
    scenario = testbed.load_scenario(workload="bert")
    seconds_per_byte = Simulator(scenario).contexts[0].seconds_per_byte
    probed = {0: (CostCurve.linear(0.03, seconds_per_byte),)}
    (usual,) = Simulator(scenario, probed).plans_of(policy_of("priority"))
    (tuned,) = Simulator(scenario, probed).plans_of(policy_of("priority", tune=True))
    assert 5 <= tuned.chosen["trials"] <= 16
    assert tuned.chosen["credit_bytes"] > usual.chosen["credit_bytes"]
    simulator = Simulator(scenario)
    times_s = [simulator._simulate([plan], Fifo(), overhead_s=0.03)[0].iteration_s for plan in (usual, tuned)]
    assert times_s[1] < 0.9 * times_s[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('partition = "8MB"\ncredit = "1MB"', "credit must be at least one partition"),
        ('partition = "0B"', "more than 0 bytes"),
        ('credit = "2B"', "less than one value"),
        ('partition = "1MB"\ncredit = "2MB"\ntune = true', "nothing to tune"),
        ('priority = "no"', "valid boolean"),
    ],
)
def test_impossible_settings_are_refused(tmp_path, settings, message):
    (path := tmp_path / "own.toml").write_text(f'queue = "fifo"\n[scheduler]\nname = "priority"\n{settings}')
    with pytest.raises(testbed.InputError, match=message):
        testbed.load_scenario(policies=[path])


def test_us_byte_fuses_ready_neighbours_and_sends_the_rest_in_forward_order():
    scenario = scenario_of(layers_of([300_000] * 4 + [20_000_000]), rate="1gbit")
    (plan,) = Simulator(scenario).plans_of(policy_of("us-byte", block="8MB"))
    blocks = [[(piece.bucket, piece.stop - piece.start) for piece in block] for block in plan.order]
    assert blocks == [[(4, 8_000_000)], [(at, 300_000) for at in range(4)], [(4, 8_000_000)], [(4, 4_000_000)]]


@pytest.mark.parametrize("policy", ["app-priority", "app-priority-tuned", "us-byte"])
def test_a_far_faster_link_with_delay_does_not_slow_a_rival(policy):
    def time_s(rate):
        scenario = testbed.load_scenario(workload="gpt2", delay="5ms", rate=rate, policies=[policy])
        return Simulator(scenario).forecast(scenario.policies[0])[0].iteration_s

    assert time_s("400gbit") < 1.02 * time_s("25gbit")


@settings(max_examples=20, deadline=None)
@given(
    layers=layer_lists,
    workers=st.sampled_from([2, 4, 8]),
    delay=st.sampled_from(["0ms", "50us", "1ms", "5ms"]),
    rates_gbit=st.sets(st.sampled_from([1, 2, 5, 10, 16, 25, 40, 100, 400]), min_size=2, max_size=2),
)
def test_more_bandwidth_never_slows_a_default_policy(layers, workers, delay, rates_gbit):
    slow, fast = (
        Simulator(scenario_of(layers, workers=workers, delay=delay, rate=f"{rate}gbit"))
        for rate in sorted(rates_gbit)
    )
    for policy in slow.scenario.policies:
        assert fast.forecast(policy)[0].iteration_s <= 1.02 * slow.forecast(policy)[0].iteration_s, policy.name

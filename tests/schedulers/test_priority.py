import pytest

import testbed
from testbed.model.predict import Model
from tests.support import layers_of, policy_of, scenario_of


def forecast(layers, rate="1gbit", **settings):
    scenario = scenario_of(layers, rate=rate)
    return Model(scenario).forecast(policy_of("priority", **settings))[0]


def test_the_input_layer_overtakes_a_large_one_that_was_ready_first():
    order = forecast(layers_of([1_000_000, 20_000_000]), partition="1MB").plan.details["order"]
    # A piece takes 12.5 ms, and layer 0 is ready 20 ms after layer 1.
    assert [piece.bucket for piece in order] == [1, 1, 0] + [1] * 19
    assert order[1].stop == pytest.approx(20 / 12.547 * 1e6, rel=1e-3)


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
    model = Model(testbed.load_scenario(workload="bert", workers=workers, delay=delay))
    default_s = model.forecast(policy_of("priority"))[0].iteration_s
    for size in ("4MB", "16MB", "64MB"):
        assert default_s < 1.01 * model.forecast(policy_of("priority", partition=size, lanes=1))[0].iteration_s

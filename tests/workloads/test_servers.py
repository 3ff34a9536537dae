"""Parameter servers in the simulator."""

import cProfile
import pstats

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import testbed
from testbed.simulator.predict import Simulator
from tests.support import layer_lists, layers_of, named, scenario_of

GOODPUT = 1e10 / 8 * 1448 / 1514
POLICIES = ["serial", "overlap", "net-fair", "net-newest", "app-priority"]


@settings(max_examples=25)
@given(layers=layer_lists, workers=st.integers(2, 3), servers=st.integers(1, 3))
def test_serial_is_its_closed_form_and_nothing_beats_the_bounds(layers, workers, servers):
    prediction = testbed.predict(scenario_of(layers, workers=workers, servers=servers, policies=POLICIES))
    found, forms, workload = named(prediction), prediction.closed_forms, prediction.workload
    one_way_ms = 1000 * workload.bytes * max(1, workers / servers) / GOODPUT
    compute_ms = workload.forward_ms + workload.backward_ms
    assert forms.serial_ms == pytest.approx(compute_ms + 2 * one_way_ms)
    assert found["serial"].predicted_ms == pytest.approx(forms.serial_ms, rel=1e-4, abs=1e-3)
    assert forms.barrier_ms - 1e-3 <= found["overlap"].predicted_ms <= forms.serial_ms + 1e-3
    for policy in found.values():
        assert policy.predicted_ms >= forms.optimal_by_layer_ms - 1e-3 >= max(compute_ms, one_way_ms) - 2e-3
        assert found["serial"].predicted_ms <= 3 * policy.predicted_ms + 3e-3


@pytest.mark.parametrize(("scenario", "bound"), [("bound-all-reduce", 2), ("bound-servers", 3)])
def test_the_constructed_workloads_come_near_the_bounds(scenario, bound):
    found = named(testbed.predict(scenario, policies=["serial", "app-priority"]))
    assert 0.94 * bound < found["serial"].predicted_ms / found["app-priority"].predicted_ms < bound


def test_a_delay_is_paid_once_in_each_direction():
    def time_ms(delay):
        scenario = scenario_of(layers_of([10**7] * 8), workers=2, servers=2, delay=delay, policies=["serial"])
        return testbed.predict(scenario).policies[0].predicted_ms

    assert time_ms("5ms") - time_ms("0ms") == pytest.approx(10)


def test_servers_take_the_last_hosts_of_a_list():
    (job,) = testbed.load_scenario(servers=1, placement="h3,h1,h0").jobs
    assert [(rank.host, rank.role) for rank in job.ranks] == [("h3", "worker"), ("h1", "worker"), ("h0", "server")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policies": ["ddp"]}, "ddp does not work with parameter servers"),
        ({"train": "cnn", "policies": ["serial"]}, "are for replay"),
        ({"servers": 17}, "--servers"),
        ({"placement": "h0,h1,h2"}, "4 ranks need a list of 4 hosts"),
    ],
)
def test_what_servers_cannot_do_is_refused(options, message):
    with pytest.raises(testbed.InputError, match=message):
        testbed.load_scenario(**{"servers": 2, **options})


def test_newest_first_is_timed_after_the_workers_have_drifted_apart():
    def time_ms(iterations):
        options = {"workers": 3, "servers": 1, "iterations": iterations, "policies": ["net-newest", "overlap"]}
        found = named(testbed.predict(scenario_of(layers_of([10**7, 1000]), **options)))
        assert found["net-newest"].predicted_ms < 0.9 * found["overlap"].predicted_ms
        assert "chance decides" in found["net-newest"].idealised[-1]
        return found["net-newest"].predicted_ms

    assert time_ms(3) == pytest.approx(time_ms(15))


@pytest.mark.parametrize("policy", ["serial", "net-newest"])
def test_the_work_of_a_prediction_grows_no_faster_than_the_workers(policy):
    def calls(workers):
        scenario = scenario_of(layers_of([10**7] * 4), workers=workers, servers=2, policies=[policy])
        with cProfile.Profile() as profile:
            Simulator(scenario).forecast(scenario.policies[0])
        return pstats.Stats(profile).total_calls

    calls(2)  # the first one also builds what is cached
    assert calls(64) < 4.1 * calls(16)

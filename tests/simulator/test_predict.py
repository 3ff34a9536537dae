"""The simulator against closed forms and figures worked out by hand."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import testbed
from testbed.core.actions import Slice, Transfer
from testbed.core.program import Await, Compute, Issue, Mark
from testbed.queues.base import Fifo
from testbed.simulator.predict import Simulator
from testbed.simulator.simulation import SimulatedJob, Simulation
from tests.support import layer_lists, layers_of, named, policy_of, profile, scenario_of

GOODPUT_BYTES_PER_MS = 1e9 / 8 * 1448 / 1514 / 1000


@pytest.mark.parametrize(
    ("name", "serial", "overlap", "fair", "optimal"),
    [
        ("pipedream/vgg16.graph.txt", 1366.9, 928.8, 699.2, 695.3),
        ("pipedream/gnmt.graph.txt", 1061.9, 1007.2, 1007.2, 979.3),
    ],
)
def test_reference_values(name, serial, overlap, fair, optimal):
    prediction = testbed.predict(workload=profile(name))
    times = {policy.name: policy.predicted_ms for policy in prediction.policies}
    assert [times["serial"], times["overlap"], times["net-fair"]] == pytest.approx(
        [serial, overlap, fair], abs=0.06
    )
    assert prediction.closed_forms.optimal_ms == pytest.approx(optimal, abs=0.06)
    assert times["app-priority"] == pytest.approx(optimal, rel=0.01)


def test_buckets_can_decide_the_answer():
    verdict = testbed.predict(workload=profile("espresso/resnet101.csv")).verdict.policies["net-fair"]
    assert verdict.predicted_share > 0.7
    assert verdict.predicted_share_25mib < 0.35


def test_equal_layers_by_hand():
    times = {policy.name: policy.predicted_ms for policy in testbed.predict("equal-layers").policies}
    forward, backward, transfer = 18.82, 37.64, 1.5 * 4.5e6 / GOODPUT_BYTES_PER_MS
    assert times["serial"] == pytest.approx(8 * (forward + backward + transfer))
    assert times["overlap"] == times["overlap-fair"] == pytest.approx(8 * forward + backward + 8 * transfer)
    assert times["net-fair"] == pytest.approx(times["overlap"])
    assert times["net-newest"] == pytest.approx(forward + backward + 8 * transfer, rel=1e-3)


@given(layer_lists)
def test_simulation_agrees_with_the_closed_forms_and_respects_the_bounds(layers):
    prediction = testbed.predict(scenario_of(layers))
    forms, times = (
        prediction.closed_forms,
        {name: policy.predicted_ms for name, policy in named(prediction).items()},
    )
    assert times["serial"] == pytest.approx(forms.serial_ms)
    assert times["overlap"] == pytest.approx(forms.barrier_ms)
    if len(layers) <= 8:
        assert times["net-newest"] == pytest.approx(forms.optimal_ms)
    assert min(times.values()) >= forms.optimal_by_layer_ms * (1 - 1e-6)
    del times["serial"]
    assert max(times.values()) <= forms.barrier_ms * (1 + 1e-6)
    assert forms.serial_ms <= 2 * forms.optimal_by_layer_ms * (1 + 1e-6)


@settings(max_examples=20)
@given(layers=layer_lists, workers=st.integers(2, 4), straggler=st.floats(1.01, 3))
def test_all_reduce_goes_at_the_pace_of_its_straggler(layers, workers, straggler):
    options = {"workers": workers, "buckets": "layer", "policies": ["serial", "overlap", "net-fair", "net-newest"]}
    slowed = [
        layer.model_copy(
            update={"forward_ms": layer.forward_ms * straggler, "backward_ms": layer.backward_ms * straggler}
        )
        for layer in layers
    ]
    forms = testbed.predict(scenario_of(slowed, **options)).closed_forms
    found = named(testbed.predict(scenario_of(layers, straggler=straggler, **options)))
    assert found["serial"].predicted_ms == pytest.approx(forms.serial_ms, abs=1e-3)
    assert found["overlap"].predicted_ms == pytest.approx(forms.barrier_ms, abs=1e-3)
    assert min(policy.predicted_ms for policy in found.values()) >= forms.optimal_by_layer_ms - 1e-3


@settings(max_examples=20)
@given(
    layers=layer_lists,
    workers=st.integers(2, 8),
    topology=st.sampled_from(["star", "dumbbell", "leaf-spine"]),
    buckets=st.sampled_from(["default", "25MiB", "3"]),
    delay=st.sampled_from(["0ms", "1ms"]),
)
def test_no_network_or_bucket_rule_beats_the_bound(layers, workers, topology, buckets, delay):
    options = {"workers": workers, "topology": topology, "buckets": buckets, "delay": delay}
    prediction = testbed.predict(scenario_of(layers, **options))
    bound_ms = prediction.closed_forms.optimal_by_layer_ms
    assert min(policy.predicted_ms for policy in prediction.policies) >= bound_ms * (1 - 1e-6)


def test_eight_levels_cost_newest_first_a_band_of_sixteen_layers():
    prediction = testbed.predict(scenario_of(layers_of([2_250_000] * 16, 9.41, 18.82), rate="1gbit"))
    lost_ms = named(prediction)["net-newest"].predicted_ms - prediction.closed_forms.optimal_ms
    assert 1 < lost_ms <= 2 * 9.41 + 1e-6


def test_delay_costs_a_round_trip_for_each_step_and_caps_the_window():
    def serial_ms(size, delay):
        scenario = scenario_of(layers_of([size], 0, 0), delay=delay, rate="100gbit", policies=["serial"])
        return testbed.predict(scenario).policies[0].predicted_ms

    assert serial_ms(4, "1ms") == pytest.approx(6 * 2, rel=0.01)
    assert serial_ms(2**30, "50ms") == pytest.approx(1.5 * 2**30 / 2**21 * 100, rel=0.02)


def forecast(toy, sizes, roles=None):
    scenario = scenario_of(layers_of(sizes), rate="1gbit", roles=roles)
    return Simulator(scenario).forecast(policy_of(toy))[0]


@pytest.mark.usefixtures("toys")
class TestReach:
    def test_delayed_updates_hide_all_communication(self):
        assert forecast("delayed", [2_000_000] * 4).iteration_s == pytest.approx(0.120)
        transfer_ms = 1.5 * 16e6 / GOODPUT_BYTES_PER_MS
        assert forecast("delayed", [4_000_000] * 4).iteration_s == pytest.approx(transfer_ms / 1000)

    def test_merged_updates_hide_twice_as_much(self):
        assert forecast("merged", [4_000_000] * 4).iteration_s == pytest.approx(0.120)

    def test_push_and_pull_share_the_servers_link(self):
        result = forecast("pushpull", [5_000_000], roles=["worker", "worker", "server"])
        assert 1000 * result.iteration_s == pytest.approx(30 + 4 * 5e6 / GOODPUT_BYTES_PER_MS)

    def test_a_collective_in_the_forward_pass_holds_its_layer(self):
        timeline = forecast("fetching", [1_000_000] * 3).timeline
        fetched = {span.name: span.end_s for span in timeline.transfers}
        for step in timeline.computes:
            assert step.start_s >= fetched[f"{step.iteration}/{step.bucket}/fetch"]

    def test_chained_collectives_follow_each_other(self):
        spans = {span.name: span for span in forecast("chained", [1_000_000]).timeline.transfers}
        assert spans["0/0"].start_s == spans["0/0/indices"].end_s


def on_two_ranks(toy, program):
    scenario = scenario_of(layers_of([1000]), workers=2, rate="1gbit")
    simulator = Simulator(scenario)
    plan = simulator.forecast(policy_of(toy))[0].plan
    job = SimulatedJob(plan, simulator.routes[0], {rank: program(plan, rank) for rank in (0, 1)})
    return Simulation(scenario.topology, [Fifo()], [job]).run()[0]


def test_a_program_can_wait_for_a_message_of_its_own():
    message = Issue((Transfer("activation", "pull", (0, 1), 0, (Slice(0, 0, 1_000_000),)),)), Await(("activation",))
    programs = {0: [Compute(0, "forward", 0, 0.1), *message], 1: [*message, Compute(0, "forward", 0, 0.1), Mark()]}
    receiver = on_two_ranks("serial", lambda _, rank: programs[rank])[1]
    assert receiver.marks_s == pytest.approx([0.2 + 1e6 / GOODPUT_BYTES_PER_MS / 1000])


@pytest.mark.usefixtures("toys")
def test_a_deadlock_is_an_error():
    with pytest.raises(testbed.RunError, match="deadlocks"):
        on_two_ranks("stuckonrankone", lambda plan, rank: plan.program(rank, warmup=1, iterations=1))

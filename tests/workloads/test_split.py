"""Split models: the formulas, the traffic matrix and the programs, each against the others."""

import json
import statistics
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import testbed
from testbed.collectives import algorithm_of
from testbed.queues.base import Fifo
from testbed.schema.parallel import Parallel
from testbed.schema.scaling import Scaling
from testbed.simulator.predict import Simulator
from testbed.simulator.simulation import SimulatedJob, Simulation
from testbed.validity.emulation import bursts, collective_cost
from testbed.validity.scaling import IDEAL_MACHINE, Scaler
from testbed.workloads.split.layout import token_shares
from testbed.workloads.split.plan import one_forward_one_backward
from tests.support import named, write_workload

GOODPUT = 10e9 / 8 * 1448 / 1514


def small(parallel, policies=("serial",), **options):
    options = {"workload": "gpt-25m", "blocks": 4, "micro_batches": 2, "seed": 1, **options}
    return testbed.load_scenario(parallel=parallel, policies=list(policies), **options)


def formulas_of(scenario):
    simulator = Simulator(scenario)
    return simulator.workloads[0].formulas(simulator.routes[0])


def test_gpt_3b_sends_the_papers_tensor_traffic():
    volumes = formulas_of(testbed.load_scenario("gpt-3b")).volumes_bytes()
    assert round(volumes["tp"] / 1e9, 1) == 84.9
    assert volumes["tp"] / sum(volumes.values()) == pytest.approx(0.965, abs=0.003)


def test_each_term_is_the_papers():
    p, t, d, blocks, h, s, b, m = 2, 4, 2, 4, 512, 256, 4, 2
    n, activation = 12 * blocks * h * h, 2 * b * s * h
    compute = 8 * m * n * b * s / (p * t * 10e12)
    tp = m * blocks / p * 6 * activation * 2 * (t - 1) / t / GOODPUT
    pp, dp = m * 2 * activation / GOODPUT, 2 * n / (p * t) * 2 * (d - 1) / d / GOODPUT
    formulas = formulas_of(small("tp4-pp2-dp2"))
    assert formulas.traffic_s == pytest.approx({"tp": tp, "pp": pp, "dp": dp})
    assert (formulas.compute_s, formulas.bubble_s) == pytest.approx((compute, (p - 1) * (compute + tp + pp) / m))


@pytest.mark.parametrize("parallel", ["tp4", "dp4", "tp2-dp2", "fsdp4", "tp2-fsdp2"])
def test_without_a_pipeline_the_simulated_serial_time_is_the_formulas(parallel):
    prediction = testbed.predict(small(parallel))
    assert prediction.policies[0].predicted_ms == pytest.approx(prediction.workload.parallel.iteration_ms, rel=1e-4)


@pytest.mark.parametrize(("parallel", "least"), [("ep2-dp2", 0.999), ("tp2-ep2", 0.999), ("ep4", 0.1)])
def test_the_directions_of_an_all_to_all_go_in_turn_which_the_formulas_leave_out(parallel, least):
    prediction = testbed.predict(small(parallel, skew=0.0))
    formulas = prediction.workload.parallel
    assert least < (prediction.policies[0].predicted_ms - formulas.iteration_ms) / formulas.traffic["ep"].ms < 1.001


@pytest.mark.parametrize(("stages", "micro_batches"), [(2, 1), (4, 2), (4, 8)])
def test_a_pipeline_with_free_messages_has_the_textbook_bubble(stages, micro_batches):
    prediction = testbed.predict(small(f"pp{stages}", workers=stages, micro_batches=micro_batches, rate="10tbit"))
    one_ms = prediction.workload.parallel.compute_ms / micro_batches
    assert prediction.policies[0].predicted_ms == pytest.approx((micro_batches + stages - 1) * one_ms, rel=2e-3)


def test_one_forward_one_backward():
    def order(stage):
        return " ".join(f"{phase[0]}{micro}" for phase, micro in one_forward_one_backward(stage, 3, 4))

    assert [order(0), order(2)] == ["f0 f1 f2 b0 f3 b1 b2 b3", "f0 b0 f1 b1 f2 b2 f3 b3"]


@st.composite
def jobs(draw):
    data = draw(st.sampled_from([["dp2"], ["dp3"], ["fsdp3"], ["ep2"], ["ep2", "dp2"], ["dp1"]]))
    model = draw(st.sampled_from([["tp2"], ["pp2"], ["pp3"], ["tp2", "pp2"]]))
    policies = ["serial", "overlap", "lanes"] + ["app-priority", "ddp"] * (data != ["fsdp3"])
    return small(
        "-".join(draw(st.permutations(data + model))),
        [draw(st.sampled_from(policies))],
        blocks=draw(st.integers(3, 4)),
        micro_batches=draw(st.integers(1, 3)),
        buckets=draw(st.sampled_from(["layer", "1"])),
        skew=0.0 if "ep2" in data else None,
    )


@settings(max_examples=15)
@given(jobs())
def test_every_program_ends_and_sends_what_the_matrix_says(scenario):
    simulator = Simulator(scenario)
    (plan,) = simulator.plans_of(scenario.policies[0])

    def sent(iterations):
        options = {"warmup": 0, "iterations": iterations}
        programs = {rank: plan.program(rank, **options) for rank in plan.workers}
        (timelines,) = Simulation(
            scenario.topology, [Fifo()], [SimulatedJob(plan, simulator.routes[0], programs)]
        ).run()
        totals = Counter()
        for rank, timeline in timelines.items():
            assert len(timeline.updates_s) == iterations + plan.lead_in
            for span in timeline.transfers:
                for source, target, payload in algorithm_of(span.kind).edges(span.members):
                    totals[source, target] += span.bytes * payload * (source == rank)
        return totals

    predicted = Counter()
    for (source, target, _), size in formulas_of(scenario).matrix_bytes().items():
        predicted[source, target] += size
    assert dict(sent(2) - sent(1)) == pytest.approx(dict(predicted), rel=1e-5)


def test_the_order_of_dimensions_decides_what_stays_inside_a_machine():
    inside, across = (formulas_of(small(order, topology="machines")) for order in ("tp4-dp2", "dp2-tp4"))
    assert inside.bytes_per_s("tp") == pytest.approx(20 * GOODPUT)
    assert inside.bytes_per_s("dp") == pytest.approx(2.5 * GOODPUT / 4)  # four rings share a machine's link
    assert across.bytes_per_s("tp") == pytest.approx(2.5 * GOODPUT / 2)


def test_experts_are_seeded_and_drift_and_even_out():
    def spread(iteration):
        return statistics.mean(max(token_shares(parallel, iteration, block)) for block in range(20))

    parallel = Parallel(sizes=(("ep", 4),), seed=3)
    first = token_shares(parallel, 5, 0)
    assert sum(first) == pytest.approx(1)
    assert first != token_shares(parallel, 6, 0)
    assert first != token_shares(parallel.model_copy(update={"seed": 4}), 5, 0)
    assert spread(0) > 0.45 > 0.35 > spread(100)
    fixed = parallel.model_copy(update={"drift": 0.0})
    assert len({tuple(sorted(range(4), key=token_shares(fixed, step, 0).__getitem__)) for step in (0, 7, 300)}) == 1


def test_skew_slows_a_mixture_of_experts():
    even, skewed = (testbed.predict(small("ep4", blocks=2, micro_batches=1, skew=skew)) for skew in (0.0, 1.0))
    assert skewed.policies[0].predicted_ms > 1.2 * even.policies[0].predicted_ms


def test_in_the_simulator_newest_first_is_slower_for_shards_than_their_order_of_use():
    prediction = testbed.predict("fsdp")
    times = {name: policy.predicted_ms for name, policy in named(prediction).items()}
    assert times["serial"] > times["net-newest"] > 1.05 * times["overlap"]
    assert any(
        "net-newest takes" in text and "more time than overlap" in text for text in prediction.verdict.sentences
    )


def test_hints_put_blocking_traffic_first():
    scenario = small("tp2-dp2", ["net-marked"])
    (plan,) = Simulator(scenario).plans_of(scenario.policies[0])
    assert plan.marks("layer", levels=8) == (0, 0, 0, 2, 4, 6, 0, 2, 4, 6)


def test_any_workload_can_be_sharded_and_the_defaults_drop_what_cannot_apply(tmp_path):
    prediction = testbed.predict(workload=write_workload(tmp_path, [4_000_000, 8_000_000]), parallel="fsdp")
    assert prediction.workload.parallel.traffic["dp"].bytes == 3 * 12e6 * 3 / 4
    assert "app-priority" not in named(prediction)


def test_scaling_keeps_the_shapers_bursts_small():
    scaler = Scaler(small("tp4", blocks=2), 2**33)
    (scaled,) = scaler.planned(scaler.choose(IDEAL_MACHINE), IDEAL_MACHINE)
    unscaled = replace(scaled, scaling=Scaling(), packet_bytes=2**16)
    with_scaling, without = (bursts.measure(SimpleNamespace(emulation=each)).value for each in (scaled, unscaled))
    assert 0 < with_scaling <= bursts.aims["real"] < without


def test_measured_all_reduce_costs_replace_a_bandwidth(tmp_path):
    rows = [{"bytes": size, "ms": 1 + size / 1e6, "trusted": True} for size in (10**6, 10**7)]
    document = {"format": 1, "kind": "bench", "collective": "all-reduce", "workers": 4, "rows": rows}
    (bench := tmp_path / "bench.json").write_text(json.dumps(document))
    traffic = testbed.predict(small("tp2-dp2", costs=f"tp={bench}")).workload.parallel.traffic
    assert traffic["tp"].busbw_gbit == pytest.approx(8 * 1.5 * 2**20 / (1e-3 + 2**20 / 1e9) / 1e9)
    assert (traffic["tp"].measured, traffic["dp"].measured) == (True, False)
    for costs, message in ((bench, "no bench of a parallel job"), (f"pp={bench}", "has no pp traffic")):
        with pytest.raises(testbed.InputError, match=message):
            small("tp2-dp2", costs=costs)


def test_every_ranks_copy_of_an_all_gather_counts_as_the_emulators_cost():
    scaler = Scaler(small("tp4-fsdp2", blocks=1, micro_batches=1), 2**33)
    machine = IDEAL_MACHINE.model_copy(update={"collective_s": 0.0, "capacity_bytes_per_s": 1e12})
    (planned,) = scaler.planned(Scaling(), machine)
    (job,) = planned.jobs
    gathered_bytes = sum(span.bytes for span in job.transfers if span.kind == "all-gather")
    assert gathered_bytes > 0
    assert collective_cost.predict(planned) == pytest.approx(8 * gathered_bytes / 1e12 / job.timed_s)

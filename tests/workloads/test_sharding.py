"""Clipping, accumulation and gradient types in split models, and the strategies and the rival of sharded jobs."""

from collections import Counter

import pytest

import testbed
from testbed.collectives import algorithm_of
from testbed.queues.base import Fifo
from testbed.schedulers.sharded import Link, Round, Task, earliest_first
from testbed.simulator.predict import Simulator, iteration_times_s
from testbed.simulator.simulation import SimulatedJob, Simulation
from tests.support import named, write_workload

GOODPUT = 10e9 / 8 * 1448 / 1514
SHARDED = ["zero1", "zero2", "fsdp4", "hsdp2"]


def small(parallel, policies=("serial",), **options):
    options = {"workload": "gpt-25m", "blocks": 4, "micro_batches": 1, "seed": 1, **options}
    return testbed.load_scenario(parallel=parallel, policies=list(policies), **options)


def times_ms(scenario, **how):
    simulator = Simulator(scenario, **how)
    return {policy.name: 1000 * simulator.forecast(policy)[0].iteration_s for policy in scenario.policies}


def formulas_of(scenario):
    simulator = Simulator(scenario)
    return simulator.workloads[0].formulas(simulator.routes[0])


def timelines_of(scenario, iterations):
    """Every rank's timeline under the first policy, and the number of iterations that ran."""
    simulator = Simulator(scenario)
    (plan,) = simulator.plans_of(scenario.policies[0])
    programs = {rank: plan.program(rank, warmup=1, iterations=iterations) for rank in plan.workers}
    (timelines,) = Simulation(
        scenario.topology, [Fifo()], [SimulatedJob(plan, simulator.routes[0], programs)]
    ).run()
    return timelines, 1 + plan.lead_in + iterations


@pytest.mark.parametrize("parallel", ["dp2", "tp2-pp2-dp2", "pp2-fsdp2", "ep2-dp2", "pp2-dp2-zero2"])
def test_accumulation_is_that_many_times_the_micro_batches(parallel):
    policies = ["serial", "lanes"]
    accumulated, plain = (small(parallel, policies, micro_batches=m, accumulate=n) for m, n in ((2, 2), (4, 1)))
    assert times_ms(accumulated) == pytest.approx(times_ms(plain))
    assert accumulated.jobs[0].workload.compute_ms == pytest.approx(plain.jobs[0].workload.compute_ms)
    assert dict(Simulator(accumulated).closed_forms()) == pytest.approx(dict(Simulator(plain).closed_forms()))
    assert formulas_of(accumulated).matrix_bytes() == pytest.approx(formulas_of(plain).matrix_bytes())


@pytest.mark.parametrize(
    ("options", "gathers", "scatters", "sums"),
    [
        ({"parallel": "zero1"}, 1, 1, 0),
        ({"parallel": "zero2"}, 1, 3, 0),
        ({"parallel": "fsdp"}, 6, 3, 0),
        ({"parallel": "fsdp", "defer_scatter": True}, 6, 1, 0),
        ({"parallel": "hsdp2"}, 6, 3, 3),
        ({"parallel": "hsdp2", "defer_scatter": True}, 6, 1, 1),
    ],
)
@pytest.mark.parametrize(("dtype", "gradient_share"), [(None, 1), ("bf16", 0.5)])
def test_a_serial_iteration_by_hand(tmp_path, options, gathers, scatters, sums, dtype, gradient_share):
    """Parameters keep their own type, and the shards share the optimizer's 40 ms."""
    table, shards = write_workload(tmp_path, [4_000_000, 8_000_000]), 2 if sums else 4
    scenario = testbed.load_scenario(
        workload=table, accumulate=3, dtype=dtype, optimizer_time="40ms", clip=True, policies=["serial"], **options
    )
    workload = scenario.jobs[0].workload
    sent = 12e6 * ((gathers + scatters * gradient_share) * (1 - 1 / shards) + sums * gradient_share / shards)
    expected_ms = 3 * (workload.forward_ms + workload.backward_ms) + 40 / shards + 1000 * sent / GOODPUT
    assert times_ms(scenario)["serial"] == pytest.approx(expected_ms, rel=1e-6)
    assert Simulator(scenario).closed_forms().serial_ms == pytest.approx(expected_ms, rel=1e-6)


def test_wider_gradients_leave_the_activations_as_they_are():
    usual, wide = (formulas_of(small("tp2-dp2", dtype=dtype)).volumes_bytes() for dtype in (None, "fp32"))
    assert wide == {"tp": usual["tp"], "dp": 2 * usual["dp"]}


@pytest.mark.parametrize("parallel", ["tp2-dp2", "tp2-dp2-zero1", "hsdp2"])
def test_the_norm_costs_its_round_trips_in_the_formulas_and_in_the_program(parallel):
    plain, clipped = (small(parallel, clip=clip, delay="1ms") for clip in (False, True))
    assert formulas_of(clipped).norm_s > 0.003
    assert times_ms(clipped)["serial"] - times_ms(plain)["serial"] == pytest.approx(
        1000 * formulas_of(clipped).norm_s
    )


@pytest.mark.parametrize(
    ("parallel", "policy", "members"),
    [
        ("pp2-dp2", "lanes", (0, 1)),
        ("tp2-dp2", "app-priority", (0, 1)),
        ("ep2-dp2", "overlap", (0, 1)),
        ("ep2-dp2", "app-split", (0, 1, 2, 3)),
        ("pp2-dp2", "split-lanes", (0, 1, 2, 3)),
        ("pp2-dp2-zero1", "lanes", (0, 1, 2, 3)),
        ("zero2", "app-shards", (0, 1, 2, 3)),
        ("hsdp2", "app-shards", (0, 1)),
        ("hsdp2", "lanes", (0, 1)),
    ],
)
def test_clipping_sums_everything_and_then_the_norm_before_any_update(parallel, policy, members):
    timelines, _ = timelines_of(small(parallel, [policy], clip=True, accumulate=2, optimizer_time="8ms"), 1)
    halved = policy in ("app-split", "split-lanes")
    for rank in members:
        spans = timelines[rank].transfers
        norm = next(span for span in spans if span.name.startswith("1/norm"))
        assert norm.members == members
        backward_s = max(span.end_s for span in timelines[rank].computes if span[2:4] == (1, "backward"))
        next_s = min(span.start_s for span in timelines[rank].computes if span.iteration == 2)
        assert backward_s <= norm.start_s < norm.end_s <= next_s
        next_backward_s = min(
            (span.start_s for span in timelines[rank].computes if span[2:4] == (2, "backward")), default=1e9
        )
        between = [span for span in spans if span.end_s > norm.start_s and span.start_s < next_backward_s]
        assert not [span for span in between if "scatter" in span.kind or "sum" in span.name]
        assert not [span for span in between if span.name.startswith("dp") and not halved]
        assert not [span for span in between if "experts" in span.name]
        if "zero" in parallel or "hsdp" in parallel:
            assert all(span.start_s >= norm.end_s for span in between if "gather" in span.kind)


def test_clipping_takes_the_gain_of_priority_and_the_halves_keep_some():
    policies = ["overlap", "app-priority", "app-split"]
    options = {"topology": "machines", "gpus_per_machine": 2, "rate": "15gbit", "blocks": 8}
    plain, clipped = (times_ms(small("tp2-dp2", policies, clip=clip, **options)) for clip in (False, True))
    assert plain["app-priority"] < 0.95 * plain["overlap"]
    assert clipped["app-priority"] == pytest.approx(clipped["overlap"], rel=0.005)
    assert clipped["app-split"] < 0.97 * clipped["overlap"]


@pytest.mark.parametrize("policy", ["overlap", "lanes", "app-shards"])
@pytest.mark.parametrize(
    "options",
    [
        {"parallel": "zero1", "dtype": "fp32"},
        {"parallel": "pp2-dp2-zero2", "clip": True},
        {"parallel": "fsdp3", "defer_scatter": True, "prefetch": 0},
        {"parallel": "tp2-fsdp2", "prefetch": 9, "delay": "200us"},
        {"parallel": "hsdp2", "clip": True, "flow_limit": "3gbit"},
        {"parallel": "pp2-fsdp2-dp2", "blocks": 3},
    ],
    ids=str,
)
def test_every_policy_sends_the_matrix_and_keeps_its_predicted_pace(policy, options):
    scenario = small(policies=[policy], accumulate=2, **options)

    def sent(timelines):
        totals = Counter()
        for rank, timeline in timelines.items():
            for span in (span for span in timeline.transfers if "norm" not in span.name):
                for source, target, payload in algorithm_of(span.kind).edges(span.members):
                    totals[source, target] += span.bytes * payload * (source == rank)
        return totals

    (short, _), (long, iterations) = (timelines_of(scenario, count) for count in (1, 2))
    predicted = Counter()
    for (source, target, _), size in formulas_of(scenario).matrix_bytes().items():
        predicted[source, target] += size
    assert dict(sent(long) - sent(short)) == pytest.approx(dict(predicted), rel=1e-5)
    assert {len(timeline.updates_s) for timeline in long.values()} == {iterations}
    assert 1000 * iteration_times_s([*long.values()])[-1] == pytest.approx(times_ms(scenario)[policy], rel=0.01)


def test_stock_zero_gathers_behind_a_barrier_and_the_rival_hides_all_but_one_gather(tmp_path):
    table = write_workload(tmp_path, [1_000_000] * 8)
    scenario = testbed.load_scenario(workload=table, parallel="zero1", clip=True, compute_time="240ms")
    times, half_ms = times_ms(scenario), 1000 * 1e6 * 3 / 4 / GOODPUT
    assert times["overlap"] == pytest.approx(240 + half_ms + 8 * half_ms)
    assert times["app-shards"] == pytest.approx(240 + half_ms + half_ms)


@pytest.mark.parametrize("parallel", SHARDED)
@pytest.mark.parametrize(
    "options",
    [{"rate": "4gbit"}, {"rate": "15gbit", "clip": True, "accumulate": 2}, {"rate": "20gbit", "delay": "50us"}],
    ids=str,
)
def test_the_rival_is_never_clearly_slower_than_another_policy(parallel, options):
    times = times_ms(small(parallel, ["overlap", "net-fair", "net-newest", "app-shards"], blocks=6, **options))
    assert times["app-shards"] <= 1.02 * min(times.values())


def test_the_rival_gathers_no_further_ahead_than_the_others():
    timelines, _ = timelines_of(small("fsdp2", ["app-shards"], prefetch=1, rate="40gbit"), 1)
    computed_s = [span.end_s for span in timelines[0].computes if span.end_s > span.start_s]
    gathers = sorted(span for span in timelines[0].transfers if span.kind == "all-gather")
    assert all(span.start_s >= done_s for span, done_s in zip(gathers[2:], computed_s, strict=False))


def test_a_more_urgent_task_cuts_one_that_is_under_way():
    work = Round((1.0, 1.0, 1.0), (Task("scatter", 0, 100, 0, 2), Task("gather", 1, 10, 1, 1)))
    links = dict.fromkeys(("scatter", "gather"), Link(0.0, 1 / 50))

    def sent(least_bytes):
        order, _ = earliest_first(work, links, dict.fromkeys(links, least_bytes), joint=True)
        return [(piece.task, piece.bytes) for piece in order]

    assert sent(10) == [(0, 50), (1, 10), (0, 50)]
    assert sent(60) == [(0, 100), (1, 10)]


@pytest.mark.parametrize(
    "options", [{"parallel": "zero2"}, {"parallel": "fsdp"}, {"parallel": "zero1", "clip": True}]
)
def test_one_rank_stands_for_all(options):
    scenario = small(policies=["net-newest", "app-shards"], accumulate=2, **options)
    assert times_ms(scenario) == pytest.approx(times_ms(scenario, every_rank=True))


def test_a_sharded_job_gets_a_verdict():
    prediction = testbed.predict(workload="vgg16", parallel="zero1", clip=True)
    assert "app-priority" not in named(prediction)
    assert prediction.verdict.rival == "app-shards"
    assert prediction.verdict.rival_gain > 0.02

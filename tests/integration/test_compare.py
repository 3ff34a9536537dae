"""The seven default policies over emulated links."""

import itertools
import json

import pytest

import testbed
from tests.integration.support import assert_as_predicted, measure, times_ms, trusted
from tests.processes import on_all_cores
from tests.support import named, run, write_workload

ITERATIONS = 3
THIN = 2
WIRE_BYTES = 1.5 * 36e6 / THIN * 1514 / 1448 * (1 + ITERATIONS)


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    out = tmp_path_factory.mktemp("compare") / "it's $(a) result"
    arguments = ("--clock", "virtual", "--thin", THIN, "--repeats", 1, "--iterations", ITERATIONS, "--seed", 5)
    done = run("compare", "equal-layers", *arguments, "--out", out, "--json", preexec_fn=on_all_cores)
    assert done.returncode == 0, done.stderr
    return done, out


@pytest.fixture(scope="module")
def result(compared):
    return trusted(testbed.load_result(compared[1]))


def test_standard_output_is_the_stored_document_and_progress_is_apart(compared):
    done, out = compared
    assert json.loads(done.stdout) == json.loads((out / "result.json").read_text())
    assert done.stderr.index("--thin 2") < done.stderr.index("Expected duration") < done.stderr.index("[1/7]")


def test_the_result_describes_itself(result):
    assert result.status == "complete"
    assert {"torch", "mininet", "pyroute2"} <= result.machine.versions.keys()
    assert len(result.scenario.jobs[0].workload.layers) == 8
    assert {settings["congestion_control"] for settings in result.tcp.values()} == {"reno"}
    assert {settings["tcp_slow_start_after_idle"] for settings in result.tcp.values()} == {"0"}
    assert all(len(policy.runs[0].jobs[0].iterations_ms) == ITERATIONS for policy in result.policies)


def test_every_port_of_hosts_and_switch_carried_the_rings_bytes(result):
    for policy in result.policies:
        queues = policy.runs[0].queues
        assert len(queues) == 8
        for tree in queues.values():
            assert tree.rate_bps == pytest.approx(1e9 / THIN / result.scaling.slow)
            assert WIRE_BYTES <= tree.sent_bytes <= 1.01 * WIRE_BYTES
            assert tree.drops == 0


def test_every_rank_checked_its_sums(result):
    for policy in result.policies:
        assert policy.runs[0].evidence.updates_checked == 4 * 8 * (1 + ITERATIONS)


def test_each_run_stores_the_checks_that_it_passed(result):
    for policy in result.policies:
        passed = {check.id: check.passed for check in policy.runs[0].checks}
        assert (passed["wrong_sums"], passed["bytes_low"], all(passed.values())) == (True, True, True)


def test_queues_gave_each_lane_a_class(result):
    classes = {
        name: {len(tree.leaves) - 1 for tree in policy.runs[0].queues.values()}
        for name, policy in named(result).items()
    }
    assert (classes["lanes"], classes["overlap-fair"], classes["net-fair"]) == ({0}, {1}, {8})
    assert named(result)["net-fair"].runs[0].evidence.unranked < 0.02


def test_on_equal_layers_only_priority_gains(result):
    times = times_ms(result)
    gain = times["overlap"] - times["app-priority"]
    assert times["serial"] > times["overlap"] > times["app-priority"]
    assert (times["overlap"] - times["net-newest"]) / gain > 0.95
    assert (times["overlap"] - times["net-fair"]) / gain < 0.1
    assert min(times.values()) > 0.998 * result.closed_forms.optimal_ms


def test_the_times_are_those_of_the_closed_forms(result):
    times, forms = times_ms(result), result.closed_forms
    ideal = {"serial": forms.serial_ms, "overlap": forms.barrier_ms, "net-newest": forms.optimal_ms}
    assert {name: times[name] for name in ideal} == pytest.approx(ideal, rel=0.005)
    assert_as_predicted(result)
    assert {name: each.outcome for name, each in result.verdict.policies.items() if each.outcome} == {
        "net-fair": "refuted",
        "net-newest": "supported",
    }


def test_timelines_are_trace_events_that_never_overlap_on_a_track(compared, result):
    paths = named(result)["app-priority"].runs[0].jobs[0].timelines
    assert len(paths) == 4
    events = json.loads((compared[1] / paths[2]).read_text())["traceEvents"]
    spans = sorted((event["tid"], event["ts"], event["dur"]) for event in events if event["ph"] == "X")
    for (track, start, length), (next_track, next_start, _) in itertools.pairwise(spans):
        assert track != next_track or start + length <= next_start
    assert sum(event["args"].get("bytes", 0) for event in events) == 36e6 * (1 + ITERATIONS)


def test_no_layer_order_leaks_through_the_making_of_lanes(tmp_path):
    # Each layer has its own size, by which its flow is recognised. The sizes are in no order either.
    sizes = [800_000, 100_000, 3_200_000, 200_000, 1_600_000, 400_000]
    workload = write_workload(tmp_path, sizes, forward_ms=5, backward_ms=50)
    options = {"rate": "500mbit", "iterations": 2, "repeats": 3, "workers": 3}
    result = measure(workload=workload, policies=["net-newest"], out=tmp_path / "out", **options)
    runs = result.policies[0].runs
    orders = {repeat.lane_order for repeat in runs}
    assert len(orders) == 3
    assert not orders & {(0, 1, 2, 3, 4, 5), (5, 4, 3, 2, 1, 0)}
    by_size = sorted(range(len(sizes)), key=sizes.__getitem__)
    for tree in (tree for repeat in runs for tree in repeat.queues.values()):
        leaves = sorted(tree.leaves[1:], key=lambda leaf: leaf.sent_bytes)
        levels = [leaf.level for _, leaf in sorted(zip(by_size, leaves, strict=True))]
        assert levels == [0, 1, 2, 4, 5, 6]

"""The all-reduces that --algorithm names: their sums over gloo at any size, their traffic, and their times."""

from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import testbed
from testbed.collectives import algorithm_of
from testbed.collectives.routes import Routes
from testbed.core.actions import Slice, Transfer
from testbed.runtime.lanes import Lanes
from testbed.simulator.predict import Simulator
from testbed.validity.emulation import Load

RANKS = tuple(range(6))
KINDS = ["pipelined-ring", "tree", "tree/2", "hierarchical/2", "hierarchical/3", "hierarchical/6", "tree-sum"]
GOODPUT = 1.25e9 * 1448 / 1514


@pytest.fixture(scope="module")
def ends():
    options = {"store": dist.HashStore(), "address": "127.0.0.1", "seed": 0, "timeout": timedelta(seconds=20)}
    with ThreadPoolExecutor(len(RANKS)) as threads:
        return list(threads.map(lambda rank: Lanes([RANKS], rank, channels=2, **options), RANKS))


@pytest.mark.parametrize("kind", KINDS)
def test_several_at_once_give_every_rank_the_same_exact_sums_however_short_they_are(kind, ends):
    dice, started = torch.Generator().manual_seed(0), []
    for length, dtype in ((1, torch.float32), (5, torch.bfloat16), (97, torch.float64), (30_001, torch.float32)):
        tensors = [torch.randint(20, (length,), generator=dice).to(dtype) for _ in RANKS]
        transfer = Transfer(f"{kind} {length}", kind, RANKS, 0, (Slice(0, 0, tensors[0].nbytes),))
        started.append((transfer, tensors, sum(tensors), [Future() for _ in RANKS]))
    for rank in RANKS:  # so the first rank has begun all before the last begins any
        for transfer, tensors, _, errors in started:
            ends[rank].start(transfer, tensors[rank], errors[rank].set_result)
    for _, tensors, total, errors in started:
        assert [error.result(timeout=30) for error in errors] == [None] * len(RANKS)
        assert all(torch.equal(tensor, total) for tensor in tensors)


@pytest.mark.parametrize("members", [2, 3, 7, 8, 31, 128])
def test_no_member_of_the_two_trees_sends_more_than_twice_its_tensor(members):
    up, _ = algorithm_of("tree").stages(range(members))
    assert len(up) == 2 * (members - 1)
    assert max(Counter(edge.target for edge in up).values()) <= 2
    assert algorithm_of("tree").busiest_port(members) <= 2


def route(**options):
    scenario = testbed.load_scenario(**options)
    return Routes.of_job(scenario.jobs[0], scenario.topology).ring()


def test_only_a_machines_share_of_a_hierarchical_all_reduce_leaves_it_and_the_stages_add_up():
    own = route(algorithm="hierarchical", workers=32, gpus_per_machine=8, inside="80gbit")
    assert own.kind == "hierarchical/8"
    assert own.busy_s(1e9) == pytest.approx(2 * 3 / 4 * 1e9 / GOODPUT)
    assert own.alone_s(1e9) == pytest.approx((2 * 3 / 4 + 2 * 7 / 8 / 8) * 1e9 / GOODPUT)


def test_trees_join_machines_and_not_their_gpus_so_that_a_machine_sends_what_a_single_host_would():
    machines, hosts = route(algorithm="tree", workers=128, gpus_per_machine=8), route(algorithm="tree", workers=16)
    assert (machines.kind, hosts.kind) == ("tree/8", "tree")
    assert machines.busy_s(1e9) == pytest.approx(hosts.busy_s(1e9))


@pytest.mark.parametrize("options", [{"workers": 12}, {"workers": 16, "placement": "spread"}])
def test_hierarchical_refuses_machines_that_are_uneven_or_interleaved(options):
    with pytest.raises(testbed.InputError, match="--algorithm: hierarchical needs equally many neighbouring ranks"):
        route(algorithm="hierarchical", gpus_per_machine=8, **options)


def test_delay_holds_up_gloos_ring_but_not_the_pipelined_one_and_a_tree_least_when_small():
    ring, pipelined, tree = (route(algorithm=name, workers=16, delay="1ms") for name in ("ring", KINDS[0], "tree"))
    assert pipelined.alone_s(2**28) == pytest.approx(pipelined.busy_s(2**28) + 0.002)
    assert ring.alone_s(2**28) > 1.5 * ring.busy_s(2**28)
    assert [each.alone_s(64) for each in (pipelined, tree)] == pytest.approx([0.031, 0.009], rel=0.01)


def test_two_channels_carry_twice_what_one_connection_may():
    times_s = [route(algorithm=name, flow_limit="2gbit").alone_s(1e9) for name in ("ring", "pipelined-ring")]
    assert times_s == pytest.approx([1.5 * 8 / 2, 1.5 * 8 / 4])


@pytest.mark.parametrize(
    ("options", "thinned"),
    [({}, False), ({"workers": 2}, True), ({"algorithm": "pipelined-ring"}, True)],
)
def test_a_tree_is_thinned_only_if_it_has_no_branches(options, thinned):
    scenario = testbed.load_scenario(**{"algorithm": "tree", "policies": ["overlap"], **options})
    load = Load(scenario, Simulator(scenario).plans_of(scenario.policies[0]))
    assert (load.why_not_thin is None) == thinned


def test_a_prediction_says_that_a_real_queue_tells_a_lanes_connections_apart():
    lanes, newest = testbed.predict(algorithm="tree", policies=["lanes", "net-newest"]).policies
    assert ["tells them apart" in " ".join(each.idealised) for each in (lanes, newest)] == [False, True]


@pytest.mark.parametrize("options", [{"algorithm": "tree"}, {"scenario": "hkbu-10g"}])
def test_bench_refuses_a_collective_that_the_algorithm_would_not_carry(options, tmp_path):
    with pytest.raises(testbed.InputError, match=r"cannot carry all-gather.*--algorithm ring"):
        testbed.bench(collective="all-gather", out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()

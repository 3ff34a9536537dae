"""Machines of several GPUs on each kind of fabric, and what the hosts do to their links."""

import pytest

from testbed.core.errors import InputError
from testbed.schema.host import HostModel
from testbed.schema.topology import Topology
from testbed.topology.machines import with_hosts
from testbed.topology.placement import place
from tests.topology.support import load

OWN_LINKS = """kind = "links"
hosts = ["a", "b"]
switches = ["s"]
links = [{a = "a", b = "s", rate = "25gbit", mtu = 9000}, {a = "s", b = "b", rate = "10gbit", mtu = 9000}]
"""
MACHINES = 'gpus_per_machine = 2\ninside = "40gbit"\n'


def along(topology, source, target, key="rate_bps", rail=0):
    return [getattr(port.link, key) for port in topology.path(source, target, rail)]


@pytest.mark.parametrize("kind", ["star", "dumbbell", "leaf-spine", "fat-tree", "dual-rail"])
def test_a_machine_takes_the_place_of_each_host(kind):
    plain = load(flag=kind, hosts=16, delay_s=60e-6)
    topology = load(flag=kind, hosts=128, delay_s=60e-6, gpus_per_machine=8)
    assert topology.hosts == tuple(f"h{index}" for index in range(128))
    assert along(topology, "h0", "h7") == [80e9, 80e9]
    assert along(topology, "h0", "h127") == [80e9, *along(plain, "h0", "h15"), 80e9]
    assert along(topology, "h0", "h127", "delay_s") == [0, *along(plain, "h0", "h15", "delay_s"), 0]
    assert (topology.uplink("h127").a, topology.uplink("h127").rate_bps) == ("m15", 10e9)


def test_the_rails_of_a_machine_stay_apart():
    topology = load(flag="dual-rail", gpus_per_machine=2)
    assert along(topology, "h0", "h2", rail=1) == [80e9, 2.5e9, 2.5e9, 80e9]
    assert topology.uplink("h3", rail=1).a == "m1-rail1"


def test_one_gpu_for_each_machine_is_the_default():
    assert load(gpus_per_machine=1) == load()
    assert along(load(gpus_per_machine=1, inside=1e9), "h0", "h1") == [1e9, 10e9, 10e9, 1e9]


def test_the_kind_machines_takes_the_flag_as_its_own_key():
    assert load(flag="machines", gpus_per_machine=2) == load('preset = "machines"\nhosts_per_machine = 2')


def test_workers_fill_one_machine_after_another_or_take_them_in_turn():
    topology = load(hosts=5, gpus_per_machine=4)
    assert place(topology, [(5, "packed", 0)]) == [("h0", "h1", "h2", "h3", "h4")]
    assert place(topology, [(5, "spread", 0)]) == [("h0", "h4", "h1", "h5", "h2")]


def test_the_inside_follows_links_that_have_their_own_settings():
    topology = load(OWN_LINKS, gpus_per_machine=2)
    assert along(topology, "a-gpu0", "b-gpu1") == [200e9, 25e9, 10e9, 200e9]
    assert along(topology, "a-gpu0", "b-gpu1", "mtu") == [9000] * 4


def test_the_network_s_faults_stay_outside_the_machines():
    topology = load(
        MACHINES + 'loss = "1%"\nbuffer = "1MB"\n[[links]]\na = "m1"\nb = "s0"\nrate = "5gbit"\n'
        '[[schedule]]\nat = "1s"\nrate = "1gbit"\nmtu = 9000'
    )
    assert along(topology, "h0", "h2") == [40e9, 10e9, 5e9, 40e9]
    assert along(topology, "h0", "h2", "loss") == [0, 0.01, 0.01, 0]
    assert along(topology, "h0", "h1", "buffer_bytes") == [None, None]
    assert along(topology.phases[-1][1], "h0", "h2") == [40e9, 1e9, 1e9, 40e9]
    assert along(topology.phases[-1][1], "h0", "h2", "mtu") == [9000] * 4


def test_a_scenario_s_machines_move_to_another_fabric_unless_it_has_its_own():
    assert load(MACHINES, flag="leaf-spine") == load(MACHINES + 'preset = "leaf-spine"')
    assert load(MACHINES, flag="machines") == load(flag="machines")


@pytest.mark.parametrize(
    ("table", "flags", "message"),
    [
        ("", {"inside": 1e9}, "--inside: it belongs to kind machines, or needs --gpus-per-machine"),
        ('inside = "1gbit"', {}, "line 2, topology.inside: it belongs to kind machines, or needs gpus_per_machine"),
        ("", {"gpus_per_machine": 3000}, "--gpus-per-machine: 6000 hosts are beyond the limit"),
        (OWN_LINKS, {"gpus_per_machine": 2, "hosts": 5}, "5 hosts are needed, but it has 4, in 2 machines"),
        (OWN_LINKS, {"gpus_per_machine": 2, "rate_bps": 1e9}, "--rate: it would change nothing"),
    ],
)
def test_refusals(table, flags, message):
    with pytest.raises(InputError, match=message):
        load(table, **flags)


@pytest.mark.parametrize("table", ['preset = "dumbbell"', MACHINES + 'preset = "dumbbell"', 'preset = "machines"'])
def test_the_hosts_limit_and_latency_apply_once_to_each_machine_at_all_times(table):
    plain = load(table + '\n[[schedule]]\nat = "1s"\nrate = "20gbit"\ndelay = "30us"', hosts=8)
    topology = with_hosts(plain, HostModel(host_limit_bps=4e9, latency_s=10e-6))
    for (_, before), (_, after) in zip(ends(plain), ends(topology), strict=True):
        changed = [old != new for old, new in zip(along(before, "h0", "h7"), along(after, "h0", "h7"), strict=True)]
        assert (sum(changed), after.uplink("h0").rate_bps, after.uplink("h7").rate_bps) == (2, 4e9, 4e9)
        delays_s = [sum(along(each, "h0", "h7", "delay_s")) for each in (before, after)]
        assert delays_s[1] - delays_s[0] == pytest.approx(10e-6)
    assert Topology.model_validate_json(topology.model_dump_json()).model_dump() == topology.model_dump()


def ends(topology):
    return topology.phases[0], topology.phases[-1]


def test_a_flow_limit_binds_only_between_machines_and_below_the_links_rate():
    low, high = (with_hosts(load(MACHINES), HostModel(flow_limit_bps=limit)) for limit in (5e9, 9.7e9))
    assert low.flow_limit_bps("h0", "h2") == 5e9
    assert low.flow_limit_bps("h0", "h1") is high.flow_limit_bps("h0", "h2") is None


def test_ideal_hosts_leave_no_trace_in_what_is_stored():
    assert with_hosts(load(), HostModel()).model_dump().keys() == {"name", "hosts", "switches", "links", "schedule"}

from collections import Counter
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from testbed.schema.topology import Link, Topology
from tests.topology.support import load


def graph(hosts, switches, ends):
    return Topology(name="t", hosts=hosts, switches=switches, links=[Link(a=a, b=b, rate_bps=1e9) for a, b in ends])


@pytest.mark.parametrize(("hosts", "cores"), [(16, 4), (128, 16)])
def test_a_fat_tree_loads_its_cores_evenly(hosts, cores):
    topology = load(flag="fat-tree", hosts=hosts)
    paths = [topology.path(a, b) for a, b in permutations(topology.hosts, 2)]
    loads = Counter((port.node, port.peer) for path in paths for port in path if port.node.startswith("core"))
    assert len({core for core, _ in loads}) == cores
    assert len(set(loads.values())) == 1


def test_parallel_links_share_the_targets():
    topology = graph(["a", "b", "c"], ["s", "t"], ["as", "bt", "ct", "st", "st"])
    assert {topology.next_port("s", target).interface for target in "bc"} == {"eth1", "eth2"}


def test_a_rail_keeps_to_its_own_links():
    topology = load(flag="dual-rail")
    assert [port.name for port in topology.path("h0", "h2", 1)] == ["h0/eth1", "s1/eth2"]
    assert not topology.reaches("s0", "h2", 1)
    assert not topology.reaches("h0", "h2", 2)


def test_hosts_may_be_linked_directly_but_never_forward():
    topology = graph(["a", "b", "c"], [], ["ab", "bc"])
    assert len(topology.path("a", "b")) == 1
    with pytest.raises(LookupError):
        topology.path("a", "c")


def test_a_copy_with_other_links_has_other_ports():
    topology = load()
    topology.path("h0", "h1")
    slower = topology.model_copy(update={"links": [k.model_copy(update={"rate_bps": 1}) for k in topology.links]})
    assert slower.path("h0", "h1")[0].link.rate_bps == 1


@given(st.lists(st.tuples(st.sampled_from("stuvw"), st.sampled_from("stuvw")), max_size=10), st.data())
def test_paths_are_shortest(trunks, data):
    trunks = [(a, b) for a, b in trunks if a != b]
    edge = {host: data.draw(st.sampled_from("stuvw")) for host in "abcd"}
    topology = graph(list("abcd"), list("stuvw"), [*edge.items(), *trunks])
    far = {(a, b): 0 if a == b else 1 if {(a, b), (b, a)} & set(trunks) else 99 for a in "stuvw" for b in "stuvw"}
    for via in "stuvw":
        far = {(a, b): min(hops, far[a, via] + far[via, b]) for (a, b), hops in far.items()}
    for a, b in permutations("abcd", 2):
        assert topology.reaches(a, b) == (far[edge[a], edge[b]] < 99)
        if topology.reaches(a, b):
            assert len(topology.path(a, b)) == far[edge[a], edge[b]] + 2

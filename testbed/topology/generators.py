"""The built-in shapes, each a Mininet `Topo`.

Where Mininet cannot be imported, a stand-in takes the place of `Topo`, so that predictions run on any system. A
link's `rate_share` is its rate as a multiple of the topology's.
"""

from itertools import count
from math import ceil
from typing import TYPE_CHECKING, Any

from testbed.core.errors import InputError


class StandIn:
    """The part of Topo that the generators and their reader use."""

    def __init__(self, **arguments: Any) -> None:
        self.build(**arguments)

    def build(self, *args: Any, **arguments: Any) -> None:
        pass

    def addNode(self, name: str, **options: Any) -> str:
        return name

    def addHost(self, name: str, **options: Any) -> str:
        return self.addNode(name, **options)

    def addSwitch(self, name: str, **options: Any) -> str:
        return self.addNode(name, isSwitch=True, **options)

    def addLink(self, node1: str, node2: str, **options: Any) -> None:
        pass


if TYPE_CHECKING:
    Topo = StandIn
else:
    try:
        from mininet.topo import Topo
    except ImportError:  # Mininet needs fcntl and resource, which Windows lacks
        Topo = StandIn


INSIDE_SHARE = 8.0
"""The links inside a machine are this many times as fast as the topology's, unless they are given a rate."""


class Star(Topo):
    def build(self, hosts: int) -> None:
        switch = self.addSwitch("s0")
        for index in range(hosts):
            self.addLink(self.addHost(f"h{index}"), switch)


class Dumbbell(Topo):
    """Two linked switches, with the first half of the hosts on s0 and the rest on s1. `bottleneck` is in bit/s."""

    def build(self, hosts: int, bottleneck: float | None = None) -> None:
        left, right = self.addSwitch("s0"), self.addSwitch("s1")
        for index in range(hosts):
            self.addLink(self.addHost(f"h{index}"), left if index < hosts / 2 else right)
        self.addLink(left, right, bw=None if bottleneck is None else bottleneck / 1e6)


class LeafSpine(Topo):
    """A full leaf's hosts have `oversubscription` times the rate of all its uplinks."""

    def build(self, hosts: int, hosts_per_leaf: int = 4, spines: int = 2, oversubscription: float = 1.0) -> None:
        per_leaf = min(hosts_per_leaf, ceil(hosts / 2))
        leaves = [self.addSwitch(f"leaf{index}") for index in range(ceil(hosts / per_leaf))]
        for index in range(hosts):
            self.addLink(self.addHost(f"h{index}"), leaves[index // per_leaf])
        for index in range(spines):
            spine = self.addSwitch(f"spine{index}")
            for leaf in leaves:
                self.addLink(leaf, spine, rate_share=per_leaf / (spines * oversubscription))


class FatTree(Topo):
    """Three tiers of k-port switches. Edge switches and pods without hosts carry nothing, and are left out."""

    def build(self, hosts: int, k: int | None = None) -> None:
        fitting = next(ports for ports in count(4, 2) if ports**3 // 4 >= hosts)
        if k is not None and k < fitting:
            raise InputError(f"k = {k} has room for {k**3 // 4} hosts, not {hosts}. Use k = {fitting}.")
        half = (k or fitting) // 2
        edges = [self.addSwitch(f"edge{index}") for index in range(ceil(hosts / half))]
        for index in range(hosts):
            self.addLink(self.addHost(f"h{index}"), edges[index // half])
        cores = [self.addSwitch(f"core{index}") for index in range(half * half)]
        for first in range(0, len(edges), half):
            for position in range(half):
                aggregation = self.addSwitch(f"agg{first + position}")
                for edge in edges[first : first + half]:
                    self.addLink(edge, aggregation)
                for core in cores[position * half : (position + 1) * half]:
                    self.addLink(aggregation, core)


class DualRail(Topo):
    """Each host has rail 0 to s0, and rail 1, `slowdown` times slower, to s1."""

    def build(self, hosts: int, slowdown: float = 4.0) -> None:
        fast, slow = self.addSwitch("s0"), self.addSwitch("s1")
        for index in range(hosts):
            host = self.addHost(f"h{index}")
            self.addLink(host, fast)
            self.addLink(host, slow, rate_share=1 / slowdown)


class Machines(Topo):
    """Each machine is a switch, with its hosts at `inside` bit/s, and one link to the switch between machines."""

    def build(self, hosts: int, hosts_per_machine: int = 4, inside: float | None = None) -> None:
        machines = [self.addSwitch(f"m{at}", machine=True) for at in range(ceil(hosts / hosts_per_machine))]
        own = {"rate_share": INSIDE_SHARE} if inside is None else {"bw": inside / 1e6}
        for index in range(hosts):
            self.addLink(self.addHost(f"h{index}"), machines[index // hosts_per_machine], **own)
        between = self.addSwitch("s0")
        for machine in machines:
            self.addLink(machine, between)


GENERATORS: dict[str, tuple[type[Topo], tuple[str, ...]]] = {
    "star": (Star, ()),
    "dumbbell": (Dumbbell, ("bottleneck",)),
    "leaf-spine": (LeafSpine, ("hosts_per_leaf", "spines", "oversubscription")),
    "fat-tree": (FatTree, ("k",)),
    "dual-rail": (DualRail, ("slowdown",)),
    "machines": (Machines, ("hosts_per_machine", "inside")),
}
"""Each kind's class, and the keys of a topology file that are its arguments."""

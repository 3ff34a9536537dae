"""A topology's shape before the defaults are filled in, and what makes a shape impossible."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from testbed.errors import InputError, suggest
from testbed.spec import limits
from testbed.spec.routing import Routes

MAX_RAILS = 4


@dataclass
class Edge:
    a: str
    b: str
    values: dict[str, Any] = field(default_factory=dict)
    """Its own settings, under the names that a Link has for them."""
    rate_share: float = 1.0
    """Its rate as a multiple of the topology's, unless it has its own."""
    packets: int | None = None
    """A buffer whose size depends on the MTU."""

    @property
    def name(self) -> str:
        return f"{self.a} to {self.b}"


@dataclass
class Graph:
    hosts: list[str] = field(default_factory=list)
    switches: list[str] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)

    def find(self, a: str, b: str) -> list[int]:
        """The positions of all links between two nodes."""
        found = [position for position, edge in enumerate(self.edges) if {edge.a, edge.b} == {a, b}]
        if not found:
            near = [edge.name for edge in self.edges if {edge.a, edge.b} & {a, b}]
            known = near or [edge.name for edge in self.edges[:20]]
            raise InputError(f"there is no link from {a!r} to {b!r}. {suggest(f'{a} to {b}', known)}")
        return found

    def check_nodes(self) -> None:
        for what, number, limit in (
            ("hosts", len(self.hosts), limits.MAX_HOSTS),
            ("switches", len(self.switches), limits.MAX_SWITCHES),
            ("links", len(self.edges), limits.MAX_LINKS),
        ):
            if number > limit:
                raise InputError(f"{number} {what} are beyond the limit of {limit}")
        for name, number in Counter(self.hosts + self.switches).items():
            if not name.strip():
                raise InputError("a node has an empty name")
            if number > 1:
                raise InputError(f"{number} nodes are called {name!r}: rename or drop one")

    def check_edge(self, edge: Edge) -> None:
        nodes = self.hosts + self.switches
        for end in (edge.a, edge.b):
            if end not in nodes:
                raise InputError(f"the link from {edge.name} has an unknown node {end!r}. {suggest(end, nodes)}")
        if edge.a == edge.b:
            raise InputError(f"a link leads from {edge.a!r} to itself")

    def longest_path(self) -> int:
        """In links, of the shortest paths between hosts. Refuses a graph that is not connected."""
        degree = Counter(end for edge in self.edges for end in (edge.a, edge.b))
        for node in self.hosts + self.switches:
            if not degree[node]:
                raise InputError(f"{node!r} has no link: connect it or drop it")
        for host in self.hosts:
            if degree[host] > MAX_RAILS:
                raise InputError(f"{host!r} has {degree[host]} links, beyond the limit of {MAX_RAILS} for a host")
        routes = Routes(self.hosts, self.switches, [(edge.a, edge.b) for edge in self.edges])
        longest = 1
        for a, b in combinations(self.hosts, 2):
            ways = [hops for rail in range(degree[a]) if (hops := routes.hops(a, b, rail))]
            if not ways:
                several = [host for host in self.hosts if degree[host] > 1]
                hint = f" If {several[0]!r} is a router, make it a switch." if several else ""
                raise InputError(
                    f"the topology is disconnected: {a!r} cannot reach {b!r}. Only switches forward, "
                    f"and a host's n-th link talks to the n-th link of the others.{hint}"
                )
            longest = max(longest, min(ways))
        for switch in self.switches:
            if not any(routes.hops(switch, host, rail) for host in self.hosts for rail in range(degree[host])):
                raise InputError(f"the topology is disconnected: {switch!r} cannot reach any host")
        return longest

"""A topology's shape as a `Graph`, and the way from there to links with all their settings.

A graph is read from Mininet's terms, and checked for what makes a shape impossible. Its edges then take the
topology's defaults, and become the links and the scheduled changes that are stored.
"""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from pydantic import ValidationError

from testbed.core import limits
from testbed.core.errors import InputError, suggest
from testbed.core.routing import routes_of
from testbed.core.units import format_duration, format_rate, format_size
from testbed.schema.topology import ETHERNET_HEADER_BYTES, Link, LinkChange
from testbed.topology.file import ChangeTable, InitialSettings
from testbed.topology.generators import Topo

MAX_RAILS = 4
_UNDERSTOOD = ("bw", "delay", "jitter", "loss", "max_queue_size", "enable_ecn", "ecn", "mtu", "rate_share")
_IGNORED = ("use_htb",)  # the testbed chooses the shaper itself
_MININET_ECN = {"ecn": "30000B", "ecn_at": "both"}
"""Mininet's `enable_ecn` begins to mark at this backlog, at both ends of the link."""


@dataclass
class Edge:
    """A link before the topology's defaults are filled in."""

    a: str
    b: str
    values: dict[str, Any] = field(default_factory=dict)
    """The link's own settings, under the names that a Link has for them."""
    rate_share: float = 1.0
    """The link's rate as a multiple of the topology's, unless it has a rate of its own."""
    packets: int | None = None
    """The link's buffer in packets, whose size in bytes depends on the MTU."""
    inside: bool = False
    """Whether it lies inside a machine, where the network's delay, loss, buffers and changes do not apply."""

    @property
    def name(self) -> str:
        return f"{self.a} to {self.b}"


@dataclass
class Graph:
    """The nodes and links of a topology, in the order in which they were given."""

    hosts: list[str] = field(default_factory=list)
    switches: list[str] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    machines: list[str] = field(default_factory=list)
    """The switches that stand for machines."""

    def find(self, a: str, b: str) -> list[int]:
        """Return the positions of all links between two nodes."""
        found = [position for position, edge in enumerate(self.edges) if {edge.a, edge.b} == {a, b}]
        if not found:
            near = [edge.name for edge in self.edges if {edge.a, edge.b} & {a, b}]
            known = near or [edge.name for edge in self.edges[:20]]
            raise InputError(f"there is no link from {a!r} to {b!r}. {suggest(f'{a} to {b}', known)}")
        return found

    def behind(self, positions: Iterable[int]) -> list[int]:
        """Return the positions of the links inside the machines that these links join to the network."""
        between = (self.edges[position] for position in positions if not self.edges[position].inside)
        ends = {end for edge in between for end in (edge.a, edge.b)}
        return [position for position, edge in enumerate(self.edges) if edge.inside and edge.b in ends]

    def share_mtus(self) -> None:
        """Give a machine's links inside the MTU of its link to the network, or they would cut its packets down."""
        mtus: dict[str, int] = {}
        for edge in self.edges:
            if "mtu" in edge.values and not edge.inside:
                for end in (edge.a, edge.b):
                    mtus.setdefault(end, edge.values["mtu"])
        for edge in self.edges:
            if edge.inside and edge.b in mtus:
                edge.values.setdefault("mtu", mtus[edge.b])

    def check_nodes(self) -> None:
        for what, number, limit in (
            ("hosts", len(self.hosts), limits.MAX_PREDICTED_HOSTS),
            ("switches", len(self.switches), limits.MAX_PREDICTED_SWITCHES),
            ("links", len(self.edges), limits.MAX_PREDICTED_LINKS),
        ):
            if number > limit:
                raise InputError(f"{number} {what} are beyond the limit of {limit}")
        for name, number in Counter(self.hosts + self.switches).items():
            if not name.strip():
                raise InputError("a node has an empty name")
            if number > 1:
                raise InputError(f"{number} nodes are called {name!r}: rename or drop one")

    def check_edge(self, edge: Edge) -> None:
        for end in (edge.a, edge.b):
            if end not in self.hosts and end not in self.switches:
                nodes = self.hosts + self.switches
                raise InputError(f"the link from {edge.name} has an unknown node {end!r}. {suggest(end, nodes)}")
        if edge.a == edge.b:
            raise InputError(f"a link leads from {edge.a!r} to itself")

    def longest_path(self) -> int:
        """Count the links between the two hosts that are furthest apart. Refuse a graph that is not connected."""
        degree = Counter(end for edge in self.edges for end in (edge.a, edge.b))
        for node in self.hosts + self.switches:
            if not degree[node]:
                raise InputError(f"{node!r} has no link: connect it or drop it")
        for host in self.hosts:
            if degree[host] > MAX_RAILS:
                raise InputError(f"{host!r} has {degree[host]} links, beyond the limit of {MAX_RAILS} for a host")
        routes = routes_of(tuple(self.hosts), tuple(self.switches), tuple((edge.a, edge.b) for edge in self.edges))
        apart = routes.hosts_apart()
        longest = 1 if len(apart) == len(self.hosts) else 2
        for a, b in combinations(apart, 2):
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
            if not any(routes.hops(switch, host, rail) for host in apart for rail in range(degree[host])):
                raise InputError(f"the topology is disconnected: {switch!r} cannot reach any host")
        return longest


def read_topo(topo_class: type[Topo], arguments: Mapping[str, Any]) -> Graph:
    """Build a generator's Topo, and note its nodes and links."""
    graph = Graph()

    # A finished Topo has lost the order of its links.
    class Recording(topo_class):  # type: ignore[valid-type, misc]
        def addNode(self, name: str, **options: Any) -> Any:
            (graph.switches if options.get("isSwitch") else graph.hosts).append(name)
            graph.machines += [name] * options.get("machine", False)
            return super().addNode(name, **options)

        def addLink(self, node1: str, node2: str, **options: Any) -> Any:
            graph.edges.append(read_edge(node1, node2, options))
            return super().addLink(node1, node2, **options)

    Recording(**arguments)
    return graph


def read_edge(a: str, b: str, given: Mapping[str, Any]) -> Edge:
    """Read a link's options, as Mininet's addLink takes them."""

    def refusal(reason: str) -> InputError:
        return InputError(f"the link from {a} to {b}: {reason}")

    options = {key: value for key, value in given.items() if key not in _IGNORED and value is not None}
    for key, value in options.items():
        if key not in _UNDERSTOOD and value is not False:
            raise refusal(f"the option {key!r} is not supported. {suggest(key, _UNDERSTOOD)}")
    for key in ("bw", "loss", "max_queue_size", "rate_share"):
        value = options.get(key, 0)
        if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
            raise refusal(f"{key} should be a number, not {value!r:.40}")
    written: dict[str, Any] = dict(_MININET_ECN if options.get("enable_ecn") else {})
    written |= {key: options[key] for key in ("delay", "jitter", "mtu", "ecn") if key in options}
    if "bw" in options:
        written["rate"] = f"{options['bw']:.15g}mbit"
    if "loss" in options:
        written["loss"] = f"{options['loss']}%"
    try:
        values = InitialSettings.model_validate(written).link_values()
    except ValidationError as error:
        problem = error.errors()[0]
        raise refusal(f"{problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}") from None
    packets = options.get("max_queue_size")
    return Edge(a, b, values, options.get("rate_share", 1.0), None if packets is None else int(packets))


def make_link(edge: Edge, defaults: Mapping[str, Any], hops: int) -> Link:
    shared = {key: value for key, value in defaults.items() if key in ("rate_bps", "mtu") or not edge.inside}
    values = _share_out(shared, edge.rate_share, hops) | edge.values
    if "rate_bps" not in values:
        raise InputError(f"the link from {edge.name} has no rate. Give it one, or set `rate` or --rate for all.")
    link = Link(a=edge.a, b=edge.b, **values)
    if edge.packets is not None and "buffer_bytes" not in edge.values:
        link = link.model_copy(update={"buffer_bytes": edge.packets * (link.mtu + ETHERNET_HEADER_BYTES)})
    return link


def make_changes(table: ChangeTable, graph: Graph, hops: int) -> list[LinkChange]:
    """Turn an entry of the schedule into changes. Of all that it sets, only the MTU reaches inside machines."""
    changes = _changes(table, graph, hops)
    changed = {position for change in changes for position in change.links}
    if table.mtu and (inside := [position for position in graph.behind(changed) if position not in changed]):
        changes.append(LinkChange(at_s=table.at, links=tuple(inside), mtu=table.mtu))
    return changes


def _changes(table: ChangeTable, graph: Graph, hops: int) -> list[LinkChange]:
    """One change for each rate, as all links keep their proportions."""
    values = table.link_values()
    if not values:
        raise InputError("this entry changes nothing. Give it a rate, delay, jitter, loss, buffer or mtu.")
    if table.links is not None:
        named = sorted({position for a, b in table.links for position in graph.find(a, b)})
        return [LinkChange(at_s=table.at, links=tuple(named), **values)]
    groups: dict[float, list[int]] = {}
    for position, edge in enumerate(graph.edges):
        if edge.inside:
            continue
        derived = "rate_bps" in values and "rate_bps" not in edge.values
        groups.setdefault(edge.rate_share if derived else 1.0, []).append(position)
    return [
        LinkChange(at_s=table.at, links=tuple(positions), **_share_out(values, share, hops))
        for share, positions in groups.items()
    ]


def fault(link: Link) -> tuple[str, str] | None:
    """Return the link's impossible setting and the reason, or None if the link is possible."""
    subject = f"the link from {link.a} to {link.b} would have"
    if not limits.MIN_RATE_BPS <= link.rate_bps <= limits.MAX_RATE_BPS:
        bounds = f"{format_rate(limits.MIN_RATE_BPS)} to {format_rate(limits.MAX_RATE_BPS)}"
        return "rate", f"{subject} a rate of {link.rate_bps / 1e6:g} Mbit/s, beyond the limits of {bounds}"
    if link.jitter_s > link.delay_s * (1 + 1e-9):
        jitter, delay = format_duration(link.jitter_s), format_duration(link.delay_s)
        return "jitter", f"{subject} a jitter of {jitter}, which is more than its delay of {delay}"
    if link.buffer_bytes is not None and link.buffer_bytes < 2 * link.mtu:
        size = format_size(max(link.buffer_bytes, 0))
        return "buffer", f"{subject} a buffer of {size}, which is less than two packets of its MTU, {link.mtu}"
    if link.ecn_bytes:
        marking = f"{subject} a threshold of {format_size(link.ecn_bytes)} for ECN"
        if link.ecn_bytes < link.mtu:
            return "ecn", f"{marking}, which is less than one packet of its MTU, {link.mtu}"
        if link.buffer_bytes and link.ecn_bytes >= link.buffer_bytes and link.ecn_at != "hosts":
            return "ecn", f"{marking}, which its buffer of {format_size(link.buffer_bytes)} never reaches"
    return None


def _share_out(values: Mapping[str, Any], rate_share: float, hops: int) -> dict[str, Any]:
    """Work out one link's part of the settings that are made for the whole topology."""
    shared = dict(values)
    if "rate_bps" in shared:
        shared["rate_bps"] = min(shared["rate_bps"] * rate_share, sys.float_info.max)  # a Link refuses infinity
    for key in shared.keys() & {"delay_s", "jitter_s"}:
        shared[key] /= hops
    return shared

"""A topology as a plain graph, and the delay and loss of its links as a wire is given and reports them.

Every link has two ports, one at each end, and each port has a queue.
"""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import Field

from testbed.core.record import Record
from testbed.core.routing import Routes, routes_of
from testbed.schema.host import IDEAL_HOST, HostModel

ETHERNET_HEADER_BYTES = 14
TCP_IP_HEADER_BYTES = 52  # IPv4, TCP and its timestamp option

Sides = Literal["switches", "hosts", "both"]


class Link(Record):
    a: str
    b: str
    rate_bps: float
    delay_s: float = 0.0
    """The one-way delay, in each direction."""
    jitter_s: float = 0.0
    """Each packet's delay is drawn evenly from within this of `delay_s`. Packets stay in order."""
    loss: float = 0.0
    """The chance that a packet is lost, in each direction."""
    buffer_bytes: int | None = None
    """The buffer of each class at each of the link's ports on a switch. None is deeper than TCP ever fills."""
    mtu: int = 1500
    ecn_bytes: int | None = Field(default=None, exclude_if=lambda size: size is None)
    """The backlog from which each class of the link's ports marks arriving packets. With None, none does."""
    ecn_at: Sides = Field(default="switches", exclude_if=lambda sides: sides == "switches")
    """Whose ports mark."""

    @property
    def payload_share(self) -> float:
        """The TCP payload per byte that the shaper counts, which is 1448/1514 at an MTU of 1500."""
        return (self.mtu - TCP_IP_HEADER_BYTES) / (self.mtu + ETHERNET_HEADER_BYTES)

    @property
    def goodput_bytes_per_s(self) -> float:
        return self.rate_bps / 8 * self.payload_share


class LinkChange(Record):
    """New values for some links, from `at_s` after the timed iterations begin. None leaves a value as it is."""

    at_s: float
    links: tuple[int, ...]
    """The positions of the changed links among the topology's."""
    rate_bps: float | None = None
    delay_s: float | None = None
    jitter_s: float | None = None
    loss: float | None = None
    buffer_bytes: int | None = None
    mtu: int | None = None


class Port(Record):
    """The sending end of a link."""

    node: str
    interface: str
    peer: str
    link: Link

    @property
    def name(self) -> str:
        return f"{self.node}/{self.interface}"


class Topology(Record):
    name: str
    hosts: tuple[str, ...]
    switches: tuple[str, ...]
    links: tuple[Link, ...]
    schedule: tuple[LinkChange, ...] = ()
    """The changes of the links, in order of time."""
    machines: tuple[str, ...] = Field(default=(), exclude_if=lambda machines: not machines)
    """The switches that stand for the inside of a machine, whose hosts are its GPUs."""
    host_model: HostModel = Field(default=IDEAL_HOST, exclude_if=lambda host: host.ideal)

    @cached_property
    def phases(self) -> tuple[tuple[float, "Topology"], ...]:
        """The topology at the start, and then after each change, with the time at which it begins."""
        links = list(self.links)
        fixed = {key: getattr(self, key) for key in type(self).model_fields.keys() - {"links", "schedule"}}
        phases = [(0.0, Topology(**fixed, links=self.links))]
        for change in self.schedule:
            values = change.model_dump(exclude={"at_s", "links"}, exclude_none=True)
            for position in change.links:
                links[position] = links[position].model_copy(update=values)
            phases.append((change.at_s, Topology(**fixed, links=tuple(links))))
        return tuple(phases)

    @property
    def link_states(self) -> list[Link]:
        """Every link, as it is at the start and after each change."""
        return [link for _, phase in self.phases for link in phase.links]

    @property
    def may_drop(self) -> bool:
        """True if any link ever has loss or a limited buffer."""
        return any(link.loss or link.buffer_bytes for link in self.link_states)

    @property
    def marks(self) -> bool:
        """True if any port marks packets with ECN."""
        return any(link.ecn_bytes for link in self.links) and any(map(self.ecn_bytes, self.ports))

    @property
    def signals_congestion(self) -> bool:
        """True if drops or marks can close TCP's windows, which then take part in the result."""
        return self.may_drop or self.marks

    def ecn_bytes(self, port: Port) -> int:
        """Return the backlog from which a port's classes mark, or 0 if they do not."""
        return (port.link.ecn_bytes or 0) if port.link.ecn_at in ("both", self.side(port)) else 0

    @cached_property
    def ports(self) -> tuple[Port, ...]:
        """The ports, two for each link and in the order of the links: end a, then end b."""
        used: Counter[str] = Counter()
        ports = []
        for link in self.links:
            for node, peer in ((link.a, link.b), (link.b, link.a)):
                ports.append(Port(node=node, interface=f"eth{used[node]}", peer=peer, link=link))
                used[node] += 1
        return tuple(ports)

    def ports_of(self, node: str) -> tuple[Port, ...]:
        """Return a node's ports in the order of the links, so a host's r-th port is on rail r."""
        return self._ports_of[node]

    def reaches(self, node: str, target: str, rail: int = 0) -> bool:
        """Tell whether a host or a switch has a route to another host. A host has none to itself."""
        return self._routes.hops(node, target, rail) is not None

    def next_port(self, node: str, target: str, rail: int = 0) -> Port:
        """Return the port by which a node sends a packet for a host. Raises LookupError if it has no route."""
        return self.ports[self._routes.next_port(node, target, rail)]

    def path(self, source: str, target: str, rail: int = 0) -> tuple[Port, ...]:
        """Return the ports that a packet leaves on its way from one host to another."""
        ports = self.ports
        return tuple([ports[port] for port in self._routes.path(source, target, rail)])

    def side(self, port: Port) -> Literal["hosts", "switches"]:
        """Return who owns a port. A machine's ports are its own, though it is built as a switch."""
        return "hosts" if port.node in self._hosts or port.node in self._machines else "switches"

    def uplink(self, host: str, rail: int = 0) -> Link:
        """Return the link by which a host's machine joins the network. Without machines, that is the host's own."""
        own = self.ports_of(host)[rail]
        outward = (port for port in self.ports_of(own.peer) if port.peer not in self._hosts)
        return next(outward, own).link if own.peer in self._machines else own.link

    def flow_limit_bps(self, source: str, target: str, rail: int = 0) -> float | None:
        """Return the hosts' limit on a connection between these two, if it can ever hold that back."""
        if not (limit_bps := self.host_model.flow_limit_bps):
            return None
        first, second = (self.ports_of(host)[rail].peer for host in (source, target))
        if first == second and first in self._machines:
            return None
        paths = (phase.path(source, target, rail) for _, phase in self.phases)
        fastest_bps = 8 * max(min(port.link.goodput_bytes_per_s for port in path) for path in paths)
        return limit_bps if limit_bps < fastest_bps else None

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Copy the topology without its cached ports and phases, which would still describe the old links."""
        copy = super().model_copy(update=update, deep=deep)
        for cached in copy.__dict__.keys() - type(self).model_fields.keys():
            del copy.__dict__[cached]
        return copy

    @cached_property
    def _hosts(self) -> frozenset[str]:
        return frozenset(self.hosts)

    @cached_property
    def _machines(self) -> frozenset[str]:
        return frozenset(self.machines)

    @cached_property
    def _ports_of(self) -> dict[str, tuple[Port, ...]]:
        ports: dict[str, list[Port]] = {node: [] for node in self.hosts + self.switches}
        for port in self.ports:
            ports[port.node].append(port)
        return {node: tuple(its) for node, its in ports.items()}

    @cached_property
    def _routes(self) -> Routes:
        return routes_of(self.hosts, self.switches, tuple((link.a, link.b) for link in self.links), self.machines)


Method = Literal["netem", "relay"]


class Impairment(Record):
    """The delay, jitter and loss of one hop, in real time and for each direction."""

    delay_s: float = Field(default=0, ge=0)
    jitter_s: float = Field(default=0, ge=0)
    """Each packet's delay is uniform within this much of `delay_s`, but none overtakes another."""
    loss: float = Field(default=0, ge=0, le=1)


class WireReport(Record):
    """What a wire has done with the packets of all hops since it was opened. A GSO packet counts once."""

    method: Method
    forwarded: int = 0
    lost: int = 0
    """The packets that were dropped on purpose."""
    overflowed: int = 0
    """The packets that were dropped by accident."""
    late_mean_s: float = 0
    """How much later than due packets left the relay, since `begin`. netem does not tell."""
    late_p99_s: float = 0
    late_max_s: float = 0
    failure: str | None = None
    """The reason if the relay died or stalled. The other figures are then the last that it gave."""

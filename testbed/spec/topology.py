"""A topology as a plain graph. Every link has two ports, one at each end, and each port has a queue."""

from collections import Counter, deque
from functools import cached_property

from testbed.spec.base import Record

ETHERNET_HEADER_BYTES = 14
TCP_IP_HEADER_BYTES = 52  # IPv4, TCP and its timestamp option


class Link(Record):
    a: str
    b: str
    rate_bps: float
    delay_s: float = 0.0
    """One-way, in each direction."""
    jitter_s: float = 0.0
    """Each packet's delay is drawn evenly from within this of `delay_s`. Packets stay in order."""
    loss: float = 0.0
    """The chance that a packet is lost, in each direction."""
    buffer_bytes: int | None = None
    """Of each class of each port. None is deeper than TCP ever fills."""
    mtu: int = 1500

    @property
    def payload_share(self) -> float:
        """TCP payload per byte that the shaper counts: 1448/1514 at an MTU of 1500."""
        return (self.mtu - TCP_IP_HEADER_BYTES) / (self.mtu + ETHERNET_HEADER_BYTES)

    @property
    def goodput_bytes_per_s(self) -> float:
        return self.rate_bps / 8 * self.payload_share


class LinkChange(Record):
    """New values for some links, from `at_s` after the timed iterations begin. None leaves a value as it is."""

    at_s: float
    links: tuple[int, ...]
    """Positions in the topology's links."""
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
    """In order of time."""

    @cached_property
    def phases(self) -> tuple[tuple[float, "Topology"], ...]:
        """The topology at the start, and then after each change, with the time at which it begins."""
        links = list(self.links)
        fixed = {"name": self.name, "hosts": self.hosts, "switches": self.switches}
        phases = [(0.0, Topology(**fixed, links=self.links))]
        for change in self.schedule:
            values = change.model_dump(exclude={"at_s", "links"}, exclude_none=True)
            for position in change.links:
                links[position] = links[position].model_copy(update=values)
            phases.append((change.at_s, Topology(**fixed, links=tuple(links))))
        return tuple(phases)

    @cached_property
    def ports(self) -> tuple[Port, ...]:
        """Two for each link, in the order of the links: end a, then end b."""
        used: Counter[str] = Counter()
        ports = []
        for link in self.links:
            for node, peer in ((link.a, link.b), (link.b, link.a)):
                ports.append(Port(node=node, interface=f"eth{used[node]}", peer=peer, link=link))
                used[node] += 1
        return tuple(ports)

    @cached_property
    def _ports_of(self) -> dict[str, list[Port]]:
        ports: dict[str, list[Port]] = {node: [] for node in self.hosts + self.switches}
        for port in self.ports:
            ports[port.node].append(port)
        return ports

    def path(self, source: str, target: str) -> tuple[Port, ...]:
        """The ports that a packet leaves on its way from one host to another."""
        paths: dict[str, tuple[Port, ...]] = {source: ()}
        frontier = deque([source])
        while target not in paths:
            node = frontier.popleft()
            for port in self._ports_of[node]:
                if port.peer not in paths:
                    paths[port.peer] = (*paths[node], port)
                    if port.peer in self.switches:
                        frontier.append(port.peer)
        return paths[target]


def star(name: str, hosts: int, *, rate_bps: float, delay_s: float) -> Topology:
    """Hosts around one switch. The delay is host to host, so each link has half of it."""
    names = tuple(f"h{index}" for index in range(hosts))
    links = tuple(Link(a=host, b="s0", rate_bps=rate_bps, delay_s=delay_s / 2) for host in names)
    return Topology(name=name, hosts=names, switches=("s0",), links=links)

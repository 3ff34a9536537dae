"""What a transfer asks of the network: which ports carry how much of it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from testbed.spec.topology import Port, Topology

GLOO_WINDOW_BYTES = 2 * 2**20
"""An all-reduce keeps at most two segments of 1 MiB in flight."""


class Route(NamedTuple):
    port_s_per_byte: dict[str, float]
    """For each port, how long it is busy for each byte of the transfer."""
    min_s_per_byte: float
    """What gloo's window allows over the round trip, however fast the ports are."""
    seconds_per_byte: float
    """On an otherwise idle network."""
    startup_s: float


def connections(kind: str, members: Sequence[int]) -> list[tuple[int, int, float]]:
    """Sender, receiver, and the payload between them for each byte of the transfer, as gloo sends it."""
    count = len(members)
    if kind == "all-reduce":
        return [(members[index], members[index - 1], 2 * (count - 1) / count) for index in range(count)]
    # A binomial tree from the first member. With two members that is a plain send.
    return [(members[index - 2 ** (index.bit_length() - 1)], members[index], 1.0) for index in range(1, count)]


class Routes:
    """The routes between one job's ranks."""

    def __init__(self, topology: Topology, hosts: Sequence[str]) -> None:
        self._topology = topology
        self._hosts = hosts
        self._known: dict[tuple[str, tuple[int, ...]], Route] = {}

    def path(self, source: int, target: int) -> tuple[Port, ...]:
        return self._topology.path(self._hosts[source], self._hosts[target])

    def of(self, kind: str, members: tuple[int, ...]) -> Route:
        if (kind, members) not in self._known:
            self._known[kind, members] = self._find(kind, members)
        return self._known[kind, members]

    def _find(self, kind: str, members: tuple[int, ...]) -> Route:
        load: defaultdict[str, float] = defaultdict(float)
        delay_s = 0.0
        pairs = connections(kind, members)
        for source, target, payload in pairs:
            path = self.path(source, target)
            delay_s = max(delay_s, sum(port.link.delay_s for port in path))
            for port in path:
                load[port.name] += payload / port.link.goodput_bytes_per_s
        if kind == "all-reduce":
            steps, window_s_per_byte = 2 * (len(members) - 1), pairs[0][2] * 2 * delay_s / GLOO_WINDOW_BYTES
        else:
            steps, window_s_per_byte = math.ceil(math.log2(len(members))), 0.0
        # Each step waits for the receiver's "ready" message, so it costs a round trip.
        return Route(dict(load), window_s_per_byte, max(window_s_per_byte, *load.values()), steps * 2 * delay_s)

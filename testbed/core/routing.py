"""Shortest paths by destination. The kernel's routes and the simulator's both come from here, so they agree.

Ports are numbers: link i has port 2i at its first end and port 2i + 1 at its second.
"""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class _Step:
    """The way from one switch towards the last switch before a target."""

    hops: int
    ports: tuple[int, ...]
    stride: int
    """The number of ways in which the switches before this one have already split the targets."""


class Routes:
    """The routes of a network. Hosts never forward, and each carries the traffic of rail r on its r-th link."""

    def __init__(
        self,
        hosts: Sequence[str],
        switches: Sequence[str],
        ends: Sequence[tuple[str, str]],
        machines: Collection[str] = (),
    ) -> None:
        self._index = {host: index for index, host in enumerate(hosts)}
        self._peer = [peer for a, b in ends for peer in (b, a)]
        self._ports: dict[str, list[int]] = {node: [] for node in (*hosts, *switches)}
        for port in range(len(self._peer)):
            self._ports[self._peer[port ^ 1]].append(port)
        self._steps: dict[str, dict[str, _Step]] = {}
        if machines:
            # Neighbouring machines take different paths, as single hosts would, and so do the GPUs of one.
            by_machine = itertools.groupby(hosts, key=lambda host: self._peer[self._ports[host][0]])
            for number, (_, gpus) in enumerate(by_machine):
                self._index |= {gpu: index for index, gpu in enumerate(gpus, number)}

    def hops(self, node: str, target: str, rail: int) -> int | None:
        """Count the links from a node to a target, or return None if there is no way."""
        arrival = self._rail_port(target, rail)
        if arrival is None or node == target:
            return None
        first = 0
        if node in self._index:
            port = self._rail_port(node, rail)
            if port is None:
                return None
            if port == arrival ^ 1:
                return 1
            node, first = self._peer[port], 1
        step = self._towards(self._peer[arrival]).get(node)
        return None if step is None else first + step.hops + 1

    def next_port(self, node: str, target: str, rail: int) -> int:
        if self.hops(node, target, rail) is None:
            raise LookupError(f"{node!r} has no route to {target!r} on rail {rail}")
        if node in self._index:
            return self._ports[node][rail]
        arrival = self._ports[target][rail]
        step = self._towards(self._peer[arrival])[node]
        if step.hops == 0:
            return arrival ^ 1
        # D-mod-k. Without the stride, a second tier would see only targets that agree modulo k, and use one port.
        return step.ports[self._index[target] // step.stride % len(step.ports)]

    def _rail_port(self, host: str, rail: int) -> int | None:
        ports = self._ports[host]
        return ports[rail] if host in self._index and 0 <= rail < len(ports) else None

    def _towards(self, last: str) -> dict[str, _Step]:
        if last not in self._steps:
            self._steps[last] = {} if last in self._index else self._search(last)
        return self._steps[last]

    def _search(self, last: str) -> dict[str, _Step]:
        hops = {last: 0}
        order = [last]
        for switch in order:
            for port in self._ports[switch]:
                peer = self._peer[port]
                if peer not in hops and peer not in self._index:
                    hops[peer] = hops[switch] + 1
                    order.append(peer)
        strides = dict.fromkeys(order, 1)
        steps = {}
        for switch in reversed(order):
            ports = tuple(port for port in self._ports[switch] if hops.get(self._peer[port]) == hops[switch] - 1)
            steps[switch] = _Step(hops[switch], ports, strides[switch])
            for port in ports:
                peer = self._peer[port]
                strides[peer] = max(strides[peer], strides[switch] * len(ports))
        return steps

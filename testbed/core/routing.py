"""Shortest paths by destination. The kernel's routes and the simulator's both come from here, so they agree.

Ports are numbers: link i has port 2i at its first end and port 2i + 1 at its second.
"""

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple


class _Step(NamedTuple):
    """The way from one switch towards the last switch before a target."""

    hops: int
    ports: tuple[int, ...]
    stride: int
    """The number of ways in which the switches before this one have already split the targets."""


_ARRIVED = _Step(0, (), 1)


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
        between = {
            each: [port for port in self._ports[each] if self._peer[port] not in self._index] for each in switches
        }
        self._stubs = {
            switch: ports[0]
            for switch, ports in between.items()
            if len(ports) == 1 and len(between[self._peer[ports[0]]]) > 1
        }
        self._trunks = {
            switch: [(port, self._peer[port]) for port in ports if self._peer[port] not in self._stubs]
            for switch, ports in between.items()
        }
        self._steps: dict[str, dict[str, _Step]] = {}
        self._paths: dict[tuple[str, str, int], tuple[int, ...]] = {}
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
        step = self._step(node, self._peer[arrival])
        return None if step is None else first + step.hops + 1

    def next_port(self, node: str, target: str, rail: int) -> int:
        if self.hops(node, target, rail) is None:
            raise LookupError(f"{node!r} has no route to {target!r} on rail {rail}")
        return self._next_port(node, target, rail)

    def path(self, source: str, target: str, rail: int) -> tuple[int, ...]:
        """List the ports that a packet leaves on its way. Raises LookupError if there is no way."""
        if (known := self._paths.get((source, target, rail))) is None:
            ports = [] if source == target else [self.next_port(source, target, rail)]
            while ports and (node := self._peer[ports[-1]]) != target:
                ports.append(self._next_port(node, target, rail))
            known = self._paths[source, target, rail] = tuple(ports)
        return known

    def hosts_apart(self) -> list[str]:
        """List the first of each set of hosts that hang on the same switches, and so are equally far away."""
        first: dict[str | tuple[str, ...], str] = {}
        for host in self._index:
            peers = tuple(self._peer[port] for port in self._ports[host])
            first.setdefault(host if any(peer in self._index for peer in peers) else peers, host)
        return list(first.values())

    def _next_port(self, node: str, target: str, rail: int) -> int:
        if node in self._index:
            return self._ports[node][rail]
        arrival = self._ports[target][rail]
        step = self._step(node, self._peer[arrival])
        assert step
        if step.hops == 0:
            return arrival ^ 1
        # D-mod-k. Without the stride, a second tier would see only targets that agree modulo k, and use one port.
        return step.ports[self._index[target] // step.stride % len(step.ports)]

    def _rail_port(self, host: str, rail: int) -> int | None:
        ports = self._ports[host]
        return ports[rail] if host in self._index and 0 <= rail < len(ports) else None

    def _step(self, switch: str, last: str) -> _Step | None:
        """The way from a switch towards the last one before a target, or None if there is none.

        A stub is a switch with a single link to the others, as a machine has. No path leads through one, so the
        search leaves them out, and one search serves all the stubs that hang on a switch.
        """
        if switch in self._index or last in self._index:
            return None
        if switch == last:
            return _ARRIVED
        if (port := self._stubs.get(switch)) is not None:
            onward = self._step(self._peer[port], last)
            return onward and _Step(onward.hops + 1, (port,), 1)
        if (port := self._stubs.get(last)) is not None:
            if switch == self._peer[port]:
                return _Step(1, (port ^ 1,), 1)
            step = self._step(switch, self._peer[port])
            return step and _Step(step.hops + 1, step.ports, step.stride)
        if last not in self._steps:
            self._steps[last] = self._search(last)
        return self._steps[last].get(switch)

    def _search(self, last: str) -> dict[str, _Step]:
        hops = {last: 0}
        order = [last]
        nearer: dict[str, list[int]] = {last: []}
        for switch in order:
            further = hops[switch] + 1
            for port, peer in self._trunks[switch]:
                if peer not in hops:
                    hops[peer], nearer[peer] = further, [port ^ 1]
                    order.append(peer)
                elif hops[peer] == further:
                    nearer[peer].append(port ^ 1)
        strides = dict.fromkeys(order, 1)
        steps = {}
        for switch in reversed(order):
            ports = tuple(sorted(nearer[switch]))
            steps[switch] = _Step(hops[switch], ports, strides[switch])
            stride = strides[switch] * len(ports)
            for port in ports:
                if stride > strides[peer := self._peer[port]]:
                    strides[peer] = stride
        return steps


@functools.lru_cache(maxsize=4)
def routes_of(
    hosts: tuple[str, ...],
    switches: tuple[str, ...],
    ends: tuple[tuple[str, str], ...],
    machines: tuple[str, ...] = (),
) -> Routes:
    """The routes of a network, shared by all its copies that differ only in their links' settings."""
    return Routes(hosts, switches, ends, machines)

"""Merge the ports that every route loads alike, so that sharing the links costs no more on a large network.

A ring of a thousand ranks crosses thousands of ports, but puts only a few different loads on them. Ports with the
same load from every route fill up together, so one of them can stand for all, and no speed changes.
"""

from collections import defaultdict
from collections.abc import Mapping

from testbed.collectives.routes import Route

_UNUSED = -1


class MergedPorts:
    """The ports of all routes so far, in numbered sets. A new route splits each set that it loads unevenly."""

    def __init__(self) -> None:
        self._set_of: dict[str, int] = {}
        self._sizes: list[int] = []
        self._users: list[list[dict[int, float]]] = []
        """For each set, the loads of the routes that cross it."""
        self._known: dict[int, tuple[Route, dict[int, float]]] = {}
        """Each route by its identity. It is kept, so that no other object can take that."""

    def of(self, route: Route) -> Mapping[int, float]:
        """The route's seconds for each byte on each set of ports. The answer is kept up to date as sets split."""
        if id(route) not in self._known:
            self._known[id(route)] = route, self._add(route)
        return self._known[id(route)][1]

    def _add(self, route: Route) -> dict[int, float]:
        alike: defaultdict[tuple[int, float], list[str]] = defaultdict(list)
        for port, seconds in route.port_s_per_byte.items():
            alike[self._set_of.get(port, _UNUSED), seconds].append(port)
        load: dict[int, float] = {}
        for (number, seconds), ports in alike.items():
            if number == _UNUSED or len(ports) < self._sizes[number]:
                number = self._split(number, ports)
            load[number] = seconds
            self._users[number].append(load)
        return load

    def _split(self, old: int, ports: list[str]) -> int:
        """Move these ports from their set to a new one, and return its number."""
        new = len(self._sizes)
        self._set_of |= dict.fromkeys(ports, new)
        self._sizes.append(len(ports))
        self._users.append([])
        if old != _UNUSED:
            self._sizes[old] -= len(ports)
            self._users[new] += self._users[old]
            for load in self._users[new]:
                load[new] = load[old]
        return new

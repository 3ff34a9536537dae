"""Transfers as fluids: strict priority between levels, and weighted shares for the classes of a level."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from testbed.model.routes import Route


@dataclass(slots=True, eq=False)
class Stream:
    route: Route
    connection: Hashable
    """Streams on one connection split its share."""
    bytes_left: float
    """Of its load on the ports, which under measured costs can exceed its size."""
    most_bytes_per_s: float = math.inf
    payload: float = 1.0
    """The bytes on one connection for each byte of its load."""
    level: int = 0
    group: int | None = None
    """Connections of one level and group split one class's share. None is a class of its own."""
    weight: float = 1.0
    bytes_per_s: float = 0.0


def share(streams: Sequence[Stream]) -> None:
    """Set every stream's speed."""
    if _share_one_route(streams):
        return
    free = {port: 1.0 for stream in streams for port in stream.route.port_s_per_byte}
    for level in sorted({stream.level for stream in streams}):
        _fill(_claims([stream for stream in streams if stream.level == level]), free)


def _share_one_route(streams: Sequence[Stream]) -> bool:
    """The usual case, for which `_fill` gives the same speeds more slowly. False if this is not that case."""
    route, top = streams[0].route, streams[0].level
    sharing: dict[Hashable, int] = {}
    for stream in streams:
        # Streams of one route belong to one job, so their classes are alike.
        if stream.route is not route or stream.most_bytes_per_s < math.inf:
            return False
        if stream.level < top:
            top, sharing = stream.level, {}
        if stream.level == top:
            sharing[stream.connection] = sharing.get(stream.connection, 0) + 1
    each = 1 / (route.seconds_per_byte * len(sharing))
    for stream in streams:
        stream.bytes_per_s = each / sharing[stream.connection] if stream.level == top else 0.0
    return True


def _claims(streams: list[Stream]) -> dict[Stream, float]:
    """The speeds of the streams of one level relative to each other, where they compete."""
    classes: dict[Hashable, dict[Hashable, list[Stream]]] = {}
    for stream in streams:
        key = stream.connection if stream.group is None else stream.group
        classes.setdefault(key, {}).setdefault(stream.connection, []).append(stream)
    return {
        stream: stream.weight / len(connections) / len(siblings) / stream.route.payload
        for connections in classes.values()
        for siblings in connections.values()
        for stream in siblings
    }


def _fill(claims: dict[Stream, float], free: dict[str, float]) -> None:
    """Max-min fairness: speed all streams up together, and stop each when a port or its window is full."""
    for stream in claims:
        stream.bytes_per_s = 0.0
    while claims:
        demand: dict[str, float] = {}
        for stream, claim in claims.items():
            for port, seconds in stream.route.port_s_per_byte.items():
                demand[port] = demand.get(port, 0.0) + seconds * claim
        step = min(
            *(free[port] / seconds for port, seconds in demand.items()),
            *((stream.most_bytes_per_s - stream.bytes_per_s) / claim for stream, claim in claims.items()),
        )
        for stream, claim in claims.items():
            stream.bytes_per_s += step * claim
        for port, seconds in demand.items():
            left = free[port] - step * seconds
            free[port] = left if left > 1e-9 else 0.0
        claims = {
            stream: claim
            for stream, claim in claims.items()
            if stream.bytes_per_s < stream.most_bytes_per_s * (1 - 1e-9)
            and all(free[port] for port in stream.route.port_s_per_byte)
        }

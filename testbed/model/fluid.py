"""Transfers as fluids: strict priority between levels, and equal shares for the connections of a level."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from testbed.model.routes import Route


@dataclass(slots=True, eq=False)
class Stream:
    route: Route
    connection: Hashable
    """Streams on one connection split its share."""
    level: int
    bytes_left: float
    bytes_per_s: float = 0.0


def share(streams: Sequence[Stream]) -> None:
    """Set every stream's speed."""
    if _share_one_route(streams):
        return
    free = {port: 1.0 for stream in streams for port in stream.route.port_s_per_byte}
    for level in sorted({stream.level for stream in streams}):
        _fill([stream for stream in streams if stream.level == level], free)


def _share_one_route(streams: Sequence[Stream]) -> bool:
    """The usual case, for which `_fill` gives the same speeds more slowly. False if this is not that case."""
    route, top = streams[0].route, streams[0].level
    if route.min_s_per_byte:
        return False
    sharing: dict[Hashable, int] = {}
    for stream in streams:
        if stream.route is not route:
            return False
        if stream.level < top:
            top, sharing = stream.level, {}
        if stream.level == top:
            sharing[stream.connection] = sharing.get(stream.connection, 0) + 1
    each = 1 / (route.seconds_per_byte * len(sharing))
    for stream in streams:
        stream.bytes_per_s = each / sharing[stream.connection] if stream.level == top else 0.0
    return True


def _fill(streams: list[Stream], free: dict[str, float]) -> None:
    """Max-min fairness: speed all streams up together, and stop each when a port or its window is full."""
    sharing = Counter(stream.connection for stream in streams)
    for stream in streams:
        stream.bytes_per_s = 0.0
    while streams:
        demand: dict[str, float] = {}
        for stream in streams:
            for port, seconds in stream.route.port_s_per_byte.items():
                demand[port] = demand.get(port, 0.0) + seconds / sharing[stream.connection]
        step = min(
            *(free[port] / seconds for port, seconds in demand.items()),
            *((_ceiling(stream) - stream.bytes_per_s) * sharing[stream.connection] for stream in streams),
        )
        for stream in streams:
            stream.bytes_per_s += step / sharing[stream.connection]
        for port, seconds in demand.items():
            left = free[port] - step * seconds
            free[port] = left if left > 1e-9 else 0.0
        streams = [
            stream
            for stream in streams
            if stream.bytes_per_s < _ceiling(stream) * (1 - 1e-9)
            and all(free[port] for port in stream.route.port_s_per_byte)
        ]


def _ceiling(stream: Stream) -> float:
    return 1 / stream.route.min_s_per_byte if stream.route.min_s_per_byte else math.inf

"""How long gloo's collectives take on links with a delay. The simulator and the schedulers both ask here."""

import math

SEGMENT_BYTES = 2**20
"""An all-reduce sends segments of at most this size, and keeps two in flight."""
GATHERS = ("all-gather", "direct-all-gather")
ONE_RING = ("all-gather", "reduce-scatter")
"""They go round once. The reduce-scatter is the testbed's own."""


def timing(
    kind: str, members: int, size: float, round_trip_s: float, link_s_per_byte: float
) -> tuple[float, float]:
    """A transfer's time beyond that of its busiest port, and the most bytes per second that its window allows.

    Every message waits for the receiver's "ready", so it costs a round trip unless its receive is posted ahead.
    In a chain of tree steps most are, as each node waits for its parent or its children anyway.
    """
    rounds, depth = math.ceil(math.log2(members)), members.bit_length() - 1
    if kind == "tree-broadcast":
        # A node sends to all its children at once, so none can forward until all have been served.
        waits = _fan_out(0, members) - rounds
        return depth * round_trip_s / 2 + waits * size * link_s_per_byte, math.inf
    if not round_trip_s or not size or kind in ("push", "pull"):
        return 0.0, math.inf
    if kind == "tree-reduce":
        return depth * round_trip_s / 2, math.inf
    if kind == "direct-all-gather":
        return round_trip_s, math.inf
    if kind != "all-reduce":
        return (members - 1 if kind in ONE_RING else rounds) * round_trip_s, math.inf
    segments = members * max(2, math.ceil(size / SEGMENT_BYTES / members))
    segment_s = size / segments * link_s_per_byte
    windows = (members - 1) / members * segments
    # The pipeline drains at the end of each of the two halves.
    return 2 * min(round_trip_s, segment_s), size / (windows * (round_trip_s + segment_s))


def busiest_port(kind: str, members: int) -> float:
    """The bytes that it carries for each byte of the transfer, where every host has a link to one switch."""
    others = (members - 1) / members
    if kind in GATHERS + ONE_RING:
        return others
    return 2 * others if kind == "all-reduce" else math.ceil(math.log2(members))


def alone_s(kind: str, members: int, size: float, round_trip_s: float, link_s_per_byte: float) -> float:
    startup_s, most_bytes_per_s = timing(kind, members, size, round_trip_s, link_s_per_byte)
    return startup_s + size * max(busiest_port(kind, members) * link_s_per_byte, 1 / most_bytes_per_s)


def children(position: int, members: int) -> list[int]:
    """In a binomial tree from position 0."""
    steps = (2**power for power in range(position.bit_length(), members.bit_length()))
    return [position + step for step in steps if position + step < members]


def parent(position: int) -> int:
    return position - (1 << (position.bit_length() - 1))


def _fan_out(position: int, members: int) -> int:
    below = children(position, members)
    return len(below) + max((_fan_out(child, members) for child in below), default=0)

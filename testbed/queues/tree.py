"""A port's HTB tree as data: what is asked of the kernel, and what is read back from it."""

from typing import NamedTuple

from testbed.spec.base import Record


class Flow(NamedTuple):
    """One direction of a TCP connection."""

    source: str
    source_port: int
    target: str
    target_port: int


class Shaper(Record):
    """How fast a port sends, and how much each of its classes holds."""

    rate_bps: float
    buffer_bytes: int


class Leaf(Record):
    flow: Flow | None
    """None for the default class, which takes all other traffic."""
    level: int


class LeafState(Leaf):
    buffer_bytes: int
    sent_bytes: int
    drops: int


class TreeState(Record):
    rate_bps: float
    burst_bytes: int
    quantum_bytes: int
    sent_bytes: int
    """All that left the port, with the headers of every segment."""
    sent_packets: int
    drops: int
    leaves: tuple[LeafState, ...]
    """The default class, then each flow in the order in which it was found."""

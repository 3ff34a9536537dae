"""A port's HTB tree as data: what is asked of the kernel, and what is read back from it."""

import socket
from typing import NamedTuple

from testbed.spec.base import Record


class Flow(NamedTuple):
    """One direction of a TCP connection."""

    source: str
    source_port: int
    target: str
    target_port: int

    @classmethod
    def unpacked(cls, source: bytes, target: bytes, source_port: int, target_port: int) -> "Flow":
        """From the fields in the order of a packet's headers."""
        return cls(socket.inet_ntoa(source), source_port, socket.inet_ntoa(target), target_port)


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


class Counters(Record):
    sent_bytes: int
    unranked_bytes: int
    """Those that went through the default class."""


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

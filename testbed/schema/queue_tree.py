"""A port's HTB tree as data: what is asked of the kernel, and what is read back from it."""

import socket
from typing import NamedTuple

from pydantic import Field

from testbed.core.record import Record

QUANTUM_BYTES = 72 * 1024
"""A class's turn. It must hold the largest GSO packet with its segments' headers, or turns stop being equal."""
BURST_S = 0.001
"""A shaper keeps tokens for this long, to make up for a late timer. An idle port sends as much at once."""
BURST_PACKETS = 2
"""It keeps tokens for at least this many packets.

A "ready" message waits behind a whole GSO packet at each port, where a real link would make it wait for one
segment. That leaves gaps in a ring, and these tokens let the link make up for them.
"""


class Flow(NamedTuple):
    """One direction of a TCP connection."""

    source: str
    source_port: int
    target: str
    target_port: int

    @classmethod
    def unpacked(cls, source: bytes, target: bytes, source_port: int, target_port: int) -> "Flow":
        """Make a flow from its fields, in the order of a packet's headers."""
        return cls(socket.inet_ntoa(source), source_port, socket.inet_ntoa(target), target_port)


class Shaper(Record):
    """How fast a port sends, and how much each of its classes holds."""

    rate_bps: float
    buffer_bytes: int
    packet_bytes: int = 1514
    """The usual size of a queued packet, for the qdiscs whose limits count packets."""
    burst_s: float = BURST_S
    burst_packets: int = BURST_PACKETS
    ecn_bytes: int = 0
    """The backlog of a class from which it marks arriving packets, or 0 if none marks."""

    @property
    def buffer_packets(self) -> int:
        return max(2, self.buffer_bytes // self.packet_bytes)


class Qdisc(Record):
    """One of the kernel's own qdiscs, under the shaper."""

    kind: str
    options: dict[str, int] = {}  # noqa: RUF012 - pydantic copies defaults


class Leaf(Record):
    """A class, and the flow, mark or job whose packets it takes. The first leaf takes all other traffic."""

    flow: Flow | None
    level: int
    mark: int | None = None
    job: int | None = None
    weight: float = 1.0
    """The length of the class's turn, in quanta. It is at least 1."""


class LeafState(Leaf):
    buffer_bytes: int
    """The size of the class's buffer, or 0 where a qdisc with limits of its own holds the packets."""
    sent_bytes: int
    drops: int
    ecn_bytes: int = Field(default=0, exclude_if=lambda size: not size)
    """The backlog from which the class marks arriving packets, or 0 if it has no such threshold."""
    ecn_marks: int = Field(default=0, exclude_if=lambda marks: not marks)


class Counters(Record):
    sent_bytes: int
    unranked_bytes: int
    """The bytes that went through the default class of a queue that sorts by flow or by job."""


class TreeState(Record):
    rate_bps: float
    burst_bytes: int
    quantum_bytes: int
    sent_bytes: int
    """All bytes that left the port, with the headers of every segment."""
    sent_packets: int
    drops: int
    leaves: tuple[LeafState, ...]
    """The default class, then the others in the order in which they were added."""
    unranked_bytes: int = 0
    qdisc: Qdisc | None = None
    thresholds_bytes: tuple[int, ...] = ()
    """The real sizes at which the kernel demotes a flow."""
    ecn_marks: int = Field(default=0, exclude_if=lambda marks: not marks)
    """The packets that got ECN's mark. A GSO packet counts once, as it does among the drops."""

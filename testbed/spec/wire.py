"""What a wire is told, and what it reports. Both are part of the stored format."""

from typing import Literal

from pydantic import Field

from testbed.spec.base import Record

Method = Literal["netem", "relay"]


class Impairment(Record):
    """In real time, and for each direction."""

    delay_s: float = Field(default=0, ge=0)
    jitter_s: float = Field(default=0, ge=0)
    """Each packet's delay is uniform within this much of `delay_s`, but none overtakes another."""
    loss: float = Field(default=0, ge=0, le=1)


class WireReport(Record):
    """Packets on all hops since the wire was opened. A GSO packet counts once."""

    method: Method
    forwarded: int = 0
    lost: int = 0
    """Dropped on purpose."""
    overflowed: int = 0
    """Dropped by accident."""
    late_mean_s: float = 0
    """How much later than due packets left the relay, since `begin`. netem does not tell."""
    late_p99_s: float = 0
    late_max_s: float = 0
    failure: str | None = None
    """Set if the relay died or stalled. The other figures are then the last that it gave."""

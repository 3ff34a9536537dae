"""What a result says of a capture. docs/capture.md describes it.

What `analyze` finds in a capture, and prints with --json. docs/capture.md describes it.
"""

from typing import Literal

from testbed.core.record import Record
from testbed.schema.scaling import Scaling


class Capture(Record):
    """The packets that left the hosts in one run. The file is in real time and bytes, and so scaled."""

    file: str = ""
    """Relative to the result's folder."""
    packets: int
    """A GSO packet counts once."""
    dropped: int
    """By the kernel, because the capture did not keep up. They crossed the links all the same."""
    left_out: int
    """After the file had reached its limit."""
    limit_bytes: int
    origin_ns: int
    """The packets' timestamp at which the timelines begin."""
    marks_s: tuple[float, ...] = ()
    """The first job's timed iterations lie between these, in the time of the timelines."""
    time_change: float | None = None
    """Iteration time with capture over that of the same run without, less 1. For `exec`, that of an all-reduce."""

    @property
    def gaps(self) -> list[str]:
        """What the file lacks, in words."""
        dropped = f"the capture dropped {self.dropped:,} packets"
        full = (
            f"the capture reached its limit of {self.limit_bytes / 1e6:g} MB, and lacks the last {self.left_out:,}"
        )
        return [dropped] * bool(self.dropped) + [f"{full} packets"] * bool(self.left_out)


class Volume(Record):
    packets: int
    """As captured, so a GSO packet counts once."""
    segments: int
    """As a wire carries them."""
    payload_bytes: int
    wire_bytes: int
    """With the Ethernet, IP and TCP headers of every segment."""
    retransmissions: int
    """Packets with bytes that had been seen before."""
    retransmitted_bytes: int
    late_packets: int
    """They filled a gap: they were overtaken, or sent again after a loss ahead of the capture."""


class FlowVolume(Volume):
    source: str
    source_port: int
    target: str
    target_port: int


class PairVolume(Record):
    source: str
    target: str
    payload_bytes: int
    retransmitted_bytes: int


class CollectiveCount(Record):
    kind: str
    count: int
    members: int | None
    """None if the capture holds only a part of the ring, or of an all-to-all's pairs."""
    size_bytes: int | None
    """None if the capture does not tell."""
    link_bytes: int | None
    """The most that one member sent to another. None if headers were missed."""


class Gloo(Record):
    """Of the whole file, and never scaled."""

    headers: int
    unread_bytes: int
    """In gloo's streams, after a header that the capture does not hold."""
    collectives: tuple[CollectiveCount, ...]


class Analysis(Record):
    """With a `scaling`, bytes and times are the scenario's own. Counts of packets are always as captured."""

    file: str
    policy: str | None = None
    repeat: int | None = None
    scaling: Scaling | None = None
    trusted: bool | None = None
    """Whether the run was. None for a file that is part of no result."""
    complete: bool
    """False if the file is cut off or damaged, or is known to lack packets."""
    notes: tuple[str, ...]
    file_packets: int
    dropped: int | None
    """By the capture. None if that is not recorded."""
    other_packets: int
    """Those of the whole file that are not TCP, or cannot be read."""
    duration_s: float
    tcp: Volume
    missing_bytes: int
    """Of the whole file: sequence numbers that no packet covers."""
    matrix: tuple[PairVolume, ...]
    flows: tuple[FlowVolume, ...]
    """The largest first."""
    throughput_step_s: float
    throughput_gbit: tuple[float, ...]
    """Of all TCP payload."""
    period_ms: float | None
    period_strength: float | None
    iterations: int | None
    """The whole ones that `predictability` rests on."""
    iteration_ms: float | None = None
    """The mean that the ranks measured, for a run of `compare`."""
    on_share: float | None
    predictability: float | None
    gloo: Gloo


class Analyses(Record):
    format: Literal[1] = 1
    kind: Literal["analyze"] = "analyze"
    captures: tuple[Analysis, ...]
    problems: tuple[str, ...]
    """Each names a capture that could not be read, and says why."""

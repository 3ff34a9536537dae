"""Scaling: how the scenario's time and bytes map to the emulation's."""

import math

from testbed.core.record import Record

VALUE_BYTES = 4
MAX_PACKET_BYTES = 2**16
_MIN_PACKET_BYTES = 2**15


class Scaling(Record):
    slow: float = 1.0
    """Compute times are multiplied by this, and rates and results divided."""
    thin: float = 1.0
    """Bytes, rates and buffers are divided by this."""

    def rate_bps(self, scenario_bps: float) -> float:
        return scenario_bps / (self.slow * self.thin)

    def backlog(self, scenario_bytes: int, largest_packet_bytes: int = MAX_PACKET_BYTES) -> tuple[int, int]:
        """Return a connection's thinned backlog as a number of GSO packets, and their size.

        It is exact while it holds one of the smallest packets. Smaller ones would cost too much CPU.
        """
        size = scenario_bytes / self.thin
        packets = math.ceil(size / largest_packet_bytes)
        least_bytes = min(_MIN_PACKET_BYTES, largest_packet_bytes) if packets == 1 else 0
        return packets, max(round(size / packets), least_bytes)

    def __str__(self) -> str:
        return f"--slow {self.slow:g} --thin {self.thin:g}"


def thinned_values(size: int, thin: float) -> int:
    """Return how many float32 values stand for this many bytes of the scenario."""
    return max(1, round(size / VALUE_BYTES / thin))

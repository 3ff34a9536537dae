"""gloo's own all-reduce: a reduce-scatter and then an all-gather, in segments around a ring."""

import math
from collections.abc import Sequence

from testbed.collectives.base import SEGMENT_BYTES, AllReduce, Edge, Tensor, Timing, Transport, Wait


class RingAllReduce(AllReduce):
    def run(self, transport: Transport, tensor: Tensor) -> Wait:
        return transport.all_reduce(tensor)

    def edges(self, members: Sequence[int]) -> list[Edge]:
        """Unlike gloo's other rings, this one sends to the previous member."""
        payload = self.bus_factor(len(members))
        return [Edge(members[index], members[index - 1], payload) for index in range(len(members))]

    def round_trips(self, members: int) -> int:
        return 2 * (members - 1)

    def timing(self, members: int, size: float, round_trip_s: float, link_s_per_byte: float) -> Timing:
        """Two segments are in flight in each round trip, which bounds its speed."""
        if not round_trip_s or not size:
            return Timing(0.0)
        segments = members * max(2, math.ceil(size / SEGMENT_BYTES / members))
        segment_s = size / segments * link_s_per_byte
        windows = (members - 1) / members * segments
        # The pipeline drains at the end of each of the two halves.
        return Timing(2 * min(round_trip_s, segment_s), size / (windows * (round_trip_s + segment_s)))

    def least_segments(self, members: int) -> int:
        return 4 * (members - 1)

"""The collectives that go around a ring."""

import math
from collections.abc import Sequence

from testbed.collectives.base import (
    SEGMENT_BYTES,
    AllGather,
    AllReduce,
    Edge,
    InParts,
    ScatteredSum,
    Tensor,
    Timing,
    Transport,
    Wait,
)


class RingAllReduce(AllReduce):
    """gloo's own all-reduce is a reduce-scatter and then an all-gather, in segments."""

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


class _OnceRound(InParts):
    flow = "once round"

    def edges(self, members: Sequence[int]) -> list[Edge]:
        payload = self.bus_factor(len(members))
        return [Edge(members[index - 1], members[index], payload) for index in range(len(members))]

    def round_trips(self, members: int) -> int:
        return members - 1


class RingAllGather(_OnceRound, AllGather):
    """gloo's own all-gather needs its members in their lane's order."""

    copies_result = True

    def run(self, transport: Transport, tensor: Tensor) -> Wait:
        return transport.all_gather(tensor)

    def least_segments(self, members: int) -> int:
        return 2 * (members - 1)


class ReduceScatter(_OnceRound, ScatteredSum):
    """This is made of sends, since gloo's own reduce-scatter is a whole all-reduce."""

    def run(self, transport: Transport, tensor: Tensor) -> Wait:
        own, members = transport.position, transport.members

        def go_round() -> None:
            parts = tensor.chunk(members)
            arriving = [transport.spare(parts[0]) for _ in range(members - 1)]
            receives = [transport.receive(part, (own - 1) % members, step) for step, part in enumerate(arriving)]
            sends = []
            for step, arrive in enumerate(receives):
                sends.append(transport.send(parts[(own - 1 - step) % members], (own + 1) % members, step))
                arrive()
                parts[(own - 2 - step) % members].add_(arriving[step])
            for leave in sends:
                leave()

        return go_round

    def least_segments(self, members: int) -> int:
        return members - 1

"""The two halves of a pipelined ring's all-reduce, as collectives of their own.

After the first, each member holds the sum of its own part. The second passes those sums round. Both are made of
sends whose receives are posted ahead, since on two ranks gloo's own all-gather takes 1.5 times the wire time.

A lane runs them in order, so the second may be started on a tensor whose first half is still under way.
Each posts nothing until its turn, or their "ready" messages would add up to what a queue takes for bulk data.
"""

import statistics
from collections.abc import Sequence
from typing import Self

from testbed.collectives.base import AllGather, Edge, InParts, ScatteredSum, Tensor, Timing, Transport, Wait
from testbed.collectives.pipelined import SLICES, go_round, ring_edges, waits


class Half(InParts):
    """Its variant is its number of channels, so that it can have as many as the all-reduce that it replaces."""

    at_once = 1
    all_reduce_share = 0.5
    flow = "halves"

    def __init__(self, channels: int = 1) -> None:
        self.channels = self.channels_of_edge = channels

    def varied(self, variant: int) -> Self:
        return type(self)(variant)

    def edges(self, members: Sequence[int]) -> list[Edge]:
        return ring_edges(members, self.bus_factor(len(members)))

    def round_trips(self, members: int) -> int:
        return members - 1

    def typical_trip_s(self, trips_s: Sequence[float]) -> float:
        return statistics.fmean(trips_s)

    def timing(self, members: int, size: float, round_trip_s: float, link_s_per_byte: float) -> Timing:
        return waits(members - 1, size * link_s_per_byte / members, round_trip_s)

    def least_segments(self, members: int) -> int:
        return (members - 1) * self.channels * SLICES


class FirstHalf(Half, ScatteredSum):
    spare_share = 1.0

    def run(self, transport: Transport, tensor: Tensor) -> Wait:
        ring, spare = range(transport.members), transport.spare(tensor)
        return lambda: go_round(transport, ring, tensor, spare, range(len(ring) - 1), self.channels)()


class SecondHalf(Half, AllGather):
    def run(self, transport: Transport, tensor: Tensor) -> Wait:
        ring, steps = range(transport.members), range(transport.members - 1, 2 * transport.members - 2)
        return lambda: go_round(transport, ring, tensor, tensor, steps, self.channels)()

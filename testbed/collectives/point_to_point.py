"""Messages from the first of two members to the second.

Those from one member to another on one lane are sent one after the other, and must be started in the same order at
both ends.
"""

from collections.abc import Sequence

from testbed.collectives.base import Algorithm, Edge, Outcome, Tensor, Timing, Transport, Wait


class Pull(Algorithm):
    """The second member ends with the values of the first."""

    point_to_point = True

    def result(self, position: int, members: int) -> Outcome:
        return {0: [(0, 0)]}

    def bus_factor(self, members: int) -> float:
        return 1.0

    def run(self, transport: Transport, tensor: Tensor) -> Wait:
        return transport.receive(tensor, 0) if transport.position else transport.send(tensor, 1)

    def edges(self, members: Sequence[int]) -> list[Edge]:
        return [Edge(members[0], members[1], 1.0)]

    def round_trips(self, members: int) -> int:
        return 1

    def timing(self, members: int, size: float, round_trip_s: float, link_s_per_byte: float) -> Timing:
        """The receive is posted ahead, so the sender need not wait."""
        return Timing(0.0)


class Push(Pull):
    """The second member adds the values of the first to its own."""

    adds_to_receiver = True

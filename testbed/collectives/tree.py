"""Broadcasts and a reduce, along a binomial tree whose root is the first member.

In a chain of such steps most receives are posted ahead, as each node waits for its parent or its children anyway.
Each level of the tree then costs only half a round trip.
"""

from collections.abc import Sequence

from testbed.collectives.base import Algorithm, Edge, Outcome, Tensor, Timing, Transport, Wait


class Broadcast(Algorithm):
    """After gloo's own broadcast, every member has the values of the first."""

    runs_ahead = True

    def result(self, position: int, members: int) -> Outcome:
        return {0: [(0, 0)]}

    def run(self, transport: Transport, tensor: Tensor) -> Wait:
        return transport.broadcast(tensor)

    def edges(self, members: Sequence[int]) -> list[Edge]:
        return [Edge(members[parent(index)], members[index], 1.0) for index in range(1, len(members))]

    def round_trips(self, members: int) -> int:
        return _rounds(members)


class TreeBroadcast(Broadcast):
    """The same broadcast, timed for when the next step waits for it, so that it cannot overlap with another."""

    def timing(self, members: int, size: float, round_trip_s: float, link_s_per_byte: float) -> Timing:
        # A node sends to all its children at once, so none can forward until all have been served.
        waits = _fan_out(0, members) - _rounds(members)
        return Timing(_depth(members) * round_trip_s / 2 + waits * size * link_s_per_byte)


class TreeReduce(Algorithm):
    """The first member ends with the sum. It is made of sends and receives, as gloo's own reduce is a ring."""

    def result(self, position: int, members: int) -> Outcome:
        return {} if position else {0: [(member, 0) for member in range(members)]}

    def run(self, transport: Transport, tensor: Tensor) -> Wait:
        own = transport.position
        arriving = {child: transport.spare(tensor) for child in reversed(children(own, transport.members))}
        receives = [(part, transport.receive(part, child)) for child, part in arriving.items()]

        def add_and_pass_on() -> None:
            for part, arrive in receives:
                arrive()
                tensor.add_(part)
            if own:
                transport.send(tensor, parent(own))()

        return add_and_pass_on

    def edges(self, members: Sequence[int]) -> list[Edge]:
        return [Edge(members[index], members[parent(index)], 1.0) for index in range(1, len(members))]

    def round_trips(self, members: int) -> int:
        return _rounds(members)

    def timing(self, members: int, size: float, round_trip_s: float, link_s_per_byte: float) -> Timing:
        return Timing(_depth(members) * round_trip_s / 2 if size else 0.0)


def parent(position: int) -> int:
    return position - (1 << (position.bit_length() - 1))


def children(position: int, members: int) -> list[int]:
    steps = (2**power for power in range(position.bit_length(), members.bit_length()))
    return [position + step for step in steps if position + step < members]


def _rounds(members: int) -> int:
    """How often the informed members must double, which is also the number of the root's children."""
    return (members - 1).bit_length()


def _depth(members: int) -> int:
    return members.bit_length() - 1


def _fan_out(position: int, members: int) -> int:
    """The most messages that the nodes on any path from this one to a leaf send in all."""
    below = children(position, members)
    return len(below) + max((_fan_out(child, members) for child in below), default=0)

"""The transfers in which every message goes straight to the member that needs it.

Single messages from one member to another on one lane are sent one after the other, and must be started in the same
order at both ends.
"""

import itertools
from collections.abc import Sequence

from testbed.collectives.base import (
    Algorithm,
    AllGather,
    Edge,
    InParts,
    Outcome,
    Tensor,
    Timing,
    Transport,
    Wait,
    wait_for_all,
)
from testbed.core.actions import Transfer


class Pull(Algorithm):
    """The second member ends with the values of the first."""

    point_to_point = True

    def result(self, position: int, members: int) -> Outcome:
        return {0: [(0, 0)]}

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


class _EveryPair(InParts):
    def edges(self, members: Sequence[int]) -> list[Edge]:
        return [Edge(source, target, 1 / len(members)) for source, target in itertools.permutations(members, 2)]

    def busiest_port(self, members: int) -> float:
        """A sum over the edges would round differently, and break ties with a ring by chance."""
        return self.bus_factor(members)


class DirectAllGather(_EveryPair, AllGather):
    def run(self, transport: Transport, tensor: Tensor) -> Wait:
        own, members = transport.position, transport.members
        parts = tensor.chunk(members)
        others = [(own + step) % members for step in range(1, members)]
        # The receives come first, so that their "ready" messages do not wait behind this member's own data.
        waits = [transport.receive(parts[other], other) for other in others]
        waits += [transport.send(parts[own], other) for other in others]
        return wait_for_all(waits)

    def round_trips(self, members: int) -> int:
        return 1

    def cost_in_all_reduces(self, members: int, ranks: int) -> float:
        """This all-gather has one round trip, but a message between every two members."""
        by_messages = (members - 1) * members / (4 * ranks * (ranks - 1))
        return max(super().cost_in_all_reduces(members, ranks), by_messages)


class AllToAll(_EveryPair):
    """gloo's own all-to-all has a slice from each member to each, row by row. Its size is all that one sends.

    A member's tensor has the parts that it sends, and then room for those that it receives.
    """

    uneven = True

    def result(self, position: int, members: int) -> Outcome:
        return {members + member: [(member, position)] for member in range(members)}

    def parts(self, members: int) -> int:
        return 2 * members

    def part_bytes(self, transfer: Transfer, position: int) -> list[int]:
        members = len(transfer.members)
        row, column = transfer.slices[position * members :][:members], transfer.slices[position::members]
        return [piece.stop - piece.start for piece in row + column]

    def run(self, transport: Transport, tensor: Tensor) -> Wait:
        return transport.all_to_all(tensor)

    def round_trips(self, members: int) -> int:
        return members - 1

    def messages(self, transfer: Transfer, rank: int) -> tuple[Transfer, ...]:
        """The messages are in gloo's order: a send and then a receive, with ever further members."""
        members, own = transfer.members, transfer.members.index(rank)
        pieces = dict(zip(itertools.product(members, repeat=2), transfer.slices, strict=True))
        return tuple(
            transfer._replace(name=f"{transfer.name}/{pair}", kind="pull", members=pair, slices=(pieces[pair],))
            for step in range(1, len(members))
            for pair in ((rank, members[(own + step) % len(members)]), (members[own - step], rank))
        )

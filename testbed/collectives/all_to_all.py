"""gloo's own all-to-all, in which every member has a message of its own size for each other one."""

import itertools
from collections.abc import Sequence

from testbed.collectives.base import Algorithm, Edge, Outcome, Tensor, Transport, Wait
from testbed.core.actions import Transfer


class AllToAll(Algorithm):
    """The transfer has a slice from each member to each, row by row.

    A member's tensor has the parts that it sends, and then room for those that it receives.
    """

    uneven = True

    def result(self, position: int, members: int) -> Outcome:
        return {members + member: [(member, position)] for member in range(members)}

    def bus_factor(self, members: int) -> float:
        return (members - 1) / members

    def parts(self, members: int) -> int:
        return 2 * members

    def part_bytes(self, transfer: Transfer, position: int) -> list[int]:
        members = len(transfer.members)
        row, column = transfer.slices[position * members :][:members], transfer.slices[position::members]
        return [piece.stop - piece.start for piece in row + column]

    def run(self, transport: Transport, tensor: Tensor) -> Wait:
        return transport.all_to_all(tensor)

    def edges(self, members: Sequence[int]) -> list[Edge]:
        """These are for each byte that one member holds, if it sends as much to every member."""
        return [Edge(source, target, 1 / len(members)) for source, target in itertools.permutations(members, 2)]

    def round_trips(self, members: int) -> int:
        return members - 1

    def messages(self, transfer: Transfer, rank: int) -> tuple[Transfer, ...]:
        """They are in gloo's order: a send and then a receive, with ever further members."""
        members, own = transfer.members, transfer.members.index(rank)
        pieces = dict(zip(itertools.product(members, repeat=2), transfer.slices, strict=True))
        return tuple(
            transfer._replace(name=f"{transfer.name}/{pair}", kind="pull", members=pair, slices=(pieces[pair],))
            for step in range(1, len(members))
            for pair in ((rank, members[(own + step) % len(members)]), (members[own - step], rank))
        )

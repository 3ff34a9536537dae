"""All-gathers: the tensor has an equal part for each member, and every member ends with each one's own."""

import itertools
from collections.abc import Sequence

from testbed.collectives.base import Algorithm, Edge, Outcome, Tensor, Transport, Wait, ring, wait_for_all


class AllGather(Algorithm):
    def result(self, position: int, members: int) -> Outcome:
        return {member: [(member, member)] for member in range(members)}

    def bus_factor(self, members: int) -> float:
        return (members - 1) / members

    def parts(self, members: int) -> int:
        return members

    def busiest_port(self, members: int) -> float:
        """A sum over the edges would round differently, and break ties between all-gathers by chance."""
        return self.bus_factor(members)


class RingAllGather(AllGather):
    """gloo's own, which goes once around a ring. Its members must be in their lane's order."""

    copies_result = True

    def run(self, transport: Transport, tensor: Tensor) -> Wait:
        return transport.all_gather(tensor)

    def edges(self, members: Sequence[int]) -> list[Edge]:
        return ring(members, self.bus_factor(len(members)))

    def round_trips(self, members: int) -> int:
        return members - 1

    def least_segments(self, members: int) -> int:
        return 2 * (members - 1)


class DirectAllGather(AllGather):
    """Every member sends its part straight to each other one."""

    def run(self, transport: Transport, tensor: Tensor) -> Wait:
        own, members = transport.position, transport.members
        parts = tensor.chunk(members)
        others = [(own + step) % members for step in range(1, members)]
        # The receives come first, so that their "ready" messages do not wait behind this member's own data.
        waits = [transport.receive(parts[other], other) for other in others]
        waits += [transport.send(parts[own], other) for other in others]
        return wait_for_all(waits)

    def edges(self, members: Sequence[int]) -> list[Edge]:
        return [Edge(source, target, 1 / len(members)) for source, target in itertools.permutations(members, 2)]

    def round_trips(self, members: int) -> int:
        return 1

    def cost_in_all_reduces(self, members: int, ranks: int) -> float:
        """It has one round trip, but a message between every two members."""
        by_messages = (members - 1) * members / (4 * ranks * (ranks - 1))
        return max(super().cost_in_all_reduces(members, ranks), by_messages)

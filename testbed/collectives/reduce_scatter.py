"""A reduce-scatter from sends and receives, once around a ring. gloo's own is a whole all-reduce."""

from collections.abc import Sequence

from testbed.collectives.base import Algorithm, Edge, Outcome, Tensor, Transport, Wait, ring


class ReduceScatter(Algorithm):
    """The tensor has an equal part for each member, and every member ends with the sum of its own."""

    def result(self, position: int, members: int) -> Outcome:
        return {position: [(member, position) for member in range(members)]}

    def bus_factor(self, members: int) -> float:
        return (members - 1) / members

    def parts(self, members: int) -> int:
        return members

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

    def edges(self, members: Sequence[int]) -> list[Edge]:
        return ring(members, self.bus_factor(len(members)))

    def round_trips(self, members: int) -> int:
        return members - 1

    def least_segments(self, members: int) -> int:
        return members - 1

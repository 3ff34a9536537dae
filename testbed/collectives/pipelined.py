"""All-reduces made of pipelined rings: one ring of all members, or rings inside and between machines.

They follow the pattern of NCCL's sockets, over gloo's connections. A ring has two channels, each a connection of
its own. A step's part goes in slices, each passed on as soon as it has arrived, and every receive is posted ahead.
So no sender waits for a "ready", and a link stays busy for as long as half a step outlasts its delay.
"""

import itertools
import statistics
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from testbed.collectives.base import AllReduce, Edge, Tensor, Timing, Transport, Wait, cut, wait_for_all
from testbed.core.errors import InputError

CHANNELS = 2
_SLICES = 2
"""The slices of each step on each channel."""


class _Pipelined(AllReduce):
    channels = channels_of_edge = CHANNELS
    at_once = 1
    spare_share = 1.0


class PipelinedRing(_Pipelined):
    def run(self, transport: Transport, tensor: Tensor) -> Wait:
        ring = range(transport.members)
        return _go_round(transport, ring, tensor, transport.spare(tensor), range(self.round_trips(len(ring))))

    def edges(self, members: Sequence[int]) -> list[Edge]:
        return _ring_edges(members, self.bus_factor(len(members)))

    def round_trips(self, members: int) -> int:
        return 2 * (members - 1)

    def typical_trip_s(self, trips_s: Sequence[float]) -> float:
        """A slice makes up on the short connections for what it loses on the long ones."""
        return statistics.fmean(trips_s)

    def timing(self, members: int, size: float, round_trip_s: float, link_s_per_byte: float) -> Timing:
        return Timing(_waits_s(members, size * link_s_per_byte, round_trip_s) if size else 0.0)

    def least_segments(self, members: int) -> int:
        return self.round_trips(members) * CHANNELS * _SLICES


@dataclass(frozen=True)
class Hierarchical(_Pipelined):
    """Each group reduce-scatters, each part is all-reduced between the groups, and each group all-gathers.

    A group is the members that hang on one switch: a machine's GPUs, or else a leaf's hosts.
    """

    group: int = 1
    """The number of members in each group. They are neighbours."""

    def variant(self, switches: Sequence[Hashable]) -> int:
        sizes = [len(list(run)) for _, run in itertools.groupby(switches)]
        if len(set(sizes)) > 1 or len(sizes) > len(set(switches)):
            raise InputError(
                "hierarchical needs equally many neighbouring ranks on each machine or switch: "
                "use --placement packed, with a number of workers that fills them all"
            )
        return sizes[0]

    def varied(self, variant: int) -> "Hierarchical":
        return Hierarchical(variant)

    def run(self, transport: Transport, tensor: Tensor) -> Wait:
        group, at = self.group, transport.position % self.group
        inside = range(transport.position - at, transport.position - at + group)
        between, spare = range(at, transport.members, group), transport.spare(tensor)
        own = cut(tensor, group)[at]
        return wait_for_all(
            [
                _go_round(transport, inside, tensor, spare, range(group - 1)),
                _go_round(transport, between, own, transport.spare(own), range(2 * len(between) - 2)),
                _go_round(transport, inside, tensor, spare, range(group - 1, 2 * group - 2)),
            ]
        )

    def stages(self, members: Sequence[int]) -> list[list[Edge]]:
        group, groups = self.group, len(members) // self.group
        rings = (members[first : first + group] for first in range(0, len(members), group))
        inside = [edge for ring in rings for edge in _ring_edges(ring, (group - 1) / group)]
        share = self.bus_factor(groups) / group
        between = [edge for at in range(group) for edge in _ring_edges(members[at::group], share)]
        return [stage for stage in (inside, between, inside) if stage]

    def edges(self, members: Sequence[int]) -> list[Edge]:
        """The edges between the groups come first, as they are the ones that meet a queue."""
        stages = self.stages(members)
        between = stages.pop(len(stages) // 2) if len(members) > self.group else []
        return between + [edge._replace(payload=2 * edge.payload) for stage in stages[:1] for edge in stage]

    def round_trips(self, members: int) -> int:
        return 2 * (self.group - 1) + 2 * (members // self.group - 1)

    def timing(self, members: int, size: float, round_trip_s: float, link_s_per_byte: float) -> Timing:
        """Only the delay of the rings between the groups is counted, if there are several groups."""
        ring = members // self.group if members > self.group else members
        on_link_s = size * link_s_per_byte * self.bus_factor(members) / self.bus_factor(ring)
        return Timing(_waits_s(ring, on_link_s, round_trip_s) if size else 0.0)

    def least_segments(self, members: int) -> int:
        return self.round_trips(members) * CHANNELS * _SLICES


def _ring_edges(ring: Sequence[int], payload: float) -> list[Edge]:
    return [Edge(ring[at - 1], ring[at], payload) for at in range(len(ring))] if len(ring) > 1 else []


def _waits_s(members: int, whole_s: float, round_trip_s: float) -> float:
    """The time that delay adds to a ring, if its whole tensor would take `whole_s` on a link.

    The first "ready" and the last slice each travel one way. Between steps, the other slices hide the delay.
    """
    hidden_s = whole_s / members * (1 - 1 / _SLICES)
    return round_trip_s + (2 * members - 3) * max(0.0, round_trip_s / 2 - hidden_s)


def _go_round(transport: Transport, ring: Sequence[int], tensor: Tensor, spare: Tensor, steps: range) -> Wait:
    """Post the receives of these steps of a ring's all-reduce, and return the rest of their work.

    The first n − 1 steps leave each member with the sum of its own part, and the next n − 1 pass the sums round. A
    sum may arrive straight in its place, since it cannot exist before this member's share of it has left.
    """
    size, at = len(ring), ring.index(transport.position)
    before, after = ring[at - 1], ring[(at + 1) % size]

    def slices(whole: Tensor, step: int) -> list[tuple[int, Tensor]]:
        """The slices that arrive in a step, each with its channel. They are the ones that leave in the next."""
        parts = cut(cut(whole, size)[(at - 2 - step) % size], CHANNELS * _SLICES)
        return [(number % CHANNELS, part) for number, part in enumerate(parts) if len(part)]

    arrivals = [
        (step, channel, own, room, transport.receive(room, before, channel=channel))
        for step in steps
        for (channel, own), (_, room) in zip(
            slices(tensor, step), slices(spare if step < size - 1 else tensor, step), strict=True
        )
    ]

    def pass_on() -> None:
        first = slices(tensor, steps.start - 1) if steps else []
        sends = [transport.send(own, after, channel=channel) for channel, own in first]
        for step, channel, own, room, arrive in arrivals:
            arrive()
            if step < size - 1:
                own.add_(room)
            if step + 1 < steps.stop:
                sends.append(transport.send(own, after, channel=channel))
        wait_for_all(sends)()

    return pass_on

"""All-reduces in two levels, for ranks that come in groups with fast links inside.

Each group reduce-scatters, each part is all-reduced between the groups, and each group all-gathers.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from testbed.collectives.base import AllReduce, Edge, Place, Tensor, Timing, Transport, Wait, cut, wait_for_all
from testbed.collectives.double_tree import DoubleTree
from testbed.collectives.pipelined import PipelinedRing, go_round, ring_edges
from testbed.core.errors import InputError


@dataclass(frozen=True)
class Hierarchical(AllReduce):
    """A group is the members that hang on one switch: a machine's GPUs, or else a leaf's hosts."""

    group: int = 1
    """The number of members in each group. They are neighbours."""

    between: ClassVar[PipelinedRing | DoubleTree] = PipelinedRing()
    channels = channels_of_edge = between.channels
    at_once = 1
    spare_share = 1.5

    def variant(self, places: Sequence[Place]) -> int | None:
        if (group := _group(places)) is None:
            raise InputError(
                "hierarchical needs equally many neighbouring ranks on each machine or switch: "
                "use --placement packed, with a number of workers that fills them all"
            )
        return group if group < len(places) else None  # a single group is a single ring

    def varied(self, variant: int) -> "Hierarchical":
        return type(self)(variant)

    def run(self, transport: Transport, tensor: Tensor) -> Wait:
        group, at = self.group, transport.position % self.group
        between = range(at, transport.members, group)
        if group == 1:
            return self.between.run_among(between, transport, tensor)
        inside, spare = range(transport.position - at, transport.position - at + group), transport.spare(tensor)
        return wait_for_all(
            [
                go_round(transport, inside, tensor, spare, range(group - 1)),
                self.between.run_among(between, transport, cut(tensor, group)[at]),
                go_round(transport, inside, tensor, spare, range(group - 1, 2 * group - 2)),
            ]
        )

    def stages(self, members: Sequence[int]) -> list[list[Edge]]:
        inside = self._inside(members)
        return [stage for stage in (inside, *self._between(members), inside) if stage]

    def edges(self, members: Sequence[int]) -> list[Edge]:
        """The edges between the groups come first, as they are the ones that meet a queue."""
        inside = [edge._replace(payload=2 * edge.payload) for edge in self._inside(members)]
        return [*itertools.chain(*self._between(members)), *inside]

    def converges(self, members: int) -> bool:
        return self.between.converges(members // self.group)

    def round_trips(self, members: int) -> int:
        return 2 * (self.group - 1) + self.between.round_trips(members // self.group)

    def typical_trip_s(self, trips_s: Sequence[float]) -> float:
        return self.between.typical_trip_s(trips_s) if self.group == 1 else max(trips_s)

    def timing(self, members: int, size: float, round_trip_s: float, link_s_per_byte: float) -> Timing:
        """Between the groups it is one all-reduce, as a group's parts share its link. Delay inside is left out."""
        groups = members // self.group
        group_s_per_byte = link_s_per_byte * self.busiest_port(members) / self.between.busiest_port(groups)
        return self.between.timing(groups, size, round_trip_s, group_s_per_byte)

    def least_segments(self, members: int) -> int:
        return PipelinedRing().least_segments(self.group) + self.between.least_segments(members // self.group)

    def _inside(self, members: Sequence[int]) -> list[Edge]:
        rings = (members[first : first + self.group] for first in range(0, len(members), self.group))
        return [edge for ring in rings for edge in ring_edges(ring, 1 - 1 / self.group)]

    def _between(self, members: Sequence[int]) -> list[list[Edge]]:
        parts = (self.between.stages(members[at :: self.group]) for at in range(self.group))
        return [
            [edge._replace(payload=edge.payload / self.group) for edge in itertools.chain(*stage)]
            for stage in zip(*parts, strict=True)
        ]


class Tree(Hierarchical):
    """Trees over all members, or over their machines if they fill several alike, so that few edges leave one."""

    between = DoubleTree()
    channels_of_edge = between.channels_of_edge

    def variant(self, places: Sequence[Place]) -> int | None:
        group = _group(places) if places[0].is_machine else None
        return group if group and 1 < group < len(places) else None


def _group(places: Sequence[Place]) -> int | None:
    """The number of members on each switch, if that is the same for all and they are neighbours."""
    sizes = [len(list(run)) for _, run in itertools.groupby(places)]
    return sizes[0] if len(set(sizes)) == 1 and len(sizes) == len(set(places)) else None

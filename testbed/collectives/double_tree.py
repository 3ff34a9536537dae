"""An all-reduce up and down two binary trees, each of which sums half of the tensor.

A member that has children in one tree is a leaf of the other, so it sends and receives about as much as in a ring.
The steps in a row grow only with the logarithm of the number of members.
"""

from collections.abc import Sequence

from testbed.collectives.base import AllReduce, Edge, Sum, Tensor, Timing, Transport, Wait, cut, wait_for_all

_TREES = (0, 1)
_SLICES = 16
"""Each half goes in this many slices, so that all levels of a tree are at work together."""


class DoubleTree(AllReduce):
    channels = len(_TREES)
    at_once = 1
    spare_share = 1.0

    def run(self, transport: Transport, tensor: Tensor) -> Wait:
        return self.run_among(range(transport.members), transport, tensor)

    def run_among(self, nodes: Sequence[int], transport: Transport, tensor: Tensor) -> Wait:
        # A leaf's sends need nothing, so they go first.
        halves = (_Half(transport, nodes, tree, half) for tree, half in enumerate(cut(tensor, len(_TREES))))
        leaf, inner = sorted(halves, key=lambda half: len(half.children))
        return wait_for_all([leaf.go_up, inner.go_up, inner.go_down, leaf.go_down, leaf.finish, inner.finish])

    def stages(self, members: Sequence[int]) -> list[list[Edge]]:
        up = [edge for tree in _TREES for edge in _up(tree, members, 1 / len(_TREES))]
        return [up, _down(up)]

    def edges(self, members: Sequence[int]) -> list[Edge]:
        return [edge for stage in self.stages(members) for edge in stage]

    def converges(self, members: int) -> bool:
        return members > 2

    def round_trips(self, members: int) -> int:
        return 2 * _depth(members)

    def timing(self, members: int, size: float, round_trip_s: float, link_s_per_byte: float) -> Timing:
        """The first "ready" and each level cost one way. Each level below the first also waits for one slice."""
        depth = _depth(members)
        filling_s = 2 * (depth - 1) * size / _SLICES * link_s_per_byte
        return Timing((2 * depth + 1) * round_trip_s / 2 + filling_s if size else 0.0)

    def least_segments(self, members: int) -> int:
        return 4 * _SLICES


class TreeSum(Sum):
    """An all-reduce of a few numbers in one of the trees. It carries the norm for clipping.

    On a busy link every message waits behind whole packets, and gloo's ring has many times as many in a row.
    """

    at_once = 1
    few_bytes = True

    def run(self, transport: Transport, tensor: Tensor) -> Wait:
        whole = _Half(transport, range(transport.members), 0, tensor)
        return wait_for_all([whole.go_up, whole.go_down, whole.finish])

    def edges(self, members: Sequence[int]) -> list[Edge]:
        up = _up(0, members, 1.0)
        return [*up, *_down(up)]

    def round_trips(self, members: int) -> int:
        return 2 * _depth(members)

    def timing(self, members: int, size: float, round_trip_s: float, link_s_per_byte: float) -> Timing:
        return DoubleTree().timing(members, size, round_trip_s, link_s_per_byte)


class _Half:
    """One member's part in one tree. Making it posts all of its receives."""

    def __init__(self, transport: Transport, nodes: Sequence[int], tree: int, half: Tensor) -> None:
        own, members = nodes.index(transport.position), len(nodes)
        above = _parent(tree, own, members)
        self._transport, self._tree, self._parent = transport, tree, None if above is None else nodes[above]
        self.children = [nodes[other] for other in range(members) if _parent(tree, other, members) == own]
        self._slices = _slices(half)
        self._from_children = [
            [(room, transport.receive(room, child, channel=tree)) for room in _slices(transport.spare(half))]
            for child in self.children
        ]
        parent = self._parent
        self._from_parent = (
            [] if parent is None else [transport.receive(s, parent, channel=tree) for s in self._slices]
        )
        self._sends: list[Wait] = []

    def go_up(self) -> None:
        for number, own in enumerate(self._slices):
            for room, arrive in (child[number] for child in self._from_children):
                arrive()
                own.add_(room)
            if self._parent is not None:
                self._sends.append(self._transport.send(own, self._parent, channel=self._tree))

    def go_down(self) -> None:
        for number, own in enumerate(self._slices):
            if self._from_parent:
                self._from_parent[number]()
            self._sends += (self._transport.send(own, child, channel=self._tree) for child in self.children)

    def finish(self) -> None:
        wait_for_all(self._sends)()


def _slices(half: Tensor) -> list[Tensor]:
    return [part for part in cut(half, _SLICES) if len(part)]


def _up(tree: int, members: Sequence[int], payload: float) -> list[Edge]:
    parents = ((own, _parent(tree, position, len(members))) for position, own in enumerate(members))
    return [Edge(own, members[parent], payload) for own, parent in parents if parent is not None]


def _down(up: Sequence[Edge]) -> list[Edge]:
    return [Edge(target, source, payload) for source, target, payload in up]


def _parent(tree: int, position: int, members: int) -> int | None:
    """Nodes are labelled from 1 in order, so neighbours are close, and the odd labels are the leaves.

    The second tree's labels are shifted by one.
    """
    label = (position + tree) % members + 1
    if label == 1 << _depth(members):
        return None
    while True:
        lowest = label & -label
        label += -lowest if label & 2 * lowest else lowest
        if label <= members:
            return (label - 1 - tree) % members


def _depth(members: int) -> int:
    return members.bit_length() - 1

"""What a scheduler can ask of an executor.

Every action has a name that is unique on its rank, and runs once the actions named in `after` are
done. Those may be emitted later than it is.
"""

from typing import Literal, NamedTuple

GRADIENT = "gradient"
"""The buffer that the backward pass adds to. Any other name is a further buffer of the same shape."""

Kind = Literal["all-reduce", "all-gather", "broadcast", "push", "pull"]
POINT_TO_POINT: tuple[Kind, ...] = ("push", "pull")


class Slice(NamedTuple):
    """Bytes `start` to `stop` of one bucket, in the scenario's own bytes."""

    bucket: int
    start: int
    stop: int


class Transfer(NamedTuple):
    """Communication, which every member emits under the same name.

    - all-reduce: every member ends with the sum.
    - all-gather: there is a slice for each member, all of one size, and every member ends with each one's own.
    - broadcast: every member ends with the values of the first.
    - push: the second of two members adds the values of the first to its own.
    - pull: the second of two members ends with the values of the first.

    A collective's members are all of its lane's. Collectives start on a lane in the order in which they
    were emitted, and gloo needs that order to be the same on every member. Pushes and pulls from one member
    to another on one lane are sent one after the other, and must be started in the same order at both ends.
    """

    name: str
    kind: Kind
    members: tuple[int, ...]
    lane: int
    slices: tuple[Slice, ...]
    after: tuple[str, ...] = ()
    buffer: str = GRADIENT

    @property
    def bytes(self) -> int:
        return sum(piece.stop - piece.start for piece in self.slices)


class Move(NamedTuple):
    """Add these buckets of one buffer to another, and clear them in the first.

    Until it is done, these buckets do not compute.
    """

    name: str
    buckets: tuple[int, ...]
    source: str
    target: str
    after: tuple[str, ...] = ()


class Update(NamedTuple):
    """Apply these buckets of a buffer to the parameters, and clear them.

    They must hold the sum of these iterations' gradients over the ranks `of`, by default all workers. Until it is
    done, these buckets do not compute: one update for all is a barrier, and one for each is a per-layer wait.
    """

    name: str
    buckets: tuple[int, ...]
    iterations: tuple[int, ...]
    after: tuple[str, ...] = ()
    buffer: str = GRADIENT
    of: tuple[int, ...] = ()


class Hold(NamedTuple):
    """Keep these buckets from computing, as for a collective that their forward pass needs."""

    name: str
    buckets: tuple[int, ...]
    after: tuple[str, ...]


Action = Transfer | Move | Update | Hold

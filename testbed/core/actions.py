"""What a scheduler can ask of an executor.

Every action has a name that is unique on its rank, and runs once the actions named in `after` are
done. Those may be emitted later than it is.
"""

from typing import Literal, NamedTuple

from testbed.core.timeline import Front, StepChoice

GRADIENT = "gradient"
"""The buffer that the backward pass adds to. Any other name is a further buffer of the same shape."""

# These are messages, which have the size of their one slice, and are no part of any buffer of gradients.
INDICES, VALUES, PAIRS = "indices", "values", "pairs"
"""Of a compressed bucket: the positions of its top k, its values at the positions last received, and both."""
NUMBERS = "numbers"
"""The scheduler's own, as float32."""
PADDING = "padding"
"""Means nothing, and is sent to be timed."""

Kind = Literal[
    "all-reduce", "all-gather", "direct-all-gather", "broadcast", "tree-reduce", "tree-broadcast", "push", "pull",
    "reduce-scatter", "all-to-all",
]  # fmt: skip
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
    - direct-all-gather: the same, sent straight to each other member in place of around a ring.
    - broadcast: every member ends with the values of the first.
    - tree-reduce: the first member ends with the sum, which is added up along a binomial tree.
    - tree-broadcast: a broadcast that the next step waits for, so that it cannot overlap with another.
    - push: the second of two members adds the values of the first to its own.
    - pull: the second of two members ends with the values of the first.
    - reduce-scatter and all-to-all: only the programs of `parallel` make these.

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
    numbers: tuple[float, ...] = ()
    """For the buffer NUMBERS: this rank's own, and once it is done, those that arrived.

    For VALUES that are done, in real training: their share of this rank's squared norm.
    """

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
    trial: bool = False
    """A later `Checkpoint` will undo it."""


class Hold(NamedTuple):
    """Keep these buckets from computing, as for a collective that their forward pass needs."""

    name: str
    buckets: tuple[int, ...]
    after: tuple[str, ...]


class Compress(NamedTuple):
    """Add the residual to a bucket's gradient and find its `keep` largest values, before any further compute.

    Only `on_gradient` may ask for it. An update from PAIRS or VALUES then leaves what was not sent as the residual.
    """

    iteration: int
    bucket: int
    keep: int
    seconds: float
    """What it is charged, where it is not really done."""


class Compressed(NamedTuple):
    """What a `Compress` found. Only real training has values to tell of."""

    seconds: float
    squared_norm: float | None = None
    """Of the top k."""
    gain: float | None = None
    """That, as a share of the squared norm of all."""


class Checkpoint(NamedTuple):
    """Before the next forward pass, save the model, optimizer, residuals and random state, or go back to them."""

    restore: bool


Dependent = Transfer | Move | Update | Hold
Action = Dependent | Compress | Checkpoint | StepChoice | Front
"""The last two only go into the timeline."""

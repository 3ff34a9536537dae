"""What a scheduler can ask of an executor.

Most actions have a name that is unique on their rank, and run once the actions named in `after` are done. Those may
be emitted later.
"""

from typing import NamedTuple

from testbed.core.timeline import Front, StepChoice

GRADIENT = "gradient"
"""The buffer that the backward pass adds to. A plan may list further buffers of the same shape."""

# A transfer of a buffer that the plan does not list is a message: its slices give only its size.
INDICES, VALUES, PAIRS = "indices", "values", "pairs"
"""These buffers carry a bucket's top k: its positions, the values at the positions last received, and both."""
NUMBERS = "numbers"
"""This buffer carries the scheduler's own numbers, as float32."""
PADDING = "padding"
"""This buffer means nothing, and is sent only to be timed."""


class Slice(NamedTuple):
    """Bytes `start` to `stop` of one bucket, in the scenario's own bytes."""

    bucket: int
    start: int
    stop: int


class Transfer(NamedTuple):
    """Communication, which every member emits under the same name.

    A collective's members are all of its lane's. Collectives start on a lane in the order in which they
    were emitted, and gloo needs that order to be the same on every member.
    """

    name: str
    kind: str
    """The name of its algorithm in `testbed.collectives.ALGORITHMS`."""
    members: tuple[int, ...]
    lane: int
    slices: tuple[Slice, ...]
    after: tuple[str, ...] = ()
    buffer: str = GRADIENT
    numbers: tuple[float, ...] = ()
    """For the buffer NUMBERS, these are this rank's own, and once the transfer is done, those that arrived.

    When real training has sent VALUES, this is their share of this rank's squared norm.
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
    of: tuple[int, ...] | None = ()
    """The ranks whose gradients are summed, or None if the buckets hold only leftovers and are merely cleared."""
    trial: bool = False
    """A later `Checkpoint` will undo this update."""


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
    """The time that stands for the compression in simulation and replay."""


class Compressed(NamedTuple):
    """What a `Compress` found. Only real training has values to tell of."""

    seconds: float
    squared_norm: float | None = None
    """The squared norm of the top k."""
    gain: float | None = None
    """The top k's share of the whole bucket's squared norm."""


class Checkpoint(NamedTuple):
    """Before the next forward pass, save the model, optimizer, residuals and random state, or go back to them."""

    restore: bool


Dependent = Transfer | Move | Update | Hold
"""The actions that have a name, and can wait for others."""
Action = Dependent | Compress | Checkpoint | StepChoice | Front
"""A `StepChoice` or a `Front` only goes into the timeline."""

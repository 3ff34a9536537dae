"""The steps of a program, which is one rank's sequence of compute, communication and waits.

A plan makes the program, and a driver takes its steps in turn, in simulation, replay and real training alike.
"""

from typing import Literal, NamedTuple

from testbed.core.actions import Dependent, Transfer

Phase = Literal["forward", "backward"]

OWN = "own"
"""The buffer of every transfer that a program makes itself, and not through its scheduler."""
NO_BUCKET = -1
"""The bucket of compute that neither waits for an update nor completes a gradient."""


class Compute(NamedTuple):
    """Wait until nothing holds the bucket, then compute. Going backward, that yields its gradient."""

    iteration: int
    phase: Phase
    bucket: int
    seconds: float


class Communicate(NamedTuple):
    """Start a transfer of the program's own, such as an activation, and wait for it."""

    transfer: Transfer


class Issue(NamedTuple):
    """Start actions of the program's own, and go on without waiting for them."""

    actions: tuple[Dependent, ...]


class Await(NamedTuple):
    """Wait until these actions, which were issued earlier, are done."""

    names: tuple[str, ...]


class Announce(NamedTuple):
    """Tell the scheduler where the program is."""

    event: Literal["iteration", "phase-start", "phase-end"]
    iteration: int
    phase: Phase = "forward"


class Mark(NamedTuple):
    """Note the time. Iterations are timed from one mark to the next."""


class Pause(NamedTuple):
    """Wait for the executor, which uses the time to let queues finish learning."""


Step = Compute | Communicate | Issue | Await | Announce | Mark | Pause

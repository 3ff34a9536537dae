"""A program is one rank's sequence of compute, communication and waits. Here are its steps, and their pace.

A plan makes the program, and a driver takes its steps in turn, in simulation, replay and real training alike.
"""

import math
import random
from typing import Literal, NamedTuple

from testbed.core.actions import Dependent
from testbed.core.record import Record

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


class Issue(NamedTuple):
    """Start actions of the program's own, such as sending an activation, and go on without waiting for them."""

    actions: tuple[Dependent, ...]


class Await(NamedTuple):
    """Wait until these actions, which were issued earlier, are done."""

    names: tuple[str, ...]


class Barrier(NamedTuple):
    """Wait until nothing holds any bucket, as clipping by the norm of all gradients must."""


class Announce(NamedTuple):
    """Tell the scheduler where the program is."""

    event: Literal["iteration", "phase-start", "phase-end"]
    iteration: int
    phase: Phase = "forward"


class Mark(NamedTuple):
    """Note the time. Iterations are timed from one mark to the next."""


class Pause(NamedTuple):
    """Wait for the executor, which uses the time to let queues finish learning."""


Step = Compute | Issue | Await | Barrier | Announce | Mark | Pause


class Pace(Record):
    """A job's random jitter and its straggler. The draws depend on the seed alone."""

    jitter: float = 0.0
    """The standard deviation of each pass's time, as a share of its mean."""
    straggler: float = 1.0
    """The last worker computes this many times as long as the others."""
    seed: str = ""

    def factor(self, worker: int, workers: int, iteration: int, phase: str) -> float:
        """The factor on a whole pass's time, so the same whatever buckets a policy cuts. The jitter's mean is 1."""
        steady = self.straggler if worker == workers - 1 else 1.0
        if not self.jitter:
            return steady
        variance = math.log1p(self.jitter**2)
        dice = random.Random(f"{self.seed}/{worker}/{iteration}/{phase}")
        return steady * dice.lognormvariate(-variance / 2, math.sqrt(variance))


EVEN = Pace()

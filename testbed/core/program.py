"""The steps of a program, which is one rank's sequence of compute, communication and waits.

A plan makes the program, and a driver takes its steps in turn, in simulation, replay and real training alike.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple

from testbed.core.actions import Dependent, Transfer
from testbed.core.pace import EVEN, Pace

if TYPE_CHECKING:
    from testbed.schedulers.base import Plan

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


def data_parallel(
    plan: "Plan",
    rank: int,
    *,
    warmup: int,
    iterations: int,
    pace: Pace = EVEN,
    keep_going: Callable[[int], bool] = lambda _: False,
) -> Iterator[Step]:
    """Forward and backward passes over the plan's buckets. A server only waits for its buckets.

    An iteration is timed from the end of one forward pass to the end of the next. Without a barrier that
    is the only moment at which no transfer is in flight, so the program ends with a forward pass.

    After these iterations it runs and marks more while `keep_going(iteration)`, which must give every rank the
    same answer. A job that stopped early would leave the links to its competitors.
    """
    buckets, working = plan.buckets, plan.roles[rank] == "worker"
    factor = partial(pace.factor, rank, len(plan.workers))
    first_timed = warmup + plan.lead_in
    last = first_timed + iterations
    for iteration in itertools.count():
        draw = iteration - first_timed + 1  # so that plans with a longer warm-up are timed on the same draws
        yield Announce("iteration", iteration)
        yield Announce("phase-start", iteration, "forward")
        # The very first pass has no transfer to overlap, and is never timed.
        stretch = factor(draw, "forward") if iteration and working else 0.0
        for index, bucket in enumerate(buckets):
            yield Compute(iteration, "forward", index, bucket.forward_s * stretch)
        yield Announce("phase-end", iteration, "forward")
        if iteration == max(1, warmup):
            yield Pause()
        if iteration >= first_timed:
            yield Mark()
        if iteration >= last and not keep_going(iteration):
            return
        yield Announce("phase-start", iteration, "backward")
        stretch = factor(draw, "backward")
        for index in reversed(range(len(buckets) if working else 0)):
            yield Compute(iteration, "backward", index, buckets[index].backward_s * stretch)
        yield Announce("phase-end", iteration, "backward")

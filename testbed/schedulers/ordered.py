"""What the priority schedulers share: they cut gradients into pieces, and follow a planned order of those.

gloo cannot negotiate an order between ranks, so the order is planned from the profile and the cost of the link, and
every rank follows it. Where each piece has a start-up cost, the estimates at the end of this file tell which
sizes of piece, and how many in flight, are worth a simulation.
"""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import ClassVar, NamedTuple

from testbed.collectives.base import SEGMENT_BYTES
from testbed.core.actions import Action, Slice, Transfer
from testbed.core.errors import InputError
from testbed.core.program import Phase
from testbed.core.units import format_size
from testbed.schedulers.base import Plan, PlanContext, Scheduler
from testbed.schedulers.buckets import Bucket, boundaries, cut, merge

# An urgent piece waits for at most one other, so a piece's time bounds the loss against the optimum.
# Each piece also has a start-up cost, which the other piece in flight hides only if both are long enough.
PIECES_PER_ITERATION = 50
LARGER_PIECES = (1, 2, 5, 12)
MAX_PIECES = 50_000

Block = tuple[Slice, ...]
"""The pieces that share one all-reduce."""
Take = Callable[[list[Slice], float], Block]
"""A rule that takes the next block off the ready pieces (most urgent last), given the time until more come."""


class OrderedPlan(Plan):
    order: tuple[Block, ...]
    """The all-reduces of one iteration, in the order in which they are sent."""
    credit_bytes: int
    """A block starts only while fewer bytes than this are in flight."""
    barrier: bool = False
    """Whether the next forward pass waits for all blocks. Otherwise each bucket waits for its own."""


class Ordered(Scheduler):
    """Sends the plan's blocks in turn, each once its gradients are ready and there is credit for it."""

    knows: ClassVar[tuple[str, ...]] = ("layer order", "layer times")

    def __init__(self, plan: OrderedPlan, rank: int) -> None:
        super().__init__(plan, rank)
        self._order = plan.order
        self._positions: list[list[int]] = [[] for _ in plan.buckets]
        for position, block in enumerate(self._order):
            for piece in block:
                self._positions[piece.bucket].append(position)
        self._credit, self._barrier = plan.credit_bytes, plan.barrier
        self._iteration = self._next = self._in_flight = 0
        self._ready_from = len(plan.buckets)

    def on_phase_start(self, iteration: int, phase: Phase) -> tuple[Action, ...]:
        if phase == "backward":
            self._iteration, self._next, self._ready_from = iteration, 0, len(self.buckets)
        return ()

    def on_gradient(self, iteration: int, bucket: int) -> Iterator[Action]:
        self._ready_from = bucket
        yield from self._send()
        if not self._barrier:
            yield self.update(iteration, (bucket,), tuple(map(self._name, self._positions[bucket])))
        elif bucket == 0:
            yield self.update(iteration, range(len(self.buckets)), tuple(map(self._name, range(len(self._order)))))

    def on_transfer_done(self, transfer: Transfer) -> Iterator[Action]:
        self._in_flight -= transfer.bytes
        return self._send()

    def _send(self) -> Iterator[Action]:
        while self._next < len(self._order) and self._in_flight < self._credit:
            block = self._order[self._next]
            if block[0].bucket < self._ready_from:
                return
            lane = self._next % len(self.lanes)
            transfer = Transfer(self._name(self._next), "all-reduce", self.lanes[lane], lane, block)
            self._next += 1
            self._in_flight += transfer.bytes
            yield transfer

    def _name(self, position: int) -> str:
        return f"{self._iteration}/{self._order[position][0].bucket}/{position}"


def plan_order(
    buckets: Sequence[Bucket], take: Take, seconds: Callable[[int], float], *, urgent_first: bool = True
) -> list[Block]:
    """Whenever the link falls free, give it a block of the ready bucket nearest the input, or of the oldest."""
    order: list[Block] = []
    unsent: list[Slice] = []
    ready_s = link_free_s = 0.0

    def send_until(until_s: float) -> None:
        nonlocal link_free_s
        while unsent and link_free_s < until_s:
            order.append(take(unsent, until_s - link_free_s))
            link_free_s += seconds(sum(stop - start for _, start, stop in order[-1]))

    for index in reversed(range(len(buckets))):
        ready_s += buckets[index].backward_s
        send_until(ready_s if urgent_first else math.inf)
        link_free_s = max(link_free_s, ready_s)
        unsent.append(Slice(index, 0, buckets[index].bytes))
    send_until(math.inf)
    return order


def usual_piece(context: PlanContext) -> int:
    """The size in bytes that suits links on which an all-reduce has no start-up cost."""
    compute_s = context.slowest * sum(layer.forward_ms + layer.backward_ms for layer in context.layers) / 1000
    transfer_s = sum(layer.bytes for layer in context.layers) * context.seconds_per_byte
    return math.ceil(max(compute_s, transfer_s) / PIECES_PER_ITERATION / context.seconds_per_byte)


def check_piece(context: PlanContext, size: int, setting: str) -> None:
    if sum(layer.bytes for layer in context.layers) / size > MAX_PIECES:
        raise InputError(
            f"a {setting} of {format_size(size)} cuts this workload into more than "
            f"{MAX_PIECES:,} pieces: choose a larger one"
        )


def fuse_small(context: PlanContext, size: float) -> tuple[Bucket, ...]:
    """Join small neighbours up to this size, but never across a default bucket's edge.

    So it pays for few messages, and still knows the model at least as finely as the policies it rivals.
    """
    edges, held = set(boundaries(context.layers, "default")), 0
    for index, layer in enumerate(context.layers):
        if index in edges or held + layer.bytes > size:
            edges.add(index)
            held = 0
        held += layer.bytes
    return merge(context.layers, sorted(edges))


# These were tuned on the built-in workloads, with 4 and 16 workers, 1 to 400 Gbit/s and delays of 5 µs to 5 ms.
_MOST_PIECES = 500
_HELD_UP = 0.5
"""An urgent bucket waits for about this much of another piece."""
_PRICE_OF_A_PIECE = 1e-4
_PRICE_IN_FLIGHT = 2e-4
"""Real pieces and lanes cost CPU time, which the simulator leaves out, so each must save this share of the time."""


class Pieces(NamedTuple):
    """One way to cut gradients: the largest piece in bytes, and how many are in flight at once."""

    size: int
    at_once: int
    even: bool = False
    """A bucket is cut into equal parts. Otherwise a piece may end early, to make way for a more urgent one."""


def has_startup(context: PlanContext) -> bool:
    return bool(context.busy_s) or context.alone_s(1) > 1000 * context.seconds_per_byte


def each_s(context: PlanContext, size: float, at_once: int) -> float:
    """The time that each piece adds to a long row of pieces."""
    on_links_s = context.busy_s(size) if context.busy_s else size * context.seconds_per_byte
    return max(on_links_s, context.alone_s(size) / at_once)


def ladder(context: PlanContext) -> list[int]:
    """The sizes of piece to try, from the largest down.

    They are fractions and multiples of the largest all-reduce for which gloo needs no extra round trips. They do
    not depend on the links, so that faster links lose none of them.
    """
    sizes = [bucket.bytes for bucket in cut(context.layers, "default")]
    anchor = 2 * len(context.workers) * SEGMENT_BYTES
    rungs = [round(anchor * step * 2.0**power) for power in range(-12, 20) for step in (1, 1.5)]
    rungs = rungs[: bisect.bisect_left(rungs, max(sizes)) + 1]
    return [size for size in reversed(rungs) if size * _MOST_PIECES >= sum(sizes)]


def promising(context: PlanContext, choices: Sequence[Pieces], most: int) -> list[Pieces]:
    """The choices whose estimated iteration times are the shortest, with the best first."""
    buckets = cache(partial(fuse_small, context))

    def estimate_s(choice: Pieces) -> float:
        own = buckets(choice.size)
        count = sum(math.ceil(bucket.bytes / choice.size) for bucket in own)
        price = _PRICE_OF_A_PIECE * count + _PRICE_IN_FLIGHT * choice.at_once
        return (1 + price) * least_s(context, own, choice, _HELD_UP * context.alone_s(choice.size))

    return sorted(choices, key=estimate_s)[:most]


def least_s(context: PlanContext, buckets: Sequence[Bucket], choice: Pieces, wait_s: float = 0.0) -> float:
    """The closed form of the optimal iteration time with these pieces, if each bucket first waits this long."""
    longest_s, sent_s = 0.0, wait_s
    compute_s = context.slowest * sum(bucket.forward_s + bucket.backward_s for bucket in buckets)
    for bucket in buckets:
        count = max(1, math.ceil(bucket.bytes / choice.size))
        sent_s += count * each_s(context, bucket.bytes / count, choice.at_once)
        longest_s = max(longest_s, compute_s + max(sent_s, context.alone_s(bucket.bytes / count)))
        compute_s -= context.slowest * (bucket.forward_s + bucket.backward_s)
    return longest_s

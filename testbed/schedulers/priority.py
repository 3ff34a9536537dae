"""Schedulers that send the input side first, because the next forward pass needs it first.

They cut gradients into pieces. gloo cannot negotiate an order between ranks, so the order is planned from the
profile and the cost of the link, and every rank follows it. `pieces` tells which sizes of piece, and how
many in flight, are worth a simulation.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, StrictBool, model_validator

from testbed.collectives.base import LANE_WIDTH
from testbed.core.actions import Action, Slice, Transfer
from testbed.core.fields import Size, positive_size
from testbed.core.program import Phase
from testbed.schedulers.base import CLEARLY_FASTER, Plan, PlanContext, Scheduler
from testbed.schedulers.buckets import Bucket, cut
from testbed.schedulers.pieces import (
    MAX_PIECES,
    Pieces,
    check_piece,
    each_s,
    fuse_small,
    has_startup,
    ladder,
    least_s,
    pieces_in,
    promising,
    usual_piece,
)
from testbed.schema.scaling import VALUE_BYTES

LARGER_PIECES = (1, 2, 5, 12)
MORE_LANES = (1, 2, 8)
_SIMULATED_RUNGS = 5
SHORTEST_PIECE = 0.25
OFF = 2**62
"""A partition that cuts nothing, or a credit that holds nothing back."""
_BUCKETS_IN_A_BLOCK = 4
_FULL_LINK = 1.05
_SMALLER_BLOCKS = 3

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

    knows = ("layer order", "layer times")
    planned: OrderedPlan

    def __init__(self, plan: OrderedPlan, rank: int) -> None:
        super().__init__(plan, rank)
        self._order = plan.order
        self._positions: list[list[int]] = [[] for _ in plan.buckets]
        for position, block in enumerate(self._order):
            for piece in block:
                self._positions[piece.bucket].append(position)
        self._iteration = self._next = self._in_flight = 0
        self._ready_from = len(plan.buckets)

    def on_phase_start(self, iteration: int, phase: Phase) -> tuple[Action, ...]:
        if phase == "backward":
            self._iteration, self._next, self._ready_from = iteration, 0, len(self.buckets)
        return ()

    def on_gradient(self, iteration: int, bucket: int) -> Iterator[Action]:
        self._ready_from = bucket
        yield from self._send()
        if not self.planned.barrier:
            yield self.update(iteration, (bucket,), tuple(map(self._name, self._positions[bucket])))
        elif bucket == 0:
            yield self.update(iteration, range(len(self.buckets)), tuple(map(self._name, range(len(self._order)))))

    def on_transfer_done(self, transfer: Transfer) -> Iterator[Action]:
        self._in_flight -= transfer.bytes
        return self._send()

    def _send(self) -> Iterator[Action]:
        while self._next < len(self._order) and self._in_flight < self.planned.credit_bytes:
            block = self._order[self._next]
            if block[0].bucket < self._ready_from:
                return
            lane = self._next % len(self.lanes)
            transfer = Transfer(self._name(self._next), self.planned.algorithm, self.lanes[lane], lane, block)
            self._next += 1
            self._in_flight += transfer.bytes
            yield transfer

    def _name(self, position: int) -> str:
        return f"{self._iteration}/{self._order[position][0].bucket}/{position}"


def _size_or_switch(value: Any) -> int | None:
    if value is None or isinstance(value, bool):
        return OFF if value is False else None
    if (size := positive_size(str(value))) < VALUE_BYTES:
        raise ValueError(f"{value!r} is less than one value of {VALUE_BYTES} bytes")
    return size


Switchable = Annotated[int | None, BeforeValidator(_size_or_switch)]


class Priority(Ordered):
    """ByteScheduler's core: it cuts tensors, orders the pieces, bounds those in flight and crosses the barrier."""

    in_stages = True

    class Settings(Scheduler.Settings):
        partition: Switchable = None
        """The size of the largest piece. By default it suits the link."""
        credit: Switchable = None
        """A piece starts while fewer bytes than this are in flight. By default it is two pieces for each lane."""
        lanes: int | None = Field(default=None, ge=1, le=64, strict=True)
        priority: StrictBool = True
        cross_barrier: StrictBool = True
        tune: StrictBool = False

        @model_validator(mode="after")
        def _credit_covers_a_piece(self) -> Self:
            if self.partition and self.credit and self.credit < self.partition < OFF:
                raise ValueError("credit must be at least one partition")
            if self.tune and self.partition and self.credit:
                raise ValueError("partition and credit are both set, so there is nothing to tune: leave one out")
            return self

    @classmethod
    def links_to_probe(cls, settings: Settings) -> int:
        return int(settings.tune)

    @classmethod
    def candidates(cls, context: PlanContext, settings: Settings) -> list[Plan]:
        """Where each piece has a start-up cost, other sizes and more lanes can hide it."""
        given = settings.partition if settings.partition != OFF else None
        usual = given or min(usual_piece(context), settings.credit or OFF)
        more = sorted({min(lanes, context.most_lanes or lanes) for lanes in MORE_LANES})
        widths = [LANE_WIDTH * lanes for lanes in ([settings.lanes] if settings.lanes else more)]
        first = Pieces(usual, widths[0])
        if not (settings.tune or has_startup(context)):
            return [cls._plan(context, settings, first)]

        def best_of(sizes: Iterable[int], most: int, *, even: bool = False) -> list[Pieces]:
            allowed = [size for size in sizes if size <= (settings.credit or OFF)]
            return promising(context, [Pieces(size, width, even) for width in widths for size in allowed], most)

        rungs = [] if given else best_of(ladder(context), _SIMULATED_RUNGS, even=True)
        if settings.tune:
            leaps = rungs[:1] if has_startup(context) else []
            return [cls._tuned(context, settings, first, leaps, fixed=given is not None)]
        larger = best_of([given] if given else [usual * factor for factor in LARGER_PIECES], len(MORE_LANES))
        choices = {*larger, *rungs, *(rung._replace(even=False) for rung in rungs[:2])} - {first}
        # The fewest lanes and pieces come first, since a later plan must be clearly faster.
        ordered = sorted(choices, key=lambda choice: (choice.at_once, -choice.size, choice.even))
        plans = [cls._plan(context, settings, choice) for choice in (first, *ordered)]
        return [*plans, *cls._with_the_jobs_buckets(context, settings, widths)]

    @classmethod
    def _with_the_jobs_buckets(cls, context: PlanContext, settings: Settings, widths: list[int]) -> Iterator[Plan]:
        """A measured curve can favour large all-reduces by more than a start-up, which no number of lanes hides."""
        buckets = cut(context.layers, context.bucket_rule)
        size = max(bucket.bytes for bucket in buckets)
        fits = settings.partition in (None, OFF) and size <= (settings.credit or OFF)
        if context.busy_s and fits and len(buckets) < len(cut(context.layers, "default")):
            for width in widths:
                yield cls._plan(context, settings, Pieces(size, width, even=True), buckets)

    @classmethod
    def _tuned(
        cls, context: PlanContext, settings: Settings, usual: Pieces, leaps: list[Pieces], *, fixed: bool
    ) -> Plan:
        """Search the partition and the credit in turn, more finely each time. A trial is a simulation.

        The search goes on from one of the `leaps` if its own first steps have not found better.
        """
        smallest = max(VALUE_BYTES, math.ceil(context.bytes / MAX_PIECES))

        @cache
        def trial(choice: Pieces) -> tuple[float, Plan]:
            plan = cls._plan(context, settings, choice)
            return context.trial_s(plan), plan

        best = usual
        for moves, others in (
            ([(0.5, 1), (2, 1), (5, 1), (12, 1)], []),
            ([(1, 0.5), (1, 2), (0.5, 2), (0.4, 8), (1, 8)], leaps),
            ([(0.5, 1), (2, 1), (0.7, 1), (1.4, 1), (1, 2)], []),
        ):
            size, pieces, even = best
            near = [
                Pieces(size if fixed else round(size * larger), min(max(1, round(pieces * more)), 64), even)
                for larger, more in moves
            ]
            for tried in (*near, *others):
                allowed = smallest <= tried.size <= (settings.credit or OFF)
                if allowed and trial(tried)[0] < CLEARLY_FASTER * trial(best)[0]:
                    best = tried
        plan = trial(best)[1]
        return plan.model_copy(update={"chosen": {**plan.chosen, "trials": trial.cache_info().currsize}})

    @classmethod
    def _plan(
        cls, context: PlanContext, settings: Settings, choice: Pieces, buckets: tuple[Bucket, ...] = ()
    ) -> Plan:
        """The plan for one choice of pieces. A credit or a number of lanes in the settings overrules it."""
        size, pieces, even = choice
        check_piece(context, size, "credit" if size == settings.credit and not settings.partition else "partition")
        credit, lanes = settings.credit or pieces * size, settings.lanes or math.ceil(pieces / LANE_WIDTH)
        partition = OFF if settings.partition == OFF else size
        at_once = min(LANE_WIDTH * lanes, math.ceil(credit / size))
        seconds_per_byte = each_s(context, size, at_once) / size / context.slowest
        buckets = buckets or fuse_small(context, size)
        counts, paid = pieces_in(context, buckets, partition)
        # Without credit every piece is handed over as it appears, and nothing is left to put in order.
        order = plan_order(
            paid,
            partial(_even_piece, partition) if even else partial(_piece, partition, seconds_per_byte),
            lambda sent: each_s(context, sent, at_once) / context.slowest if even else sent * seconds_per_byte,
            urgent_first=settings.priority and credit != OFF,
        )
        return OrderedPlan.of(
            cls,
            context,
            buckets=buckets,
            lanes=(context.workers,) * lanes,
            chosen={
                "partition_bytes": None if partition == OFF else partition,
                "credit_bytes": None if credit == OFF else credit,
            },
            pieces=counts,
            least_s=least_s(context, paid, Pieces(partition, LANE_WIDTH * lanes)),
            order=order,
            credit_bytes=credit,
            barrier=not settings.cross_barrier,
        )


class UsByte(Ordered):
    """A simplified US-Byte, after its abstract: blocks are unequal, because each message has a start-up cost."""

    class Settings(Scheduler.Settings):
        block: Size | None = Field(default=None, ge=VALUE_BYTES)
        """The size of the largest block. By default the simulator chooses."""

    @classmethod
    def links_to_probe(cls, settings: Settings) -> int:
        return 1

    @classmethod
    def candidates(cls, context: PlanContext, settings: Settings) -> list[Plan]:
        """Blocks grow only until two of them fill the link. On a fast link with delay, smaller ones may be better.

        An urgent block waits behind a large one's segments for longer than the simulator knows.
        """
        usual, curve, plans = usual_piece(context), context.curves[0], []
        for size in [settings.block] if settings.block else [usual * factor for factor in LARGER_PIECES]:
            plans.append(cls._plan(context, size))
            if curve.pair(size) / 2 < _FULL_LINK * size * curve.seconds_per_byte:
                break
        if not settings.block and has_startup(context):
            smaller = [Pieces(size, LANE_WIDTH) for size in ladder(context) if size < usual]
            plans += [cls._plan(context, choice.size) for choice in promising(context, smaller, _SMALLER_BLOCKS)]
        return plans

    @classmethod
    def _plan(cls, context: PlanContext, size: int) -> Plan:
        check_piece(context, size, "block")
        buckets, curve = fuse_small(context, size / _BUCKETS_IN_A_BLOCK), context.curves[0]
        counts, paid = pieces_in(context, buckets, size)
        # Two blocks are in flight.
        order = plan_order(paid, partial(_block, size), lambda sent: curve.pair(sent) / 2 / context.slowest)
        chosen = {"block_bytes": size, "blocks": len(order)}
        return OrderedPlan.of(
            cls, context, buckets=buckets, pieces=counts, chosen=chosen, order=order, credit_bytes=LANE_WIDTH * size
        )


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


def _piece(partition: int, seconds_per_byte: float, unsent: list[Slice], free_s: float) -> Block:
    """The plan knows when the next gradient comes, so a piece ends there if that leaves it a useful size."""
    _, start, stop = unsent[-1]
    size = math.ceil((stop - start) / math.ceil((stop - start) / partition))
    room = max(free_s / seconds_per_byte, partition * SHORTEST_PIECE)
    return (_cut_off(unsent, math.ceil(room) if room < size - partition * SHORTEST_PIECE else size),)


def _even_piece(partition: int, unsent: list[Slice], _: float) -> Block:
    return _piece(partition, 1.0, unsent, math.inf)


def _block(room: int, unsent: list[Slice], _: float) -> Block:
    """The ready piece nearest the input, and those that follow it without a gap."""
    block: list[Slice] = []
    while room and unsent and (not block or unsent[-1][:2] == (block[-1].bucket + 1, 0)):
        block.append(piece := _cut_off(unsent, room))
        room -= piece.stop - piece.start
    return tuple(block)


def _cut_off(unsent: list[Slice], most_bytes: int) -> Slice:
    """Take the beginning of the most urgent piece, and leave its rest."""
    bucket, start, stop = unsent.pop()
    if start + most_bytes < stop:
        unsent.append(Slice(bucket, start + most_bytes, stop))
    return Slice(bucket, start, min(stop, start + most_bytes))

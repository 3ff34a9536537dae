"""Schedulers that send the input side first, because the next forward pass needs it first."""

import math
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, StrictBool, model_validator

from testbed.core.actions import Slice
from testbed.core.fields import Size, positive_size
from testbed.schedulers.base import CLEARLY_FASTER, LANE_WIDTH, Plan, PlanContext, Scheduler
from testbed.schedulers.buckets import Bucket, cut
from testbed.schedulers.ordered import (
    LARGER_PIECES,
    MAX_PIECES,
    Block,
    Ordered,
    OrderedPlan,
    Pieces,
    check_piece,
    each_s,
    fuse_small,
    has_startup,
    ladder,
    least_s,
    plan_order,
    promising,
    usual_piece,
)
from testbed.schema.scaling import VALUE_BYTES

MORE_LANES = (1, 2, 8)
_SIMULATED_RUNGS = 5
SHORTEST_PIECE = 0.25
OFF = 2**62
"""A partition that cuts nothing, or a credit that holds nothing back."""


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
        widths = [LANE_WIDTH * lanes for lanes in ([settings.lanes] if settings.lanes else MORE_LANES)]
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
        smallest = max(VALUE_BYTES, math.ceil(sum(layer.bytes for layer in context.layers) / MAX_PIECES))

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
        # Without credit every piece is handed over as it appears, and nothing is left to put in order.
        order = plan_order(
            buckets,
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
            least_s=least_s(context, buckets, Pieces(partition, LANE_WIDTH * lanes)),
            order=order,
            credit_bytes=credit,
            barrier=not settings.cross_barrier,
        )


def _piece(partition: int, seconds_per_byte: float, unsent: list[Slice], free_s: float) -> Block:
    """The plan knows when the next gradient comes, so a piece ends there if that leaves it a useful size."""
    bucket, start, stop = unsent.pop()
    size = math.ceil((stop - start) / math.ceil((stop - start) / partition))
    room = max(free_s / seconds_per_byte, partition * SHORTEST_PIECE)
    if room < size - partition * SHORTEST_PIECE:
        size = math.ceil(room)
    if start + size < stop:
        unsent.append(Slice(bucket, start + size, stop))
    return (Slice(bucket, start, start + size),)


def _even_piece(partition: int, unsent: list[Slice], _: float) -> Block:
    return _piece(partition, 1.0, unsent, math.inf)


_BUCKETS_IN_A_BLOCK = 4
_FULL_LINK = 1.05
_SMALLER_BLOCKS = 3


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
        # Two blocks are in flight.
        order = plan_order(buckets, partial(_block, size), lambda sent: curve.pair(sent) / 2 / context.slowest)
        chosen = {"block_bytes": size, "blocks": len(order)}
        return OrderedPlan.of(
            cls, context, buckets=buckets, chosen=chosen, order=order, credit_bytes=LANE_WIDTH * size
        )


def _block(room: int, unsent: list[Slice], _: float) -> Block:
    """The ready piece nearest the input, and those that follow it without a gap."""
    block: list[Slice] = []
    while room and unsent and (not block or unsent[-1][:2] == (block[-1].bucket + 1, 0)):
        bucket, start, stop = unsent.pop()
        size = min(room, stop - start)
        block.append(Slice(bucket, start, start + size))
        room -= size
        if start + size < stop:
            unsent.append(Slice(bucket, start + size, stop))
    return tuple(block)

"""Schedulers that keep a gain under clipping, by sending each all-reduce as its two halves.

A global norm needs the sum of every gradient before any update. But those sums exist after the reduce-scatter: each
rank squares its own parts, and one number is all-reduced. Only that waits for all layers, and the all-gathers can
overlap the next forward pass. docs/clipping.md has the user's view.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from testbed.collectives import algorithm_of
from testbed.core.actions import NUMBERS, Action, Slice, Transfer
from testbed.schedulers.base import Plan, PlanContext, Scheduler
from testbed.schedulers.baselines import Lanes
from testbed.schedulers.buckets import Bucket
from testbed.schedulers.priority import fuse_small, has_startup, pieces_in, usual_piece
from testbed.schema.scaling import VALUE_BYTES

_LANES_AND_FUSION = ((1, 1), (1, 5), (2, 1), (2, 5), (4, 1), (8, 1))
"""The numbers of lanes to try where a piece has a start-up cost, each with a factor on the size of fused layers."""
_LEAST_FILLING = 1 / 50
"""A gap is left idle if it holds less than this share of a usual piece."""


class InHalves(Scheduler):
    """The transfers of a scheduler that halves its all-reduces. Both halves of a piece must use the same lane."""

    clips = True
    with_servers = False

    def reduce(self, name: str, lane: int, piece: Slice) -> Transfer:
        return self._half("pipelined-reduce-scatter", f"{name}/reduce", lane, piece)

    def gather(self, name: str, lane: int, piece: Slice) -> Transfer:
        return self._half("pipelined-all-gather", f"{name}/gather", lane, piece)

    def norm(self, iteration: int, lane: int, after: Sequence[str]) -> Transfer:
        """Real training puts the squared norm of the rank's own parts in place of this number."""
        [name], number = self.norm_names(iteration), (Slice(0, 0, VALUE_BYTES),)
        return Transfer(name, "all-reduce", self.lanes[lane], lane, number, tuple(after), NUMBERS, (0.0,))

    def norm_names(self, iteration: int) -> tuple[str, ...]:
        """What every update waits for beside its own gradients, which is nothing if the job does not clip."""
        return (f"{iteration}/0/norm",) if self.planned.clip else ()

    def _half(self, kind: str, name: str, lane: int, piece: Slice) -> Transfer:
        channels = algorithm_of(self.planned.algorithm).channels
        return Transfer(name, f"{kind}/{channels}" if channels > 1 else kind, self.lanes[lane], lane, (piece,))


class SplitLanes(InHalves, Lanes):
    """Each lane runs its bucket's reduce-scatter and then its all-gather. The norm has one more lane."""

    lane_per_bucket = True

    @classmethod
    def plan(cls, context: PlanContext, settings: Lanes.Settings) -> Plan:
        plan = super().plan(context, settings)
        return plan.model_copy(update={"lanes": (*plan.lanes, context.workers)}) if context.clip else plan

    def lane_of(self, bucket: int) -> int:
        return bucket * (len(self.lanes) - bool(self.planned.clip)) // len(self.buckets)

    def on_gradient(self, iteration: int, bucket: int) -> Iterator[Action]:
        piece = f"{iteration}/{bucket}", self.lane_of(bucket), *self.whole(bucket)
        yield self.reduce(*piece)
        yield (gather := self.gather(*piece))
        if bucket == 0 and self.planned.clip:
            reduces = [f"{iteration}/{each}/reduce" for each in range(len(self.buckets))]
            yield self.norm(iteration, len(self.lanes) - 1, reduces)
        yield self.update(iteration, (bucket,), (gather.name, *self.norm_names(iteration)))


class Gather(NamedTuple):
    """A piece of the gradients, and the turn of its all-gather."""

    piece: Slice
    behind: int
    """It follows the reduce-scatter of this bucket. Those behind the first bucket's also follow the norm."""


class HalvesPlan(Plan):
    gathers: tuple[Gather, ...]
    """All pieces, in the order of their all-gathers. The lanes take them in turn."""


class SplitPriority(InHalves):
    """After DeAR: reduce-scatters go first. All-gathers fill the gaps, and then follow, input side first."""

    knows = ("layer order", "layer times")
    planned: HalvesPlan

    @classmethod
    def candidates(cls, context: PlanContext, settings: Any) -> list[Plan]:
        choices = _LANES_AND_FUSION if has_startup(context) else _LANES_AND_FUSION[:1]
        return [cls._plan(context, lanes, factor * usual_piece(context)) for lanes, factor in choices]

    @classmethod
    def _plan(cls, context: PlanContext, lanes: int, size: int) -> Plan:
        buckets = fuse_small(context, size)
        counts, paid = pieces_in(context, buckets, context.bytes)
        route = context.route
        startup_s = (route.round_trip_s + route.host_s / 2) / lanes if route else 0.0
        s_per_byte = context.seconds_per_byte / 2 / context.slowest
        gathers = tuple(plan_gathers(paid, s_per_byte, startup_s / context.slowest, _LEAST_FILLING * size))
        return HalvesPlan.of(
            cls,
            context,
            buckets=buckets,
            lanes=(context.workers,) * lanes,
            pieces=counts,
            chosen={"pieces": len(gathers)},
            gathers=gathers,
        )

    def __init__(self, plan: HalvesPlan, rank: int) -> None:
        super().__init__(plan, rank)
        self._of_bucket: list[list[int]] = [[] for _ in plan.buckets]
        self._behind: list[list[int]] = [[] for _ in plan.buckets]
        for number, (piece, behind) in enumerate(plan.gathers):
            self._of_bucket[piece.bucket].append(number)
            self._behind[behind].append(number)

    def on_gradient(self, iteration: int, bucket: int) -> Iterator[Action]:
        def piece(number: int) -> tuple[str, int, Slice]:
            own = self.planned.gathers[number].piece
            return f"{iteration}/{own.bucket}/{number}", number % len(self.lanes), own

        norm = self.norm_names(iteration)
        yield from (self.reduce(*piece(number)) for number in self._of_bucket[bucket])
        if bucket == 0 and norm:
            reduces = [self.reduce(*piece(number)).name for number in range(len(self.planned.gathers))]
            yield self.norm(iteration, 0, reduces)
        # The norm's steps would each wait behind gradients, so the last all-gathers let it pass first.
        after = norm if bucket == 0 else ()
        yield from (self.gather(*piece(number))._replace(after=after) for number in self._behind[bucket])
        gathers = (self.gather(*piece(number)).name for number in self._of_bucket[bucket])
        yield self.update(iteration, (bucket,), (*gathers, *norm))


def plan_gathers(
    buckets: Sequence[Bucket], s_per_byte: float, startup_s: float, least_bytes: float
) -> Iterator[Gather]:
    """Fill the link until each next gradient is ready, with what has been summed nearest the input.

    A half of a piece takes `startup_s` and `s_per_byte`. Each cut makes one more piece to reduce-scatter too.
    """
    summed: list[Slice] = []
    ready_s = link_free_s = 0.0
    for index in reversed(range(len(buckets))):
        ready_s += buckets[index].backward_s
        while summed and (room := (ready_s - link_free_s - 2 * startup_s) / s_per_byte) >= least_bytes:
            bucket, start, stop = summed.pop()
            if stop - start > room + least_bytes:
                summed.append(Slice(bucket, start + math.ceil(room), stop))
                stop, link_free_s = summed[-1].start, link_free_s + startup_s
            yield Gather(Slice(bucket, start, stop), index + 1)
            link_free_s += startup_s + (stop - start) * s_per_byte
        link_free_s = max(link_free_s, ready_s) + startup_s + buckets[index].bytes * s_per_byte
        summed.append(Slice(index, 0, buckets[index].bytes))
    yield from (Gather(piece, 0) for piece in reversed(summed))

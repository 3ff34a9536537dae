"""The schedulers that send whole buckets as they come, and that others are measured against.

`Serial`, `Overlap` and `Ddp` have a barrier before the next forward pass. `Lanes` has none, and hands the order to
the network: it has a lane for each bucket, and all are in flight at once.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field

from testbed.core.actions import Action
from testbed.core.program import Phase
from testbed.core.units import parse_size
from testbed.schedulers.base import Plan, PlanContext, Scheduler, Yardstick
from testbed.schedulers.buckets import DDP_BUCKETS, cut, filled, merge

FIRST_BUCKET_BYTES = 2**20
"""DDP closes its first bucket early, so that the exchange begins soon."""
_START_UPS_IN_A_BUCKET = 4


class Serial(Scheduler):
    """Sends the buckets after the backward pass, one at a time, so that nothing overlaps."""

    yardstick = "serial"
    one_direction_at_a_time = True
    in_stages = True
    sharding = "blocking"

    def on_phase_end(self, iteration: int, phase: Phase) -> Iterator[Action]:
        if phase == "backward":
            previous: tuple[str, ...] = ()
            for bucket in reversed(range(len(self.buckets))):
                transfer = self.all_reduce(iteration, bucket, after=previous)
                previous = (transfer.name,)
                yield transfer
            yield self.update(iteration, range(len(self.buckets)), previous)


class Overlap(Scheduler):
    """Sends each bucket when it is ready, one at a time."""

    yardstick: ClassVar[Yardstick] = "overlap"
    needs_wrap = False
    in_stages = True
    sharding = "in-order"

    _previous: tuple[str, ...] = ()

    def on_gradient(self, iteration: int, bucket: int) -> Iterator[Action]:
        transfer = self.all_reduce(iteration, bucket, after=self._previous)
        self._previous = (transfer.name,)
        yield transfer
        if bucket == 0:
            yield self.update(iteration, range(len(self.buckets)), self._previous)


class Ddp(Scheduler):
    """Has the buckets of PyTorch's DistributedDataParallel. Real training runs DDP itself in its place."""

    stock_ddp = True
    with_servers = False
    in_stages = True

    @classmethod
    def plan(cls, context: PlanContext, settings: Any) -> Plan:
        edges = filled(context.layers, parse_size(DDP_BUCKETS), first_bytes=FIRST_BUCKET_BYTES)
        return Plan.of(cls, context, buckets=merge(context.layers, edges))

    def on_gradient(self, iteration: int, bucket: int) -> Iterator[Action]:
        yield self.all_reduce(iteration, bucket)
        if bucket == 0:
            buckets = range(len(self.buckets))
            yield self.update(iteration, buckets, tuple(self.all_reduce(iteration, each).name for each in buckets))


class Lanes(Scheduler):
    """Sends each bucket at once on its lane. Its next forward pass waits only for that bucket."""

    lane_per_bucket = True
    in_stages = True
    sharding = "concurrent"

    class Settings(Scheduler.Settings):
        max_lanes: int = Field(default=32, ge=1, le=64, strict=True)
        """If there are more buckets than this, neighbours share a lane."""

    @classmethod
    def plan(cls, context: PlanContext, settings: Settings) -> Plan:
        buckets = cut(context.layers, context.bucket_rule)
        lanes = (context.workers,) * min(len(buckets), settings.max_lanes)
        return Plan.of(cls, context, buckets=buckets, lanes=lanes)

    def lane_of(self, bucket: int) -> int:
        return bucket * len(self.lanes) // len(self.buckets)

    def on_gradient(self, iteration: int, bucket: int) -> Iterator[Action]:
        transfer = self.all_reduce(iteration, bucket, lane=self.lane_of(bucket))
        yield transfer
        yield self.update(iteration, (bucket,), (transfer.name,))


class OverlapLanes(Lanes):
    """Has the connections of `Lanes` and a barrier. Over a FIFO, only their bandwidth gains anything."""

    yardstick = "overlap-lanes"
    in_stages = True

    def on_gradient(self, iteration: int, bucket: int) -> Iterator[Action]:
        yield self.all_reduce(iteration, bucket, lane=self.lane_of(bucket))
        if bucket == 0:
            buckets = range(len(self.buckets))
            yield self.update(iteration, buckets, tuple(self.all_reduce(iteration, each).name for each in buckets))


class FusedLanes(Lanes):
    """Fills each bucket until its start-up is a small part of its time, and there are lanes enough for all."""

    own_buckets = True

    @classmethod
    def links_to_probe(cls, settings: Any) -> int:
        return 1

    @classmethod
    def plan(cls, context: PlanContext, settings: Lanes.Settings) -> Plan:
        worthwhile = _START_UPS_IN_A_BUCKET * context.curves[0].startup_s / context.curves[0].seconds_per_byte
        size = math.ceil(max(worthwhile, context.bytes / settings.max_lanes))
        plan = super().plan(replace(context, bucket_rule=f"{size}B"), settings)
        return plan.model_copy(update={"chosen": {"bucket_bytes": size}})

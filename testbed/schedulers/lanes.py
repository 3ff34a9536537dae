"""Hand the order to the network: a lane for each bucket, all in flight, and no barrier."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pydantic import Field

from testbed.core.actions import Action
from testbed.schedulers.base import Plan, PlanContext, Scheduler
from testbed.schedulers.buckets import cut

_START_UPS_IN_A_BUCKET = 4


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


class FusedLanes(Lanes):
    """Fills each bucket until its start-up is a small part of its time, and there are lanes enough for all."""

    own_buckets = True

    @classmethod
    def links_to_probe(cls, settings: Any) -> int:
        return 1

    @classmethod
    def plan(cls, context: PlanContext, settings: Lanes.Settings) -> Plan:
        curve, total = context.curves[0], sum(layer.bytes for layer in context.layers)
        worthwhile = _START_UPS_IN_A_BUCKET * curve.startup_s / curve.seconds_per_byte
        size = math.ceil(max(worthwhile, total / settings.max_lanes))
        plan = super().plan(replace(context, bucket_rule=f"{size}B"), settings)
        return plan.model_copy(update={"chosen": {"bucket_bytes": size}})

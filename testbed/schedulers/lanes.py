"""Hand the order to the network: a lane for each bucket, all in flight, and no barrier."""

from collections.abc import Iterator

from pydantic import Field

from testbed.schedulers.actions import Action
from testbed.schedulers.base import Plan, Scheduler, Situation, workers_of
from testbed.spec.buckets import cut


class Lanes(Scheduler):
    class Settings(Scheduler.Settings):
        max_lanes: int = Field(default=32, ge=1, le=64, strict=True)
        """With more buckets than this, neighbours share a lane."""

    @classmethod
    def plan(cls, situation: Situation, settings: Settings) -> Plan:
        buckets = cut(situation.layers, situation.bucket_rule)
        lanes = (workers_of(situation.roles),) * min(len(buckets), settings.max_lanes)
        return cls.new_plan(situation, buckets=buckets, lanes=lanes)

    def lane_of(self, bucket: int) -> int:
        return bucket * len(self.lanes) // len(self.buckets)

    def on_gradient(self, iteration: int, bucket: int) -> Iterator[Action]:
        transfer = self.all_reduce(iteration, bucket, lane=self.lane_of(bucket))
        yield transfer
        yield self.update(iteration, (bucket,), (transfer.name,))

"""The buckets and the barrier of PyTorch's DistributedDataParallel. Real training runs DDP itself in its place."""

from collections.abc import Iterator
from typing import Any

from testbed.schedulers.actions import Action
from testbed.schedulers.base import Plan, Scheduler, Situation
from testbed.spec.buckets import DDP_BUCKETS, filled, merge
from testbed.spec.units import parse_size

FIRST_BUCKET_BYTES = 2**20


class Ddp(Scheduler):
    @classmethod
    def plan(cls, situation: Situation, settings: Any) -> Plan:
        edges = filled(situation.layers, parse_size(DDP_BUCKETS), first_bytes=FIRST_BUCKET_BYTES)
        return cls.new_plan(situation, buckets=merge(situation.layers, edges))

    def on_gradient(self, iteration: int, bucket: int) -> Iterator[Action]:
        yield self.all_reduce(iteration, bucket)
        if bucket == 0:
            buckets = range(len(self.buckets))
            yield self.update(iteration, buckets, tuple(self.all_reduce(iteration, each).name for each in buckets))

"""The schedulers that others are measured against. Each has a barrier before the next forward pass."""

from collections.abc import Iterator
from typing import Any

from testbed.core.actions import Action
from testbed.core.program import Phase
from testbed.core.units import parse_size
from testbed.schedulers.base import Plan, PlanContext, Scheduler
from testbed.schedulers.buckets import DDP_BUCKETS, filled, merge

FIRST_BUCKET_BYTES = 2**20
"""DDP closes its first bucket early, so that the exchange begins soon."""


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

    yardstick = "overlap"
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

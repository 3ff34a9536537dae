"""The priority that the application marks each lane with, for a queue that takes hints."""

from typing import Literal

from testbed.schedulers.base import Plan
from testbed.workloads.split.plan import Staged


def lane_marks(plan: Plan, hint: Literal["layer", "size"] | None, levels: int) -> tuple[int, ...]:
    """A level for each lane, 0 first, or nothing if there is no hint. Lanes that are alike get the same."""
    if hint is None:
        return ()
    scheduler = plan.start(plan.workers[0])
    if isinstance(scheduler, Staged):
        return scheduler.marks(lambda stage: lane_marks(stage, hint, levels))
    carried: list[list[int]] = [[] for _ in plan.lanes]
    for bucket in range(len(plan.buckets)):
        carried[scheduler.lane_of(bucket)].append(bucket)
    keys = [
        min(buckets, default=0) if hint == "layer" else sum(plan.buckets[bucket].bytes for bucket in buckets)
        for buckets in carried
    ]
    return tuple(sum(other < key for other in keys) * levels // len(keys) for key in keys)

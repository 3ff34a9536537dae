"""Queues that share a port between jobs, however many connections each has."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

from pydantic import Field

from testbed.queues.base import FlowInfo, Placement, Queue
from testbed.schema.queue_tree import Flow, Leaf


class ByJob(Queue):
    """The base of queues with a class for each job, which they tell by its address."""

    watches: ClassVar[bool] = False

    def leaves(self, flows: Sequence[Flow], port: FlowInfo) -> list[Leaf]:
        places = {job: self.place(port._replace(job=job)) for job in range(port.jobs)}
        lightest = min(place.weight for place in places.values())
        # HTB changes a class's level only once it is empty, so classes keep their levels and jobs move.
        by_level = sorted(places.items(), key=lambda item: item[1].level)
        return [
            *super().leaves(flows, port),
            *(Leaf(flow=None, job=job, level=at.level, weight=at.weight / lightest) for job, at in by_level),
        ]


class Jobs(ByJob):
    weights: tuple[Annotated[float, Field(ge=0.1, le=100, strict=True)], ...] = ()
    """The weight of each job. A job beyond the list has weight 1."""

    def place(self, flow: FlowInfo) -> Placement:
        weight = self.weights[flow.job] if flow.job < len(self.weights) else 1.0
        return Placement(level=1, group=flow.job, weight=weight)

"""Strict priority between jobs, earlier ones first. The eighth and later jobs share the last level."""

from testbed.queues.base import LEVELS, FlowInfo, Placement
from testbed.queues.jobs import ByJob


class JobPriority(ByJob):
    def place(self, flow: FlowInfo) -> Placement:
        return Placement(level=min(flow.job, LEVELS - 1), group=flow.job)

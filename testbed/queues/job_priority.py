"""Strict priority between jobs, earlier ones first. The eighth and later jobs share the last level."""

from testbed.queues.base import LEVELS, Place, Seen
from testbed.queues.jobs import ByJob


class JobPriority(ByJob):
    def place(self, seen: Seen) -> Place:
        return Place(level=min(seen.job, LEVELS - 1), group=seen.job)

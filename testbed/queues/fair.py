"""Per-flow fair queueing: flows take turns, with equal bytes in each turn."""

from testbed.queues.base import Queue


class Fair(Queue):
    def levels(self, flows: int) -> list[int]:
        return [1] * flows

"""Per-flow fair queueing: flows take turns, with equal bytes in each turn."""

from testbed.queues.base import UNRANKED, FlowInfo, Placement, Queue


class Fair(Queue):
    def place(self, flow: FlowInfo) -> Placement:
        return UNRANKED if flow.position is None else Placement(level=1)

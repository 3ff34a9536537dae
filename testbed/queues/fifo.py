"""One first-in, first-out queue for all traffic."""

from typing import ClassVar

from testbed.queues.base import UNRANKED, FlowInfo, Placement, Queue


class Fifo(Queue):
    watches: ClassVar[bool] = False
    idealised: ClassVar[str] = "connections share a FIFO equally"

    def place(self, flow: FlowInfo) -> Placement:
        return UNRANKED

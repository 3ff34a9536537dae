"""Per-flow fair queueing: flows take turns, with equal bytes in each turn."""

from typing import ClassVar

from testbed.queues.base import UNRANKED, FlowInfo, Placement, Queue
from testbed.schema.queue_tree import Qdisc, Shaper
from testbed.schema.scaling import Scaling


class Fair(Queue):
    """Fair queueing with HTB alone, with a class for each flow that the watcher finds."""

    def place(self, flow: FlowInfo) -> Placement:
        return UNRANKED if flow.position is None else Placement(level=1)


class Drr(Queue):
    """The kernel's deficit round robin, with a class for each flow that the watcher finds."""

    needs: ClassVar[str | None] = "the drr qdisc"
    nearest: ClassVar[str | None] = "net-fair"

    def place(self, flow: FlowInfo) -> Placement:
        return UNRANKED if flow.position is None else Placement(level=0)

    def qdisc(self, shaper: Shaper, scaling: Scaling) -> Qdisc:
        return Qdisc(kind="drr")

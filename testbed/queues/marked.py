"""Strict priority by DSCP marks. The ranks set the marks, so these queues are not model-blind."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from testbed.queues.base import LEVELS, FlowInfo, Placement, Queue
from testbed.schema.queue_tree import Flow, Leaf, Qdisc, Shaper
from testbed.schema.scaling import Scaling


class Marked(Queue):
    """Earliest layer first: the ranks mark each lane by its layer, as Geryon does."""

    knows: ClassVar[tuple[str, ...]] = ("layer order",)
    watches: ClassVar[bool] = False
    hint: ClassVar[Literal["layer", "size"] | None] = "layer"
    idealised: ClassVar[str] = "a more urgent mark preempts at once, and equal marks share equally"

    def place(self, flow: FlowInfo) -> Placement:
        return Placement(level=LEVELS - 1 if flow.mark is None else flow.mark, group=0)

    def leaves(self, flows: Sequence[Flow], port: FlowInfo) -> list[Leaf]:
        # Unmarked IP packets carry the last level's mark, so the default class is left with ARP.
        marked = [Leaf(flow=None, mark=mark, level=self.place(FlowInfo(mark=mark)).level) for mark in range(LEVELS)]
        return [*super().leaves(flows, port), *marked]


class Smallest(Marked):
    """Smallest bucket first: strict priority by DSCP, which the ranks set from a lane's size."""

    knows: ClassVar[tuple[str, ...]] = ("bucket sizes",)
    hint: ClassVar[Literal["layer", "size"] | None] = "size"


class Prio(Marked):
    """The kernel's strict priority qdisc, with a band for each DSCP class selector."""

    needs: ClassVar[str | None] = "the prio qdisc"
    nearest: ClassVar[str | None] = "net-marked"

    def leaves(self, flows: Sequence[Flow], port: FlowInfo) -> list[Leaf]:
        # A band is a level, so the top mark shares the default class.
        return [leaf for leaf in super().leaves(flows, port) if leaf.mark != 0]

    def qdisc(self, shaper: Shaper, scaling: Scaling) -> Qdisc:
        return Qdisc(kind="prio", options={"bands": LEVELS})

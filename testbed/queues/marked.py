"""Strict priority by DSCP marks. The ranks set the marks, so these queues are not model-blind."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from testbed.queues.base import LEVELS, FlowInfo, Placement, Queue
from testbed.schema.queue_tree import Flow, Leaf


class Marked(Queue):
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

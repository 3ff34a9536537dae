"""The kernel's strict priority qdisc, with a band for each DSCP class selector."""

from collections.abc import Sequence
from typing import ClassVar

from testbed.queues.base import LEVELS, FlowInfo
from testbed.queues.marked import Marked
from testbed.schema.queue_tree import Flow, Leaf, Qdisc, Shaper
from testbed.schema.scaling import Scaling


class Prio(Marked):
    needs: ClassVar[str | None] = "the prio qdisc"
    nearest: ClassVar[str | None] = "net-marked"

    def leaves(self, flows: Sequence[Flow], port: FlowInfo) -> list[Leaf]:
        # A band is a level, so the top mark shares the default class.
        return [leaf for leaf in super().leaves(flows, port) if leaf.mark != 0]

    def qdisc(self, shaper: Shaper, scaling: Scaling) -> Qdisc:
        return Qdisc(kind="prio", options={"bands": LEVELS})

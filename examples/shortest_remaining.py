"""Shortest remaining first, with no hints from the application.

A lane carries the same bucket in every iteration, so a flow's last bursts tell how long its present one will be.

    testbed compare --workload resnet50 --rate 3gbit --policy net-fair --policy examples/shortest-remaining.toml
"""

import math

from testbed.extend import LEVELS, ByHistory, FlowInfo, Placement, Size


class ShortestRemaining(ByHistory):
    """The fewer bytes a flow has left of its burst, the sooner it is served."""

    smallest: Size = 2_000_000
    """Flows with less than this left share the top level. Each further level takes flows with 2.5 times as much."""

    def place(self, flow: FlowInfo) -> Placement:
        # A long stall can cut a burst in two, so the largest of the last few is the safer guess.
        expected = max((burst.bytes for burst in flow.bursts[-4:]), default=0)
        # A flow that has no history, or outlasts it, is taken to go on for as long again.
        left = abs(expected - flow.sent_bytes)
        if left < self.smallest:
            return Placement(level=0)
        return Placement(level=min(1 + int(math.log(left / self.smallest, 2.5)), LEVELS - 1))

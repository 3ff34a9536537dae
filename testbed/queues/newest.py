"""Newest flow first: the later a flow first carried bulk data, the higher its priority.

The order of first use repeats in every iteration, so it is learnt once. Ranking by idle gaps works
poorly, because a ring that is preempted falls silent too.
"""

from testbed.queues.base import LEVELS, UNRANKED, FlowInfo, Placement, Queue


class Newest(Queue):
    def place(self, flow: FlowInfo) -> Placement:
        if flow.position is None:
            return UNRANKED
        # An even spread loses less than giving the newest few a level each and the rest one.
        return Placement(level=(flow.flows - 1 - flow.position) * LEVELS // flow.flows)

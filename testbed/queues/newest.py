"""Newest flow first: the later a flow first carried bulk data, the higher its priority.

The order of first use repeats in every iteration, so it is learnt once. Ranking by idle gaps works
poorly, because a ring that is preempted falls silent too.
"""

from testbed.queues.base import LEVELS, UNRANKED, Place, Queue, Seen


class Newest(Queue):
    def place(self, seen: Seen) -> Place:
        if seen.position is None:
            return UNRANKED
        # An even spread loses less than giving the newest few a level each and the rest one.
        return Place(level=(seen.flows - 1 - seen.position) * LEVELS // seen.flows)

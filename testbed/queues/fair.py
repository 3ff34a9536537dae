"""Per-flow fair queueing: flows take turns, with equal bytes in each turn."""

from testbed.queues.base import UNRANKED, Place, Queue, Seen


class Fair(Queue):
    def place(self, seen: Seen) -> Place:
        return UNRANKED if seen.position is None else Place(level=1)

"""One first-in, first-out queue for all traffic."""

from typing import ClassVar

from testbed.queues.base import Queue


class Fifo(Queue):
    watches: ClassVar[bool] = False

    def levels(self, flows: int) -> list[int]:
        return [0] * flows

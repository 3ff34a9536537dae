"""What a queue discipline must say. Its fields are its settings in a policy file."""

from typing import ClassVar

from testbed.spec.base import Record

LEVELS = 8
"""HTB's strict priorities. Level 0 is served first, and classes of one level take turns."""


class Queue(Record):
    knows: ClassVar[tuple[str, ...]] = ()
    """Hints about the model that it needs. Empty means model-blind."""
    watches: ClassVar[bool] = True
    """Whether it finds the flows on its port, and gives each a class."""

    def levels(self, flows: int) -> list[int]:
        """The level of each of this many flows, in the order in which they first carried bulk data.

        Traffic without a class, such as ACKs and gloo's "ready" messages, stays at level 0:
        starving it would stall the ring.
        """
        raise NotImplementedError

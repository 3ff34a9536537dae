"""Smallest bucket first: strict priority by DSCP, which the ranks set from a lane's size."""

from typing import ClassVar, Literal

from testbed.queues.marked import Marked


class Smallest(Marked):
    knows: ClassVar[tuple[str, ...]] = ("bucket sizes",)
    hint: ClassVar[Literal["layer", "size"] | None] = "size"

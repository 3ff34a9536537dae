"""The priority that the application marks each lane with, for a queue that takes hints."""

from typing import Literal

from testbed.schedulers.base import Plan


def lane_marks(plan: Plan, hint: Literal["layer", "size"] | None, levels: int) -> tuple[int, ...]:
    """A level for each lane, 0 first, or nothing if there is no hint. Lanes that are alike get the same."""
    return plan.marks(hint, levels)

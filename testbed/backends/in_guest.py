"""What the fork server and the ranks do differently inside a guest kernel."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from testbed import linux

ENVIRONMENT = {"TESTBED_IN_GUEST": "1", "PYTHONMALLOC": "malloc"}
"""Every process of a guest has these. The second keeps Python's objects on the heap too."""


def give_way(policy: int) -> None:
    """Take this scheduling policy, except in a guest, where every thread runs until it waits."""
    if not _is_guest():
        os.sched_setscheduler(0, policy, os.sched_param(0))


def reserve_heap(size_bytes: int) -> None:
    """In a guest, get the heap's next pages now, and in one piece.

    Pages that are faulted in one by one lie scattered. Each is then a mapping of its own on the machine, which
    allows a process 65,530. Importing a CUDA build of torch that way takes more.
    """
    if _is_guest() and size_bytes > 0:
        linux.populate_heap(size_bytes)


@contextmanager
def importing(size_bytes: int) -> Iterator[None]:
    """Reserve this much heap for a large import, and give back what it leaves, which forks would only copy."""
    reserve_heap(size_bytes)
    yield
    if _is_guest():
        linux.trim_heap()


def _is_guest() -> bool:
    return "TESTBED_IN_GUEST" in os.environ

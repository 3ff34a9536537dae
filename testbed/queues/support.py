"""Try the kernel features that only some queues need."""

from collections.abc import Callable
from functools import partial

from testbed.queues import QUEUES
from testbed.queues.attachment import Attachment
from testbed.queues.base import Queue
from testbed.queues.tree import Shaper
from testbed.spec.scaling import Scaling


def _attach(queue: type[Queue]) -> None:
    shaper = Shaper(rate_bps=1e9, buffer_bytes=2**20)
    attachment = Attachment(queue(), shaper, "lo", "/proc/thread-self/ns/net", scaling=Scaling(), jobs=1)
    attachment.start()
    attachment.stop()


PROBES: dict[str, Callable[[], None]] = {
    queue.needs: partial(_attach, queue) for queue in QUEUES.values() if queue.needs
}
"""Each raises if its feature is missing. It uses "lo", so the calling thread must be in a fresh namespace."""

"""Network-layer scheduling: which packet leaves a port next.

A queue sees packets, addresses, ports and time. It never hears from a workload or a scheduler.
"""

from testbed.queues.base import Queue
from testbed.queues.fair import Fair
from testbed.queues.fifo import Fifo
from testbed.queues.newest import Newest
from testbed.spec.scenario import Choice

QUEUES: dict[str, type[Queue]] = {
    "fifo": Fifo,
    "fair": Fair,
    "newest": Newest,
}


def make_queue(choice: Choice) -> Queue:
    return QUEUES[choice.name].model_validate(choice.settings)

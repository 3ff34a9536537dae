"""Network-layer scheduling: which packet leaves a port next.

A queue sees packets, addresses, ports and time. It never hears from a workload or a scheduler. Each is a `Queue`
(see base.py) with a line in `QUEUES` or from a plug-in, and both the simulator and the kernel's tree follow from
its `place`. tc/ installs a queue in the kernel, and deploy/ does so on a machine's real interfaces.
"""

from testbed.plugins import Family
from testbed.queues.base import Fifo, Queue
from testbed.queues.fair import Cake, Drr, Fair, Fq, FqCodel, Sfq
from testbed.queues.jobs import JobPriority, JobRotate, Jobs
from testbed.queues.plugin import guarded
from testbed.queues.priority import LeastSent, Marked, Newest, Prio, Smallest
from testbed.schema.scenario import Choice

QUEUES: dict[str, type[Queue]] = {
    "fifo": Fifo,
    "fair": Fair,
    "newest": Newest,
    "marked": Marked,
    "smallest": Smallest,
    "least-sent": LeastSent,
    "jobs": Jobs,
    "job-priority": JobPriority,
    "job-rotate": JobRotate,
    "prio": Prio,
    "sfq": Sfq,
    "drr": Drr,
    "fq": Fq,
    "fq_codel": FqCodel,
    "cake": Cake,
}
QUEUE_FAMILY = Family("queue", Queue, QUEUES)


def queue_of(choice: Choice) -> type[Queue]:
    return guarded(QUEUE_FAMILY.load(choice.plugin)) if choice.plugin else QUEUES[choice.name]


def make_queue(choice: Choice) -> Queue:
    return queue_of(choice).model_validate(choice.settings)

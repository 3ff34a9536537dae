"""Network-layer scheduling: which packet leaves a port next.

A queue sees packets, addresses, ports and time. It never hears from a workload or a scheduler. Each is a `Queue`
(see base.py) with a line in `QUEUES`, and both the simulator and the kernel's tree follow from its `place`. tc/
installs a queue in the kernel, and deploy/ does so on a machine's real interfaces.
"""

from testbed.queues.base import Queue
from testbed.queues.fair import Drr, Fair
from testbed.queues.fifo import Fifo
from testbed.queues.hashed import Cake, Fq, FqCodel, Sfq
from testbed.queues.jobs import JobPriority, JobRotate, Jobs
from testbed.queues.least_sent import LeastSent
from testbed.queues.marked import Marked, Prio, Smallest
from testbed.queues.newest import Newest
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


def make_queue(choice: Choice) -> Queue:
    return QUEUES[choice.name].model_validate(choice.settings)

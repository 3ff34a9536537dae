"""What a job computes and sends, whatever schedules it and whatever network carries it.

`load` gives the stored list of layers, from `builtin` or from a user's file by one of the `readers`. `workload_of`
gives a stored job its behaviour, a `JobWorkload`: its plans, its traffic and what it demands of a machine. The
simulator, the checks and the reports ask that object, and never which kind of job they have.

To add a kind of job, subclass `JobWorkload` and add a line to `workload_of`. If its ranks run another program than
data parallelism does, its plans are a subclass of `Plan` too, since the plan is all that a rank is sent.
"""

from testbed.schema.scenario import Job
from testbed.workloads.base import JobWorkload
from testbed.workloads.servers import ServedWorkload
from testbed.workloads.split.workload import SplitWorkload
from testbed.workloads.trained import TrainedWorkload


def workload_of(job: Job) -> JobWorkload:
    """The behaviour of a stored job. The kinds do not combine: a scenario that asks for two is refused."""
    if job.parallel:
        return SplitWorkload(job, job.parallel)
    if job.servers:
        return ServedWorkload(job)
    if job.training:
        return TrainedWorkload(job, job.training)
    return JobWorkload(job)

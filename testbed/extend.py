"""All that a queue, a scheduler or a collective algorithm of your own needs. docs/extending.md is the guide."""

from testbed.collectives.base import AllReduce, Edge, Tensor, Timing, Transport, Wait, cut, wait_for_all
from testbed.core.actions import Action, Hold, Move, Slice, Transfer, Update
from testbed.core.fields import Size
from testbed.core.program import Phase
from testbed.queues.base import LEVELS, UNRANKED, Burst, Duration, FlowInfo, Placement, Queue
from testbed.queues.history import ByHistory
from testbed.queues.jobs import ByJob
from testbed.queues.priority import LeastSent, Marked
from testbed.schedulers.base import Plan, PlanContext, Scheduler
from testbed.schedulers.buckets import Bucket

__all__ = [
    "LEVELS",
    "UNRANKED",
    "Action",
    "AllReduce",
    "Bucket",
    "Burst",
    "ByHistory",
    "ByJob",
    "Duration",
    "Edge",
    "FlowInfo",
    "Hold",
    "LeastSent",
    "Marked",
    "Move",
    "Phase",
    "Placement",
    "Plan",
    "PlanContext",
    "Queue",
    "Scheduler",
    "Size",
    "Slice",
    "Tensor",
    "Timing",
    "Transfer",
    "Transport",
    "Update",
    "Wait",
    "check",
    "cut",
    "wait_for_all",
]


def check(kind: type[Queue] | type[Scheduler] | type[AllReduce], /, **settings: object) -> None:
    """Run the contract tests on a class, with settings as a policy file has them. No network is needed.

    Raises InputError, with the class's own file and line, at the first rule that it breaks.
    """
    from testbed import contracts  # every rank imports this module, and none of them needs the simulator

    contracts.check(kind, settings)

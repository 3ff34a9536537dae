"""Application-layer scheduling: which bytes go to which collective, and when.

Each scheduler is written once, without torch, and is driven by simulation and replay alike.
"""

from testbed.schedulers.base import Plan, Scheduler, Situation
from testbed.schedulers.lanes import Lanes
from testbed.schedulers.overlap import Overlap
from testbed.schedulers.priority import Priority
from testbed.schedulers.serial import Serial
from testbed.spec.scenario import Choice

SCHEDULERS: dict[str, type[Scheduler]] = {
    "serial": Serial,
    "overlap": Overlap,
    "lanes": Lanes,
    "priority": Priority,
}


def make_plan(choice: Choice, situation: Situation) -> Plan:
    scheduler = SCHEDULERS[choice.name]
    return scheduler.plan(situation, scheduler.Settings.model_validate(choice.settings))

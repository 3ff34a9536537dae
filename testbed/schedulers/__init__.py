"""Application-layer scheduling: which bytes go to which collective, and when.

Each scheduler is written once, without torch, and is driven by simulation, replay and real training alike.
"""

from testbed.schedulers.base import Plan, Scheduler, Situation
from testbed.schedulers.bench import Bench
from testbed.schedulers.ddp import Ddp
from testbed.schedulers.lanes import Lanes
from testbed.schedulers.overlap import Overlap
from testbed.schedulers.priority import Priority
from testbed.schedulers.serial import Serial
from testbed.schedulers.servers import with_servers
from testbed.spec.scenario import Choice

SCHEDULERS: dict[str, type[Scheduler]] = {
    "serial": Serial,
    "overlap": Overlap,
    "ddp": Ddp,
    "lanes": Lanes,
    "priority": Priority,
}
BENCH = "bench"
"""It trains nothing, so no policy file can name it."""


def candidate_plans(choice: Choice, situation: Situation) -> list[Plan]:
    scheduler = Bench if choice.name == BENCH else SCHEDULERS[choice.name]
    plans = scheduler.candidates(situation, scheduler.Settings.model_validate(choice.settings))
    return [with_servers(plan) for plan in plans]

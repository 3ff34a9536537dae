"""Application-layer scheduling: which bytes go to which collective, and when.

Each scheduler is written once, without torch, and is driven by simulation, replay and real training alike.
"""

from testbed.schedulers.base import Plan, PlanContext, Scheduler
from testbed.schedulers.baselines import Ddp, Overlap, Serial
from testbed.schedulers.deft import Deft
from testbed.schedulers.fusion import AscWfbp, FusionOptimal, MgWfbp, Wfbp
from testbed.schedulers.lanes import FusedLanes, Lanes
from testbed.schedulers.measuring import Bench
from testbed.schedulers.priority import Priority, UsByte
from testbed.schedulers.topk.adaptive import Adaptive
from testbed.schedulers.topk.base import Topk, TopkBuckets
from testbed.schedulers.topk.flexible import Flexible
from testbed.schema.scenario import Choice

SCHEDULERS: dict[str, type[Scheduler]] = {
    "serial": Serial,
    "overlap": Overlap,
    "ddp": Ddp,
    "lanes": Lanes,
    "fused-lanes": FusedLanes,
    "priority": Priority,
    "us-byte": UsByte,
    "wfbp": Wfbp,
    "mg-wfbp": MgWfbp,
    "asc-wfbp": AscWfbp,
    "fusion-optimal": FusionOptimal,
    "deft": Deft,
    "topk": Topk,
    "topk-buckets": TopkBuckets,
    "topk-flexible": Flexible,
    "topk-adaptive": Adaptive,
}
BENCH = "bench"
"""It trains nothing, so no policy file can name it."""


def links_to_probe(choice: Choice) -> int:
    scheduler = scheduler_of(choice)
    return scheduler.links_to_probe(scheduler.Settings.model_validate(choice.settings))


def candidate_plans(choice: Choice, context: PlanContext) -> list[Plan]:
    scheduler = scheduler_of(choice)
    return list(scheduler.candidates(context, scheduler.Settings.model_validate(choice.settings)))


def scheduler_of(choice: Choice) -> type[Scheduler]:
    return Bench if choice.name == BENCH else SCHEDULERS[choice.name]


def scheduler_named(name: str) -> type[Scheduler]:
    """The class for a name in a stored result. One that is not registered here has no special traits."""
    return SCHEDULERS.get(name, Scheduler)

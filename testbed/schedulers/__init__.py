"""Application-layer scheduling: which bytes go to which collective, and when.

Each scheduler is written once, without torch, and is driven by simulation, replay and real training alike. `base`
has the interface, and `driver` runs a scheduler on one rank. Every other file or folder is one family with its own
type of plan, or what families share. To ship one, write its file and give it a line in `SCHEDULERS`.
"""

from functools import cache

from testbed.plugins import Family, blaming
from testbed.schedulers.base import Plan, PlanContext, Scheduler
from testbed.schedulers.baselines import Ddp, FusedLanes, Lanes, Overlap, OverlapLanes, Serial
from testbed.schedulers.deft import Deft
from testbed.schedulers.fusion import AscWfbp, FusionOptimal, MgWfbp, Wfbp
from testbed.schedulers.guard import check_events, check_plans
from testbed.schedulers.halves import SplitLanes, SplitPriority
from testbed.schedulers.measuring import BENCH, Bench
from testbed.schedulers.priority import Priority, UsByte
from testbed.schedulers.sharded import NeededFirst, ShardedContext
from testbed.schedulers.striping import Striped, rivals_plans
from testbed.schedulers.topk.base import Topk, TopkBuckets
from testbed.schedulers.topk.switching import Adaptive, Flexible
from testbed.schema.plugin import Plugin
from testbed.schema.scenario import Choice

SCHEDULERS: dict[str, type[Scheduler]] = {
    "serial": Serial,
    "overlap": Overlap,
    "ddp": Ddp,
    "overlap-lanes": OverlapLanes,
    "striped": Striped,
    "lanes": Lanes,
    "fused-lanes": FusedLanes,
    "priority": Priority,
    "us-byte": UsByte,
    "split-priority": SplitPriority,
    "split-lanes": SplitLanes,
    "needed-first": NeededFirst,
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
"""The schedulers that a policy file can name. `Bench` is not among them, as it trains nothing."""
_TRAITS = ("sparsifies", "switches", "clips", "yardstick", "lane_per_bucket", "stock_ddp")
SCHEDULER_FAMILY = Family("scheduler", Scheduler, SCHEDULERS, _TRAITS)


def scheduler_of(choice: Choice) -> type[Scheduler]:
    """The class that plans and runs. This loads a plug-in, so what reads a result takes `traits_of`."""
    if choice.plugin:
        return SCHEDULER_FAMILY.load(choice.plugin)
    return Bench if choice.name == BENCH else SCHEDULERS[choice.name]


def scheduler_named(name: str) -> type[Scheduler]:
    """The class for a name in a stored result. One that is not registered here has no special traits."""
    return SCHEDULERS.get(name, Scheduler)


def traits_of(choice: Choice) -> type[Scheduler]:
    """A class with the attributes that describe a stored choice. For a plug-in it has only the stored ones."""
    return _described(choice.plugin) if choice.plugin else scheduler_named(choice.name)


@cache
def _described(plugin: Plugin) -> type[Scheduler]:
    return type("Described", (Scheduler,), {key: plugin.traits[key] for key in _TRAITS if key in plugin.traits})


def settings_of(choice: Choice) -> Scheduler.Settings:
    return scheduler_of(choice).Settings.model_validate(choice.settings)


def links_to_probe(choice: Choice) -> int:
    scheduler = scheduler_of(choice)
    ask = blaming(scheduler, "links_to_probe", scheduler.links_to_probe) if choice.plugin else None
    return (ask or scheduler.links_to_probe)(settings_of(choice))


def candidate_plans(choice: Choice, context: PlanContext) -> list[Plan]:
    """A scheduler's candidates. Where connections are limited, a rival gets as many as a network policy does."""
    return (checked_plans if choice.plugin else _candidates)(scheduler_of(choice), context, settings_of(choice))


def checked_plans(scheduler: type[Scheduler], context: PlanContext, settings: Scheduler.Settings) -> list[Plan]:
    """The candidates of a scheduler that may be at fault. Raises PluginError if it is."""
    check_events(scheduler)
    plans: list[Plan] = blaming(scheduler, "plan", _candidates)(scheduler, context, settings)
    check_plans(scheduler, plans, Plan, context.layers)
    return plans


def _candidates(scheduler: type[Scheduler], context: PlanContext, settings: Scheduler.Settings) -> list[Plan]:
    limited = context.route and context.route.connection_limited
    # The rival of a sharded job stripes by itself, since the job's program makes its transfers.
    if scheduler.knows and scheduler.lossless and limited and not isinstance(context, ShardedContext):
        return list(rivals_plans(scheduler, context, settings))
    return list(scheduler.candidates(context, settings))

"""The scheduler interface: plan once, then answer each rank's events with actions."""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Literal

from pydantic import Field, JsonValue

from testbed.core.actions import GRADIENT, Action, Compress, Compressed, Slice, Transfer, Update
from testbed.core.errors import InputError
from testbed.core.record import Record
from testbed.core.timeline import TransferSpan
from testbed.schedulers.buckets import Bucket, cut
from testbed.schema.costs import CostCurve
from testbed.schema.workload import CompressionTime, GradientStatistics, Layer

Phase = Literal["forward", "backward"]

LANE_WIDTH = 2
"""How many collectives one lane runs at once: the worker threads of a gloo process group."""
CLEARLY_FASTER = 0.995
"""A plan replaces one that was tried before only if its time is under this share of the other's."""


@dataclass(frozen=True, kw_only=True)
class PlanContext:
    """What a scheduler may plan from, in the scenario's own time and bytes."""

    layers: tuple[Layer, ...]
    bucket_rule: str
    roles: tuple[str, ...]
    seconds_per_byte: float
    """Of exchanges among the workers that keep the slowest port busy."""
    alone_s: Callable[[float], float]
    """The time of one all-reduce of this size, with its start-up, on an otherwise idle network."""
    busy_s: Callable[[float], float] | None = None
    """How long one of this size keeps the links from others, where that was measured and is not in proportion."""
    slowest: float = 1.0
    """The slowest worker computes this many times as long as the layers say."""
    curves: tuple[CostCurve, ...] = ()
    """Of the job's own links, and of its hosts' second links if they have any."""
    trial_s: Callable[["Plan"], float] = lambda _: 0.0
    """Simulates a plan, and gives its iteration time."""
    value_bytes: int = 4
    statistics: GradientStatistics | None = None
    compression: CompressionTime | None = None
    """These two are known of a model that is really trained."""

    def refuse_servers(self, scheduler: str) -> None:
        if len(workers_of(self.roles)) < len(self.roles):
            raise InputError(f"{scheduler} does not work with parameter servers: leave one of them out")


class Plan(Record):
    """All that a rank needs in order to follow a scheduler. Every rank gets the same."""

    scheduler: str
    """The class, as module:name."""
    roles: tuple[str, ...]
    buckets: tuple[Bucket, ...]
    lanes: tuple[tuple[int, ...], ...]
    """The members of each."""
    rails: dict[int, int] = Field(default_factory=dict)
    """For each lane that does not use the job's own links, the rail that it uses."""
    buffers: tuple[str, ...] = (GRADIENT,)
    compresses: bool = False
    """It sends messages made from the gradients, and never the gradients themselves."""
    chosen: dict[str, JsonValue] = Field(default_factory=dict)
    """Settings as planned, for the stored result."""
    details: dict[str, Any] = Field(default_factory=dict)
    """The scheduler's own notes, as JSON values."""
    least_s: float = 0.0
    """The best iteration time to hope for. The plan is not worth a trial once another has come near that."""
    lead_in: int = 0
    """Iterations until its pattern repeats, if transfers outlast the next forward pass."""
    period: int = 1
    """The length of that pattern. Only whole ones are timed."""
    least_warmup: int = 0
    least_iterations: int = 0
    assumes: tuple[str, ...] = ()
    """What its prediction rests on, in words."""
    served: bool = False
    """Its all-reduces go through parameter servers."""

    @property
    def workers(self) -> tuple[int, ...]:
        return workers_of(self.roles)

    @property
    def summary(self) -> dict[str, JsonValue]:
        return {"buckets": len(self.buckets), "lanes": len(self.lanes), **self.chosen}

    def start(self, rank: int) -> "Scheduler":
        if self.served:
            from testbed.workloads.servers import scheduler as servers  # it builds on this module

            return servers.start(self, rank)
        module, name = self.scheduler.split(":")
        scheduler: Scheduler = getattr(importlib.import_module(module), name)(self, rank)
        return scheduler


@cache
def workers_of(roles: tuple[str, ...]) -> tuple[int, ...]:
    return tuple(rank for rank, role in enumerate(roles) if role == "worker")


class Scheduler:
    """One rank's scheduler. It has no clock of its own, no tensors and no network: only events and its plan."""

    knows: ClassVar[tuple[str, ...]] = ()
    """What it uses of the model, beyond gradients as they appear."""
    lossless: ClassVar[bool] = True
    own_buckets: ClassVar[bool] = False
    """It knows nothing of the model, and yet does not hand over the buckets that the baseline does."""
    one_direction_at_a_time: ClassVar[bool] = False
    """With parameter servers, nothing is pulled until all has been pushed."""

    class Settings(Record):
        """What a policy file may set."""

    @classmethod
    def links_to_probe(cls, settings: Any) -> int:
        """How many of the context's curves are measured before it plans, where there is a network to measure."""
        return 0

    @classmethod
    def plan(cls, context: PlanContext, settings: Any) -> Plan:
        return cls.new_plan(context)

    @classmethod
    def candidates(cls, context: PlanContext, settings: Any) -> list[Plan]:
        """Plans to choose among by simulation. A later one must be clearly faster to win."""
        return [cls.plan(context, settings)]

    @classmethod
    def new_plan(cls, context: PlanContext, **fields: Any) -> Plan:
        """A plan with the scenario's buckets and one lane of all workers, unless `fields` differ."""
        if "buckets" not in fields:
            fields["buckets"] = cut(context.layers, context.bucket_rule)
        fields.setdefault("lanes", (workers_of(context.roles),))
        return Plan(scheduler=f"{cls.__module__}:{cls.__name__}", roles=context.roles, **fields)

    def __init__(self, plan: Plan, rank: int) -> None:
        self.rank = rank
        self.buckets = plan.buckets
        self.lanes = plan.lanes

    def on_iteration(self, iteration: int) -> Iterable[Action]:
        """An iteration begins. The last one of a run ends after its forward pass."""
        return ()

    def on_phase_start(self, iteration: int, phase: Phase) -> Iterable[Action]:
        return ()

    def on_phase_end(self, iteration: int, phase: Phase) -> Iterable[Action]:
        return ()

    def on_gradient(self, iteration: int, bucket: int) -> Iterable[Action]:
        """A bucket's gradient is ready. The last bucket comes first."""
        return ()

    def on_compressed(self, asked: Compress, found: Compressed) -> Iterable[Action]:
        return ()

    def hear(self, span: TransferSpan, numbers: tuple[float, ...]) -> None:
        """How long a transfer took, and which numbers it brought. Nothing that waited for it has begun yet."""

    def on_transfer_done(self, transfer: Transfer) -> Iterable[Action]:
        return ()

    def on_finish(self) -> Iterable[Action]:
        """Send and apply whatever was held back. This comes during a forward pass, usually the last."""
        return ()

    def lane_of(self, bucket: int) -> int:
        """Where a bucket travels, for a queue that takes hints."""
        return 0

    def whole(self, bucket: int) -> tuple[Slice, ...]:
        return (Slice(bucket, 0, self.buckets[bucket].bytes),)

    def all_reduce(self, iteration: int, bucket: int, lane: int = 0, after: tuple[str, ...] = ()) -> Transfer:
        name = f"{iteration}/{bucket}"
        return Transfer(name, "all-reduce", self.lanes[lane], lane, self.whole(bucket), after)

    def update(self, iteration: int, buckets: Iterable[int], after: tuple[str, ...]) -> Update:
        chosen = tuple(buckets)
        return Update(f"{iteration}/{chosen[0]}/update", chosen, (iteration,), after)

"""Who talks to whom in a split model, on which lanes, and in messages of what size."""

import functools
import itertools
import math
import random
from collections.abc import Sequence
from typing import Literal, Self

from testbed.core.actions import Slice, Transfer
from testbed.core.program import OWN
from testbed.core.record import Record
from testbed.schedulers.base import Plan
from testbed.schedulers.sharded import Work
from testbed.schema.parallel import Group, Parallel, Traffic
from testbed.schema.workload import Layer, Workload
from testbed.workloads.base import Exchange

ATTENTION_SHARE = 1 / 3
"""The share of a block's parameters and compute that is attention. The rest is its MLP, or its expert."""
RETURN = "return"
"""The last part of the name of an all-to-all that brings tokens back from their experts."""

Purpose = Traffic | Literal["experts", "norm"]
"""The traffic that a lane carries. "experts" is the experts' gradients, and "norm" the number for clipping."""


class Layout(Record):
    """The lanes of a split model, and the plan for the gradients of each of its stages."""

    parallel: Parallel
    layers: tuple[Layer, ...]
    stages: tuple[Plan, ...]
    """The plan of each stage. It is among that stage's replicas, which it counts from 0."""
    lanes: tuple[tuple[Purpose, Group], ...]
    bench: Traffic | None = None
    """The only traffic that is sent, if the job is run just to time it."""
    update_s_per_byte: float = 0.0
    """A rank's time in the optimizer, for each byte of its buckets."""
    micro_batches: int = 1
    """The number of micro-batches in an iteration, with all accumulation."""
    clip: bool = False

    @classmethod
    def of(
        cls, parallel: Parallel, workload: Workload, stages: Sequence[Plan], bench: Traffic | None, *, clip: bool
    ) -> Self:
        """Each group gets one lane, and a stage's replicas as many as its plan asks for."""
        lanes: list[tuple[Purpose, Group]] = [("tp", group) for group in parallel.groups("tp")]
        lanes += [("pp", pair) for pair in boundaries(parallel)]
        lanes += [("ep", group) for group in parallel.groups("ep")]
        lanes += [("experts", group) for group in parallel.groups("dp") if parallel.size("ep") > 1]
        gradients: dict[Purpose, list[Group]] = {"dp": replicas(parallel), "hsdp": shard_replicas(parallel)}
        for purpose, groups in gradients.items():
            for group in groups:
                lanes += [(purpose, group)] * len(stages[parallel.position(group[0], "pp")].lanes)
        parts = norm_groups(parallel) if clip else []
        if parts and _finds_norm(parallel, stages):  # after a reduce-scatter, the replicas too hold different parts
            parts = [tuple(range(parallel.ranks))]
        lanes += [("norm", group) for group in parts]
        used = tuple(lane for lane in lanes if bench in (None, lane[0]))
        return cls(
            parallel=parallel,
            layers=workload.layers,
            stages=tuple(stages),
            lanes=used,
            bench=bench,
            update_s_per_byte=update_s_per_byte(parallel, workload),
            micro_batches=parallel.micro_batches * workload.passes,
            clip=clip and not bench,
        )

    @property
    def scheduled(self) -> bool:
        """Whether there are gradients for the stages' schedulers to all-reduce."""
        parallel = self.parallel
        return not self.bench and not parallel.sharded and parallel.size("dp") * parallel.size("ep") > 1

    @property
    def waits_to_clip(self) -> bool:
        """Whether the program waits for all gradients and finds their norm, because no scheduler does."""
        return self.clip and not _finds_norm(self.parallel, self.stages)


def _finds_norm(parallel: Parallel, stages: Sequence[Plan]) -> bool:
    return not parallel.sharded and stages[0].scheduler_class.clips


class RankLayout:
    """One rank's part of a layout, and the transfers that its program makes itself."""

    def __init__(self, layout: Layout, rank: int) -> None:
        self.layout = layout
        self.rank = rank
        self.stage = layout.parallel.position(rank, "pp")
        self.stage_plan = layout.stages[self.stage]
        self.lanes: dict[Purpose, list[int]] = {}
        """The numbers of the lanes that the rank is a member of."""
        for lane, (purpose, members) in enumerate(layout.lanes):
            if rank in members:
                self.lanes.setdefault(purpose, []).append(lane)
        self.replicas = layout.lanes[self.lanes["dp"][0]][1] if "dp" in self.lanes else (rank,)
        self.replica = self.replicas.index(rank)
        """The rank's number in its stage's plan."""

    def transfer(self, lane: int, name: str, kind: str, size: int, after: tuple[str, ...] = ()) -> Transfer:
        """A transfer among a lane's members. Its name gets the lane's number, as other groups make the same one."""
        return Transfer(f"{name}@{lane}", kind, self.layout.lanes[lane][1], lane, (Slice(0, 0, size),), after, OWN)

    def experts_sum(self, iteration: int) -> tuple[Transfer, ...]:
        """The all-reduce of the gradients of the rank's experts, if they have replicas."""
        parallel, layers = self.layout.parallel, self.layout.layers
        held = parallel.stage_layers(self.stage, len(layers))
        return tuple(
            self.transfer(
                lane, f"{iteration}/experts", "all-reduce", expert_bytes(parallel, layers[held.start : held.stop])
            )
            for lane in self.lanes.get("experts", ())
        )

    def all_to_all(self, name: str) -> Transfer:
        """Tokens on their way to their experts, or back. The name, iteration/block/.../way, decides the sizes."""
        parallel = self.layout.parallel
        assert parallel.transformer
        own_bytes = parallel.transformer.activation_bytes / parallel.size("tp")
        if self.layout.bench:
            parallel = parallel.model_copy(update={"skew": 0.0})
        iteration, block, *_, way = name.split("/")
        sizes = [max(1, round(own_bytes * share)) for share in token_shares(parallel, int(iteration), int(block))]
        slices = tuple(Slice(0, 0, source if way == RETURN else target) for source in sizes for target in sizes)
        return self.transfer(self.lanes["ep"][0], name, "all-to-all", 0)._replace(slices=slices)


def exchanges(parallel: Parallel, layers: Sequence[Layer], dense: str = "all-reduce") -> dict[Traffic, Exchange]:
    """The kinds of traffic that a model split in this way has. `dense` is the all-reduce of its gradients."""
    activation = parallel.transformer.activation_bytes if parallel.transformer else 0
    gradient = round(sum(layer.bytes for layer in layers) / len(layers) * replicated_share(parallel))
    found: dict[Traffic, Exchange] = {
        "tp": Exchange("all-reduce", parallel.groups("tp"), activation),
        "pp": Exchange("pull", boundaries(parallel), activation),
        "dp": Exchange(shard_kind(parallel, "gather") if parallel.sharded else dense, replicas(parallel), gradient),
        "hsdp": Exchange(
            shard_kind(parallel, "sum"), shard_replicas(parallel), shard_bytes(parallel, "sum", gradient)
        ),
        "ep": Exchange("all-to-all", parallel.groups("ep"), activation // parallel.size("tp")),
    }
    return {traffic: exchange for traffic, exchange in found.items() if exchange.groups}


def boundaries(parallel: Parallel) -> list[Group]:
    """The ranks of each pair of neighbouring stages."""
    return [pair for stages in parallel.groups("pp") for pair in itertools.pairwise(stages)]


def replicas(parallel: Parallel) -> list[Group]:
    """The groups of ranks that train the same parameters, experts apart, on different data.

    Under hybrid sharding, a group is the ranks that share one copy of them.
    """
    return parallel.groups("fsdp") or parallel.groups("dp", "ep")


def shard_replicas(parallel: Parallel) -> list[Group]:
    """The groups of ranks that hold the same shard."""
    return parallel.groups("dp") if parallel.hybrid else []


def norm_groups(parallel: Parallel) -> list[Group]:
    """The groups of ranks that hold different parts of the summed gradients, and together all of them."""
    return parallel.groups("tp", "pp", "ep", parallel.shard_dimension)


def shard_kind(parallel: Parallel, work: Work) -> str:
    """The kind of transfer for this work. ZeRO's two are the halves of one all-reduce."""
    if work == "sum":
        return "all-reduce"
    return "pipelined-" * bool(parallel.zero) + ("all-gather" if work == "gather" else "reduce-scatter")


def shard_bytes(parallel: Parallel, work: Work, gradient_bytes: int) -> int:
    """The size of this work's transfer, for a bucket with gradients of this size."""
    share = {"gather": parallel.parameter_share, "scatter": 1, "sum": 1 / parallel.size("fsdp")}[work]
    return max(1, round(gradient_bytes * share))


def update_s_per_byte(parallel: Parallel, workload: Workload) -> float:
    """A rank's time in the optimizer, for each byte of its buckets."""
    return workload.optimizer_ms / 1000 / (workload.bytes * replicated_share(parallel) / parallel.size("pp"))


def replicated_share(parallel: Parallel) -> float:
    """The share of each of its layers that a rank has in common with its replicas."""
    return (ATTENTION_SHARE if parallel.size("ep") > 1 else 1) / parallel.size("tp")


def expert_bytes(parallel: Parallel, layers: Sequence[Layer]) -> int:
    """The size of the experts that one rank holds for these layers."""
    return round(sum(layer.bytes for layer in layers) * (1 - ATTENTION_SHARE) / parallel.size("tp"))


def stage_of(parallel: Parallel, layers: Sequence[Layer], stage: int) -> tuple[Layer, ...]:
    """A stage's layers, with the bytes that its replicas exchange, and with the times of one micro-batch."""
    pace = parallel.size("pp") / parallel.micro_batches
    return tuple(
        layer.model_copy(
            update={
                "bytes": max(1, round(layer.bytes * replicated_share(parallel))),
                "forward_ms": layer.forward_ms * pace,
                "backward_ms": layer.backward_ms * pace,
            }
        )
        for layer in (layers[index] for index in parallel.stage_layers(stage, len(layers)))
    )


_EVENING_ITERATIONS = 40
"""The time constant with which the experts' popularity evens out."""
_LASTING_SKEW = 0.2
"""The share of the skew that never evens out."""
_FORGOTTEN = 1e-3
_LONGEST_MEMORY = 200


def token_shares(parallel: Parallel, iteration: int, block: int) -> tuple[float, ...]:
    """Each expert's share of every rank's tokens. The shares are seeded and uneven, drift, and grow more even."""
    return _shares(parallel.seed, parallel.size("ep"), parallel.skew, parallel.drift, iteration, block)


@functools.lru_cache(maxsize=4096)
def _shares(seed: int, experts: int, skew: float, drift: float, iteration: int, block: int) -> tuple[float, ...]:
    """Log-popularity is a first-order autoregression, summed from its shocks so that any iteration stands alone."""
    kept = 1 - drift
    first = max(0, iteration - _LONGEST_MEMORY) if drift else iteration
    popularity = [0.0] * experts
    for step in range(first, iteration + 1):
        if (weight := kept ** (iteration - step) * (math.sqrt(1 - kept**2) if step > first else 1)) > _FORGOTTEN:
            dice = random.Random(f"{seed}/{block}/{step if drift else 0}")
            popularity = [value + weight * dice.gauss(0, 1) for value in popularity]
    spread = skew * (_LASTING_SKEW + (1 - _LASTING_SKEW) * math.exp(-iteration / _EVENING_ITERATIONS))
    weights = [math.exp(spread * value) for value in popularity]
    return tuple(weight / sum(weights) for weight in weights)

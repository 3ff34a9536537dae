"""A parallel job's plan: lanes for its own traffic, and an ordinary scheduler for each stage's gradients.

Who talks to whom in a parallel job, and in messages of what size.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

from testbed.core.actions import GRADIENT, Action, Dependent, Transfer
from testbed.core.program import NO_BUCKET, Phase
from testbed.core.record import Record
from testbed.schedulers.base import Plan, Scheduler
from testbed.schema.parallel import Group, Parallel, Traffic
from testbed.schema.workload import Layer
from testbed.workloads.base import Exchange

ATTENTION_SHARE = 1 / 3
"""The share of a block's parameters and compute that is attention. The rest is its MLP, or its expert."""


def exchanges(parallel: Parallel, layers: Sequence[Layer]) -> dict[Traffic, Exchange]:
    activation = parallel.transformer.activation_bytes if parallel.transformer else 0
    gradient = round(sum(layer.bytes for layer in layers) / len(layers) * replicated_share(parallel))
    found: dict[Traffic, Exchange] = {
        "tp": Exchange("all-reduce", parallel.groups("tp"), activation),
        "pp": Exchange("pull", boundaries(parallel), activation),
        "dp": Exchange("all-gather" if parallel.size("fsdp") > 1 else "all-reduce", replicas(parallel), gradient),
        "ep": Exchange("all-to-all", parallel.groups("ep"), activation // parallel.size("tp")),
    }
    return {traffic: exchange for traffic, exchange in found.items() if exchange.groups}


def boundaries(parallel: Parallel) -> list[Group]:
    """Each pair of neighbouring stages."""
    return [pair for stages in parallel.groups("pp") for pair in itertools.pairwise(stages)]


def replicas(parallel: Parallel) -> list[Group]:
    """The ranks that train the same parameters, experts apart, on different data."""
    return parallel.groups("dp", "fsdp", "ep")


def replicated_share(parallel: Parallel) -> float:
    """How much of each of its layers a rank has in common with its replicas."""
    return (ATTENTION_SHARE if parallel.size("ep") > 1 else 1) / parallel.size("tp")


def expert_bytes(parallel: Parallel, layers: Sequence[Layer]) -> int:
    """Of the experts that one rank holds for these layers."""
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


SCHEDULABLE = ("serial", "overlap", "ddp", "lanes", "priority")
"""The schedulers that can exchange a stage's gradients."""
SHARDABLE = ("serial", "overlap", "lanes")
"""Those that also have a meaning for sharded parameters."""

Purpose = Traffic | Literal["experts"]


class Layout(Record):
    parallel: Parallel
    layers: tuple[Layer, ...]
    scheduler: str
    stages: tuple[Plan, ...]
    """Each is among one stage's replicas, which it counts from 0."""
    purposes: tuple[Purpose, ...]
    """Of each lane. "experts" is for their gradients."""
    bench: Traffic | None = None
    """The only traffic, if it is merely timed."""

    @property
    def scheduled(self) -> bool:
        """Whether there are gradients for the stages' schedulers to all-reduce."""
        return not self.bench and self.parallel.size("dp") * self.parallel.size("ep") > 1


def is_parallel(plan: Plan) -> bool:
    return "layout" in plan.details


def make_plan(
    parallel: Parallel, layers: Sequence[Layer], scheduler: str, stages: Sequence[Plan], bench: Traffic | None
) -> Plan:
    lanes: list[tuple[Purpose, Group]] = [("tp", group) for group in parallel.groups("tp")]
    lanes += [("pp", pair) for pair in boundaries(parallel)]
    lanes += [("ep", group) for group in parallel.groups("ep")]
    lanes += [("experts", group) for group in parallel.groups("dp") if parallel.size("ep") > 1]
    for group in replicas(parallel):
        lanes += [("dp", group)] * len(stages[parallel.position(group[0], "pp")].lanes)
    lanes = [lane for lane in lanes if bench in (None, lane[0])]
    layout = Layout(
        parallel=parallel,
        layers=tuple(layers),
        scheduler=scheduler,
        stages=tuple(stages),
        purposes=tuple(purpose for purpose, _ in lanes),
        bench=bench,
    )
    return Plan(
        scheduler=f"{__name__}:{Staged.__name__}",
        roles=("worker",) * parallel.ranks,
        buckets=stages[0].buckets,
        lanes=tuple(group for _, group in lanes),
        chosen=stages[0].chosen,
        details={"layout": layout.model_dump(mode="json")},
        # A stage sends its next message while the later ones still receive the last.
        lead_in=int(bench == "pp") or max(stage.lead_in for stage in stages),
    )


class RankLayout:
    """One rank's part of a plan."""

    def __init__(self, plan: Plan, rank: int) -> None:
        self.rank = rank
        self.layout = Layout.model_validate(plan.details["layout"])
        self.members = plan.lanes
        self.stage = self.layout.parallel.position(rank, "pp")
        self.stage_plan = self.layout.stages[self.stage]
        self.lanes: dict[Purpose, list[int]] = {}
        for lane, (purpose, members) in enumerate(zip(self.layout.purposes, plan.lanes, strict=True)):
            if rank in members:
                self.lanes.setdefault(purpose, []).append(lane)
        self.replicas = plan.lanes[self.lanes["dp"][0]] if "dp" in self.lanes else (rank,)
        self.replica = self.replicas.index(rank)


class Staged(Scheduler):
    """Runs its stage's scheduler among the rank's replicas, and gives that one's transfers the job's numbers."""

    def __init__(self, plan: Plan, rank: int) -> None:
        super().__init__(plan, rank)
        self._seat = seat = RankLayout(plan, rank)
        self._inner = seat.stage_plan.start(seat.replica) if seat.layout.scheduled else Scheduler(plan, rank)
        self._prefix = f"dp{seat.replicas[0]}/"
        self._sent: dict[str, Transfer] = {}

    def marks(self, of_stage: Callable[[Plan], tuple[int, ...]]) -> tuple[int, ...]:
        """A level for each lane. Those that compute is waiting for are the most urgent."""
        layout, marks = self._seat.layout, list[int]()
        while (lane := len(marks)) < len(self.lanes):
            stage = layout.stages[layout.parallel.position(self.lanes[lane][0], "pp")]
            marks += of_stage(stage) if layout.purposes[lane] == "dp" else [0]
        return tuple(marks)

    def on_iteration(self, iteration: int) -> Iterable[Action]:
        return self._placed(self._inner.on_iteration(iteration))

    def on_phase_start(self, iteration: int, phase: Phase) -> Iterable[Action]:
        return self._placed(self._inner.on_phase_start(iteration, phase))

    def on_phase_end(self, iteration: int, phase: Phase) -> Iterable[Action]:
        return self._placed(self._inner.on_phase_end(iteration, phase))

    def on_gradient(self, iteration: int, bucket: int) -> Iterable[Action]:
        return () if bucket == NO_BUCKET else self._placed(self._inner.on_gradient(iteration, bucket))

    def on_transfer_done(self, transfer: Transfer) -> Iterable[Action]:
        if transfer.buffer != GRADIENT:
            return ()
        return self._placed(self._inner.on_transfer_done(self._sent.pop(transfer.name)))

    def on_finish(self) -> Iterable[Action]:
        return self._placed(self._inner.on_finish())

    def _placed(self, actions: Iterable[Action]) -> Iterator[Action]:
        for action in actions:
            assert isinstance(action, Dependent)  # as all of the SCHEDULABLE ones' are
            name, after = self._prefix + action.name, tuple(self._prefix + each for each in action.after)
            if isinstance(action, Transfer):
                self._sent[name] = action
                lane = self._seat.lanes["dp"][action.lane]
                yield action._replace(name=name, after=after, lane=lane, members=self._seat.replicas)
            else:
                yield action._replace(name=name, after=after)

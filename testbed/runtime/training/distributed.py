"""The two ways in which a trial's rank shares its training with the others: by a plan, or by stock DDP.

The training loop sees either as a `Distributed`. Both have an executor, so both are paced and timed alike.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from testbed.core.actions import Compress, Compressed, Move, Transfer, Update
from testbed.core.program import Step
from testbed.runtime.lanes import Gloo, Heard, Lanes, gloo_options
from testbed.runtime.training.exchange import BackwardHooks, Checkpoints, GradientExchange
from testbed.runtime.training.executor import Pacing, TrainingExecutor
from testbed.runtime.training.parameters import in_buckets
from testbed.runtime.training.replica import ModuleBuffers, Replica
from testbed.runtime.training.task import Task
from testbed.runtime.training.updates import can_defer, defer_steps
from testbed.schedulers.base import Plan

_BACKEND = "addressed_gloo"


@dataclass(frozen=True, kw_only=True)
class RankTask:
    """What one rank trains, and how it reaches the others."""

    task: Task
    layers: Sequence[Sequence[torch.Tensor]]
    """The parameters of each of the plan's layers."""
    plan: Plan
    rank: int
    program: Iterable[Step]
    pacing: Pacing
    store: dist.Store
    address: str


class Distributed:
    """A model that is trained on several ranks, with what the loop must call around each pass."""

    model: nn.Module
    executor: TrainingExecutor
    lane_order: list[int]
    """The order in which its lanes were connected."""
    initial_broadcast_bytes = 0
    """What it broadcasts before the first step, outside the plan."""

    def before_forward(self) -> None:
        """A step begins, and has not yet drawn its batch."""

    def after_forward(self) -> None:
        """The loss is known."""

    def after_backward(self) -> None:
        """The optimizer's step comes next."""

    def finish(self) -> None:
        """The last forward pass has ended."""


class Scheduled(Distributed):
    """The plan's own scheduler exchanges the gradients, as under `wrap`. All ranks must begin with equal models."""

    def __init__(self, own: RankTask, lanes: Lanes) -> None:
        task = self._task = own.task
        checkpoints = Checkpoints(task.model, task.optimizer, task.schedule)
        self._exchange = exchange = GradientExchange(
            own.plan, own.rank, own.layers, lanes, own.program, checkpoints=checkpoints, pacing=own.pacing
        )
        if can_defer(task.optimizer):
            defer_steps(task.optimizer, lambda: exchange.pending)
        buffers = None
        if list(task.model.buffers()):
            store = dist.PrefixStore("side", own.store)
            side = Lanes([own.plan.workers], own.rank, store=store, address=own.address, seed=0)
            buffers = ModuleBuffers(task.model, side.group(0))
        self.executor, self.lane_order = exchange.executor, lanes.order
        self.model = Replica(task.model, lambda: exchange, buffers)

    def before_forward(self) -> None:
        self._exchange.between_steps()

    def after_forward(self) -> None:
        self._exchange.pending.settle_all()  # the buckets that this pass did not use

    def finish(self) -> None:
        self._exchange.flush(self._task.update)


class DdpObserver(Distributed):
    """DistributedDataParallel exchanges the gradients, and the executor only paces it and notes its timeline.

    DDP does not tell when its transfers end. So this stands in as the executor's `Carrier`, and lets each transfer
    last from its bucket's gradient to the barrier.
    """

    def __init__(self, own: RankTask, *, has_unused: bool) -> None:
        model = own.task.model
        self._in_flight: list[Heard] = []
        self.executor, self.lane_order = (
            TrainingExecutor(own.program, own.plan.start(own.rank), self, own.pacing),
            [0],
        )
        self.initial_broadcast_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        # These hooks run just before DDP's own.
        BackwardHooks(in_buckets(own.plan, own.layers), on_bucket=lambda bucket, _: self.executor.hand_over(bucket))

        def connect(store: Any, rank: int, size: int, _: object) -> Any:
            return Gloo(store, rank, size, gloo_options(own.address))

        # The process group is gloo's own. It has another name only because it must listen on the job's address.
        dist.Backend.register_backend(_BACKEND, connect, devices=["cpu", "cuda"])
        dist.init_process_group(_BACKEND, store=own.store, rank=own.rank, world_size=len(own.plan.workers))
        self.model = DistributedDataParallel(model, find_unused_parameters=has_unused)

    def after_backward(self) -> None:
        while self._in_flight:
            self._in_flight.pop(0)(None)

    def send(self, transfer: Transfer, done: Heard) -> None:
        self._in_flight.append(done)

    def apply(self, action: Move | Update) -> None:
        """DDP has put the averages in place."""

    def compress(self, asked: Compress) -> Compressed:
        raise AssertionError("DDP's plan never compresses")

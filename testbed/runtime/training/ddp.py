"""Stock DistributedDataParallel, with a walker beside it that paces its compute and notes its timeline."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from testbed.core.actions import Compress, Compressed, Move, Transfer, Update
from testbed.core.program import Step
from testbed.runtime.lanes import Gloo, Heard, gloo_options
from testbed.runtime.training.exchange import Backward
from testbed.runtime.training.executor import TrainingExecutor
from testbed.runtime.training.gradients import in_buckets
from testbed.schedulers.base import Plan

_BACKEND = "addressed_gloo"


def distribute(
    model: nn.Module, *, store: Any, address: str, rank: int, workers: int, has_unused: bool
) -> DistributedDataParallel:
    """The process group is gloo's own. It has another name only because it must listen on the job's address."""

    def make(own_store: Any, own_rank: int, size: int, _: object) -> Any:
        return Gloo(own_store, own_rank, size, gloo_options(address))

    dist.Backend.register_backend(_BACKEND, make, devices=["cpu", "cuda"])
    dist.init_process_group(_BACKEND, store=store, rank=rank, world_size=workers)
    return DistributedDataParallel(model, find_unused_parameters=has_unused)


class DdpObserver:
    """DDP does not tell when its transfers end. They are noted from their bucket's gradient to the barrier."""

    def __init__(
        self,
        plan: Plan,
        rank: int,
        layers: Sequence[Sequence[torch.Tensor]],
        program: Iterable[Step],
        **walking: Any,
    ) -> None:
        self._in_flight: list[Heard] = []
        self.walker = TrainingExecutor(program, plan.start(rank), self, **walking)
        # These hooks run just before DDP's own.
        Backward(in_buckets(plan, layers), on_bucket=lambda bucket, _: self.walker.hand_over(bucket))

    def send(self, transfer: Transfer, done: Heard) -> None:
        self._in_flight.append(done)

    def apply(self, action: Move | Update) -> None:
        """DDP has put the averages in place."""

    def compress(self, asked: Compress) -> Compressed:
        raise AssertionError("DDP's plan never compresses")

    def after_backward(self) -> None:
        while self._in_flight:
            self._in_flight.pop(0)(None)

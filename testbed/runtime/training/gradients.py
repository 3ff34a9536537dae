"""The buffers in which a rank's real gradients are exchanged, bucket by bucket, on the model's own device.

`Gradients` serves a plan that applies each iteration's gradients before the next. `DelayedGradients` serves one
with further buffers, in which gradients wait, add up over iterations, and are applied later as one update.
"""

import itertools
from collections import deque
from collections.abc import Sequence
from functools import singledispatch

import torch

from testbed.collectives import algorithm_of
from testbed.collectives.base import AllReduce
from testbed.core.actions import GRADIENT, Move, Transfer, Update
from testbed.core.errors import InputError, RunError
from testbed.runtime.buffers import join, locate
from testbed.runtime.lanes import Heard, Lanes
from testbed.runtime.training.executor import Carrier
from testbed.runtime.training.parameters import TORCH_TYPES, exchanged_type
from testbed.runtime.training.staging import Staging, staging_for
from testbed.schedulers.base import Plan


class Gradients(Carrier):
    """The buckets of a real model's gradients, on the model's own device.

    After its gradients, a bucket has a flag for each parameter, whose sum tells whether any rank used it.
    """

    def __init__(self, plan: Plan, buckets: Sequence[Sequence[torch.Tensor]], lanes: Lanes) -> None:
        self.buckets = buckets
        self._lanes = lanes
        self._share = 1 / len(plan.workers)
        self._bytes = [bucket.bytes for bucket in plan.buckets]
        counts = [sum(parameter.numel() + 1 for parameter in bucket) for bucket in buckets]
        self._edges = [0, *itertools.accumulate(counts)]
        self._device = device = buckets[0][0].device
        kind = TORCH_TYPES[plan.dtype] if plan.dtype else exchanged_type(itertools.chain(*buckets))
        self._flats = {name: torch.zeros(self._edges[-1], dtype=kind, device=device) for name in plan.buffers}
        self._parts = {name: torch.split(flat, counts) for name, flat in self._flats.items()}
        self._views: dict[str, list[list[torch.Tensor]]] = {name: [] for name in plan.buffers}
        self._flags: dict[str, list[torch.Tensor]] = {name: [] for name in plan.buffers}
        for name, parts in self._parts.items():
            for bucket, own in zip(buckets, parts, strict=True):
                *values, flags = torch.split(own, [*(parameter.numel() for parameter in bucket), len(bucket)])
                self._views[name].append([_shaped(part, like) for part, like in zip(values, bucket, strict=True)])
                self._flags[name].append(flags)
        self._all_used = [True] * len(buckets)
        self._staging = self._stage()

    @torch.no_grad()
    def fill(self, bucket: int, used: Sequence[bool]) -> None:
        """Copy a bucket's gradients in. As DDP does, divide before summing, and count a missing one as zeros."""
        self._staging.claim(GRADIENT, bucket)
        for parameter, view in zip(self.buckets[bucket], self._views[GRADIENT][bucket], strict=True):
            if parameter.grad is None:
                view.zero_()
            else:
                torch.mul(parameter.grad, self._share, out=view)
        self._all_used[bucket] = all(used)
        if self._all_used[bucket]:
            self._flags[GRADIENT][bucket].fill_(1)
        else:
            self._flags[GRADIENT][bucket].copy_(torch.tensor(used, device="cpu"), non_blocking=True)
        self._staging.publish(GRADIENT, bucket)

    def before_backward(self) -> None:
        """A backward pass begins, and all that was deferred has been done."""

    def has_update(self, bucket: int) -> bool:
        """Whether an update has arrived that `averages` has not yet given, beyond that of the last step."""
        return False

    def state(self) -> list[torch.Tensor]:
        """The tensors that outlast an iteration, and that a checkpoint must therefore hold."""
        return []

    def averages(self, bucket: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each parameter that any rank used, with a view of its mean gradient. Call it after the exchange."""
        self._staging.claim(GRADIENT, bucket)
        pairs = zip(self.buckets[bucket], self._views[GRADIENT][bucket], strict=True)
        return list(pairs if self._all_used[bucket] else itertools.compress(pairs, self._used(GRADIENT, bucket)))

    def send(self, transfer: Transfer, done: Heard) -> None:
        if not isinstance(algorithm_of(transfer.kind), AllReduce):
            raise RunError(f"real training cannot use this scheduler's {transfer.kind} for its gradients")
        self._staging.start(transfer, self._locate(transfer), done)

    def _stage(self) -> Staging:
        return staging_for(self._flats, self._lanes, self._edges)

    def _locate(self, transfer: Transfer) -> slice:
        first, *others = join([locate(piece, self._edges, self._bytes) for piece in transfer.slices])
        if others:
            raise RunError("real training can only all-reduce one run of gradients at a time")
        return first

    def _used(self, buffer: str, bucket: int) -> list[float]:
        """The summed flags of an exchanged bucket. To read them on a GPU would wait for its kernels."""
        end = self._edges[bucket + 1]
        return self._staging.on_host[buffer][end - len(self.buckets[bucket]) : end].tolist()


class DelayedGradients(Gradients):
    """No buffer is ever cleared. It only counts as empty, and is then overwritten in place of added to."""

    def __init__(self, plan: Plan, buckets: Sequence[Sequence[torch.Tensor]], lanes: Lanes) -> None:
        super().__init__(plan, buckets, lanes)
        self._holding: set[tuple[str, int]] = set()
        self._arrived: list[deque[Update]] = [deque() for _ in buckets]
        self._delivered: list[torch.Tensor] = []

    @torch.no_grad()
    def fill(self, bucket: int, used: Sequence[bool]) -> None:
        if (GRADIENT, bucket) not in self._holding:
            self._holding.add((GRADIENT, bucket))
            super().fill(bucket, used)
            return
        self._staging.claim(GRADIENT, bucket)
        for parameter, view in zip(self.buckets[bucket], self._views[GRADIENT][bucket], strict=True):
            if parameter.grad is not None:
                view.add_(parameter.grad, alpha=self._share)
        self._flags[GRADIENT][bucket].add_(torch.tensor(used, device="cpu").to(self._device, non_blocking=True))
        self._staging.publish(GRADIENT, bucket)

    @torch.no_grad()
    def apply(self, action: Move | Update) -> None:
        for bucket in action.buckets:
            if isinstance(action, Update):
                self._holding.discard((action.buffer, bucket))
                self._arrived[bucket].append(action)
                continue
            self._staging.claim(action.source, bucket)
            self._staging.claim(action.target, bucket)
            source, target = self._parts[action.source][bucket], self._parts[action.target][bucket]
            (target.add_ if (action.target, bucket) in self._holding else target.copy_)(source)
            self._holding.discard((action.source, bucket))
            self._holding.add((action.target, bucket))
            self._staging.publish(action.target, bucket)

    def has_update(self, bucket: int) -> bool:
        return bool(self._arrived[bucket])

    def averages(self, bucket: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The oldest update that has arrived, if any.

        The rank's own gradients are in the buffers, so every `.grad` is dropped. An optimizer passes those by.
        """
        for parameter in self.buckets[bucket]:
            parameter.grad = None
        if not self._arrived[bucket]:
            return []
        update = self._arrived[bucket].popleft()
        self._staging.claim(update.buffer, bucket)
        used = self._used(update.buffer, bucket)
        if len(update.iterations) > 1:
            self._parts[update.buffer][bucket].div_(len(update.iterations))
        pairs = zip(self.buckets[bucket], self._views[update.buffer][bucket], used, strict=True)
        averages = [(parameter, average) for parameter, average, flag in pairs if flag]
        self._delivered += [parameter for parameter, _ in averages]
        return averages

    def before_backward(self) -> None:
        """Refuse an update that was left in `.grad`, which would be sent again, and might never be applied."""
        delivered, self._delivered = self._delivered, []
        if 2 * sum(each.grad is not None and bool(each.grad.any()) for each in delivered) > len(delivered):
            raise InputError(
                "this policy delays updates, so the gradients must be zeroed after each backward pass that is "
                "exchanged. To accumulate, put all but the last pass within model.no_sync()."
            )


@singledispatch
def gradients_for(plan: Plan, buckets: Sequence[Sequence[torch.Tensor]], lanes: Lanes, rank: int) -> Gradients:
    """The tensor code for a plan. A type of plan that does more than all-reduce its buffers registers its own."""
    return (DelayedGradients if len(plan.buffers) > 1 else Gradients)(plan, buckets, lanes)


def _shaped(part: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A view with the parameter's own strides, such as channels last, which fused optimizers insist on."""
    return part.as_strided(like.shape, torch.empty_like(like, device="meta").stride())

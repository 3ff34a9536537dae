"""The buffers in which a rank's real gradients are exchanged, bucket by bucket, on the model's own device.

`Gradients` serves a plan that applies each iteration's gradients before the next. `DelayedGradients` serves one
with further buffers, in which gradients wait, add up over iterations, and are applied later as one update.
"""

import itertools
from collections import deque
from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import torch

from testbed.collectives import algorithm_of
from testbed.collectives.base import AllReduce
from testbed.core.actions import GRADIENT, Move, Transfer, Update
from testbed.core.errors import InputError, RunError
from testbed.runtime.buffers import join, locate
from testbed.runtime.lanes import Heard, Lanes
from testbed.runtime.training.executor import Carrier
from testbed.runtime.training.parameters import TORCH_TYPES, exchanged_type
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
        self._cuda: Any = torch.cuda if device.type == "cuda" else None
        self._stream: Any = self._cuda and self._cuda.Stream(device)
        self._filled: dict[int, Any] = {}

    @torch.no_grad()
    def fill(self, bucket: int, used: Sequence[bool]) -> None:
        """Copy a bucket's gradients in. As DDP does, divide before summing, and count a missing one as zeros."""
        for parameter, view in zip(self.buckets[bucket], self._views[GRADIENT][bucket], strict=True):
            if parameter.grad is None:
                view.zero_()
            else:
                torch.mul(parameter.grad, self._share, out=view)
        self._all_used[bucket] = all(used)
        if self._all_used[bucket]:
            self._flags[GRADIENT][bucket].fill_(1)
        else:
            self._flags[GRADIENT][bucket].copy_(torch.tensor(used))
        self._mark_filled(bucket)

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
        pairs = zip(self.buckets[bucket], self._views[GRADIENT][bucket], strict=True)
        return list(
            pairs if self._all_used[bucket] else itertools.compress(pairs, self._flags[GRADIENT][bucket].tolist())
        )

    def send(self, transfer: Transfer, done: Heard) -> None:
        if not isinstance(algorithm_of(transfer.kind), AllReduce):
            raise RunError(f"real training cannot use this scheduler's {transfer.kind} for its gradients")
        values = self._flats[transfer.buffer][self._locate(transfer)]
        if not self._cuda:
            self._lanes.start(transfer, values, done)
            return

        def landed(error: BaseException | None) -> None:
            try:
                if not error:  # gloo's copy back to the device is only queued, ahead of this callback's stream
                    self._cuda.current_stream(self._device).synchronize()
            except RuntimeError as failure:  # torch would only log it, and the model would wait for ever
                error = failure
            done(error)

        # gloo waits for the current stream. The model's own would hold the transfer behind later layers.
        with self._cuda.stream(self._stream):
            for piece in transfer.slices:
                self._stream.wait_event(self._filled[piece.bucket])
            self._lanes.start(transfer, values, landed)

    def _locate(self, transfer: Transfer) -> slice:
        first, *others = join([locate(piece, self._edges, self._bytes) for piece in transfer.slices])
        if others:
            raise RunError("real training can only all-reduce one run of gradients at a time")
        return first

    def _mark_filled(self, bucket: int) -> None:
        if self._cuda:
            self._filled[bucket] = self._cuda.current_stream(self._device).record_event()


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
        for parameter, view in zip(self.buckets[bucket], self._views[GRADIENT][bucket], strict=True):
            if parameter.grad is not None:
                view.add_(parameter.grad, alpha=self._share)
        self._flags[GRADIENT][bucket].add_(torch.tensor(used, device=self._device))

    @torch.no_grad()
    def apply(self, action: Move | Update) -> None:
        for bucket in action.buckets:
            if isinstance(action, Update):
                self._holding.discard((action.buffer, bucket))
                self._arrived[bucket].append(action)
                continue
            source, target = self._parts[action.source][bucket], self._parts[action.target][bucket]
            (target.add_ if (action.target, bucket) in self._holding else target.copy_)(source)
            self._holding.discard((action.source, bucket))
            self._holding.add((action.target, bucket))
            self._mark_filled(bucket)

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
        used = self._flags[update.buffer][bucket].tolist()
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

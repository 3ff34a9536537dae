"""Real gradients under a scheduler that halves its all-reduces, and so clips before all of them have arrived."""

from collections.abc import Sequence

import torch

from testbed.collectives import algorithm_of
from testbed.collectives.base import part_of
from testbed.collectives.halves import FirstHalf
from testbed.core.actions import GRADIENT, NUMBERS, Transfer
from testbed.core.errors import InputError
from testbed.runtime.lanes import Heard, Lanes
from testbed.runtime.training.gradients import Gradients
from testbed.schedulers.base import Plan

_EPSILON = 1e-6
"""torch's `clip_grad_norm_` adds this to the norm before it divides."""


class HalvedGradients(Gradients):
    """Each value is summed on exactly one rank, which adds its square to the norm. The factor is applied last."""

    def __init__(self, plan: Plan, buckets: Sequence[Sequence[torch.Tensor]], lanes: Lanes) -> None:
        super().__init__(plan, buckets, lanes)
        if self._cuda:
            raise InputError("gloo carries CUDA tensors only in its own collectives: choose another policy")
        self._limit = plan.clip
        self._own: list[torch.Tensor] = []
        self._factor = torch.tensor(1.0, device=self._device)

    def send(self, transfer: Transfer, done: Heard) -> None:
        if transfer.buffer == NUMBERS:
            self._send_norm(transfer, done)
            return
        where = self._locate(transfer)
        if self._limit and isinstance(algorithm_of(transfer.kind), FirstHalf):
            bucket, members = transfer.slices[0].bucket, transfer.members
            own = part_of(where.stop - where.start, members.index(self._lanes.rank), len(members))
            flags = self._edges[bucket + 1] - len(self.buckets[bucket])
            self._own.append(self._flats[GRADIENT][where.start + own.start : min(where.start + own.stop, flags)])
        self._lanes.start(transfer, self._flats[GRADIENT][where], done)

    def averages(self, bucket: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        if self._factor != 1:
            self._parts[GRADIENT][bucket][: -len(self.buckets[bucket])].mul_(self._factor)
        return super().averages(bucket)

    def _send_norm(self, transfer: Transfer, done: Heard) -> None:
        """All first halves have ended. The second halves only read the parts that are squared here."""
        limit, parts, self._own = self._limit, self._own, []
        assert limit
        wide = torch.promote_types(parts[0].dtype, torch.float32)
        squared = sum(float(torch.linalg.vector_norm(part, dtype=wide)) ** 2 for part in parts)

        def heard(error: BaseException | None, numbers: tuple[float, ...] = ()) -> None:
            norm = torch.tensor(numbers[0], dtype=wide, device=self._device).sqrt()
            self._factor = torch.clamp(limit / (norm + _EPSILON), max=1.0)
            done(error, numbers)

        self._lanes.tell(transfer._replace(numbers=(squared,)), heard)

"""Real gradients under a scheduler that halves its all-reduces, and so finds their norms before they arrive."""

import bisect
import itertools
import math
from collections.abc import Sequence

import torch

from testbed.collectives import algorithm_of
from testbed.collectives.base import part_of
from testbed.collectives.halves import FirstHalf
from testbed.core.actions import GRADIENT, NUMBERS, Transfer
from testbed.runtime.lanes import Heard, Lanes
from testbed.runtime.training.gradients import Gradients
from testbed.schedulers.base import Plan

_EPSILON = 1e-6
"""torch's `clip_grad_norm_` adds this to the norm before it divides."""


class HalvedGradients(Gradients):
    """Each value is summed on exactly one rank, which adds its square to the norm of its parameter's gradient."""

    def __init__(self, plan: Plan, buckets: Sequence[Sequence[torch.Tensor]], lanes: Lanes, rank: int) -> None:
        super().__init__(plan, buckets, lanes)
        self._rank = rank
        self.finds_norms = bool(plan.clip)
        self.norms: dict[int, float] = {}
        """By the id of its parameter, each averaged gradient's norm. It is empty until they have all arrived."""
        self._ids = [id(parameter) for bucket in buckets for parameter in bucket]
        self._starts: list[int] = []
        self._sizes = [parameter.numel() for bucket in buckets for parameter in bucket]
        for edge, bucket in zip(self._edges, buckets, strict=False):
            self._starts += itertools.accumulate((parameter.numel() for parameter in bucket[:-1]), initial=edge)
        self._own: dict[tuple[int, int], list[tuple[int, torch.Tensor]]] = {}
        """For each piece, which is the same in every step, the part of each gradient that this rank sums."""

    def before_backward(self) -> None:
        self.norms = {}

    def send(self, transfer: Transfer, done: Heard) -> None:
        if transfer.buffer == NUMBERS:
            self._send_norms(transfer, done)
            return
        where, members = self._locate(transfer), transfer.members
        if isinstance(algorithm_of(transfer.kind), FirstHalf) and (where.start, where.stop) not in self._own:
            own = part_of(where.stop - where.start, members.index(self._rank), len(members))
            self._own[where.start, where.stop] = self._by_parameter(where.start + own.start, where.start + own.stop)
        self._staging.start(transfer, where, done)

    def clip_factor(self, limit: float) -> torch.Tensor:
        """What `clip_grad_norm_` would multiply all gradients by. Call it once the norms have arrived."""
        norm = torch.tensor(math.hypot(*self.norms.values()), dtype=torch.float32, device="cpu")
        return torch.clamp(limit / (norm + _EPSILON), max=1.0)

    def _by_parameter(self, start: int, stop: int) -> list[tuple[int, torch.Tensor]]:
        flat = self._staging.on_host[GRADIENT]
        reached = range(bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop))
        return [
            (at, flat[max(start, self._starts[at]) : min(stop, self._starts[at] + self._sizes[at])])
            for at in reached
        ]

    def _send_norms(self, transfer: Transfer, done: Heard) -> None:
        """All first halves have ended. The second halves only read the parts that are squared here."""
        squares = [0.0] * len(self._ids)
        for at, part in itertools.chain(*self._own.values()):
            squares[at] += (
                float(torch.linalg.vector_norm(part, dtype=torch.promote_types(part.dtype, torch.float32))) ** 2
            )

        def heard(error: BaseException | None, numbers: tuple[float, ...] = ()) -> None:
            if not error:
                self.norms = dict(zip(self._ids, map(math.sqrt, numbers), strict=True))
            done(error)

        self._staging.tell(transfer._replace(numbers=tuple(squares)), heard)

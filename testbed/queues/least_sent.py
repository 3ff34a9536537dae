"""Least sent first, as PIAS: a flow sinks through the levels as it sends, and starts again after a silence."""

import bisect
import itertools
from collections.abc import Sequence
from typing import ClassVar

from pydantic import field_validator

from testbed.core.fields import Size
from testbed.queues.base import LEVELS, Duration, FlowInfo, Placement, Queue
from testbed.schema.queue_tree import Flow, Leaf


class LeastSent(Queue):
    thresholds: tuple[Size, ...] = tuple(kib * 1024 for kib in (256, 768, 2560, 8192, 25600, 81920, 262144))
    idle: Duration = 0.05

    watches: ClassVar[bool] = False
    needs: ClassVar[str | None] = "nftables quotas"
    nearest: ClassVar[str | None] = "net-fair"
    idealised: ClassVar[str] = "a flow sinks exactly at each threshold, and flows of one level share equally"

    @field_validator("thresholds")
    @classmethod
    def _rising(cls, sizes: tuple[int, ...]) -> tuple[int, ...]:
        if not 0 < len(sizes) < LEVELS or any(low >= high for low, high in itertools.pairwise(sizes)):
            raise ValueError(f"give 1 to {LEVELS - 1} sizes, each larger than the last")
        return sizes

    @property
    def thresholds_bytes(self) -> tuple[int, ...]:
        return self.thresholds

    @property
    def idle_s(self) -> float:
        return self.idle

    def place(self, flow: FlowInfo) -> Placement:
        return Placement(level=bisect.bisect_right(self.thresholds, flow.sent_bytes), group=0)

    def leaves(self, flows: Sequence[Flow], port: FlowInfo) -> list[Leaf]:
        return [
            Leaf(flow=None, level=self.place(FlowInfo(sent_bytes=sent)).level) for sent in (0, *self.thresholds)
        ]

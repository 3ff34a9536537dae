"""Strict priority between jobs, as TensorLights: after each period, the first job goes last."""

from typing import ClassVar

from testbed.queues.base import LEVELS, Duration, FlowInfo, Placement
from testbed.queues.jobs import ByJob


class JobRotate(ByJob):
    period: Duration = 1.0

    idealised: ClassVar[str] = "all ports rotate at the same instant, and no packet is overtaken"

    @property
    def period_s(self) -> float:
        return self.period

    def place(self, flow: FlowInfo) -> Placement:
        turn = int(max(flow.now_s, 0) / self.period + 1e-9)  # a multiple of the period may round down
        return Placement(level=min((flow.job - turn) % flow.jobs, LEVELS - 1), group=flow.job)

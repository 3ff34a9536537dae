"""The kernel's own fair qdiscs: sfq, fq, fq_codel and cake. They tell flows apart by a hash, with no watcher."""

from typing import ClassVar

from testbed.queues.base import FlowInfo, Placement, Queue
from testbed.schema.scaling import Scaling

_MAX_US = 2 * 10**9


class Hashed(Queue):
    watches: ClassVar[bool] = False
    nearest: ClassVar[str | None] = "net-fair"
    idealised: ClassVar[str] = "flows share equally, none collide in the hash, and nothing is dropped"

    def place(self, flow: FlowInfo) -> Placement:
        return Placement(level=0)


def real_us(scenario_s: float, scaling: Scaling) -> int:
    return min(round(scenario_s * scaling.slow * 1e6), _MAX_US)

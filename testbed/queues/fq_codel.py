"""The kernel's fair queue with CoDel, which drops from a flow whose packets keep waiting too long."""

from typing import ClassVar

from testbed.queues.base import Duration
from testbed.queues.hashed import Hashed, real_us
from testbed.schema.queue_tree import Qdisc, Shaper
from testbed.schema.scaling import Scaling


class FqCodel(Hashed):
    target: Duration = 0.005
    interval: Duration = 0.1

    needs: ClassVar[str | None] = "the fq_codel qdisc"
    drops_by_design: ClassVar[bool] = True

    def qdisc(self, shaper: Shaper, scaling: Scaling) -> Qdisc:
        options = {
            "target_us": real_us(self.target, scaling),
            "interval_us": real_us(self.interval, scaling),
            "limit": 2**31 - 1,
            "memory_bytes": min(shaper.buffer_bytes, 2**31),
        }
        return Qdisc(kind="fq_codel", options=options)

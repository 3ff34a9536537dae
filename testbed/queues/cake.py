"""The kernel's CAKE, without its own shaper or tiers, and isolating flows but not hosts."""

from typing import ClassVar

from testbed.queues.base import Duration
from testbed.queues.hashed import Hashed, real_us
from testbed.schema.queue_tree import Qdisc, Shaper
from testbed.schema.scaling import Scaling

_BEST_EFFORT, _BY_FLOW = 3, 4


class Cake(Hashed):
    rtt: Duration = 0.1

    needs: ClassVar[str | None] = "the cake qdisc"
    drops_by_design: ClassVar[bool] = True

    def qdisc(self, shaper: Shaper, scaling: Scaling) -> Qdisc:
        options = {
            "bytes_per_s": 0,
            "diffserv_mode": _BEST_EFFORT,
            "flow_mode": _BY_FLOW,
            "rtt_us": real_us(self.rtt, scaling),
            "target_us": real_us(self.rtt / 20, scaling),
            "memory_bytes": shaper.buffer_bytes,
            "split_gso": 0,  # whole packets cost as much CPU as under the other queues
        }
        return Qdisc(kind="cake", options=options)

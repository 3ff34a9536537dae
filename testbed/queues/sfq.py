"""The kernel's stochastic fair queueing. It holds at most 127 packets of a flow."""

from typing import ClassVar

from testbed.queues.hashed import Hashed
from testbed.schema.queue_tree import QUANTUM_BYTES, Qdisc, Shaper
from testbed.schema.scaling import Scaling

_MAX_DEPTH, _FLOWS, _BUCKETS = 127, 512, 2**16


class Sfq(Hashed):
    needs: ClassVar[str | None] = "the sfq qdisc"
    drops_by_design: ClassVar[bool] = True

    def qdisc(self, shaper: Shaper, scaling: Scaling) -> Qdisc:
        depth = min(shaper.buffer_packets, _MAX_DEPTH)
        limits = {"depth": depth, "flows": _FLOWS, "limit": depth * _FLOWS}
        return Qdisc(kind="sfq", options={"quantum": QUANTUM_BYTES, "divisor": _BUCKETS, **limits})

"""The kernel's fair queue. Its pacing is off, as that would change the senders too."""

from typing import ClassVar

from testbed.queues.hashed import Hashed, real_us
from testbed.schema.queue_tree import QUANTUM_BYTES, Qdisc, Shaper
from testbed.schema.scaling import Scaling

_REFILL_S = 0.04
_WHOLE_TICKS_US = 20_000  # at any HZ, so that it reads back unchanged
_UNUSED_RATE_BYTES_PER_S = 4_000_000_000
"""Without pacing, it limits nothing. But it turns off the fast path of Linux 6.7, a FIFO for up to 8 packets."""


class Fq(Hashed):
    needs: ClassVar[str | None] = "the fq qdisc"
    idealised: ClassVar[str] = "flows share equally, with no head start for a new one"

    def qdisc(self, shaper: Shaper, scaling: Scaling) -> Qdisc:
        options = {
            "limit": 2**31 - 1,
            "flow_limit": shaper.buffer_packets,
            "quantum": QUANTUM_BYTES,
            "initial_quantum": QUANTUM_BYTES,
            "pacing": 0,
            "max_bytes_per_s": _UNUSED_RATE_BYTES_PER_S,
            "refill_delay_us": real_us(_REFILL_S, scaling) // _WHOLE_TICKS_US * _WHOLE_TICKS_US,
        }
        return Qdisc(kind="fq", options=options)

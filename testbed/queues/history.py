"""Queues that place a flow by what it has sent, and the record of its bursts that they see.

The simulator and the kernel's tracker keep the same `History`, so they agree on what a burst is. One lasts while the
flow sends or has packets waiting, since a preempted flow is silent but not done. It ends once the port has had room
for the flow for `idle`, and the flow has not used it. Time in which the port served more urgent flows does not count:
a ring that is preempted at another port sends nothing here either.
"""

from collections.abc import Collection
from typing import Annotated

from pydantic import BeforeValidator

from testbed.core.units import parse_time
from testbed.queues.base import Burst, FlowInfo, Queue

KEPT_BURSTS = 16


def _interval(value: object) -> float:
    seconds = parse_time(str(value))
    if not 1e-5 <= seconds <= 3600:
        raise ValueError(f"{value!r} is beyond the limits of 10us to 3600s")
    return seconds


_Interval = Annotated[float, BeforeValidator(_interval)]


class ByHistory(Queue):
    """The base of queues that see each flow's bursts. `place` is asked again for every flow after each period."""

    period: _Interval = 0.001
    idle: _Interval = 0.002
    """The silence that ends a burst. It must be longer than a round trip, and shorter than the gaps to tell."""

    remembers = True
    idealised = "all ports see the same bursts, and a flow changes its class with the packets that wait"

    @property
    def sees(self) -> tuple[str, ...]:
        return ("id", "position", "flows", "job", "jobs", "now_s", "sent_bytes", "started_s", "bursts")


class History:
    """The bursts of one flow at one port, in the scenario's bytes and time."""

    def __init__(self) -> None:
        self.bursts: tuple[Burst, ...] = ()
        self.started_s: float | None = None
        self.sent_bytes = 0.0
        self.active_s = 0.0
        """The last time at which the flow sent or waited."""
        self._quiet_s = 0.0

    def busy(self, sent_bytes: float, from_s: float, to_s: float) -> None:
        """The flow sent so much in this time, or had packets waiting."""
        if self.started_s is None:
            self.started_s = from_s
        self.sent_bytes += sent_bytes
        self.active_s, self._quiet_s = to_s, 0.0

    def silent(self, spare_s: float, idle_s: float) -> None:
        """The flow had nothing to send while the port had so much time to spare for it."""
        self._quiet_s += spare_s
        if self.started_s is not None and self._quiet_s >= idle_s * (1 - 1e-9):
            self.bursts = (*self.bursts, Burst(self.sent_bytes, self.started_s, self.active_s))[-KEPT_BURSTS:]
            self.started_s, self.sent_bytes = None, 0.0

    def shown(self, flow: FlowInfo) -> FlowInfo:
        """The flow, with this history."""
        return flow._replace(sent_bytes=self.sent_bytes, started_s=self.started_s, bursts=self.bursts)

    def interrupt(self, origin_s: float) -> None:
        """Count time from this origin, and end the present burst unless the flow goes on at once."""
        self.bursts = tuple(Burst(size, start - origin_s, end - origin_s) for size, start, end in self.bursts)
        self.started_s = None if self.started_s is None else self.started_s - origin_s
        self.active_s -= origin_s
        self._quiet_s = float("inf")


def restart(histories: Collection[History]) -> None:
    """The timed iterations begin at time 0, which is taken to follow the warm-up's last data at once.

    So the pause between the two, which only an emulation has, shows in no history.
    """
    origin_s = max((history.active_s for history in histories), default=0.0)
    for history in histories:
        history.interrupt(origin_s)

"""Keeps a queue at work on a real host, where connections come and go and a link may fail for a while.

Each flow that is ranked shifts the levels of the others. So a flow is ranked only once it has shown that it lasts,
though in the place that its first data gave it, and it is forgotten as soon as it ends.
"""

import itertools
import select
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from testbed.core.errors import RunError
from testbed.queues.base import Queue
from testbed.queues.deploy.connections import Packet, Sockets, Tap
from testbed.queues.deploy.interface import Interface
from testbed.queues.deploy.split import Sharing, Split
from testbed.queues.tc.attachment import Attachment
from testbed.queues.tc.htb import Htb
from testbed.queues.tc.netlink import Tc
from testbed.queues.tc.sniffer import MAX_FLOWS
from testbed.schema.queue_tree import Flow

PROOF_S = 0.25
"""A flow lasts if it sends new data this long after its first, and is still open as long again after that."""
MAX_UNRANKED = 2**14
"""The most flows that are followed without a rank. Beyond that, the one that has been silent longest is dropped."""

_STEP_S = 0.1
_GATHER_S = 0.005
_READ_BACK_S = 1.0
_MAX_OPTIONS_BYTES = 40
_MAX_BACKOFF_S = 30.0
_RECOVERY_S = 2.0
"""The time for the requests that an outage held up to finish, once they resume."""


@dataclass(slots=True)
class _History:
    order: int
    first_s: float
    active_s: float
    reach: int | None = None
    proved_s: float | None = None
    has_socket: bool = False
    was_ranked: bool = False
    sent_bytes: int = -1


class Roster:
    """Decides which flows are ranked. It is told of packets, counters and the time, and touches no kernel."""

    def __init__(self, socket_state: Callable[[Flow], str], forget_s: float) -> None:
        self._socket_state = socket_state
        self._forget_s = forget_s
        self._order = itertools.count()
        self._ranked: dict[Flow, _History] = {}
        self._unranked: dict[Flow, _History] = {}  # the one that has been silent longest comes first
        self._up_s: float | None = None
        self._recovered_s = 0.0
        self.waiting = 0
        """The number of flows that last, but for which there is no room."""

    @property
    def ranked(self) -> list[Flow]:
        return sorted(self._ranked, key=lambda flow: self._ranked[flow].order)

    def hear(self, packets: Iterable[Packet], now_s: float) -> None:
        for flow, reach in packets:
            if reach is None:
                self._ranked.pop(flow, None)
                self._unranked.pop(flow, None)
            elif flow not in self._ranked:
                record = self._unranked.pop(flow, None) or _History(next(self._order), now_s, now_s)
                self._unranked[flow], record.active_s = record, now_s
                # A request that is stuck only repeats its data, if with longer headers.
                if record.reach is None or _MAX_OPTIONS_BYTES < (reach - record.reach) % 2**32 < 2**31:
                    record.reach = reach
                    if record.proved_s is None and now_s - record.first_s >= PROOF_S:
                        record.proved_s = now_s
                if len(self._unranked) > MAX_UNRANKED:
                    del self._unranked[next(iter(self._unranked))]

    def count(self, flow: Flow, sent_bytes: int, is_starved: bool, now_s: float) -> None:
        """Note what a ranked flow's class has sent, and take its rank if it has been silent for too long."""
        if record := self._ranked.get(flow):
            if sent_bytes != record.sent_bytes or is_starved:
                record.sent_bytes, record.active_s = sent_bytes, now_s
            elif now_s - record.active_s >= self._forget_s:
                # It keeps its place in the order, as a stalled job resumes in the middle of an iteration.
                self._unranked[flow] = self._ranked.pop(flow)
                record.was_ranked, record.reach, record.proved_s = True, None, None

    def note_link(self, is_up: bool, now_s: float) -> None:
        """During an outage no flow is silent by choice, and none shows that it lasts.

        That holds for as long again afterwards, since TCP doubles its wait each time that it gets no answer.
        """
        if is_up:
            self._up_s = now_s
        else:
            outage_s = 0 if self._up_s is None else now_s - self._up_s
            self._recovered_s = max(self._recovered_s, now_s + min(outage_s, _MAX_BACKOFF_S) + _RECOVERY_S)
        if now_s < self._recovered_s:
            for record in (*self._ranked.values(), *self._unranked.values()):
                record.first_s = record.active_s = now_s
                record.proved_s = None

    def review(self, now_s: float) -> None:
        """Forget the flows whose sockets have closed, and rank those that last, as far as there is room."""
        for flow, record in list(self._ranked.items()):
            # No packet tells of a close while the peer is gone, since the FIN waits behind the data.
            if record.has_socket and self._socket_state(flow) != "open":
                del self._ranked[flow]
        lasting = []
        for flow, record in list(self._unranked.items()):
            if not record.was_ranked and now_s - record.active_s >= self._forget_s + 2 * PROOF_S:
                del self._unranked[flow]
            elif record.proved_s is not None and now_s - record.proved_s >= PROOF_S:
                lasting.append((record.order, flow))
        self.waiting = 0
        for _, flow in sorted(lasting):
            if len(self._ranked) == MAX_FLOWS:
                self.waiting += 1
            else:
                record, state = self._unranked.pop(flow), self._socket_state(flow)
                if state != "closed":
                    record.has_socket, record.active_s = state == "open", now_s
                    self._ranked[flow] = record


class Watcher:
    """Tends the queue of one interface. It hears packets from the moment that it is made."""

    def __init__(
        self, interface: Interface, attachment: Attachment, queue: Queue, sharing: Sharing | None, forget_s: float
    ) -> None:
        self._interface, self._attachment, self._queue = interface, attachment, queue
        self._read_back_s = min(_READ_BACK_S, forget_s)
        self._tc, self._sockets = Tc(interface.name), Sockets(interface)
        self._tap = Tap(interface, sharing.selection) if sharing and queue.watches else None
        self._split = Split(self._tc, sharing.selection) if sharing else None
        self._roster = Roster(self._sockets.state, forget_s)
        self._ranked: list[Flow] = []

    def close(self) -> None:
        self._tc.close()
        self._sockets.close()
        if self._tap:
            self._tap.close()

    def run(self, *, jobs: int, stop: Callable[[], bool], on_waiting: Callable[[int], None]) -> None:
        """Work until `stop()` is true, and report each change in the number of flows that find no room.

        Raise RunError if the queue no longer works.
        """
        if period_s := self._queue.period_s:  # by the wall clock, so that all hosts rotate together
            self._attachment.begin(time.monotonic() - time.time() % (period_s * jobs))
        read_at, waiting = time.monotonic(), 0
        while not stop():
            self._listen()
            now_s = time.monotonic()
            self._roster.note_link(self._interface.has_carrier(), now_s)
            if self._attachment.failure:
                raise RunError(f"the watcher failed: {self._attachment.failure}")
            if now_s - read_at >= self._read_back_s:
                read_at = now_s
                self._read_back(now_s)
            self._roster.review(now_s)
            self._rank(self._roster.ranked)
            if waiting != self._roster.waiting:
                on_waiting(waiting := self._roster.waiting)

    def _listen(self) -> None:
        until = time.monotonic() + _STEP_S
        while (left_s := until - time.monotonic()) > 0:
            select.select([self._tap] if self._tap else [], [], [], left_s)
            time.sleep(_GATHER_S)  # which saves waking for each packet
            if self._tap:
                self._roster.hear(self._tap.packets(), time.monotonic())

    def _read_back(self, now_s: float) -> None:
        try:
            leaves = self._attachment.read().leaves
        except (LookupError, ValueError):
            raise RunError("something changed the queue's tree") from None
        tree = Htb(self._tc)
        for position, leaf in enumerate(leaves):
            if leaf.flow:
                self._roster.count(leaf.flow, leaf.sent_bytes, tree.backlog_bytes(position) > 0, now_s)

    def _rank(self, flows: list[Flow]) -> None:
        if self._tap and self._split and flows != self._ranked:
            # In this order, no data reaches the queue without a class.
            self._split.admit([flow for flow in self._ranked if flow in flows])
            self._attachment.rank(flows)
            self._split.admit(flows)
            self._tap.mute(flows)
            self._ranked = flows

"""Keeps a queue at work on one interface, in any namespace, and probes the kernel for what some queues need."""

import os
import select
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial

from testbed.core.errors import TestbedError
from testbed.core.linux import in_network
from testbed.queues import QUEUES
from testbed.queues.base import FlowInfo, Queue
from testbed.queues.history import ByHistory
from testbed.queues.tc import options
from testbed.queues.tc.demotion import Demotion
from testbed.queues.tc.htb import DEFAULT_LEAF, Htb, quantum
from testbed.queues.tc.netlink import ROOT
from testbed.queues.tc.sniffer import Sniffer
from testbed.queues.tc.tracker import Tracker
from testbed.schema.queue_tree import Counters, Flow, Leaf, Shaper, TreeState
from testbed.schema.scaling import Scaling

QUIET_S = 0.05
"""The tree is rebuilt once no new flow has appeared for this long, since every flow shifts the levels."""
_AT_ONCE = 16


class Attachment:
    """One queue on one interface. Between `start` and `stop`, any thread may call its methods."""

    _htb: Htb

    def __init__(
        self,
        queue: Queue,
        shaper: Shaper,
        interface: str,
        namespace: str | None,
        *,
        scaling: Scaling,
        jobs: int,
        parent: int = ROOT,
        sniffs: bool = True,
    ) -> None:
        """Without a namespace the interface is the caller's own, which takes less privilege.

        The tree hangs from `parent`. Unless the attachment `sniffs`, the caller finds the flows and calls `rank`.
        """
        self._parent = parent
        self._sniffs = sniffs
        self._queue = queue
        self._shaper = shaper
        self._interface = interface
        self._namespace = namespace
        self._scaling = scaling
        self._port = FlowInfo(jobs=jobs)
        self._thresholds_bytes = tuple(max(1, round(size / scaling.thin)) for size in queue.thresholds_bytes)
        self._flows: Sequence[Flow] = ()
        self._leaves = self._leaves_when_read = [DEFAULT_LEAF]
        self._tracker = Tracker(queue, scaling, jobs) if isinstance(queue, ByHistory) else None
        self._sniffer: Sniffer | None = None
        self._demotion: Demotion | None = None
        self._leaving = False
        self._lock = threading.RLock()
        self._cleanup = ExitStack()
        self._rotation = ExitStack()
        self.failure: str | None = None
        """The reason why the watcher or the rotation stopped early, if it did. The port still carries traffic."""

    def start(self) -> None:
        with ExitStack() as cleanup:
            with in_network(self._namespace) if self._namespace else nullcontext():
                self._htb = cleanup.enter_context(closing(Htb(self._interface, self._parent)))
                self._htb.create(self._shaper, self._queue.qdisc(self._shaper, self._scaling))
                cleanup.callback(self._remove, self._htb)
                self._arrange()
                if self._thresholds_bytes:
                    self._demotion = cleanup.enter_context(closing(Demotion(self._interface)))
                    self._demotion.create(self._thresholds_bytes, self._queue.idle_s * self._scaling.slow)
                    cleanup.callback(self._remove, self._demotion)
                if self._queue.watches and self._sniffs:
                    self._sniffer = cleanup.enter_context(closing(Sniffer(self._interface)))
            if sniffer := self._sniffer:
                cleanup.enter_context(self._running(lambda stop: self._watch(sniffer, stop)))
            if tracker := self._tracker:
                cleanup.enter_context(self._running(lambda stop: self._track(tracker, stop)))
            cleanup.callback(self._rotation.close)
            self._cleanup = cleanup.pop_all()

    def stop(self) -> None:
        self._cleanup.close()

    def leave(self) -> None:
        """Stop, but leave the kernel as it is."""
        self._leaving = True
        self.stop()

    def forget(self) -> None:
        """Take their classes from all flows, so that the ranking starts afresh."""
        if sniffer := self._sniffer:
            with self._lock:
                sniffer.forget()
                self._classify(sniffer)

    def rank(self, flows: Sequence[Flow]) -> None:
        """Give classes to exactly these flows, which are in the order in which they first carried bulk data."""
        with self._lock:
            self._flows = tuple(flows)
            self._arrange()

    def begin(self, at: float) -> None:
        """The timed iterations begin at this `time.monotonic()`. Ports that are told the same rotate together."""
        if self._tracker:
            with self._lock:
                self._arrange()
                self._tracker.begin(at)
        elif period_s := self._queue.period_s:
            self._rotation.close()
            self._rotation.enter_context(self._running(lambda stop: self._rotate(at, period_s, stop)))

    def reshape(self, shaper: Shaper) -> None:
        """Change the rate and the buffer while traffic flows."""
        with self._lock:
            self._htb.reshape(shaper, self._queue.qdisc(shaper, self._scaling), self._leaves)
            self._shaper = shaper

    @property
    def settled(self) -> bool:
        """Whether every flow that was found has its class."""
        if self._sniffer is None or self.failure:
            return True
        with self._lock:
            return len(self._flows) == len(self._sniffer.flows)

    @property
    def late(self) -> float:
        """The share of its busy time in which a queue that remembers was late to look at its flows."""
        return self._tracker.late if self._tracker else 0.0

    def backlog_bytes(self) -> int:
        with self._lock:
            return self._htb.backlog_bytes()

    def count(self) -> Counters:
        with self._lock:
            counters = self._htb.count()
        return counters if self._ranks_all else counters.model_copy(update={"unranked_bytes": 0})

    def read(self) -> TreeState:
        with self._lock:
            state, self._leaves_when_read = self._htb.read(), self._leaves
            thresholds_bytes = self._demotion.read() if self._demotion else ()
        unranked_bytes = state.unranked_bytes if self._ranks_all else 0
        return state.model_copy(update={"unranked_bytes": unranked_bytes, "thresholds_bytes": thresholds_bytes})

    def matches(self, state: TreeState) -> bool:
        """Tell whether the tree that `read` gave last is the one that was asked for. Flows may have moved since."""
        with self._lock:
            buffer_bytes = min(self._shaper.buffer_bytes, options.MAX_U32) if self._htb.has_fifos else 0
            return (
                _outline(state.leaves) == _outline(self._leaves_when_read)
                and all(leaf.buffer_bytes == buffer_bytes for leaf in state.leaves)
                and all(leaf.ecn_bytes == self._shaper.ecn_bytes for leaf in state.leaves)
                and abs(state.rate_bps - self._shaper.rate_bps) <= 8
                and options.same(self._htb.qdisc, state.qdisc)
                and state.thresholds_bytes == self._thresholds_bytes
            )

    @property
    def _ranks_all(self) -> bool:
        """Whether all data gets a class of its own, so that none belongs in the default class."""
        return self._queue.watches or self._leaves[-1].job is not None

    def _remove(self, installed: Htb | Demotion) -> None:
        if not self._leaving:
            installed.delete()

    def _arrange(self) -> None:
        with self._lock:
            if self._tracker:
                counters = self._htb.traffic(len(self._leaves))
                leaves = self._tracker.look(time.monotonic(), self._flows, counters, self._shaper)
            else:
                leaves = self._queue.leaves(self._flows, self._port)
            if leaves != self._leaves:
                self._htb.update(self._shaper, self._leaves, leaves)
                self._leaves = leaves

    @contextmanager
    def _running(self, work: Callable[[int], None]) -> Iterator[None]:
        """Run work in a thread. It must return once the descriptor that it is given is readable."""

        def run() -> None:
            try:
                work(stop)
            except Exception as error:  # noqa: BLE001 - a dead watcher still gives plausible times
                self.failure = str(error) if isinstance(error, TestbedError) else repr(error)

        with ExitStack() as cleanup:
            stop = os.eventfd(0)
            cleanup.callback(os.close, stop)
            thread = threading.Thread(target=run, daemon=True)
            thread.start()
            cleanup.callback(thread.join)
            cleanup.callback(os.eventfd_write, stop, 1)
            yield

    def _watch(self, sniffer: Sniffer, stop: int) -> None:
        poll = select.poll()
        poll.register(sniffer, select.POLLIN)
        poll.register(stop, select.POLLIN)
        while True:
            ready = dict(poll.poll(None if self.settled else QUIET_S * 1000))
            if stop in ready:
                return
            if ready:
                with self._lock:
                    sniffer.read()
                    if self._tracker:  # a flow's bytes are counted only in a class of its own
                        self._classify(sniffer)
            else:
                self._classify(sniffer)

    def _classify(self, sniffer: Sniffer) -> None:
        with self._lock:
            self.rank(sniffer.flows)

    def _track(self, tracker: Tracker, stop: int) -> None:
        poll = select.poll()
        poll.register(stop, select.POLLIN)
        while not poll.poll(1000 * min(tracker.until_look_s(time.monotonic()), 3600)):
            self._arrange()

    def _rotate(self, began_at: float, period_s: float, stop: int) -> None:
        poll = select.poll()
        poll.register(stop, select.POLLIN)
        real_period_s = period_s * self._scaling.slow
        while True:
            turn = max(0, int((time.monotonic() - began_at) / real_period_s))
            self._port = self._port._replace(now_s=turn * period_s)
            self._arrange()
            if poll.poll(1000 * min(max(0, began_at + (turn + 1) * real_period_s - time.monotonic()), 3600)):
                return


def _outline(leaves: Sequence[Leaf]) -> list[tuple[object, ...]]:
    return [(leaf.flow, leaf.mark, leaf.job, leaf.level, quantum(leaf)) for leaf in leaves]


@contextmanager
def attached(attachments: Collection[Attachment]) -> Iterator[None]:
    """Start and stop attachments side by side, as the kernel takes some 20 ms for each watcher's socket."""
    try:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(Attachment.start, attachments))
        yield
    finally:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(Attachment.stop, attachments))


def _attach(queue: type[Queue]) -> None:
    shaper = Shaper(rate_bps=1e9, buffer_bytes=2**20)
    attachment = Attachment(queue(), shaper, "lo", "/proc/thread-self/ns/net", scaling=Scaling(), jobs=1)
    attachment.start()
    attachment.stop()


PROBES: dict[str, Callable[[], None]] = {
    queue.needs: partial(_attach, queue) for queue in QUEUES.values() if queue.needs
}
"""A probe for each optional kernel feature. It raises if the feature is missing, and needs a fresh namespace."""

"""A queue at work on one interface, in any namespace, from start to stop."""

import os
import select
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from testbed.errors import RunError
from testbed.linux import in_network
from testbed.queues.base import Queue
from testbed.queues.htb import Htb, open_htb
from testbed.queues.sniffer import Sniffer
from testbed.queues.tree import Counters, Leaf, Shaper, TreeState

QUIET_S = 0.05
"""The tree is rebuilt once no new flow has appeared for this long, since every flow shifts the levels."""
_AT_ONCE = 16


class Attachment:
    """Starting installs the tree and begins to watch; stopping undoes both."""

    def __init__(self, queue: Queue, shaper: Shaper, interface: str, namespace: str) -> None:
        self._queue = queue
        self._shaper = shaper
        self._interface = interface
        self._namespace = namespace
        self._leaves = [Leaf(flow=None, level=0)]
        self._sniffer: Sniffer | None = None
        self._cleanup = ExitStack()
        self.failure: str | None = None
        """Why the watcher stopped early, if it did. The port then still carries traffic, unranked."""

    def start(self) -> None:
        with ExitStack() as cleanup:
            with self._htb() as htb:
                htb.create(self._shaper)
                cleanup.callback(self._delete)
                if self._queue.watches:
                    self._sniffer = Sniffer(self._interface)
                    cleanup.callback(self._sniffer.close)
            if self._sniffer:
                stop = os.eventfd(0)
                cleanup.callback(os.close, stop)
                watcher = threading.Thread(target=self._watch, args=(self._sniffer, stop), daemon=True)
                watcher.start()
                cleanup.callback(watcher.join)
                cleanup.callback(os.eventfd_write, stop, 1)
            self._cleanup = cleanup.pop_all()

    def stop(self) -> None:
        self._cleanup.close()

    @property
    def settled(self) -> bool:
        """True if no flow is waiting for its class."""
        if self._sniffer is None or self.failure:
            return True
        return len(self._leaves) == 1 + len(self._sniffer.flows)

    def count(self) -> Counters:
        with self._htb() as htb:
            return htb.count()

    def read(self) -> TreeState:
        with self._htb() as htb:
            return htb.read()

    def matches(self, state: TreeState) -> bool:
        """True if the tree that was read back is the one that was asked for."""
        asked = [(leaf.flow, leaf.level, self._shaper.buffer_bytes) for leaf in self._leaves]
        found = [(leaf.flow, leaf.level, leaf.buffer_bytes) for leaf in state.leaves]
        return found == asked and abs(state.rate_bps - self._shaper.rate_bps) <= 8

    @contextmanager
    def _htb(self) -> Iterator[Htb]:
        with in_network(self._namespace), open_htb(self._interface) as htb:
            yield htb

    def _delete(self) -> None:
        with self._htb() as htb:
            htb.delete()

    def _watch(self, sniffer: Sniffer, stop: int) -> None:
        poll = select.poll()
        poll.register(sniffer, select.POLLIN)
        poll.register(stop, select.POLLIN)
        try:
            while True:
                ready = dict(poll.poll(None if self.settled else QUIET_S * 1000))
                if stop in ready:
                    return
                if ready:
                    sniffer.read()
                else:
                    self._classify(sniffer)
        except Exception as error:  # noqa: BLE001 - a dead watcher still gives plausible times
            self.failure = str(error) if isinstance(error, RunError) else repr(error)

    def _classify(self, sniffer: Sniffer) -> None:
        levels = self._queue.levels(len(sniffer.flows))
        ranked = [Leaf(flow=flow, level=level) for flow, level in zip(sniffer.flows, levels, strict=True)]
        leaves = [self._leaves[0], *ranked]
        with self._htb() as htb:
            htb.update(self._shaper, self._leaves, leaves)
        self._leaves = leaves


@contextmanager
def attached(attachments: Collection[Attachment]) -> Iterator[None]:
    """Start and stop them side by side: the kernel waits some 20 ms to open or close each watcher's socket."""
    try:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(Attachment.start, attachments))
        yield
    finally:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(Attachment.stop, attachments))

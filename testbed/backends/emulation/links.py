"""The links of one run: their queues, their delay and loss, and the changes that are scheduled for them."""

import threading
import time
from contextlib import ExitStack
from typing import Self

from testbed.backends.meters import Ports
from testbed.backends.network.build import Network
from testbed.backends.network.tcp import HostTcp
from testbed.backends.network.wire import Wire, open_wire
from testbed.core.errors import RunError
from testbed.queues import make_queue
from testbed.queues.fifo import Fifo
from testbed.queues.tc.attachment import Attachment, attached
from testbed.runtime.trial import Trial
from testbed.schema.queue_tree import Shaper
from testbed.schema.topology import Impairment, Link, Port, Topology, WireReport

_DEEP_BYTES = 2**29
_UNLIMITED_BPS = 1e12


class Links:
    """The links of one trial. Entering sets them up, and leaving takes all of that away again."""

    def __init__(self, network: Network, topology: Topology, trial: Trial, *, jobs: int | None = None) -> None:
        """`jobs` is the number of jobs that the queues tell apart, if those are not the trial's own."""
        self._jobs = jobs or len(trial.jobs) + len(trial.background)
        self._network = network
        self._topology = topology
        self._trial = trial
        self._tcp = HostTcp(network, topology, trial.tcp, trial.scaling, trial.largest_packet_bytes)
        self._queues = {port.name: self._attachment(port) for port in topology.ports}
        self._wire: Wire | None = None
        self.ports = Ports(self._queues)
        self._stopping = threading.Event()
        self._changer: threading.Thread | None = None
        self._failure: Exception | None = None
        self._cleanup = ExitStack()
        self.tcp_settings: dict[str, dict[str, str]] = {}
        self.changes_late_s = 0.0

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self.tcp_settings = self._tcp.configure()
            cleanup.enter_context(attached(self._queues.values()))
            if wire := self._network.wire:
                hops = list(self._network.hops.values())
                largest = max(self._tcp.packet_bytes, *(link.mtu for link in self._topology.link_states))
                opened = open_wire(wire.namespace, hops, seed=self._trial.seed, largest_bytes=largest)
                self._wire = cleanup.enter_context(opened)
                self._impair(self._topology)
            cleanup.callback(self._end_changer)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def forget_lateness(self) -> None:
        if self._wire:
            self._wire.begin()

    def begin(self, at: float) -> None:
        """The timed iterations begin at this time of the monotonic clock."""
        self.forget_lateness()
        for queue in self._queues.values():
            queue.begin(at)
        if self._topology.schedule and not self._trial.unshaped:
            self._changer = threading.Thread(target=self._follow_schedule, args=(at,), daemon=True)
            self._changer.start()

    def sent_bytes(self, port: str) -> int:
        return self._queues[port].count().sent_bytes

    def stop_changing(self) -> None:
        self._end_changer()
        if self._failure:
            raise RunError(f"a scheduled change of the links failed: {self._failure}")

    def check_wire(self) -> None:
        if self._wire:
            self._wire.check()

    def wire_report(self) -> WireReport | None:
        return self._wire.report() if self._wire else None

    def _end_changer(self) -> None:
        self._stopping.set()
        if self._changer:
            self._changer.join()

    def _attachment(self, port: Port) -> Attachment:
        trial, queue = self._trial, make_queue(self._trial.queue)
        here = queue.at in ("both", "hosts" if port.node in self._topology.hosts else "switches")
        return Attachment(
            queue if here else Fifo(),
            self._shaper(port),
            port.interface,
            self._network.nodes[port.node].namespace,
            scaling=trial.scaling,
            jobs=self._jobs,
        )

    def _shaper(self, port: Port) -> Shaper:
        if self._trial.unshaped:
            return Shaper(rate_bps=_UNLIMITED_BPS, buffer_bytes=_DEEP_BYTES)
        # A host holds its senders back, and drops nothing.
        buffer = None if port.node in self._topology.hosts else port.link.buffer_bytes
        return Shaper(
            rate_bps=self._trial.scaling.rate_bps(port.link.rate_bps),
            buffer_bytes=min(round(buffer / self._trial.scaling.thin), _DEEP_BYTES) if buffer else _DEEP_BYTES,
            packet_bytes=self._tcp.packet_bytes,
            burst_s=self._trial.burst_s,
        )

    def _impair(self, phase: Topology) -> None:
        if self._wire and not self._trial.unshaped:
            for hop, position in enumerate(self._network.hops):
                self._wire.set(hop, self._impairment(phase.links[position]))

    def _impairment(self, link: Link) -> Impairment:
        slow = self._trial.scaling.slow
        return Impairment(delay_s=link.delay_s * slow, jitter_s=link.jitter_s * slow, loss=link.loss)

    def _follow_schedule(self, origin: float) -> None:
        before = self._topology
        try:
            for at_s, phase in self._topology.phases[1:]:
                due = origin + at_s * self._trial.scaling.slow
                if self._stopping.wait(max(0.0, due - time.monotonic())):
                    return
                for old, new in zip(before.ports, phase.ports, strict=True):
                    if self._shaper(old) != self._shaper(new):
                        self._queues[new.name].reshape(self._shaper(new))
                self._impair(phase)
                if [link.mtu for link in before.links] != [link.mtu for link in phase.links]:
                    self._tcp.change_mtus(phase)
                before, self.changes_late_s = phase, max(self.changes_late_s, time.monotonic() - due)
        except Exception as error:  # noqa: BLE001 - the run must not pass for one that followed its schedule
            self._failure = error

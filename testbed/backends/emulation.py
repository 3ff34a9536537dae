"""The emulation server, which builds a topology with Mininet and runs trials on it.

It lives in a sandbox of namespaces or in a guest kernel, and is the same on both clocks. The network lasts from
trial to trial, and each trial has `Links` of its own: the queues, the delay and loss, and their scheduled changes.
"""

import base64
import itertools
import math
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Self

from testbed.backends.channel import Channel, Message, StallError
from testbed.backends.fork_server import ForkServer
from testbed.backends.member import EmulatedHost, Stage
from testbed.backends.meters import Ports, has_idle_cores
from testbed.backends.network.build import HostTcp, Network, build
from testbed.backends.network.namespaces import SCRATCH
from testbed.backends.network.probes import probe_all, require_features
from testbed.backends.network.recorder import recording
from testbed.backends.network.wire import Wire, open_wire
from testbed.backends.protocol import Site, Watchdog, conduct
from testbed.core.errors import RunError
from testbed.queues import make_queue
from testbed.queues.base import Fifo
from testbed.queues.tc.attachment import Attachment, attached
from testbed.runtime.trial import FlowReport, RankReport, Trial, TrialReport
from testbed.schema.capture import Capture
from testbed.schema.queue_tree import BURST_PACKETS, Shaper
from testbed.schema.topology import Impairment, Port, Topology, WireReport
from testbed.topology.placement import address, job_byte, subnet_of

_START_S_PER_MEMBER = 0.001
_DEEP_BYTES = 2**29
_UNLIMITED_BPS = 1e12


def serve(channel: Channel, request: Message, fork_server: ForkServer) -> None:
    """Answer this request and those that follow, until one fails. A new network replaces the last."""
    network = None
    while True:
        if request["kind"] == "probe":
            channel.send("probed", failures=probe_all())
        elif request["kind"] == "build":
            if network:
                network.take_down()
            require_features(request["needs"])
            topology = Topology.model_validate(request["topology"])
            network = build(topology, request["jobs"])
            fork_server.wait_until_ready()
            channel.send("built")
        else:
            assert network
            report = _run(Trial.model_validate(request["trial"]), network, topology, channel, fork_server)
            channel.send("report", report=report.model_dump(mode="json"))
        request = channel.receive()


def _run(
    trial: Trial, network: Network, topology: Topology, channel: Channel, fork_server: ForkServer
) -> TrialReport:
    with tapped(network, topology, trial, channel) as finish_capture:
        with Links(network, topology, trial) as links:
            site = _Emulation(trial, network, topology, links, channel)
            try:
                outcome = conduct(trial, site, fork_server)
            except StallError:
                if (wire := links.wire_report()) and wire.failure:
                    raise RunError(f"no packet crosses the delayed links: {wire.failure}") from None
                raise
        reports = iter(outcome.reports)
        return TrialReport(
            jobs=[[RankReport.model_validate_json(next(reports)) for _ in job.hosts] for job in trial.jobs],
            flows=[FlowReport.model_validate_json(report) for report in reports],
            ports=outcome.ports,
            wire=site.wire,
            tcp=links.tcp_settings,
            cpu=outcome.cpu,
            timed_s=outcome.timed_s,
            paused_s=outcome.paused_s,
            changes_late_s=links.changes_late_s,
            capture=finish_capture(outcome.origin),
        )


@contextmanager
def tapped(
    network: Network, topology: Topology, trial: Trial, channel: Channel
) -> Iterator[Callable[[float], Capture | None]]:
    """Capture the trial's packets if it asks for that, and send them to the client.

    The block gets the function that ends the capture, which takes the monotonic time at which the timelines begin.
    """
    if not trial.capture:
        yield lambda _: None
        return

    def send(data: bytes) -> None:
        channel.send("packets", data=base64.b64encode(data).decode())

    namespaces = [network.nodes[host].namespace for host in topology.hosts]
    with recording(namespaces, trial.capture_limit_bytes) as recorder:
        yield lambda origin: recorder.finish(origin, send)


class _Emulation(Site):
    """The site of all members of a trial, which share one kernel and its clock."""

    scratch = SCRATCH

    def __init__(
        self, trial: Trial, network: Network, topology: Topology, links: "Links", channel: Channel
    ) -> None:
        self._trial = trial
        self._nodes = network.nodes
        self._topology = topology
        self._hosts = topology.hosts
        self._links = links
        self._channel = channel
        self._last_pulse = "", -math.inf
        self.ports = links.ports
        self.wire: WireReport | None = None

    def spawn(self, members: Watchdog) -> None:
        trial, nodes, hosts = self._trial, self._nodes, self._hosts
        quiet = any(job.step_s for job in trial.jobs) and has_idle_cores()
        for number, job in enumerate(trial.jobs):
            for rank, host in enumerate(job.hosts):
                label = f"rank {rank}{f' of job {number + 1}' if len(trial.jobs) > 1 else ''} (host {host})"
                own, space = address(job.rail, hosts.index(host), job_byte(number)), nodes[host].namespace
                emulated = self._host(host, job.hosts, {job.rail, *job.plan.rails.values()}, quiet).model_dump()
                members.spawn(label, job.main, job=number, rank=rank, namespace=space, address=own, **emulated)
        for number, flow in enumerate(trial.background):
            own = address(flow.rail, hosts.index(flow.target), job_byte(len(trial.jobs) + number))
            ends = {"source": nodes[flow.source].namespace, "target": nodes[flow.target].namespace}
            limit_bps = trial.scaling.rate_bps(flow.limit_bps(self._topology) or 0)
            members.spawn(
                f"background flow {flow.name}", "flow", flow=number, address=own, limit_bps=limit_bps, **ends
            )
        self._start_s = _START_S_PER_MEMBER * len(members)

    def _host(self, host: str, peers: Sequence[str], rails: Collection[int], yielding: bool) -> EmulatedHost:
        if self._trial.unshaped:
            return EmulatedHost()
        limits_bps = {
            subnet_of(address(rail, self._hosts.index(peer))): self._trial.scaling.rate_bps(limit_bps)
            for peer, rail in itertools.product(peers, rails)
            if peer != host and (limit_bps := self._topology.flow_limit_bps(host, peer, rail))
        }
        return EmulatedHost(model=self._topology.host_model, limits_bps=limits_bps, yielding=yielding)

    def check(self, awaited: Stage) -> None:
        self._links.check_wire()
        self._pulse(awaited)

    def reached(self, stage: Stage) -> None:
        if stage == "done":
            self.wire = self._links.wire_report()
            self._links.stop_changing()

    def agree_on_start(self, *, timed: bool) -> float:
        at = time.monotonic() + self._start_s
        if timed:
            self._links.begin(at)
        self._pulse("done" if timed else "paused")
        return at

    def _pulse(self, awaited: Stage) -> None:
        """Tell the client that the clock moves, which a virtual one does not while any process spins."""
        last, at = self._last_pulse
        if (now := time.monotonic()) - at >= self._trial.window_s or awaited != last:
            self._last_pulse = awaited, now
            self._channel.send("pulse", awaited=awaited)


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
        """Let the timed iterations, and so the schedule, begin at this time of the monotonic clock."""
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
        here = queue.at in ("both", self._topology.side(port))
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
        buffer = None if self._topology.side(port) == "hosts" else port.link.buffer_bytes
        # A window that waits for a round trip would get a burst's head start in each, which was 5% of the time.
        waits = self._trial.tcp.stock and self._network.hops
        return Shaper(
            rate_bps=self._trial.scaling.rate_bps(port.link.rate_bps),
            buffer_bytes=min(round(buffer / self._trial.scaling.thin), _DEEP_BYTES) if buffer else _DEEP_BYTES,
            packet_bytes=self._tcp.packet_bytes,
            burst_s=self._trial.burst_s,
            burst_packets=0 if waits else BURST_PACKETS,
            ecn_bytes=math.ceil(self._topology.ecn_bytes(port) / self._trial.scaling.thin),
        )

    def _impair(self, phase: Topology) -> None:
        if self._wire and not self._trial.unshaped:
            slow = self._trial.scaling.slow
            for hop, link in enumerate(phase.links[position] for position in self._network.hops):
                scaled = Impairment(delay_s=link.delay_s * slow, jitter_s=link.jitter_s * slow, loss=link.loss)
                self._wire.set(hop, scaled)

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

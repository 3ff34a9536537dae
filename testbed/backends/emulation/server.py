"""The emulation server builds a network and runs trials on it. It lives inside a sandbox or a guest."""

import base64
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from testbed.backends.channel import Channel, Message, StallError
from testbed.backends.emulation.links import Links
from testbed.backends.emulation.probes import probe_all, require_features
from testbed.backends.fork_server import ForkServer
from testbed.backends.member import Stage
from testbed.backends.meters import has_idle_cores
from testbed.backends.network.build import Network, build
from testbed.backends.network.namespaces import SCRATCH
from testbed.backends.network.recorder import Recorder
from testbed.backends.protocol import Site, Watchdog, conduct
from testbed.core.errors import RunError
from testbed.runtime.trial import FlowReport, RankReport, Trial, TrialReport
from testbed.schema.capture import Capture
from testbed.schema.topology import Topology, WireReport
from testbed.topology.addresses import address, job_byte

_START_S_PER_MEMBER = 0.001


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

    with Recorder(
        [network.nodes[host].namespace for host in topology.hosts], trial.capture_limit_bytes
    ) as recorder:
        yield lambda origin: recorder.finish(origin, send)


class _Emulation(Site):
    """The site of all members of a trial, which share one kernel and its clock."""

    scratch = SCRATCH

    def __init__(self, trial: Trial, network: Network, topology: Topology, links: Links, channel: Channel) -> None:
        self._trial = trial
        self._nodes = network.nodes
        self._hosts = topology.hosts
        self._links = links
        self._channel = channel
        self._last_pulse = "", -math.inf
        self.ports = links.ports
        self.wire: WireReport | None = None

    def spawn(self, members: Watchdog, folder: Path) -> None:
        trial, nodes, hosts = self._trial, self._nodes, self._hosts
        quiet = any(job.training for job in trial.jobs) and has_idle_cores()
        for number, job in enumerate(trial.jobs):
            for rank, host in enumerate(job.hosts):
                label = f"rank {rank}{f' of job {number + 1}' if len(trial.jobs) > 1 else ''} (host {host})"
                own = address(job.rail, hosts.index(host), job_byte(number))
                place = {"job": number, "rank": rank, "namespace": nodes[host].namespace, "address": own}
                if job.training:
                    members.spawn(label, "trainer", **place, yielding=quiet)
                else:
                    members.spawn(label, "rank", **place)
        for number, flow in enumerate(trial.background):
            own = address(flow.rail, hosts.index(flow.target), job_byte(len(trial.jobs) + number))
            source, target = nodes[flow.source].namespace, nodes[flow.target].namespace
            members.spawn(
                f"background flow {flow.name}", "flow", flow=number, source=source, target=target, address=own
            )
        self._start_s = _START_S_PER_MEMBER * len(members)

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

"""Build the network for an order, and carry it out. This is inside the sandbox.

Watch the ports and the CPU while a command runs. This is inside the sandbox.
"""

import os
import signal
import time
from collections import deque
from typing import NamedTuple

from testbed.backends.channel import Channel, Message
from testbed.backends.emulation.links import Links
from testbed.backends.emulation.probes import require_features
from testbed.backends.emulation.server import tapped
from testbed.backends.meters import CpuMeter
from testbed.backends.network import namespaces
from testbed.backends.network.build import build
from testbed.backends.network.names import host_names, install_resolver
from testbed.backends.sandbox_main import entered
from testbed.core.errors import MachineError
from testbed.experiments.exec.order import Caller, Order, Report, Traffic
from testbed.experiments.exec.ranks import Ranks
from testbed.experiments.exec.shell import converse
from testbed.runtime.trial import Trial, TrialReport
from testbed.schema.topology import Topology

_PEAK_WINDOWS = 2
"""In a single one, the shaper's burst would show as a rate well above the link's."""
_RENDEZVOUS_BYTES_PER_HOST = 2**15


class _Count(NamedTuple):
    """The counters were read between the two times."""

    began: float
    sent_bytes: dict[str, int]
    ended: float


class Meter:
    def __init__(self, links: Links, topology: Topology) -> None:
        self._links = links
        self._at_hosts = [port.name for port in topology.ports if port.node in topology.hosts]
        self._peak_bps = {port.name: 0.0 for port in topology.ports}
        self._hosts_peak_bps = 0.0
        self._windows: list[tuple[float, int]] = []
        self._starting = True
        self._began = time.monotonic()
        self._cpu = CpuMeter()
        self._counts = deque([self._count()], maxlen=_PEAK_WINDOWS)

    def sample(self) -> None:
        if self._cpu.sample():
            self._links.ports.sample()
            self._end_window()

    def finish(self) -> tuple[Traffic, TrialReport]:
        cpu = self._cpu.finish()
        self._end_window()
        self._links.stop_changing()
        report = TrialReport(
            jobs=[],
            flows=[],
            ports=self._links.ports.reports(),
            wire=self._links.wire_report(),
            tcp=self._links.tcp_settings,
            cpu=cpu,
            timed_s=time.monotonic() - self._began,
            changes_late_s=self._links.changes_late_s,
        )
        return Traffic(peak_bps=self._peak_bps, hosts_peak_bps=self._hosts_peak_bps, windows=self._windows), report

    def _count(self) -> _Count:
        began = time.monotonic()
        return _Count(began, {port: self._links.sent_bytes(port) for port in self._peak_bps}, time.monotonic())

    def _end_window(self) -> None:
        first, last, now = self._counts[0], self._counts[-1], self._count()
        self._counts.append(now)
        # The longest that it can have taken, so that a late reading never raises a peak.
        seconds = now.ended - first.began
        for port, sent in now.sent_bytes.items():
            self._peak_bps[port] = max(self._peak_bps[port], 8 * (sent - first.sent_bytes[port]) / seconds)
        sent = self._from_hosts(now)
        self._hosts_peak_bps = max(self._hosts_peak_bps, 8 * (sent - self._from_hosts(first)) / seconds)
        self._windows.append((now.ended - last.ended, sent - self._from_hosts(last)))
        if self._starting and sent > _RENDEZVOUS_BYTES_PER_HOST * len(self._at_hosts):
            self._starting = False
            self._links.forget_lateness()  # while the ranks imported torch, it delayed nothing that matters

    def _from_hosts(self, count: _Count) -> int:
        return sum(count.sent_bytes[port] for port in self._at_hosts)


def main() -> None:
    launched_as = os.geteuid()
    with entered() as channel:
        _serve(channel, channel.receive(), launched_as)


def _serve(channel: Channel, request: Message, launched_as: int) -> None:
    order, caller = Order(**request["order"]), Caller(**request["caller"])
    topology = Topology.model_validate(request["topology"])
    through_sudo = launched_as != caller.user
    require_features(request["needs"])
    names = host_names(topology)
    try:
        install_resolver(topology, names, order.rail)
        namespaces.drop_scratch()  # users keep data sets in /dev/shm
    except OSError as error:
        raise MachineError(f"the sandbox cannot have an /etc/hosts of its own: {error}") from None
    os.umask(caller.umask)
    # Programs would inherit the sandbox's deafness. No terminal can reach this process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if order.mode != "command":
        os.environ.clear()
        os.environ.update(order.environment, **({"PYTHONDONTWRITEBYTECODE": "1"} if through_sudo else {}))
    network = build(topology, 1, names)

    trial = Trial.model_validate(request["trial"])
    with Links(network, topology, trial, jobs=1) as links:
        links.ports.settle()
        links.begin(time.monotonic())
        if order.mode != "command":
            channel.send("started", root=through_sudo)
            channel.receive()
            channel.send("ended", code=converse(channel, order, network, topology))
            return
        with tapped(network, topology, trial, channel) as finish_capture:
            meter, origin = Meter(links, topology), time.monotonic()
            ranks = Ranks(channel, order, caller, through_sudo=through_sudo)
            for host in order.variables:
                ranks.start(host, network.nodes[host])
            channel.send("started")
            ending = ranks.wait(meanwhile=meter.sample)
            traffic, seen = meter.finish()
            seen = seen.model_copy(update={"capture": finish_capture(origin)})
        channel.send("report", report=Report(ending=ending, traffic=traffic, links=seen).model_dump(mode="json"))

"""The sandbox's side of `exec`: build the network, run the command on every host, and watch the ports meanwhile."""

import os
import re
import select
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, NamedTuple

from testbed.backends.channel import Channel, Message
from testbed.backends.emulation import Links, tapped
from testbed.backends.network import namespaces
from testbed.backends.network.build import NamespaceNode, build
from testbed.backends.network.names import host_names, install_resolver
from testbed.backends.network.probes import require_features
from testbed.backends.protocol import CpuMeter
from testbed.backends.sandbox_main import entered
from testbed.core import linux
from testbed.core.errors import InputError, MachineError
from testbed.experiments.exec.order import GRACE_S, Caller, Ending, Order, Report, Traffic
from testbed.experiments.exec.shell import converse
from testbed.runtime.trial import Trial, TrialReport
from testbed.schema.topology import Topology

_TICK_MS = 25
_PIPE_BYTES = 2**20
_TAIL_BYTES = 2**13
_CULPRIT_S = 3.0
"""How long to wait for the real culprit, after a rank that only lost its peer has failed."""
_LOST_PEER = re.compile(rb"Connection (closed|reset) by peer|Connection was likely closed|Broken pipe")
"""gloo's words for a lost peer. The user's program is opaque, so its output is the only sign."""
_PEAK_WINDOWS = 2
"""A peak is taken over this many windows. In a single one, the shaper's burst would lift it too far."""
_RENDEZVOUS_BYTES_PER_HOST = 2**15


def main() -> None:
    """Enter the sandbox, and carry out one order."""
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
            meter, origin = _Meter(links, topology), time.monotonic()
            ranks = _Ranks(channel, order, caller, through_sudo=through_sudo)
            for host in order.variables:
                ranks.start(host, network.nodes[host])
            channel.send("started")
            ending = ranks.wait(meanwhile=meter.sample)
            traffic, seen = meter.finish()
            seen = seen.model_copy(update={"capture": finish_capture(origin)})
        channel.send("report", report=Report(ending=ending, traffic=traffic, links=seen).model_dump(mode="json"))


class _Ranks:
    """The command's processes, one on each host. They end together, and what they leave goes with the sandbox."""

    def __init__(self, channel: Channel, order: Order, caller: Caller, *, through_sudo: bool) -> None:
        self._channel = channel
        self._order = order
        self._caller = caller
        self._through_sudo = through_sudo
        self._processes: list[subprocess.Popen[bytes]] = []
        self._outputs: dict[int, tuple[int, int]] = {}
        """The rank and the stream of each pipe."""
        self._tails: list[bytes] = []
        self._ended_at: dict[int, float] = {}
        self._signal: int | None = None
        self._began = time.monotonic()

    def start(self, host: str, node: NamespaceNode) -> None:
        pipes = [os.pipe(), os.pipe()]
        for stream, (ours, theirs) in enumerate(pipes, 1):
            self._outputs[ours] = len(self._processes), stream
            if self._through_sudo:  # or it could not open /dev/stdout
                os.fchown(theirs, self._caller.user, self._caller.group)
        try:
            process = subprocess.Popen(
                self._order.command,
                env=self._order.environment | self._order.variables[host],
                stdin=subprocess.DEVNULL,
                stdout=pipes[0][1],
                stderr=pipes[1][1],
                start_new_session=True,
                preexec_fn=lambda: self._settle_on(node),
            )
        except OSError as error:
            raise InputError(
                f"cannot run {self._order.command[0]!r}: {error.strerror}. "
                "A script needs a first line such as #!/bin/sh that names an installed program"
            ) from None
        except subprocess.SubprocessError:
            raise MachineError(f"this machine refuses to start a process on {host} as the calling user") from None
        for _, theirs in pipes:
            os.close(theirs)
        self._processes.append(process)
        self._tails.append(b"")

    def wait(self, meanwhile: Callable[[], None]) -> Ending:
        """Pass the ranks' output on until there is cause to end them, and then end them."""
        while not (cause := self._cause()):
            self._listen()
            meanwhile()
        failed_rank = self._culprit() if cause == "failure" else None
        stopped = self._running()
        for number in (self._signal or signal.SIGTERM, signal.SIGKILL):
            for rank in self._running():
                with suppress(ProcessLookupError):
                    os.killpg(self._processes[rank].pid, number)
            deadline = time.monotonic() + GRACE_S
            while self._running() and (time.monotonic() < deadline or number == signal.SIGKILL):
                self._listen()
                meanwhile()
        return Ending(
            codes=[process.returncode for process in self._processes],
            stopped=stopped,
            cause=cause,
            failed_rank=failed_rank,
            run_s=max(self._ended_at.values()) - self._began,
        )

    def _settle_on(self, node: NamespaceNode) -> None:
        """Move a new process to its host, and make it the caller's."""
        caller = self._caller
        linux.join_network(node.namespace)
        linux.take_host_name(node.name)
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # as for replayed ranks, and the calibration
        if self._through_sudo:
            linux.become(caller.user, caller.group, caller.groups)
        elif os.geteuid() != caller.user:
            namespaces.appear_as(caller.user, caller.group)

    def _cause(self) -> Literal["done", "failure", "timeout", "signal"] | None:
        now, timeout_s = time.monotonic(), self._order.timeout_s
        if self._signal:
            return "signal"
        if (rank := self._culprit()) is not None:
            # A rank closes its connections some time before it exits, so its peers may be the first to go.
            waiting = self._lost_peer(rank) and self._running() and now < self._ended_at[rank] + _CULPRIT_S
            return None if waiting else "failure"
        if not self._running():
            return "done"
        return "timeout" if timeout_s and now - self._began > timeout_s else None

    def _culprit(self) -> int | None:
        """The first rank that failed. One that only lost its peer comes last."""
        failed = [rank for rank in self._ended_at if self._processes[rank].returncode]
        return min(failed, key=lambda rank: (self._lost_peer(rank), self._ended_at[rank]), default=None)

    def _lost_peer(self, rank: int) -> bool:
        return bool(_LOST_PEER.search(self._tails[rank]))

    def _running(self) -> list[int]:
        return [rank for rank in range(len(self._processes)) if rank not in self._ended_at]

    def _listen(self) -> None:
        # In this order, a rank counts as ended only once all that it wrote has been read.
        now = time.monotonic()
        ended = {rank: now for rank in self._running() if self._processes[rank].poll() is not None}
        poll = select.poll()
        for descriptor in (self._channel.fileno(), *self._outputs):
            poll.register(descriptor, select.POLLIN)
        for descriptor, _ in poll.poll(0 if ended else _TICK_MS):
            if descriptor in self._outputs:
                self._pass_on(descriptor)
            else:
                for message in self._channel.read():
                    self._signal = message["number"]
        self._ended_at |= ended

    def _pass_on(self, pipe: int) -> None:
        rank, stream = self._outputs[pipe]
        if data := os.read(pipe, _PIPE_BYTES):
            self._tails[rank] = (self._tails[rank] + data)[-_TAIL_BYTES:]
            self._channel.send("output", rank=rank, stream=stream, data=data.decode("latin-1"))
        else:
            os.close(pipe)
            del self._outputs[pipe]


class _Count(NamedTuple):
    """One reading of the ports' counters, which was made between the two times."""

    began: float
    sent_bytes: dict[str, int]
    ended: float


class _Meter:
    """The meter that samples the ports' counters and the CPU while the command runs."""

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

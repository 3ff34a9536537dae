"""The sandbox's side of `exec`: build the network, and run on it what the caller has ordered.

A command runs on every host, and the ports are watched meanwhile. A shell or Mininet's CLI runs once, with a
terminal if the caller has one and with pipes if not. All input and output pass over the channel.
"""

import fcntl
import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import sys
import termios
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple, NoReturn

from mininet.cli import CLI
from mininet.log import lg

from testbed.backends.channel import Channel, Message
from testbed.backends.emulation import Links, tapped
from testbed.backends.meters import CpuMeter
from testbed.backends.network import namespaces
from testbed.backends.network.build import NamespaceNode, Network, build
from testbed.backends.network.names import host_names, install_resolver, job_address
from testbed.backends.network.probes import require_features
from testbed.backends.sandbox_main import entered
from testbed.core import linux
from testbed.core.errors import InputError, MachineError
from testbed.experiments.exec import on
from testbed.experiments.exec.order import GRACE_S, Caller, Ending, Order, Report, Traffic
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
_NO_X = "the sandbox has no display. Use `testbed exec --shell`"
_NO_OPENFLOW = "the switches are Linux routers. Try `SWITCH ip route`"
_CLI_REFUSES = {
    **dict.fromkeys(("xterm", "gterm", "x"), _NO_X),
    **dict.fromkeys(("dpctl", "switch"), _NO_OPENFLOW),
    "link": "a link would lose its routes for good. Change links with the topology's schedule",
}
_CLI_NEEDS = {
    **dict.fromkeys(("pingall", "pingallfull", "pingpair", "pingpairfull"), ("ping",)),
    "iperf": ("iperf", "telnet"),
    "iperfudp": ("iperf",),
}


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
            channel.send("ended", code=_converse(channel, order, network, topology))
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


def _converse(channel: Channel, order: Order, network: Network, topology: Topology) -> int:
    """Run the ordered shell or CLI until it ends, and return its exit code."""
    if order.window:
        keys, terminal = os.openpty()
        termios.tcsetwinsize(keys, (order.window[0], order.window[1]))
        theirs, outputs = [terminal] * 3, {keys: 1}
    else:
        (reading, keys), (out, out_end), (errors, errors_end) = os.pipe(), os.pipe(), os.pipe()
        theirs, outputs = [reading, out_end, errors_end], {out: 1, errors: 2}
    if (child := os.fork()) == 0:
        os.close(keys)
        _be_program(theirs, order, network, topology)
    # This process keeps their ends too, so no read or write fails when the program goes.
    os.set_blocking(keys, False)
    _pass_both_ways(channel, child, keys, outputs)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _be_program(streams: list[int], order: Order, network: Network, topology: Topology) -> NoReturn:
    status = 1
    try:
        os.setsid()
        for number, descriptor in enumerate(streams):
            os.dup2(descriptor, number)
        if order.window:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        if order.mode == "cli":
            status = _run_cli(network, topology, order)
        else:
            nodes = network.nodes.items()
            on.offer({node.name: (node.namespace, order.variables.get(name, {})) for name, node in nodes})
            on.enter(network.nodes[next(iter(order.variables))].name, [])
    except Exception:  # noqa: BLE001
        traceback.print_exc()
    finally:
        os._exit(status)  # it must never return into its parent's code


def _pass_both_ways(channel: Channel, child: int, keys: int, outputs: dict[int, int]) -> None:
    ended, waiting = os.pidfd_open(child), b""
    channel.send("ready")
    while True:
        poll = select.poll()
        for descriptor in (channel.fileno(), ended, *outputs):
            poll.register(descriptor, select.POLLIN)
        if waiting:
            poll.register(keys, select.POLLOUT | (select.POLLIN if keys in outputs else 0))
        events = dict(poll.poll())
        if ended in events:
            break
        for descriptor, stream in outputs.items():
            if events.get(descriptor, 0) & select.POLLIN:
                _pass_on(channel, descriptor, stream)
        for message in channel.read() if channel.fileno() in events else ():
            if message["kind"] == "resize":
                termios.tcsetwinsize(keys, message["window"])
            elif not (waiting := message["data"].encode("latin-1")):
                if keys in outputs:
                    raise EOFError  # the user's terminal has gone
                os.close(keys)
        if waiting:
            with suppress(BlockingIOError):
                if not (waiting := waiting[os.write(keys, waiting) :]):
                    channel.send("ready")
    # What is left of the output has a limit, since a job in the background may go on writing.
    for descriptor, stream in outputs.items():
        os.set_blocking(descriptor, False)
        left = _PIPE_BYTES
        with suppress(BlockingIOError):
            while left > 0:
                left -= _pass_on(channel, descriptor, stream)


def _pass_on(channel: Channel, descriptor: int, stream: int) -> int:
    data = os.read(descriptor, _PIPE_BYTES)
    channel.send("output", stream=stream, data=data.decode("latin-1"))
    return len(data)


def _run_cli(network: Network, topology: Topology, order: Order) -> int:
    """Run the CLI on this process's standard streams. Returns 1 if it refused a line of piped input."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdin = open(0, errors="replace", closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", buffering=1, errors="replace", closefd=False)  # noqa: SIM115
    lg.handlers[0].setStream(sys.stdout)
    if network.wire:
        network.mininet.hosts.remove(network.wire)
    for host in topology.hosts:
        node = network.nodes[host]
        node.defaultIntf().ip = job_address(topology, host, order.rail)
        if variables := order.variables.get(host):
            node.cmd(shlex.join(["export", *(f"{name}={value}" for name, value in variables.items())]))
    cli = _Cli(network.mininet, stdin=sys.stdin)
    sys.stdout.flush()
    return int(cli.failed and not cli.isatty())


class _Cli(CLI):  # type: ignore[misc]
    """Mininet's CLI, which refuses with a reason what cannot work in the sandbox."""

    identchars = CLI.identchars + "-"
    failed = False

    def preloop(self) -> None:
        if not self.isatty():
            self.prompt = ""

    def onecmd(self, line: str) -> Any:
        word = self.parseline(line)[0]
        if word in self.mn:
            return self.default(line)
        if word in _CLI_REFUSES:
            return self._fail(f"{word} is not available: {_CLI_REFUSES[word]}")
        if missing := [program for program in _CLI_NEEDS.get(word, ()) if not shutil.which(program)]:
            return self._fail(f"{word} needs {' and '.join(missing)}: install it")
        if word and not hasattr(self, f"do_{word}"):
            return self._fail(f"{word!r} is neither a node nor a command: see `nodes` and `help`")
        try:
            return super().onecmd(line)
        except Exception as error:  # noqa: BLE001 - one failed command must not take the network down
            return self._fail(f"{word} failed: {error}")

    def do_EOF(self, line: str) -> Any:
        """Exit"""
        return super().do_EOF(line) if self.isatty() else True

    def waitForNode(self, node: Any) -> None:
        """From a pipe, Mininet would hand the node the lines that follow as its input."""
        if self.isatty():
            super().waitForNode(node)
        while node.waiting:
            print(node.monitor().replace("\r\n", "\n"), end="")

    def _fail(self, text: str) -> None:
        self.failed = True
        print(f"*** {text}", file=sys.stderr)

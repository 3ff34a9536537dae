"""A shell or Mininet's CLI on the live network, inside the sandbox.

The program gets a terminal if the caller has one, and pipes if not. Its input and output pass over the channel.
"""

import fcntl
import os
import select
import shlex
import shutil
import signal
import sys
import termios
import traceback
from contextlib import suppress
from typing import Any, NoReturn

from mininet.cli import CLI
from mininet.log import lg

from testbed.backends.channel import Channel
from testbed.backends.network.build import Network
from testbed.backends.network.names import job_address
from testbed.experiments.exec import on
from testbed.experiments.exec.order import Order
from testbed.schema.topology import Topology

_PIPE_BYTES = 2**20
_NO_X = "the sandbox has no display. Use `testbed exec --shell`"
_NO_OPENFLOW = "the switches are Linux routers. Try `SWITCH ip route`"
_REFUSED = {
    **dict.fromkeys(("xterm", "gterm", "x"), _NO_X),
    **dict.fromkeys(("dpctl", "switch"), _NO_OPENFLOW),
    "link": "a link would lose its routes for good. Change links with the topology's schedule",
}
_PROGRAMS = {
    **dict.fromkeys(("pingall", "pingallfull", "pingpair", "pingpairfull"), ("ping",)),
    "iperf": ("iperf", "telnet"),
    "iperfudp": ("iperf",),
}


def converse(channel: Channel, order: Order, network: Network, topology: Topology) -> int:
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
            _drain(channel, outputs)
            return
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


def _drain(channel: Channel, outputs: dict[int, int]) -> None:
    """Pass on what is left of the output. There is a limit, since a job in the background may go on writing."""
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
        if word in _REFUSED:
            return self._fail(f"{word} is not available: {_REFUSED[word]}")
        if missing := [program for program in _PROGRAMS.get(word, ()) if not shutil.which(program)]:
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

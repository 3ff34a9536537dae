"""Mininet's own CLI on the live network. This is inside the sandbox."""

import shlex
import shutil
import signal
import sys
from typing import Any

from mininet.cli import CLI
from mininet.log import lg

from testbed.network.build import Network
from testbed.network.names import job_address
from testbed.runner.foreign.order import Order
from testbed.spec.topology import Topology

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


class _Cli(CLI):  # type: ignore[misc]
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


def run(network: Network, topology: Topology, order: Order) -> int:
    """Take over this process's standard streams. Returns 1 if the CLI refused a line of piped input."""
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

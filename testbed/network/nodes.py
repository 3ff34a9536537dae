"""Mininet's nodes and links, made over netlink.

Stock Mininet runs mnexec, ip and ifconfig through shells, and only logs their errors. These classes need none
of those programs, and raise when the kernel refuses.
"""

import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mininet.link import Intf, Link
from mininet.node import Node
from pyroute2 import IPRoute

from testbed import linux

_LARGEST_MTU = 9000


class NamespaceNode(Node):  # type: ignore[misc]
    """A Mininet node, with its shell, in a network namespace of its own."""

    def __init__(self, name: str, **params: Any) -> None:
        super().__init__(name, **{**params, "inNamespace": True})
        # Neighbour discovery would be the only traffic that the ranks did not send.
        self.set_sysctl("ipv6/conf/default/disable_ipv6", 1, optional=True)
        # A new namespace inherits these from the machine, and replies may take another path than requests.
        for scope in ("all", "default"):
            self.set_sysctl(f"ipv4/conf/{scope}/rp_filter", 0)
        self.set_sysctl("ipv4/ip_forward", 0)

    @classmethod
    def setup(cls) -> None:
        """Mininet looks for its helper programs here."""

    @property
    def namespace(self) -> str:
        return f"/proc/{self.pid}/ns/net"

    @contextmanager
    def netlink(self) -> Iterator[Any]:
        with linux.in_network(self.namespace), IPRoute(groups=0) as netlink:
            yield netlink

    def set_sysctl(self, name: str, value: object, *, optional: bool = False) -> None:
        """Set a value under /proc/sys/net, which shows the settings of this namespace alone."""
        path = Path("/proc/sys/net", name)
        with linux.in_network(self.namespace):
            if path.exists() or not optional:
                path.write_text(str(value))

    def sysctl(self, name: str) -> str:
        with linux.in_network(self.namespace):
            return " ".join(Path("/proc/sys/net", name).read_text().split())

    def config(self, **params: Any) -> None:
        with self.netlink() as netlink:
            for interface in ("lo", *self.intfNames()):
                netlink.link("set", index=socket.if_nametoindex(interface), state="up")

    def start(self, controllers: object) -> None:
        """Mininet configures its hosts, and starts its switches."""
        self.config()

    def _popen(self, cmd: list[str], **params: Any) -> subprocess.Popen[bytes]:
        """Do what `mnexec -cdn` does for a shell, and what `mnexec -da PID` does for a program."""
        attach = cmd[1] == "-da"

        def prepare() -> None:
            if attach:
                linux.join_network(self.namespace)
            else:
                linux.unshare(linux.CLONE_NEWNET)
            if self.params.get("named"):
                linux.take_host_name(self.name)

        params["close_fds"] = True
        return subprocess.Popen(cmd[3 if attach else 2 :], preexec_fn=prepare, start_new_session=True, **params)


class Router(NamespaceNode):
    """A switch. Behind a bridge, packets would still count against their sender's backlog, and fill no queue."""

    def start(self, controllers: object) -> None:
        self.set_sysctl("ipv4/ip_forward", 1)
        super().start(controllers)


class Interface(Intf):  # type: ignore[misc]
    def config(self, **params: Any) -> None:
        """Its node brings it up."""

    def updateIP(self) -> str | None:
        return self.ip  # type: ignore[no-any-return]

    def status(self) -> str:
        with self.node.netlink() as netlink:
            return "OK" if netlink.link_lookup(ifname=self.name) else "MISSING"


class Veth(Link):  # type: ignore[misc]
    @classmethod
    def makeIntfPair(
        cls, name1: str, name2: str, mac1: str, mac2: str, node1: NamespaceNode, node2: NamespaceNode, **_: Any
    ) -> None:
        far = os.open(node2.namespace, os.O_RDONLY)
        try:
            with node1.netlink() as netlink:
                peer = {"ifname": name2, "address": mac2, "mtu": _LARGEST_MTU, "net_ns_fd": far}
                netlink.link("add", kind="veth", ifname=name1, address=mac1, mtu=_LARGEST_MTU, peer=peer)
        finally:
            os.close(far)

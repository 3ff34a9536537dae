"""Mininet's hosts, switches and links, made over netlink.

Stock Mininet runs mnexec, ip, ifconfig and brctl through shells, and only logs their errors. These
classes need none of those programs, and raise when the kernel refuses.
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


class NamespaceNode(Node):  # type: ignore[misc]
    """A Mininet node, with its shell, in a network namespace of its own."""

    def __init__(self, name: str, **params: Any) -> None:
        super().__init__(name, **{**params, "inNamespace": True})
        # Neighbour discovery would be the only traffic that the ranks did not send.
        self.set_sysctl("ipv6/conf/default/disable_ipv6", 1, optional=True)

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

    def _popen(self, cmd: list[str], **params: Any) -> subprocess.Popen[bytes]:
        """Do what `mnexec -cdn` does for a shell, and what `mnexec -da PID` does for a program."""
        attach = cmd[1] == "-da"

        def prepare() -> None:
            if attach:
                linux.join_network(self.namespace)
            else:
                linux.unshare(linux.CLONE_NEWNET)

        params["close_fds"] = True
        return subprocess.Popen(cmd[3 if attach else 2 :], preexec_fn=prepare, start_new_session=True, **params)


class Host(NamespaceNode):
    def config(self, **params: Any) -> None:
        super().config()
        interface = self.defaultIntf()
        interface.ip, prefix = params["ip"].split("/")
        with self.netlink() as netlink:
            index = socket.if_nametoindex(interface.name)
            netlink.addr("add", index=index, address=interface.ip, prefixlen=int(prefix))


class Bridge(NamespaceNode):
    def start(self, controllers: object) -> None:
        self.config()
        # Where bridge netfilter is loaded, it would filter bridged packets.
        self.set_sysctl("bridge/bridge-nf-call-iptables", 0, optional=True)
        with self.netlink() as netlink:
            netlink.link("add", ifname="bridge", kind="bridge", br_mcast_snooping=0)
            bridge = socket.if_nametoindex("bridge")
            for interface in self.intfNames():
                netlink.link("set", index=socket.if_nametoindex(interface), master=bridge)
            netlink.link("set", index=bridge, state="up")


class Interface(Intf):  # type: ignore[misc]
    def config(self, **params: Any) -> None:
        """Its node brings it up."""


class Veth(Link):  # type: ignore[misc]
    @classmethod
    def makeIntfPair(
        cls, name1: str, name2: str, mac1: str, mac2: str, node1: NamespaceNode, node2: NamespaceNode, **_: Any
    ) -> None:
        far = os.open(node2.namespace, os.O_RDONLY)
        try:
            with node1.netlink() as netlink:
                peer = {"ifname": name2, "address": mac2, "net_ns_fd": far}
                netlink.link("add", kind="veth", ifname=name1, address=mac1, peer=peer)
        finally:
            os.close(far)

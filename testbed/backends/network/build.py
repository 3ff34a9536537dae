"""Build a topology with Mininet. Call this only inside a sandbox or a guest, whose end also takes it down.

Stock Mininet runs mnexec, ip and ifconfig through shells, and only logs their errors. The node and link classes
here use netlink, need none of those programs, and raise an error when the kernel refuses.
"""

import os
import socket
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mininet.link import Intf, Link
from mininet.net import Mininet
from mininet.node import Node
from mininet.topo import Topo
from pyroute2 import IPRoute

from testbed.core import linux
from testbed.schema.topology import Topology
from testbed.topology.addresses import HOST_ITSELF, address, job_byte
from testbed.topology.packets import impaired_links

_LARGEST_MTU = 9000
_GATEWAY = "169.254.0.1"
"""On every interface, this stands for the other end of its link."""
_NUD_PERMANENT = 0x80
_ONLINK = 4


@dataclass(frozen=True)
class Network:
    """A built network. Its links are unshaped until queues are attached, and hosts get routes with their TCP."""

    mininet: Mininet
    nodes: dict[str, "NamespaceNode"]
    wire: "NamespaceNode | None"
    """The node through which links with delay, jitter or loss pass, apart from any queue under test."""
    hops: dict[int, tuple[str, str]]
    """The two interfaces in the wire, by the position of their link."""

    def take_down(self) -> None:
        """End the nodes' shells. Their namespaces, and so the links, go with them."""
        for node in self.mininet.values():
            node.terminate()


def build(topology: Topology, jobs: int, host_names: Mapping[str, str] | None = None) -> Network:
    """Build and start the network. With `host_names`, Mininet and the nodes' shells know the nodes by those."""
    # Users' names are any text, so Mininet gets others.
    names = host_names or {node: f"node{number}" for number, node in enumerate(topology.hosts + topology.switches)}
    hops = {position: (f"hop{position}a", f"hop{position}b") for position in impaired_links(topology)}
    topo = Topo()
    for host in topology.hosts:
        topo.addHost(names[host], named=bool(host_names))
    for switch in topology.switches:
        topo.addSwitch(names[switch], named=bool(host_names))
    if hops:
        topo.addHost("wire")
    for position in range(len(topology.links)):
        ends = [
            (names[port.node], port.interface, _mac(2 * position + side))
            for side, port in enumerate(topology.ports[2 * position : 2 * position + 2])
        ]
        if position in hops:
            for end, interface in zip(ends, hops[position], strict=True):
                topo.addLink(end[0], "wire", intfName1=end[1], addr1=end[2], intfName2=interface)
        else:
            (a, a_interface, a_mac), (b, b_interface, b_mac) = ends
            topo.addLink(a, b, intfName1=a_interface, addr1=a_mac, intfName2=b_interface, addr2=b_mac)

    Mininet.inited = True  # or it rewrites the machine's sysctls
    mininet = Mininet(topo, host=NamespaceNode, switch=Router, link=Veth, intf=Interface, controller=None)
    mininet.start()
    nodes = {node: mininet[name] for node, name in names.items()}
    _address(topology, nodes, jobs)
    if not host_names:  # a user's own program may close a socket and rely on its data being delivered
        for host in topology.hosts:
            # Behind a dead relay, a killed rank's sockets would keep their namespace and its links for minutes.
            nodes[host].set_sysctl("ipv4/tcp_orphan_retries", 1)
    return Network(mininet, nodes, mininet["wire"] if hops else None, hops)


def via(interface: str) -> dict[str, Any]:
    """Return the part of a route that sends packets out of this interface of the current namespace."""
    return {"oif": socket.if_nametoindex(interface), "gateway": _GATEWAY, "flags": _ONLINK}


def _mac(port: int) -> str:
    return f"02:00:00:00:{port >> 8:02x}:{port & 0xFF:02x}"


def _address(topology: Topology, nodes: dict[str, "NamespaceNode"], jobs: int) -> None:
    positions = {port.name: position for position, port in enumerate(topology.ports)}
    for name, node in nodes.items():
        with node.netlink() as netlink:
            for rail, port in enumerate(topology.ports_of(name)):
                index = socket.if_nametoindex(port.interface)
                # Learnt ARP entries would count against a limit for the whole machine.
                peer = _mac(positions[port.name] ^ 1)
                netlink.neigh("add", ifindex=index, dst=_GATEWAY, lladdr=peer, state=_NUD_PERMANENT)
                if name in topology.hosts:
                    # Told only an interface, gloo listens on its first address, so that is the first job's.
                    for last_byte in (*map(job_byte, range(jobs)), HOST_ITSELF):
                        own = address(rail, topology.hosts.index(name), last_byte)
                        netlink.addr("add", index=index, address=own, prefixlen=32)
            if name in topology.switches:
                for number, host in enumerate(topology.hosts):
                    for rail in range(len(topology.ports_of(host))):
                        if topology.reaches(name, host, rail):
                            interface = topology.next_port(name, host, rail).interface
                            netlink.route("add", dst=f"{address(rail, number, 0)}/24", **via(interface))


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
        """Skip Mininet's search for its helper programs."""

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
        """Configure a switch, which Mininet only starts."""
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
    """A switch that routes. Behind a bridge, packets would still count against their sender, and fill no queue."""

    def start(self, controllers: object) -> None:
        self.set_sysctl("ipv4/ip_forward", 1)
        super().start(controllers)


class Interface(Intf):  # type: ignore[misc]
    def config(self, **params: Any) -> None:
        """Do nothing, since the interface's node brings it up."""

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

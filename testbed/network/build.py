"""Build a topology with Mininet. Call this only inside the sandbox, which also takes it down."""

import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mininet.net import Mininet
from mininet.topo import Topo

from testbed.network.nodes import Interface, NamespaceNode, Router, Veth
from testbed.spec.addresses import HOST_ITSELF, address, job_byte
from testbed.spec.packets import impaired_links
from testbed.spec.topology import Topology

_GATEWAY = "169.254.0.1"
"""On every interface, this stands for the other end of its link."""
_NUD_PERMANENT = 0x80
_ONLINK = 4


@dataclass(frozen=True)
class Network:
    """Its links are unshaped until queues are attached, and its hosts have no routes until TCP is configured."""

    mininet: Mininet
    nodes: dict[str, NamespaceNode]
    wire: NamespaceNode | None
    """Links with delay, jitter or loss pass through it, apart from any queue under test."""
    hops: dict[int, tuple[str, str]]
    """The two interfaces in the wire, by the position of their link."""

    def take_down(self) -> None:
        """End the nodes' shells. Their namespaces, and so the links, go with them."""
        for node in self.mininet.values():
            node.terminate()


def build(topology: Topology, jobs: int, host_names: Mapping[str, str] | None = None) -> Network:
    """With `host_names`, Mininet knows the nodes by those, and each node's shell has its own."""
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
    """The part of a route that sends packets out of this interface of the current namespace."""
    return {"oif": socket.if_nametoindex(interface), "gateway": _GATEWAY, "flags": _ONLINK}


def _mac(port: int) -> str:
    return f"02:00:00:00:{port >> 8:02x}:{port & 0xFF:02x}"


def _address(topology: Topology, nodes: dict[str, NamespaceNode], jobs: int) -> None:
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

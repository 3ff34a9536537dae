"""Build a topology with Mininet, and give every host the same TCP.

Call this only inside a sandbox or a guest, whose end also takes the network down. Stock Mininet runs mnexec, ip and
ifconfig through shells, and only logs their errors. The node and link classes here use netlink, need none of those
programs, and raise an error when the kernel refuses.
"""

import math
import os
import socket
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mininet.link import Intf, Link
from mininet.net import Mininet
from mininet.node import Node
from mininet.topo import Topo
from pyroute2 import IPRoute, NetlinkError

from testbed.core import linux
from testbed.core.errors import MachineError
from testbed.schema.scaling import Scaling
from testbed.schema.scenario import Tcp
from testbed.schema.topology import Topology
from testbed.topology.packets import impaired_links
from testbed.topology.placement import HOST_ITSELF, address, job_byte

_LARGEST_MTU = 9000
_GATEWAY = "169.254.0.1"
"""On every interface, this stands for the other end of its link."""
_NUD_PERMANENT = 0x80
_ONLINK = 4

_MAIN_TABLE = 254
_LOCK_RTO_MIN = 1 << 13
_RTO_MIN_MS = 200
_MAX_RTO_MS = 60_000
_OPEN_WINDOW_SEGMENTS = 100_000
_USUAL_WINDOW_SEGMENTS = 10
_SOCKET_BYTES = 2**22
_IP_AND_TCP_BYTES = 40
_USUAL_LEAST_SEGMENTS = 2
_MOST_RATIO = 1000
_STOCK_RATIOS = {"tcp_pacing_ca_ratio": 120, "tcp_pacing_ss_ratio": 200}
_STOCK = {
    "tcp_slow_start_after_idle": 1,
    "tcp_wmem": "4096 16384 4194304",
    "tcp_rmem": "4096 131072 6291456",
}
"""Linux's defaults. They are set, since a namespace inherits some from its machine, which may be tuned."""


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


def _via(interface: str) -> dict[str, Any]:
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
                            netlink.route("add", dst=f"{address(rail, number, 0)}/24", **_via(interface))


class NamespaceNode(Node):  # type: ignore[misc]
    """A Mininet node, with its shell, in a network namespace of its own."""

    def __init__(self, name: str, **params: Any) -> None:
        super().__init__(name, **{**params, "inNamespace": True})
        # Neighbour discovery would be the only traffic that the ranks did not send.
        with suppress(FileNotFoundError):
            self.set_sysctl("ipv6/conf/default/disable_ipv6", 1)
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

    def set_sysctl(self, name: str, value: object) -> None:
        """Set a value under /proc/sys/net, which shows the settings of this namespace alone."""
        with linux.in_network(self.namespace):
            Path("/proc/sys/net", name).write_text(str(value))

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
            if self.params.get("named"):
                linux.take_host_name(self.name)

        params["close_fds"] = True
        return subprocess.Popen(cmd[3 if attach else 2 :], preexec_fn=prepare, start_new_session=True, **params)


class Router(NamespaceNode):
    """A switch that routes. Behind a bridge, packets would still count against their sender, and fill no queue."""

    def start(self, controllers: object) -> None:
        self.set_sysctl("ipv4/ip_forward", 1)
        self.config()  # Mininet does this only for hosts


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


class HostTcp:
    """The TCP settings of all hosts in one trial, which are the same whatever the machine's defaults are."""

    def __init__(
        self, network: Network, topology: Topology, tcp: Tcp, scaling: Scaling, largest_packet_bytes: int
    ) -> None:
        self._nodes = network.nodes
        self._topology = topology
        self._algorithm = tcp.congestion_control
        links = topology.link_states
        self._mtus = {link.mtu for link in links}
        packets, self.packet_bytes = scaling.backlog(tcp.backlog_bytes, largest_packet_bytes)
        # Enough for a round trip over the longest conceivable path, which Linux's 4 MiB may not be.
        round_trip_s = 2 * min(6, len(topology.links)) * max(link.delay_s + link.jitter_s for link in links)
        in_flight = max(link.rate_bps for link in links) / 8 * round_trip_s / scaling.thin
        socket_bytes = min(_SOCKET_BYTES + round(2 * in_flight), 2**29)
        # In a FIFO, each step of a ring waits behind what the other connections have queued in their host. So
        # that backlog must scale exactly, or `lanes` would not. Linux bounds it twice: in bytes, which can be
        # scaled, and by 1 ms of the pacing rate, which cannot. The second bound is lifted out of the way with
        # the pacing ratios and, where nothing can be dropped or marked, an open window.
        self._sysctls = {
            "tcp_limit_output_bytes": round((packets - 0.5) * self.packet_bytes),  # one more while within it
            "tcp_pacing_ca_ratio": _MOST_RATIO,
            "tcp_pacing_ss_ratio": _MOST_RATIO,
            # Lanes idle for most of an iteration, and each repeat must start with no memory of the last.
            "tcp_slow_start_after_idle": 0,
            "tcp_no_metrics_save": 1,
            "tcp_timestamps": 1,
            "tcp_wmem": f"4096 16384 {socket_bytes}",
            "tcp_rmem": f"4096 131072 {min(8 * socket_bytes, 2**30)}",
            "tcp_min_tso_segs": _USUAL_LEAST_SEGMENTS,
        }
        if tcp.stock:
            # Without a pacing qdisc, the ratios decide only how much is 1 ms of data, so they stretch with time.
            ratios = {name: min(round(usual * scaling.slow), _MOST_RATIO) for name, usual in _STOCK_RATIOS.items()}
            self._sysctls |= {**_STOCK, **ratios, "tcp_limit_output_bytes": tcp.backlog_bytes}
        if topology.host_model.flow_limit_bps or (tcp.stock and scaling.slow != 1):
            # TCP cuts packets to 1 ms of its pacing rate, and that millisecond does not scale.
            self._sysctls["tcp_min_tso_segs"] = min(math.ceil(self.packet_bytes / min(self._mtus)), 255)
        if topology.marks:
            # Every congestion control asks for ECN, and still does so when it has to repeat its SYN.
            self._sysctls |= {"tcp_ecn": 1, "tcp_ecn_fallback": 0}
        open_window = not (topology.signals_congestion or tcp.stock)
        self._metrics = {
            # A namespace may refuse an algorithm as its default, and still accept it on a route.
            "cc_algo": tcp.congestion_control,
            "initcwnd": _OPEN_WINDOW_SEGMENTS if open_window else _USUAL_WINDOW_SEGMENTS,
            # A flow that a priority queue starves must not time out sooner than it would at full speed.
            "rto_min": min(round(_RTO_MIN_MS * max(1, scaling.slow)), _MAX_RTO_MS),
            "lock": _LOCK_RTO_MIN,
            "advmss": max(self._mtus) - _IP_AND_TCP_BYTES,
        }

    def configure(self) -> dict[str, dict[str, str]]:
        """Apply the settings, and return each host's as the kernel then has them."""
        return {host: self._configure(host) for host in self._topology.hosts}

    def change_mtus(self, phase: Topology) -> None:
        if len(self._mtus) > 1:
            for host in phase.hosts:
                with self._nodes[host].netlink() as netlink:
                    self._route(netlink, host, phase)

    def _configure(self, host: str) -> dict[str, str]:
        node = self._nodes[host]
        for name, value in self._sysctls.items():
            node.set_sysctl(f"ipv4/{name}", value)
        with node.netlink() as netlink:
            for port in self._topology.ports_of(host):
                index = socket.if_nametoindex(port.interface)
                netlink.link("set", index=index, gso_max_size=self.packet_bytes)
            self._route(netlink, host, self._topology)
            route = next(iter(netlink.route("dump", table=_MAIN_TABLE)))
            (link,) = netlink.link("get", index=index)
        return {
            **{name: node.sysctl(f"ipv4/{name}") for name in self._sysctls},
            "gso_max_size": str(link.get_attr("IFLA_GSO_MAX_SIZE")),
            "initcwnd": str(route.get_nested("RTA_METRICS", "RTAX_INITCWND")),
            "mtu": str(route.get_nested("RTA_METRICS", "RTAX_MTU")),
            "rto_min_ms": str(route.get_nested("RTA_METRICS", "RTAX_RTO_MIN")),
        }

    def _route(self, netlink: Any, host: str, phase: Topology) -> None:
        """Add the routes. Each carries its path's MTU, as if discovery had found it at once."""
        for rail, port in enumerate(phase.ports_of(host)):
            mtus = {f"{address(rail, 0, 0)}/16": min(self._mtus)}
            for number, peer in enumerate(phase.hosts if len(self._mtus) > 1 else ()):
                if peer != host and phase.reaches(host, peer, rail):
                    path = phase.path(host, peer, rail)
                    mtus[f"{address(rail, number, 0)}/24"] = min(hop.link.mtu for hop in path)
            source = address(rail, phase.hosts.index(host))
            for target, mtu in mtus.items():
                metrics = {**self._metrics, "mtu": mtu}
                try:
                    netlink.route("replace", dst=target, prefsrc=source, metrics=metrics, **_via(port.interface))
                except NetlinkError as error:
                    raise MachineError(
                        f"the kernel refused a route with the congestion control {self._algorithm!r} "
                        f"({error.args[-1]}): load it with `sudo modprobe tcp_{self._algorithm}`, or choose 'reno'"
                    ) from error

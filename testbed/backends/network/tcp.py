"""Give every host the same TCP, whatever the machine's defaults are, and read it back."""

import socket
from typing import Any

from pyroute2 import NetlinkError

from testbed.backends.network.build import Network, via
from testbed.core.errors import MachineError
from testbed.schema.scaling import Scaling
from testbed.schema.scenario import Tcp
from testbed.schema.topology import Topology
from testbed.topology.addresses import address
from testbed.topology.packets import all_states, may_drop

_MAIN_TABLE = 254
_LOCK_RTO_MIN = 1 << 13
_RTO_MIN_MS = 200
_MAX_RTO_MS = 60_000
_OPEN_WINDOW_SEGMENTS = 100_000
_USUAL_WINDOW_SEGMENTS = 10
_SOCKET_BYTES = 2**22
_IP_AND_TCP_BYTES = 40


class HostTcp:
    """The TCP settings of all hosts in one trial."""

    def __init__(
        self, network: Network, topology: Topology, tcp: Tcp, scaling: Scaling, largest_packet_bytes: int
    ) -> None:
        self._network = network
        self._topology = topology
        self._algorithm = tcp.congestion_control
        links = all_states(topology)
        self._mtus = {link.mtu for link in links}
        packets, self.packet_bytes = scaling.backlog(tcp.backlog_bytes, largest_packet_bytes)
        # Enough for a round trip over the longest conceivable path, which Linux's 4 MiB may not be.
        round_trip_s = 2 * min(6, len(topology.links)) * max(link.delay_s + link.jitter_s for link in links)
        in_flight = max(link.rate_bps for link in links) / 8 * round_trip_s / scaling.thin
        socket_bytes = min(_SOCKET_BYTES + round(2 * in_flight), 2**29)
        # In a FIFO, each step of a ring waits behind what the other connections have queued in their host. So
        # that backlog must scale exactly, or `lanes` would not. Linux bounds it twice: in bytes, which can be
        # scaled, and by 1 ms of the pacing rate, which cannot. The second bound is lifted out of the way with
        # the pacing ratios and, where nothing can be dropped, an open window.
        self._sysctls = {
            "tcp_limit_output_bytes": round((packets - 0.5) * self.packet_bytes),  # one more while within it
            "tcp_pacing_ca_ratio": 1000,
            "tcp_pacing_ss_ratio": 1000,
            # Lanes idle for most of an iteration, and each repeat must start with no memory of the last.
            "tcp_slow_start_after_idle": 0,
            "tcp_no_metrics_save": 1,
            "tcp_timestamps": 1,
            "tcp_wmem": f"4096 16384 {socket_bytes}",
            "tcp_rmem": f"4096 131072 {min(8 * socket_bytes, 2**30)}",
        }
        self._metrics = {
            # A namespace may refuse an algorithm as its default, and still accept it on a route.
            "cc_algo": tcp.congestion_control,
            "initcwnd": _USUAL_WINDOW_SEGMENTS if may_drop(topology) else _OPEN_WINDOW_SEGMENTS,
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
                with self._network.nodes[host].netlink() as netlink:
                    self._route(netlink, host, phase)

    def _configure(self, host: str) -> dict[str, str]:
        node = self._network.nodes[host]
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
                    mtus[f"{address(rail, number, 0)}/24"] = min(
                        hop.link.mtu for hop in phase.path(host, peer, rail)
                    )
            source = address(rail, phase.hosts.index(host))
            for target, mtu in mtus.items():
                metrics = {**self._metrics, "mtu": mtu}
                try:
                    netlink.route("replace", dst=target, prefsrc=source, metrics=metrics, **via(port.interface))
                except NetlinkError as error:
                    raise MachineError(
                        f"the kernel refused a route with the congestion control {self._algorithm!r} "
                        f"({error.args[-1]}): load it with `sudo modprobe tcp_{self._algorithm}`, or choose 'reno'"
                    ) from error

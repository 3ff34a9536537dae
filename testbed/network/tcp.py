"""Give every host the same TCP, whatever the machine's defaults are, and read it back."""

import socket

from pyroute2 import NetlinkError

from testbed.errors import MachineError
from testbed.network.nodes import Host
from testbed.spec.scaling import Scaling
from testbed.spec.scenario import Tcp

_SUBNET = "10.0.0.0/8"
_LINK_SCOPE = 253
_MAIN_TABLE = 254
_LOCK_RTO_MIN = 1 << 13
_RTO_MIN_MS = 200
_MAX_RTO_MS = 60_000
_OPEN_WINDOW_SEGMENTS = 100_000


def configure(host: Host, tcp: Tcp, scaling: Scaling) -> dict[str, str]:
    """Returns the settings as the kernel then has them."""
    # In a FIFO, each step of a ring waits behind what the other connections have queued in their host. So
    # that backlog must scale exactly, or `lanes` would not. Linux bounds it twice: in bytes, which can be
    # scaled, and by 1 ms of the pacing rate, which cannot. The second bound is lifted out of the way with
    # the pacing ratios and an open window. Neither paces anything, since there is no fq qdisc.
    packets, packet_bytes = scaling.backlog(tcp.backlog_bytes)
    sysctls = {
        "tcp_limit_output_bytes": round((packets - 0.5) * packet_bytes),  # a packet is added while within it
        "tcp_pacing_ca_ratio": 1000,
        "tcp_pacing_ss_ratio": 1000,
        # Lanes idle for most of an iteration, and each repeat must start with no memory of the last.
        "tcp_slow_start_after_idle": 0,
        "tcp_no_metrics_save": 1,
        "tcp_timestamps": 1,
    }
    for name, value in sysctls.items():
        host.set_sysctl(f"ipv4/{name}", value)
    metrics = {
        # A namespace may refuse an algorithm as its default, and still accept it on a route.
        "cc_algo": tcp.congestion_control,
        "initcwnd": _OPEN_WINDOW_SEGMENTS,
        # A flow that a priority queue starves must not time out sooner than it would at full speed.
        "rto_min": min(round(_RTO_MIN_MS * max(1, scaling.slow)), _MAX_RTO_MS),
        "lock": _LOCK_RTO_MIN,
    }
    with host.netlink() as netlink:
        index = socket.if_nametoindex(host.defaultIntf().name)
        netlink.link("set", index=index, gso_max_size=packet_bytes)
        try:
            netlink.route("replace", dst=_SUBNET, oif=index, scope=_LINK_SCOPE, metrics=metrics)
        except NetlinkError as error:
            raise MachineError(
                f"the kernel refused the congestion control {tcp.congestion_control!r}: "
                f"load it with `sudo modprobe tcp_{tcp.congestion_control}`, or choose 'reno'"
            ) from error
        (route,) = netlink.route("dump", oif=index, table=_MAIN_TABLE)
        (link,) = netlink.link("get", index=index)
    return {
        **{name: host.sysctl(f"ipv4/{name}") for name in (*sysctls, "tcp_rmem", "tcp_wmem")},
        "gso_max_size": str(link.get_attr("IFLA_GSO_MAX_SIZE")),
        "initcwnd": str(route.get_nested("RTA_METRICS", "RTAX_INITCWND")),
        "rto_min_ms": str(route.get_nested("RTA_METRICS", "RTAX_RTO_MIN")),
    }

"""Give every host the same TCP, whatever the machine's defaults are, and read it back."""

import socket

from pyroute2 import NetlinkError

from testbed.errors import MachineError
from testbed.network.nodes import Host

_SUBNET = "10.0.0.0/8"
_LINK_SCOPE = 253
_LOCK_RTO_MIN = 1 << 13
_READ_BACK = (
    "tcp_limit_output_bytes",
    "tcp_no_metrics_save",
    "tcp_rmem",
    "tcp_slow_start_after_idle",
    "tcp_timestamps",
    "tcp_wmem",
)


def configure(
    host: Host, *, congestion_control: str, backlog_bytes: int, gso_bytes: int, rto_min_s: float
) -> dict[str, str]:
    """Takes the emulation's own bytes and time. Returns the settings as the kernel then has them."""
    # Lanes idle for most of an iteration, and each repeat must start with no memory of the last.
    host.set_sysctl("ipv4/tcp_slow_start_after_idle", 0)
    host.set_sysctl("ipv4/tcp_no_metrics_save", 1)
    host.set_sysctl("ipv4/tcp_timestamps", 1)
    host.set_sysctl("ipv4/tcp_limit_output_bytes", backlog_bytes)
    with host.netlink() as netlink:
        index = socket.if_nametoindex(host.defaultIntf().name)
        netlink.link("set", index=index, gso_max_size=gso_bytes)
        # A namespace may refuse an algorithm as its default, and still accept it on a route.
        metrics = {"cc_algo": congestion_control, "rto_min": round(rto_min_s * 1000), "lock": _LOCK_RTO_MIN}
        try:
            netlink.route("replace", dst=_SUBNET, oif=index, scope=_LINK_SCOPE, metrics=metrics)
        except NetlinkError as error:
            raise MachineError(
                f"the kernel refused the congestion control {congestion_control!r}: "
                f"load it with `sudo modprobe tcp_{congestion_control}`, or choose 'reno'"
            ) from error
        (route,) = netlink.route("dump", oif=index, table=254)
        (link,) = netlink.link("get", index=index)
    return {
        **{name: host.sysctl(f"ipv4/{name}") for name in _READ_BACK},
        "gso_max_size": str(link.get_attr("IFLA_GSO_MAX_SIZE")),
        "rto_min_ms": str(route.get_nested("RTA_METRICS", "RTAX_RTO_MIN")),
    }

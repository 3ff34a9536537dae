"""Give every host the same TCP, whatever the machine's defaults are, and read it back."""

import socket

from pyroute2 import NetlinkError

from testbed.errors import MachineError
from testbed.network.nodes import Host
from testbed.spec.scaling import Scaling
from testbed.spec.scenario import Tcp

_SUBNET = "10.0.0.0/8"
_LINK_SCOPE = 253
_LOCK_RTO_MIN = 1 << 13
_RTO_MIN_MS = 200
_MAX_RTO_MS = 60_000
_PACING_PERCENT = {"tcp_pacing_ca_ratio": 120, "tcp_pacing_ss_ratio": 200}
_MAX_PACING_PERCENT = 1000
_READ_BACK = (
    *_PACING_PERCENT,
    "tcp_limit_output_bytes",
    "tcp_no_metrics_save",
    "tcp_rmem",
    "tcp_slow_start_after_idle",
    "tcp_timestamps",
    "tcp_wmem",
)


def configure(host: Host, tcp: Tcp, scaling: Scaling) -> dict[str, str]:
    """Returns the settings as the kernel then has them."""
    congestion_control = tcp.congestion_control
    # Lanes idle for most of an iteration, and each repeat must start with no memory of the last.
    host.set_sysctl("ipv4/tcp_slow_start_after_idle", 0)
    host.set_sysctl("ipv4/tcp_no_metrics_save", 1)
    host.set_sysctl("ipv4/tcp_timestamps", 1)
    # A connection may queue about 1 ms of its pacing rate in its host, up to a limit in bytes. In a FIFO every
    # step of every other ring waits behind that backlog, so both bounds must scale, or `lanes` would not.
    host.set_sysctl("ipv4/tcp_limit_output_bytes", round(tcp.backlog_bytes / scaling.thin))
    for name, percent in _PACING_PERCENT.items():
        host.set_sysctl(f"ipv4/{name}", min(round(percent * max(1, scaling.slow)), _MAX_PACING_PERCENT))
    # A flow that a priority queue starves must not time out sooner than it would at full speed.
    rto_min_ms = min(round(_RTO_MIN_MS * max(1, scaling.slow)), _MAX_RTO_MS)
    with host.netlink() as netlink:
        index = socket.if_nametoindex(host.defaultIntf().name)
        # A namespace may refuse an algorithm as its default, and still accept it on a route.
        metrics = {"cc_algo": congestion_control, "rto_min": rto_min_ms, "lock": _LOCK_RTO_MIN}
        try:
            netlink.route("replace", dst=_SUBNET, oif=index, scope=_LINK_SCOPE, metrics=metrics)
        except NetlinkError as error:
            raise MachineError(
                f"the kernel refused the congestion control {congestion_control!r}: "
                f"load it with `sudo modprobe tcp_{congestion_control}`, or choose 'reno'"
            ) from error
        (route,) = netlink.route("dump", oif=index, table=254)
    return {
        **{name: host.sysctl(f"ipv4/{name}") for name in _READ_BACK},
        "rto_min_ms": str(route.get_nested("RTA_METRICS", "RTAX_RTO_MIN")),
    }

"""Try each kernel feature that the emulation needs. Call this only inside a sandbox or a guest."""

import os
import shutil
import socket
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

from pyroute2 import IPRoute, NetlinkError

from testbed.backends.machine import DCTCP, FEATURES, MARKING
from testbed.backends.network.wire import has_netem
from testbed.core import linux
from testbed.core.errors import MachineError
from testbed.queues.tc import attachment
from testbed.queues.tc.htb import open_htb
from testbed.queues.tc.sniffer import Sniffer
from testbed.schema.queue_tree import Flow, Leaf, Shaper

_SHAPER = Shaper(rate_bps=1e9, buffer_bytes=2**20)


def probe_all() -> dict[str, str | None]:
    """Try each feature, and return what went wrong with it, or None. Features that FEATURES lacks are optional."""
    probes = {**_PROBES, **_OPTIONAL, "netem": _netem}
    return {feature: _failure(probe) for feature, probe in probes.items()}


def require_features(needs: Mapping[str, str]) -> None:
    """Refuse a machine that lacks a feature. `needs` has the optional ones that are needed, with their remedies."""
    for feature, probe in {**_PROBES, **{feature: _OPTIONAL[feature] for feature in needs}}.items():
        if failure := _failure(probe):
            raise MachineError(f"this machine lacks {feature} ({failure}). {({**FEATURES, **needs})[feature]}")


def _failure(probe: Callable[[], None]) -> str | None:
    def attempt() -> None:
        linux.unshare(linux.CLONE_NEWNET)  # of this thread alone, and gone with it
        probe()

    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(attempt).exception()
    return None if error is None else str(error) or repr(error)


def _netem() -> None:
    if not has_netem():
        raise OSError("not in this kernel")


def _veth() -> None:
    with IPRoute(groups=0) as netlink:
        netlink.link("add", ifname="probe", kind="veth", peer="peer")


def _htb() -> None:
    with open_htb("lo") as htb:
        htb.create(_SHAPER)


def _u32() -> None:
    default = Leaf(flow=None, level=0)
    with open_htb("lo") as htb:
        htb.create(_SHAPER)
        htb.update(_SHAPER, [default], [default, Leaf(flow=Flow("127.0.0.1", 1, "127.0.0.1", 2), level=1)])


def _reno() -> None:
    with socket.socket() as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
    with open("/proc/sys/net/ipv4/tcp_limit_output_bytes", "w") as setting:  # noqa: PTH123
        setting.write("65536")


def _marking() -> None:
    with open_htb("lo") as htb:
        htb.create(_SHAPER.model_copy(update={"ecn_bytes": 2**16}))


def _dctcp() -> None:
    """Try it on a route, as the hosts get it."""
    with IPRoute(groups=0) as netlink:
        loopback = socket.if_nametoindex("lo")
        netlink.link("set", index=loopback, state="up")
        try:
            netlink.route("add", dst="10.0.0.0/8", oif=loopback, metrics={"cc_algo": "dctcp"})
        except NetlinkError as error:
            raise OSError("not in this kernel") from error


def _batch() -> None:
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _shell() -> None:
    if missing := [program for program in ("bash", "env", "grep", "stty") if not shutil.which(program)]:
        raise FileNotFoundError(f"not on PATH: {', '.join(missing)}")
    for descriptor in os.openpty():
        os.close(descriptor)


_PROBES: dict[str, Callable[[], None]] = {
    "veth links": _veth,
    "HTB queues": _htb,
    "u32 filters": _u32,
    "packet sockets": lambda: Sniffer("lo").close(),
    "TCP settings per host": _reno,
    "batch scheduling": _batch,
    "shells for Mininet's nodes": _shell,
}
_OPTIONAL = {**attachment.PROBES, MARKING: _marking, DCTCP: _dctcp}

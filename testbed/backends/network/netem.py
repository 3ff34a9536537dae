"""A wire made of a bridge for each hop, with netem on both of its ports."""

import functools
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pyroute2 import IPRoute, NetlinkError
from pyroute2.netlink import NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST
from pyroute2.netlink.rtnl import RTM_NEWQDISC, TC_H_ROOT
from pyroute2.netlink.rtnl.tcmsg import tcmsg
from pyroute2.netlink.rtnl.tcmsg.common import tick_in_usec

from testbed.core import linux
from testbed.core.errors import RunError
from testbed.schema.topology import Impairment, WireReport

_HANDLE = 0x1_0000
_LOOPBACK = 1
_SEQUENCE = 1
_BRIDGE_GROUP = 1
_MAX_U32 = 2**32 - 1
# netem counts overflow and loss as one, so the limit is out of reach: 64 MB of the smallest frames, 16 times over.
_LIMIT_PACKETS = 2**24
# Jitter reorders packets unless a rate is set. The highest that fits is 34 Gbit/s, which a guest's links may
# exceed. So every packet counts as one cell of one byte.
_NO_LIMIT = {"rate": _MAX_U32, "cell_size": 2**20, "cell_overhead": 1 - 2**20}


class Netem:
    def __init__(self, namespace: str, hops: Sequence[tuple[str, str]]) -> None:
        self._namespace = namespace
        with self._netlink() as netlink:
            self._hops = [[socket.if_nametoindex(interface) for interface in hop] for hop in hops]
            self._ports = {port for hop in self._hops for port in hop}
            self._sent_before, self._dropped_before = self._count(netlink)
        self._lossy: set[int] = set()

    def create(self) -> None:
        with self._netlink() as netlink:
            # Where bridge netfilter is loaded, it would filter bridged packets.
            with suppress(FileNotFoundError):
                Path("/proc/sys/net/bridge/bridge-nf-call-iptables").write_text("0")
            for number, hop in enumerate(self._hops):
                name = f"wire-bridge{number}"
                netlink.link(
                    "add", ifname=name, kind="bridge", br_mcast_snooping=0, group=_BRIDGE_GROUP, state="up"
                )
                for port in hop:
                    _apply(netlink, port, Impairment())
                    netlink.link("set", index=port, master=socket.if_nametoindex(name))

    def delete(self) -> None:
        with self._netlink() as netlink:
            # One request for the whole group waits for the kernel once, and not once for each bridge.
            with suppress(NetlinkError):  # `create` may have failed before the first
                netlink.link("del", index=0, group=_BRIDGE_GROUP)
            for port in self._qdiscs(netlink):
                netlink.tc("del", index=port, handle=_HANDLE, parent=TC_H_ROOT)

    def set(self, hop: int, impairment: Impairment) -> None:
        ports = self._hops[hop]
        if impairment.loss:
            self._lossy.update(ports)
        with self._netlink() as netlink:
            for port in ports:
                _apply(netlink, port, impairment)
            qdiscs = self._qdiscs(netlink)
        if not all(port in qdiscs and _holds(qdiscs[port], impairment) for port in ports):
            raise RunError(f"netem on hop {hop} does not read back as it was set: {impairment}")

    def begin(self) -> None:
        """netem does not tell how late it is."""

    def check(self) -> None:
        """The kernel carries the packets, so nothing can die."""

    def report(self) -> WireReport:
        with self._netlink() as netlink:
            drops = {port: qdisc.get_attr("TCA_STATS")["drop"] for port, qdisc in self._qdiscs(netlink).items()}
            sent, dropped = self._count(netlink)
        lost = sum(count for port, count in drops.items() if port in self._lossy)
        return WireReport(
            method="netem",
            forwarded=sent - self._sent_before,
            lost=lost,
            overflowed=sum(drops.values()) - lost + dropped - self._dropped_before,
            failure=None if drops.keys() == self._ports else "something removed netem from a link",
        )

    def _qdiscs(self, netlink: Any) -> dict[int, Any]:
        return {
            qdisc["index"]: qdisc
            for qdisc in netlink.get_qdiscs()
            if qdisc["index"] in self._ports and qdisc.get_attr("TCA_KIND") == "netem"
        }

    def _count(self, netlink: Any) -> tuple[int, int]:
        """Count the packets sent and dropped. The interfaces count a GSO packet once, as the relay does."""
        stats = [link.get_attr("IFLA_STATS64") for link in netlink.link("dump") if link["index"] in self._ports]
        return sum(item["tx_packets"] for item in stats), sum(item["tx_dropped"] for item in stats)

    @contextmanager
    def _netlink(self) -> Iterator[Any]:
        """Open netlink anew for each call, as pyroute2 opens a socket for each thread in its namespace of the
        moment.
        """
        try:
            with linux.in_network(self._namespace), IPRoute(groups=0) as netlink:
                yield netlink
        except (NetlinkError, OSError) as error:
            raise RunError(f"cannot set up netem: {error.args[-1]}") from error


@contextmanager
def open_netem(namespace: str, hops: Sequence[tuple[str, str]]) -> Iterator[Netem]:
    netem = Netem(namespace, hops)
    try:
        netem.create()
        yield netem
    finally:
        netem.delete()


@functools.cache
def has_netem() -> bool:
    """Try netem in a throwaway namespace. This needs the privilege that the sandbox gives."""
    with linux.in_network("/proc/thread-self/ns/net"):
        linux.unshare(linux.CLONE_NEWNET)
        with IPRoute(groups=0) as netlink:
            try:
                _apply(netlink, _LOOPBACK, Impairment())
            except NetlinkError:
                return False
    return True


def _options(impairment: Impairment) -> dict[str, int]:
    return {
        "delay": round(impairment.delay_s * 1e6 * tick_in_usec),
        "jitter": round(impairment.jitter_s * 1e6 * tick_in_usec),
        "loss": round(impairment.loss * _MAX_U32),
        "limit": _LIMIT_PACKETS,
    }


def _apply(netlink: Any, port: int, impairment: Impairment) -> None:
    """Add netem or change it, without `netlink.tc`, which mistakes netem's rate for a rate estimator."""
    options = _options(impairment)
    if max(options.values()) > _MAX_U32:
        raise RunError(f"netem cannot delay for more than {_MAX_U32 / tick_in_usec / 1e6:.0f} s: {impairment}")
    rate = ("TCA_NETEM_RATE", _NO_LIMIT)
    message = tcmsg()
    message.update(index=port, handle=_HANDLE, parent=TC_H_ROOT)
    message["attrs"] = [("TCA_KIND", "netem"), ("TCA_OPTIONS", {**options, "attrs": [rate]})]
    netlink.put(message, RTM_NEWQDISC, NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE, msg_seq=_SEQUENCE)
    list(netlink.get(msg_seq=_SEQUENCE))


def _holds(qdisc: Any, impairment: Impairment) -> bool:
    options = qdisc.get_attr("TCA_OPTIONS")
    rate = options.get_attr("TCA_NETEM_RATE")
    return all(rate[name] == value for name, value in _NO_LIMIT.items()) and all(
        options[name] == value for name, value in _options(impairment).items()
    )

"""Set and read back HTB trees over netlink, in the calling thread's network namespace."""

import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pyroute2 import IPRoute, NetlinkError
from pyroute2.netlink.rtnl.tcmsg import plugins, sched_pfifo
from pyroute2.netlink.rtnl.tcmsg.common import tick_in_usec

from testbed.errors import RunError
from testbed.queues.tree import Counters, Flow, Leaf, LeafState, Shaper, TreeState

# pyroute2 has no encoder for bfifo, whose options are laid out as pfifo's are.
plugins.setdefault("bfifo", sched_pfifo)

_QDISC = 0x1_0000
_ROOT_CLASS = _QDISC | 1
_FIRST_LEAF = 0x10
_ETH_P_IP = 0x0800
# Leaves borrow all that they send, so that their levels decide. They own next to no rate.
_LEAF_BYTES_PER_S = 100
# At least the largest GSO packet with the headers of its segments, or turns stop being equal.
_QUANTUM_BYTES = 72 * 1024
# Tokens for this long make up for a late timer. An idle port sends as much at once, so it is short.
_BURST_S = 0.001
_MIN_BURST_BYTES = 3028


class Htb:
    """The tree of one interface."""

    def __init__(self, netlink: Any, interface: str) -> None:
        self._netlink = netlink
        self._index = socket.if_nametoindex(interface)

    def create(self, shaper: Shaper) -> None:
        """Add the root and the default class, without which traffic would leave unshaped."""
        self._tc("add", "htb", _QDISC, default=_FIRST_LEAF)
        rate, burst = _rate_and_burst(shaper)
        self._tc(
            "add-class", "htb", _ROOT_CLASS,
            parent=_QDISC, rate=rate, burst=burst, cburst=burst, quantum=_QUANTUM_BYTES,
        )  # fmt: skip
        self.update(shaper, (), (Leaf(flow=None, level=0),))

    def update(self, shaper: Shaper, old: Sequence[Leaf], new: Sequence[Leaf]) -> None:
        """Add leaves at the end, and change levels. A new level applies once its leaf has emptied."""
        rate, burst = _rate_and_burst(shaper)
        for position, leaf in enumerate(new):
            exists = position < len(old)
            if exists and old[position] == leaf:
                continue
            minor = _FIRST_LEAF + position
            self._tc(
                "change-class" if exists else "add-class", "htb", _QDISC | minor,
                parent=_ROOT_CLASS, prio=leaf.level, quantum=_QUANTUM_BYTES,
                rate=_LEAF_BYTES_PER_S, burst=1, ceil=rate, cburst=2 * burst,
            )  # fmt: skip
            if exists:
                continue
            self._tc("add", "bfifo", minor << 16, parent=_QDISC | minor, limit=shaper.buffer_bytes)
            if leaf.flow:
                self._tc(
                    "add-filter", "u32", 0,
                    parent=_QDISC, prio=1, protocol=_ETH_P_IP, target=_QDISC | minor, keys=_keys(leaf.flow),
                )  # fmt: skip

    def delete(self) -> None:
        self._tc("del", "htb", _QDISC)

    def count(self) -> Counters:
        """Much quicker than `read`."""
        qdiscs = self._qdiscs()
        sent_bytes, unranked_bytes = (_counters(qdiscs[handle])[0] for handle in (_QDISC, _FIRST_LEAF << 16))
        return Counters(sent_bytes=sent_bytes, unranked_bytes=unranked_bytes)

    def read(self) -> TreeState:
        qdiscs = self._qdiscs()
        classes = {item["handle"]: item for item in self._netlink.get_classes(self._index)}
        flows = self._filters() if len(classes) > 2 else {}
        root = classes.pop(_ROOT_CLASS)
        options = root.get_attr("TCA_OPTIONS")
        parameters = options.get_attr("TCA_HTB_PARMS")
        rate = options.get_attr("TCA_HTB_RATE64") or parameters["rate"]
        leaves = []
        for handle, item in sorted(classes.items()):
            fifo = qdiscs.get(item["info"])
            sent_bytes, _, drops = _counters(item)
            leaves.append(
                LeafState(
                    flow=flows.get(handle),
                    level=item.get_nested("TCA_OPTIONS", "TCA_HTB_PARMS")["prio"],
                    buffer_bytes=fifo.get_attr("TCA_OPTIONS")["limit"] if fifo else 0,
                    sent_bytes=sent_bytes,
                    drops=drops,
                )
            )
        sent_bytes, sent_packets, drops = _counters(qdiscs[_QDISC])
        return TreeState(
            rate_bps=rate * 8,
            burst_bytes=round(parameters["buffer"] / tick_in_usec * rate / 1e6),
            quantum_bytes=parameters["quantum"],
            sent_bytes=sent_bytes,
            sent_packets=sent_packets,
            drops=drops,
            leaves=tuple(leaves),
        )

    def _qdiscs(self) -> dict[int, Any]:
        qdiscs = {item["handle"]: item for item in self._netlink.get_qdiscs(self._index)}
        if not qdiscs.keys() >= {_QDISC, _FIRST_LEAF << 16}:
            raise RunError("something removed the HTB tree of a port")
        return qdiscs

    def _filters(self) -> dict[int, Flow]:
        flows = {}
        for item in self._netlink.get_filters(self._index, parent=_QDISC):
            selector = item.get_nested("TCA_OPTIONS", "TCA_U32_SEL")
            if selector:
                flows[item.get_nested("TCA_OPTIONS", "TCA_U32_CLASSID")] = _flow(selector)
        return flows

    def _tc(self, command: str, kind: str, handle: int, **options: object) -> None:
        try:
            self._netlink.tc(command, kind, self._index, handle, **options)
        except NetlinkError as error:
            raise RunError(f"the kernel refused tc {command} {kind}: {error.args[-1]}") from error


@contextmanager
def open_htb(interface: str) -> Iterator[Htb]:
    with IPRoute(groups=0) as netlink:
        yield Htb(netlink, interface)


def _rate_and_burst(shaper: Shaper) -> tuple[int, int]:
    bytes_per_s = round(shaper.rate_bps / 8)  # pyroute2 takes a number as bytes per second
    return bytes_per_s, max(round(bytes_per_s * _BURST_S), _MIN_BURST_BYTES)


def _keys(flow: Flow) -> list[str]:
    """u32 keys at offsets into an IPv4 header without options."""
    words = {
        12: socket.inet_aton(flow.source).hex(),
        16: socket.inet_aton(flow.target).hex(),
        20: f"{flow.source_port:04x}{flow.target_port:04x}",
    }
    return [f"0x{word}/0xffffffff+{offset}" for offset, word in words.items()]


def _flow(selector: Any) -> Flow:
    """Undo `_keys`, from the raw attribute: pyroute2 decodes the keys four bytes too early."""
    return Flow.unpacked(*struct.unpack_from("!24x4s12x4s12xHH", selector.data, selector.offset))


def _counters(item: Any) -> tuple[int, int, int]:
    stats = item.get_attr("TCA_STATS")
    return stats["bytes"], stats["packets"], stats["drop"]

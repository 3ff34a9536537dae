"""Shares a link between training and all other traffic.

A queue may use all eight of HTB's levels, so it keeps a whole tree to itself, beneath a second HTB:

    link              limited to the rate
    ├ training        is sure of its part of the rate, and borrows what the other leaves
    │ └ the queue's tree, as in an emulation
    └ others          likewise; one FIFO, and the default

A queue that watches flows serves whatever it has not ranked first. So of the selected traffic it is given only the
ranked flows and the short packets, such as ACKs. Data of any other connection can then never starve training.
"""

import itertools
import socket
from collections.abc import Collection, Iterable

from testbed.core.record import Record
from testbed.queues.deploy.selection import Selection
from testbed.queues.tc import htb, options
from testbed.queues.tc.htb import Key, Selector
from testbed.queues.tc.netlink import ROOT, Entry, QdiscState, Tc
from testbed.queues.tc.options import HtbClass
from testbed.schema.queue_tree import QUANTUM_BYTES, Flow, Leaf, Qdisc, Shaper

_QDISC, _OTHERS_FIFO = 0x7E57_0000, 0x7E58_0000
_LINK, TRAINING, _OTHERS = (_QDISC | minor for minor in (1, 2, 3))
_FIRST_TABLE = 0x800 << 20
_IPV4_FILTERS = 1 << 16 | socket.htons(0x0800)
_SHORT = Key(0, 0xFF00, 0)
"""An IP packet of under 256 bytes. The sniffer takes none of those for data."""
_SLACK = 8


class Sharing(Record):
    selection: Selection
    others_share: float
    """The part of the rate that other traffic is sure of."""


class Split:
    """The upper tree of one interface."""

    def __init__(self, tc: Tc, selection: Selection) -> None:
        self._tc = tc
        self._selectors = selection.selectors()
        self._flows: dict[Flow, int] = {}

    def create(self, shaper: Shaper, others_share: float, *, watches: bool) -> Shaper:
        """Add the tree, and return the shaper for the queue's tree, which is to hang from `TRAINING`."""
        rate, burst = htb.rate_and_burst(shaper)
        self._tc.put("add", Entry("qdisc", "htb", _QDISC, ROOT, options.htb_root(_OTHERS & 0xFFFF)))
        link = HtbClass(rate, burst, rate, burst, QUANTUM_BYTES, level=0)
        self._tc.put("add", Entry("class", "htb", _LINK, _QDISC, link.encode()))
        for handle, share in ((TRAINING, 1 - others_share), (_OTHERS, others_share)):
            own = htb.rate_and_burst(shaper.model_copy(update={"rate_bps": shaper.rate_bps * share}))
            side = HtbClass(*own, rate, 2 * burst, QUANTUM_BYTES, level=0)
            self._tc.put("add", Entry("class", "htb", handle, _LINK, side.encode()))
        fifo = options.encode(Qdisc(kind="bfifo", options={"limit": shaper.buffer_bytes}))
        self._tc.put("add", Entry("qdisc", "bfifo", _OTHERS_FIFO, _OTHERS, fifo))
        for number, selector in enumerate(self._selectors, 1):
            self._add_filter(number, (*selector, _SHORT) if watches else selector)
        # HTB expects a packet whenever it asks a qdisc that has one, so the lower shaper must never be the limit.
        bursts = {"burst_s": _SLACK * shaper.burst_s, "burst_packets": _SLACK * shaper.burst_packets}
        return shaper.model_copy(update=bursts)

    def admit(self, flows: Collection[Flow]) -> None:
        """Count the data of exactly these flows as training's."""
        for flow in self._flows.keys() - flows:
            self._tc.delete("filter", _FIRST_TABLE | self._flows.pop(flow), _QDISC, info=_IPV4_FILTERS)
        used = set(self._flows.values())
        unused = (number for number in itertools.count(len(self._selectors) + 1) if number not in used)
        for flow in flows:
            if flow not in self._flows:
                self._flows[flow] = next(unused)
                self._add_filter(self._flows[flow], *htb.selectors(Leaf(flow=flow, level=0)))

    def _add_filter(self, number: int, selector: Selector) -> None:
        settings = htb.encode(selector, TRAINING)
        self._tc.put("add", Entry("filter", "u32", _FIRST_TABLE | number, _QDISC, settings, _IPV4_FILTERS))


def others(tc: Tc) -> QdiscState:
    """Read the counters of all traffic that is not training's."""
    return tc.qdisc(_OTHERS_FIFO)


def is_ours(entries: Iterable[Entry]) -> bool:
    return any((entry.thing, entry.kind, entry.handle) == ("qdisc", "htb", _QDISC) for entry in entries)

"""Marks packets with ECN's "congestion experienced" while a queue holds at least a threshold.

The marker is the kernel's RED, set to be a step: it averages nothing, its two thresholds are the same, and it drops
nothing. It holds no packets either. It stands above the qdisc that does, its *holder*, and looks at that one's
backlog as each packet arrives. So the holder is the same with and without marking, and its buffer can change in
place, where a change of RED's own would discard the packets.
"""

import struct
from typing import NamedTuple

from testbed.queues.tc.netlink import Entry, QdiscState, Tc, Verb, attribute, attributes, number

_MARKERS = 0x4000_0000
"""A marker's handle is its holder's with this bit."""
_ONLY_CLASS = 1

# The layouts and numbers of linux/pkt_sched.h.
_PARAMETERS, _IDLE_TABLE, _FLAGS = 1, 2, 4
_RED = struct.Struct("IIIB3x")  # the limit, the two thresholds, and the logarithm of the average's weight
_ECN_AND_NO_DROP = 1 | 8
_FORGET_WHEN_IDLE = bytes([31]) * 256
"""For each length of idleness, the bits by which RED shifts away the backlog that it last saw."""
_MARKED = struct.Struct("12xI")  # in the statistics of RED and of fq_codel alike
_CAKE_TINS, _CAKE_MARKED = 10, 8


class Marking(NamedTuple):
    """What was read back of one holder."""

    threshold_bytes: int
    """0 if it has no marker, or if that is no step."""
    marks: int


class Markers:
    """The markers of one port."""

    def __init__(self, tc: Tc) -> None:
        self._tc = tc
        self._holders: set[int] = set()
        self.retired_marks = 0
        """The marks of the classes that have been removed."""

    def put(self, verb: Verb, threshold_bytes: int, holder: int, parent: int) -> int:
        """Put a marker above a holder that is about to be added, and return the parent that the holder then has."""
        if not threshold_bytes:
            return parent
        if verb == "add":
            self._tc.put("add", Entry("qdisc", "red", _MARKERS | holder, parent, _encode(threshold_bytes)))
            self._holders.add(holder)
        return _MARKERS | holder | _ONLY_CLASS

    def retire(self, holder: int) -> None:
        """Keep the count of a class that is about to be removed."""
        if holder in self._holders:
            self.retired_marks += _marks(self._tc.qdisc(_MARKERS | holder))
            self._holders.remove(holder)

    def read(self, holder: int, state: QdiscState) -> Marking:
        """CoDel and CAKE mark by their own rules too, wherever TCP uses ECN. Those marks count as well."""
        if holder not in self._holders:
            return Marking(0, _marks(state))
        marker = self._tc.qdisc(_MARKERS | holder)
        return Marking(_threshold_bytes(marker), _marks(marker) + _marks(state))


def _encode(threshold_bytes: int) -> bytes:
    # With a limit of 0, RED makes no FIFO of its own.
    return (
        attribute(_PARAMETERS, _RED.pack(0, threshold_bytes, threshold_bytes, 0))
        + attribute(_IDLE_TABLE, _FORGET_WHEN_IDLE)
        + attribute(_FLAGS, struct.pack("II", _ECN_AND_NO_DROP, _ECN_AND_NO_DROP))
    )


def _threshold_bytes(marker: QdiscState) -> int:
    if marker.kind != "red":
        return 0
    found = attributes(marker.options)
    _, low, high, averaging = _RED.unpack(found[_PARAMETERS])
    is_step = low == high and not averaging and number(found[_FLAGS][:4]) == _ECN_AND_NO_DROP
    return int(low) if is_step else 0


def _marks(qdisc: QdiscState) -> int:
    if qdisc.kind in ("red", "fq_codel"):
        return int(_MARKED.unpack_from(qdisc.own_statistics)[0])
    if qdisc.kind == "cake":
        tins = attributes(attributes(qdisc.own_statistics)[_CAKE_TINS])
        return sum(number(attributes(tin)[_CAKE_MARKED]) for tin in tins.values())
    return 0

"""Finds gloo's collectives in TCP connections, of which a capture may hold only parts.

A `Stream` finds the headers in one direction, a `Connection` adds up those of its two streams, and `Collectives`
joins the connections' shares into whole collectives. Each piece of data has two witnesses: its own header, and the
receiver's message that it is ready for so many bytes. The second travels alone in a small packet, so even a capture
of headers mostly holds it.
"""

import heapq
import math
import re
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

HEADER_BYTES = 48
DATA, SEND_READY, RECEIVE_READY = 1, 2, 3
OPCODES = {DATA: "data", SEND_READY: "send-ready", RECEIVE_READY: "receive-ready"}
KINDS = ("send", "gather", "all-gather", "reduce", "all-reduce", "scatter", "broadcast", "barrier", "all-to-all")
"""The kinds of collective, by the top byte of the slot. A point-to-point message has its tag as its slot."""

_HEADER = struct.Struct("<6Q")
_AFTER_TOTAL = re.compile(rb"[\1-\3]\0{7}.{7}[\0-\x08]\0{8}.{5}\0{11}", re.DOTALL)
_SEARCHED_BYTES = 3 * HEADER_BYTES
_GREETING_STEP_BYTES, _LONGEST_GREETING_BYTES = 4, 8
"""The end that connects first sends a number, whose width depends on gloo's version."""
_MOST_HELD, _MOST_HELD_BYTES = 4096, 2**22
_AT_ONCE = 2
"""The number of collectives that a group runs at once."""
_MOST_OPEN = 4096
_MOST_ROWS = 2000
_RINGS = ("all-reduce", "all-gather")
_CLOCK_SLACK_NS, _CLOCK_SKEW_NS = 10**6, 10**8
_SOURCE, _TARGET = 2, 3
"""The positions of these two fields in a `_Leg`."""


class Header(NamedTuple):
    total_bytes: int
    """The size of the header with the data that follows it."""
    opcode: int
    slot: int
    offset: int
    length: int
    """The length of the data, also in the two messages that announce it."""
    remote_offset: int

    @property
    def kind(self) -> str:
        return KINDS[self.slot >> 56]

    @property
    def number(self) -> int:
        """The collective's number, as its group counts them."""
        return self.slot >> 24 & 0xFFFFFFFF


@lru_cache(maxsize=128)  # all steps of a collective have the same few headers
def parse(data: bytes) -> Header | None:
    """Read a header, or return None if gloo cannot have sent these bytes as one."""
    total, opcode, slot, offset, length, remote = fields = _HEADER.unpack(data)
    if opcode not in OPCODES or offset or remote or slot >> 56 >= len(KINDS) or length >> 40:
        return None
    return Header(*fields) if total == HEADER_BYTES + (length if opcode == DATA else 0) else None


def may_hold_header(data: bytes, at: NDArray[np.int64], kept: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Mark, for many segments at once, those in which a stream that has lost its place should look for a header."""
    words = np.ndarray(max(0, len(data) - 7), "<u8", data, strides=(1,))
    low_bytes = np.frombuffer(data, np.uint8)[: max(0, len(words) - 16)]
    (opcodes,) = np.nonzero(low_bytes - np.uint8(DATA) < len(OPCODES))
    opcodes = opcodes[words[opcodes] <= RECEIVE_READY]
    starts = np.append(opcodes[words[opcodes + 16] == 0] - 8, len(data))
    nearest: NDArray[np.int64] = starts[np.searchsorted(starts, np.minimum(at, len(data)))]
    return nearest + HEADER_BYTES <= at + kept


class Stream:
    """One direction of a connection. It takes segments in any order, and tells each header once, in sending order.

    Data need not have been captured. Where a header was not, the stream has lost its place until it sees another
    near the start of a segment.
    """

    def __init__(
        self, on_header: Callable[[Header, int], None], on_lost: Callable[[], None], *, opened: bool
    ) -> None:
        """`opened` says that position 0 is the connection's first byte."""
        self.headers = 0
        self.unread_bytes = 0
        """The bytes that passed while the stream had lost its place."""
        self.placed = opened
        self.wanted = 0
        """No byte before this position is of use any more."""
        self._on_header = on_header
        self._on_lost = on_lost
        self._greeting_left = _LONGEST_GREETING_BYTES if opened else 0
        self._partial = b""
        self._held: list[tuple[int, int, int, bytes]] = []
        self._held_bytes = 0

    def add(self, start: int, end: int, time_ns: int, data: bytes) -> None:
        """Take a segment. `data` is as much of its start as was captured."""
        if self.placed and start == self.wanted and end - start == len(data) == HEADER_BYTES and not self._partial:
            # Most headers have a packet to themselves.
            if header := parse(data):
                self.wanted, self.headers, self._greeting_left = start + header[0], self.headers + 1, 0
                self._on_header(header, time_ns)
            else:
                self._read(start, end, time_ns, data)
        elif self.placed and start > self.wanted:
            heapq.heappush(self._held, (start, end, time_ns, data))
            self._held_bytes += len(data)
            if len(self._held) > _MOST_HELD or self._held_bytes > _MOST_HELD_BYTES:
                self._lose()
        else:
            self._read(start, end, time_ns, data)
        if self._held:
            self._release()

    def skip(self, end: int) -> None:
        """Pass over a segment that ends here and holds no header, while the stream has lost its place."""
        self.unread_bytes += end - self.wanted
        self.wanted = end

    def finish(self) -> None:
        """Give up the segments that are still awaited, as they were never captured."""
        while self._held:
            self._lose()
            self._release()

    def _release(self) -> None:
        while self._held and (not self.placed or self._held[0][0] <= self.wanted):
            segment = heapq.heappop(self._held)
            self._held_bytes -= len(segment[3])
            self._read(*segment)

    def _lose(self) -> None:
        self.unread_bytes += len(self._partial)
        self.placed, self._partial, self._greeting_left = False, b"", 0
        self._on_lost()

    def _read(self, start: int, end: int, time_ns: int, data: bytes) -> None:
        while self.wanted < end:
            if not self.placed and not self._search(start, end, data):
                return
            at = self.wanted - start
            whole = self._partial + data[at : at + HEADER_BYTES - len(self._partial)]
            if len(whole) == HEADER_BYTES and (header := parse(whole)):
                self.wanted += header[0] - len(self._partial)
                self._partial, self._greeting_left = b"", 0
                self.headers += 1
                self._on_header(header, time_ns)
                continue
            self.wanted += len(whole) - len(self._partial)
            self._partial = whole
            if len(whole) == HEADER_BYTES and self._greeting_left:
                self._greeting_left -= _GREETING_STEP_BYTES
                self._partial = whole[_GREETING_STEP_BYTES:]
            elif len(whole) == HEADER_BYTES or self.wanted < end:
                self._lose()

    def _search(self, start: int, end: int, data: bytes) -> bool:
        found = _AFTER_TOTAL.search(data, max(0, self.wanted - start) + 8, _SEARCHED_BYTES)
        self.placed = bool(found and parse(data[found.start() - 8 : found.end()]))
        position = start + found.start() - 8 if found and self.placed else end
        self.unread_bytes += position - self.wanted
        self.wanted = position
        return self.placed


class Row(NamedTuple):
    """The description under which equal collectives are counted."""

    kind: str
    members: int | None
    size_bytes: int | None
    link_bytes: int
    """The most bytes that one member sent to another."""
    whole: bool
    """Whether the capture holds enough of its headers to tell its size."""


@dataclass(slots=True, eq=False)
class _Exchange:
    """One collective on one connection. The lists are by the end that sends the data."""

    slot: int
    hosts: tuple[str, str]
    first_ns: int
    last_ns: int
    sent: list[int] = field(default_factory=lambda: [0, 0])
    awaited: list[int] = field(default_factory=lambda: [0, 0])
    used: list[bool] = field(default_factory=lambda: [False, False])
    unread: list[bool] = field(default_factory=lambda: [False, False])
    """Whether headers from each end may have been missed."""


class _Leg(NamedTuple):
    """The data that one host sent to another in one collective."""

    first_ns: int
    last_ns: int
    source: str
    target: str
    bytes: int
    whole: bool
    exchange: _Exchange


class Connection:
    """One TCP connection, which hears the headers of its two ends, 0 and 1."""

    def __init__(self, collectives: "Collectives", hosts: tuple[str, str]) -> None:
        self.closed = False
        self.messages: tuple[Counter[int], ...] = (Counter(), Counter(), Counter(), Counter())
        """The counts of point-to-point messages by size: those sent by each end, then those awaited from each."""
        self._collectives = collectives
        self._hosts = hosts
        self._recent: dict[int, _Exchange] = {}
        self._latest: _Exchange | None = None
        self._lost = [True, True]
        self._doubted_until = [-1, -1]

    def opened(self, end: int) -> None:
        self._lost[end] = False

    def lost(self, end: int) -> None:
        self._lost[end] = True
        for exchange in self._recent.values():
            exchange.unread[end] = True

    def header(self, end: int, header: Header, time_ns: int) -> None:
        _, opcode, slot, _, length, _ = header
        if self._lost[end]:
            numbers = [header.number if slot >> 56 else 0, *(each & 0xFFFFFFFF for each in self._recent)]
            self._lost[end], self._doubted_until[end] = False, max(numbers) + _AT_ONCE - 1
        sender = 1 - end if opcode == RECEIVE_READY else end
        if not slot >> 56:
            if opcode != SEND_READY:
                sizes = self.messages[sender + 2 * (opcode == RECEIVE_READY)]
                sizes[length if length in sizes or len(sizes) < _MOST_ROWS else -1] += 1
            return
        exchange = self._latest
        if not exchange or exchange.slot != slot >> 24:
            exchange = self._latest = self._turn_to(slot >> 24, time_ns)
        if time_ns > exchange.last_ns:
            exchange.last_ns = time_ns
        exchange.used[sender] = True
        if opcode == DATA:
            exchange.sent[sender] += length
        elif opcode == RECEIVE_READY:
            exchange.awaited[sender] += length

    def _turn_to(self, slot: int, time_ns: int) -> _Exchange:
        exchange = self._recent.pop(slot, None) or self._collectives.open(self, slot, self._hosts, time_ns)
        self._recent[slot] = exchange
        if len(self._recent) > 2 * _AT_ONCE:
            del self._recent[next(iter(self._recent))]
        for end in (0, 1):
            if self._lost[end] or slot & 0xFFFFFFFF <= self._doubted_until[end]:
                exchange.unread[end] = True
        return exchange

    def finish(self) -> None:
        """A capture that ends before the connection may end within a collective."""
        for exchange in () if self.closed else list(self._recent.values())[-_AT_ONCE:]:
            if exchange.sent != exchange.awaited:
                exchange.unread = [True, True]


class Collectives:
    """Counts a capture's collectives by kind and size. It takes each host for one member."""

    def __init__(self) -> None:
        self.rows: Counter[Row] = Counter()
        self._open: dict[tuple[Connection, int], _Exchange] = {}
        self._limit = _MOST_OPEN

    def open(self, connection: Connection, slot: int, hosts: tuple[str, str], time_ns: int) -> _Exchange:
        if exchange := self._open.get((connection, slot)):
            return exchange
        if len(self._open) >= self._limit:
            self._close(before_ns=sorted(each.last_ns for each in self._open.values())[len(self._open) // 2])
            self._limit = len(self._open) + _MOST_OPEN // 2
        return self._open.setdefault((connection, slot), _Exchange(slot, hosts, time_ns, time_ns))

    def end(self, connection: Connection) -> None:
        connection.finish()
        for sender in (0, 1):
            # A receive may offer more room than is used, so it only stands in for headers that were missed.
            sent, awaited = connection.messages[sender], connection.messages[sender + 2]
            for size, count in (sent if sent.total() >= awaited.total() else sent | awaited).items():
                self._count(Row("send", 2, size if size >= 0 else None, max(0, size), size >= 0), count)

    def finish(self) -> None:
        self._close(before_ns=2**63)

    def _close(self, before_ns: int) -> None:
        by_slot: defaultdict[int, list[_Leg]] = defaultdict(list)
        for exchange in self._open.values():
            by_slot[exchange.slot] += _legs(exchange)
        done = set()
        for slot, legs in by_slot.items():
            kind = KINDS[slot >> 32]
            legs.sort(key=lambda leg: leg.first_ns)
            while legs and legs[0].first_ns <= before_ns:
                joined = _take_ring(legs) if kind in _RINGS else _take_linked(legs)
                if max(leg.last_ns for leg in joined) <= before_ns:
                    self._count(_row(kind, joined), 1)
                    for leg in joined:
                        leg.exchange.used[leg.source != leg.exchange.hosts[0]] = False
                        done.add(leg.exchange)
        self._open = {
            key: each
            for key, each in self._open.items()
            if each not in done or (any(each.used) and each.hosts[0] != each.hosts[1])
        }

    def _count(self, row: Row, count: int) -> None:
        if row not in self.rows and len(self.rows) >= _MOST_ROWS:
            row = Row(row.kind, None, None, 0, False)
        self.rows[row] += count


def _legs(exchange: _Exchange) -> Iterator[_Leg]:
    for end in (0, 1):
        if exchange.used[end]:
            sent, awaited = exchange.sent[end], exchange.awaited[end]
            size = max(sent, awaited) if exchange.unread[end] else sent
            source, target = exchange.hosts[end], exchange.hosts[1 - end]
            whole = not all(exchange.unread)
            yield _Leg(exchange.first_ns, exchange.last_ns, source, target, size, whole, exchange)


def _take_ring(legs: list[_Leg]) -> list[_Leg]:
    """Take the legs of one ring out of `legs`.

    Several groups may be at the same number at once. Their legs differ in size, or else it does not matter.
    """
    ring = [first := legs.pop(0)]
    until_ns = first.last_ns + _CLOCK_SLACK_NS

    def take(side: int, host: str) -> _Leg | None:
        """Take the likeliest leg with this host on this side, from those that overlap the ring in time."""
        best, least = -1, (True, math.inf, math.inf)
        for at, leg in enumerate(legs):
            if leg.first_ns > until_ns and (best >= 0 or leg.first_ns > until_ns + _CLOCK_SKEW_NS):
                break
            if leg[side] == host:
                unlike = round(50 * abs(leg.bytes - first.bytes) / (first.bytes or 1))
                distance = (leg.exchange is not ring[-1].exchange, unlike, abs(leg.last_ns - first.last_ns))
                if distance < least:
                    best, least = at, distance
        return legs.pop(best) if best >= 0 else None

    senders = {first.source}
    while ring[-1].target not in senders and (onward := take(_SOURCE, ring[-1].target)):
        ring.append(onward)
        senders.add(onward.source)
        until_ns = max(until_ns, onward.last_ns + _CLOCK_SLACK_NS)
    # Captured on one host, a ring shows only the legs to it and from it.
    if ring[-1].target != first.source and (before := take(_TARGET, first.source)):
        ring.insert(0, before)
    return ring


def _take_linked(legs: list[_Leg]) -> list[_Leg]:
    """Take the first leg, and all that share hosts and time with it, each pair of hosts once."""
    joined = [legs.pop(0)]
    pairs, hosts = {joined[0][2:4]}, set(joined[0][2:4])
    last_ns, size = joined[0].last_ns, 0
    while size < len(joined):
        size = len(joined)
        for leg in list(legs):
            if leg.first_ns <= last_ns + _CLOCK_SLACK_NS and leg[2:4] not in pairs and hosts & set(leg[2:4]):
                joined.append(leg)
                legs.remove(leg)
                pairs.add(leg[2:4])
                hosts.update(leg[2:4])
                last_ns = max(last_ns, leg.last_ns)
    return joined


def _row(kind: str, legs: list[_Leg]) -> Row:
    total, most = sum(leg.bytes for leg in legs), max(leg.bytes for leg in legs)
    whole, members = all(leg.whole for leg in legs), len({host for leg in legs for host in leg[2:4]})
    if members < 2 or (kind in _RINGS and legs[-1].target != legs[0].source):
        return Row(kind, None, None, most, whole)
    if kind == "barrier":
        return Row(kind, members, 0, 0, True)
    if kind == "all-to-all" and len(legs) < members * (members - 1):  # as when it was captured on one host
        return Row(kind, None, None, most * whole, whole)
    # Each byte crosses all links of a ring but one: once in an all-gather, and twice in an all-reduce.
    size, rest = divmod(total, {"all-reduce": 2 * (members - 1), "all-gather": members - 1}.get(kind, 1))
    whole = whole and not rest
    return Row(kind, members, (most if kind == "broadcast" else size) if whole else None, most * whole, whole)

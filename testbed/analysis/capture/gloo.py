"""Finds gloo's collectives in TCP connections, of which a capture may hold only parts.

A `Stream` finds the headers in one direction, a `Connection` adds up those of its two streams, and `Collectives`
joins the connections' shares into whole collectives. Each piece of data has two witnesses: its own header, and the
receiver's message that it is ready for so many bytes. The second travels alone in a small packet, so even a capture
of headers mostly holds it.
"""

import heapq
import re
import struct
from collections.abc import Callable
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
    (opcodes,) = np.nonzero(
        np.frombuffer(data, np.uint8)[: max(0, len(words) - 16)] - np.uint8(DATA) < len(OPCODES)
    )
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

"""Follows each direction of each TCP connection: its bytes, what it sent again, and gloo's messages in it."""

from collections.abc import Callable
from functools import partial
from itertools import repeat

import numpy as np

from testbed.analysis.capture.gloo import Collectives, Connection, Stream, may_hold_header
from testbed.analysis.capture.packets import FIN, RST, SYN, Ints, Segments, endpoints, reversed_key

MOST_FLOWS = 50_000
UNTRACKED = -1
_MOST_HOLES = 64
_HALF, _WRAP = 2**31, 2**32
_LEAST_MTU = 200


class Flow:
    """One direction of a connection. Positions in its stream count from the first byte that was seen."""

    def __init__(self, source: str, target: str, source_port: int, target_port: int) -> None:
        self.source, self.target, self.source_port, self.target_port = source, target, source_port, target_port
        self.connection: Connection
        self.end = 0
        self.stream: Stream | None = None
        self.mtu = 0
        self.origin = self.highest = 0
        self.holes: list[tuple[int, int]] = []
        self.forgotten_bytes = 0
        """The bytes in holes that are no longer tracked."""

    @property
    def missing_bytes(self) -> int:
        return self.forgotten_bytes + sum(end - start for start, end in self.holes)

    def begin(self, sequence: int, *, opened: bool) -> Stream:
        self.forgotten_bytes = self.missing_bytes
        self.origin, self.highest, self.holes = sequence, 0, []
        connection, end = self.connection, self.end
        self.stream = Stream(partial(connection.header, end), partial(connection.lost, end), opened=opened)
        if opened:
            connection.opened(end)
        return self.stream

    def place(self, start: int, end: int) -> int:
        """Note a segment that does not follow the last one, and return how many of its bytes were seen before."""
        if start > self.highest:
            self.holes.append((self.highest, start))
        again = max(0, min(end, self.highest) - start)
        if again:
            left = []
            for low, high in self.holes:
                again -= max(0, min(high, end) - max(low, start))
                left += [hole for hole in ((low, min(high, start)), (max(low, end), high)) if hole[0] < hole[1]]
            self.holes = left
        while len(self.holes) > _MOST_HOLES:
            low, high = self.holes.pop(0)
            self.forgotten_bytes += high - low
        self.highest = max(self.highest, end)
        return again


class Flows:
    """All flows of a capture. `host_of` names the host of an address."""

    def __init__(self, host_of: Callable[[str], str]) -> None:
        self.all: list[Flow] = []
        self.collectives = Collectives()
        self.gloo_headers = self.gloo_unread_bytes = 0
        """The totals of the connections that have ended."""
        self._host_of = host_of
        self._numbers: dict[bytes, int] = {}

    def numbers(self, segments: Segments) -> Ints:
        """Return the number of each segment's flow. A connection has an even number and the next one."""
        for key in dict.fromkeys(segments.keys):
            if key not in self._numbers and len(self.all) < MOST_FLOWS:
                self._connect(key)
        return np.fromiter(map(self._numbers.get, segments.keys, repeat(UNTRACKED)), np.int64, len(segments.keys))

    def follow(self, segments: Segments, numbers: Ints) -> tuple[Ints, Ints]:
        """Return, for each segment, its bytes that were seen before, and those that came after later ones."""
        again, late = np.zeros_like(numbers), np.zeros_like(numbers)
        signals = segments.flags & (SYN | FIN | RST)
        (rows,) = np.nonzero((numbers != UNTRACKED) & ((segments.payload > 0) | (signals > 0)))
        flows, data, starts, kepts = self.all, segments.data, segments.payload_at, segments.payload_kept
        promising = may_hold_header(data, starts, kepts)
        columns = numbers, segments.sequence, segments.payload, signals, segments.time_ns, starts, kepts, promising
        for row, number, sequence, size, flags, time_ns, at, kept, worth_a_look in zip(
            rows.tolist(), *(column[rows].tolist() for column in columns), strict=True
        ):
            flow = flows[number]
            if flags:
                sequence += bool(flags & SYN)
                self._signal(number, flags, sequence, int(segments.announced_mtu[row]))
                if not size or flags & RST:
                    continue
            stream, highest = flow.stream or flow.begin(sequence, opened=False), flow.highest
            if (start := sequence - flow.origin) != highest:  # sequence numbers wrap
                start = highest + (start - highest + _HALF) % _WRAP - _HALF
            end = start + size
            if start == highest:
                flow.highest = end
            elif size > 1 or end != highest:  # or it is a keep-alive
                again[row] = seen = flow.place(start, end)
                late[row] = max(0, min(end, highest) - start) - seen
            if end > stream.wanted:
                if stream.placed or worth_a_look:
                    stream.add(start, end, time_ns, data[at : at + kept])
                else:
                    stream.skip(end)
        return again, late

    def finish(self) -> None:
        for number in range(0, len(self.all), 2):
            self._end(number)
        self.collectives.finish()

    def _connect(self, key: bytes) -> None:
        for own in (key, reversed_key(key)):
            self._numbers[own] = len(self.all)
            source, target, source_port, target_port = endpoints(own)
            self.all.append(Flow(self._host_of(source), self._host_of(target), source_port, target_port))
        self._begin(len(self.all) - 2)

    def _begin(self, even: int) -> None:
        pair = self.all[even : even + 2]
        connection = Connection(self.collectives, (pair[0].source, pair[0].target))
        for end, flow in enumerate(pair):
            flow.connection, flow.end, flow.stream = connection, end, None

    def _end(self, even: int) -> None:
        for stream in (flow.stream for flow in self.all[even : even + 2] if flow.stream):
            stream.finish()
            self.gloo_headers += stream.headers
            self.gloo_unread_bytes += stream.unread_bytes if stream.headers else 0
        self.collectives.end(self.all[even].connection)

    def _signal(self, number: int, flags: int, sequence: int, mtu: int) -> None:
        flow = self.all[number]
        if not flags & SYN:
            flow.connection.closed = True
            return
        if flow.stream and (flow.origin - sequence) % _WRAP:  # its ports are used again
            self._end(number & ~1)
            self._begin(number & ~1)
        if not flow.stream:
            flow.begin(sequence, opened=True)
        for each in (flow, self.all[number ^ 1]) if mtu >= _LEAST_MTU else ():
            each.mtu = min(each.mtu or mtu, mtu)

"""Turns a pcap or pcapng file, gzipped or not, into TCP segments.

The file is read in batches of a bounded size, and numpy decodes the link, IP and TCP headers of a whole batch at
once.
"""

import gzip
import struct
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from testbed.core.errors import InputError

Ints = NDArray[np.int64]

_BATCH_BYTES = 2**21
_LARGEST_RECORD_BYTES = 2**24
_PCAP = {
    struct.pack(f"{order}I", magic): (order, tick_ns)
    for order in "<>"
    for magic, tick_ns in ((0xA1B2C3D4, 1000), (0xA1B23C4D, 1))
}
_PCAP_HEADER_BYTES, _PCAP_RECORD_BYTES = 24, 16
_SECTION = b"\x0a\x0d\x0d\x0a"
_ORDERS = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
_INTERFACE, _OLD_PACKET, _SIMPLE_PACKET, _STATISTICS, _PACKET = 1, 2, 3, 5, 6
_RESOLUTION, _OFFSET, _INTERFACE_DROPS, _SYSTEM_DROPS = 9, 14, 5, 7
_PACKED = {
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zX": "xz",
    b"BZh": "bzip2",
    b"\x04\x22\x4d\x18": "lz4",
    b"PK\3\4": "zip",
}


class Frames(NamedTuple):
    """A batch of packets as the file holds them. Each array has an entry for each packet."""

    data: bytes
    at: Ints
    kept: Ints
    """The number of the packet's bytes that the file holds."""
    length: Ints
    time_ns: Ints
    link_type: Ints


class _Interface(NamedTuple):
    link_type: int
    ticks_per_s: int
    offset_s: int


class CaptureFile:
    """A capture to read in batches. Where the file is cut off or damaged, they end, and `problem` says so."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.problem: str | None = None
        self.packets = 0
        self.untimed = 0
        """The number of packets that were left out, because pcapng's simple blocks have no time."""
        self._drops: dict[tuple[int, int], int] = {}
        self._interfaces: list[_Interface] = []
        self._sections = 0
        self._order, self._tick_ns, self._link_type = "<", 1, 0

    @property
    def dropped(self) -> int | None:
        """The number of dropped packets, as the capturing program noted it. Only pcapng can hold it."""
        return sum(self._drops.values()) if self._drops else None

    def batches(self) -> Iterator[Frames]:
        with ExitStack() as cleanup:
            try:
                raw = cleanup.enter_context(self.path.open("rb"))
                stream = (
                    cleanup.enter_context(gzip.GzipFile(fileobj=raw)) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
                )
            except OSError as error:
                raise InputError(f"{self.path}: {error.strerror}") from None
            data = self._read(stream)
            cut = self._cut_pcapng if data.startswith(_SECTION) else self._cut_pcap
            data = data if data.startswith(_SECTION) else self._after_header(data)
            while True:
                frames, used = cut(data)
                self.packets += len(frames.at)
                if len(frames.at):
                    yield frames
                more = b"" if self.problem else self._read(stream)
                if not more:
                    break
                data = data[used:] + more
            if used < len(data):
                self._fail("is cut off")

    def _fail(self, what: str) -> None:
        self.problem = self.problem or what

    def _read(self, stream: BufferedIOBase) -> bytes:
        """Read a batch piece by piece, so that an error loses nothing that came before it."""
        data = bytearray()
        try:
            while len(data) < _BATCH_BYTES and (piece := stream.read1(_BATCH_BYTES - len(data))):
                data += piece
        except EOFError:
            self._fail("is cut off")
        except (OSError, zlib.error) as error:
            self._fail(f"cannot be read to its end ({error})")
        return bytes(data)

    def _after_header(self, data: bytes) -> bytes:
        if len(data) < _PCAP_HEADER_BYTES and (self.problem or data[:4] in _PCAP):
            raise InputError(f"{self.path} {self.problem or 'is cut off'} before its first packet: copy it again")
        if not data:
            raise InputError(f"{self.path} is empty. tcpdump fills its file when it is stopped, or at once with -U")
        if data[:4] not in _PCAP:
            if packer := next((name for magic, name in _PACKED.items() if data.startswith(magic)), None):
                raise InputError(f"{self.path} is packed with {packer}: unpack it, as only gzip is read")
            raise InputError(f"{self.path} is no pcap or pcapng file. `tcpdump -w FILE` writes one")
        self._order, self._tick_ns = _PCAP[data[:4]]
        self._link_type = struct.unpack_from(f"{self._order}I", data, 20)[0] & 0xFFFF
        return data[_PCAP_HEADER_BYTES:]

    def _cut_pcap(self, data: bytes) -> tuple[Frames, int]:
        # The one step that numpy cannot take for all packets at once, so the checks come after it.
        kept_at = struct.Struct(f"{self._order}8xI").unpack_from
        starts, at, last = [], 0, len(data) - _PCAP_RECORD_BYTES
        while at <= last:
            starts.append(at)
            at += kept_at(data, at)[0] + _PCAP_RECORD_BYTES
        offsets = np.array([*starts, at], dtype=np.int64)
        fields = np.frombuffer(data, np.uint8)[offsets[:-1, None] + np.arange(_PCAP_RECORD_BYTES)]
        seconds, ticks, kept, length = fields.view(f"{self._order}u4").astype(np.int64).T
        count = len(starts) - (at > len(data))
        if (damaged := (kept == 0) | (kept > length) | (length > _LARGEST_RECORD_BYTES)).any():
            count = int(damaged.argmax())
            self._fail("is damaged")
        time_ns, link_type = seconds * 10**9 + ticks * self._tick_ns, np.full(count, self._link_type)
        columns = (offsets + _PCAP_RECORD_BYTES, kept, length, time_ns, link_type)
        return Frames(data, *(column[:count] for column in columns)), int(offsets[count])

    def _cut_pcapng(self, data: bytes) -> tuple[Frames, int]:
        rows: list[int] = []
        at, size = 0, len(data)
        try:
            while at + 12 <= size:
                if data.startswith(_SECTION, at):
                    self._order = _ORDERS[data[at + 8 : at + 12]]
                kind, total = struct.unpack_from(self._order + "II", data, at)
                if total % 4 or not 12 <= total <= _LARGEST_RECORD_BYTES:
                    raise ValueError
                if at + total > size:
                    break
                if data[at + 4 : at + 8] != data[at + total - 4 : at + total]:
                    raise ValueError
                if kind in (_PACKET, _OLD_PACKET):
                    layout = self._order + ("IIIII" if kind == _PACKET else "H2xIIII")
                    number, high, low, kept, length = struct.unpack_from(layout, data, at + 8)
                    link_type, ticks_per_s, offset_s = self._interfaces[number]
                    time_ns = ((high << 32 | low) * 10**9) // ticks_per_s + offset_s * 10**9
                    if kept + 32 > total or not 0 <= time_ns < 2**63:
                        raise ValueError
                    rows += (at + 28, kept, length, time_ns, link_type)
                else:
                    self._other_block(kind, data[at + 8 : at + total - 4])
                at += total
        except (ValueError, LookupError, struct.error):
            self._fail("is damaged")
        return Frames(data, *np.array(rows, dtype=np.int64).reshape(-1, 5).T), at

    def _other_block(self, kind: int, body: bytes) -> None:
        if kind == int.from_bytes(_SECTION):
            self._interfaces, self._sections = [], self._sections + 1
        elif kind == _INTERFACE:
            options = self._options(body[8:])
            power = options.get(_RESOLUTION, b"\6")[0]
            (offset_s,) = struct.unpack(self._order + "q", options.get(_OFFSET, bytes(8)))
            (link_type,) = struct.unpack_from(self._order + "H", body)
            self._interfaces.append(
                _Interface(link_type, 2 ** (power - 128) if power > 127 else 10**power, offset_s)
            )
        elif kind == _STATISTICS:
            options = self._options(body[12:])
            if counts := [options[code] for code in (_INTERFACE_DROPS, _SYSTEM_DROPS) if code in options]:
                (number,) = struct.unpack_from(self._order + "I", body)
                self._drops[self._sections, number] = sum(struct.unpack(self._order + "Q", n)[0] for n in counts)
        elif kind == _SIMPLE_PACKET:
            self.untimed += 1

    def _options(self, data: bytes) -> dict[int, bytes]:
        options, at = {}, 0
        while at + 4 <= len(data):
            code, size = struct.unpack_from(self._order + "HH", data, at)
            options[code] = data[at + 4 : at + 4 + size]
            at += 4 + size + -size % 4
        return options

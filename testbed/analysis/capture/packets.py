"""Turns a pcap or pcapng file, gzipped or not, into TCP segments.

The file is read in batches of a bounded size, and numpy decodes the headers of a whole batch at once.
"""

import gzip
import ipaddress
import struct
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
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

FIN, SYN, RST = 1, 2, 4

_IPV4, _IPV6, _TCP, _UDP = 0x0800, 0x86DD, 6, 17
_LINKS = {1: (12, 14), 113: (14, 16), 276: (0, 20), 242: (40, 44)}
"""The offset of the protocol's number and the header's length, for Ethernet, Linux cooked 1 and 2, and IPoIB."""
_BARE_LINKS = {0: 4, 108: 4, 12: 0, 101: 0, 228: 0, 229: 0}
"""The header's length where IP's own version must tell the protocol: BSD loopback, and raw IP."""
_VLAN_TAGS = (0x8100, 0x88A8, 0x9100)
_EXTENSIONS, _FRAGMENT = (0, 43, 44, 60), 44
_MOST_NESTED = 4
_ETHERNET_BYTES, _TCP_NEEDED_BYTES, _KEY_BYTES = 14, 14, 36
_MAPPED = np.frombuffer(bytes(10) + b"\xff\xff", np.uint8)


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
                is_gzip = raw.peek(2).startswith(b"\x1f\x8b")
                stream = cleanup.enter_context(gzip.GzipFile(fileobj=raw)) if is_gzip else raw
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
            ticks_per_s = 2 ** (power - 128) if power > 127 else 10**power
            self._interfaces.append(_Interface(link_type, ticks_per_s, offset_s))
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


class Carrier(NamedTuple):
    """A protocol that may carry a job's traffic, which then cannot be analysed."""

    name: str
    is_tunnel: bool = True
    link_protocols: tuple[int, ...] = ()
    ip_protocols: tuple[int, ...] = ()
    udp_ports: tuple[int, ...] = ()


_CARRIERS = (
    Carrier("VXLAN", udp_ports=(4789, 4790, 8472)),
    Carrier("Geneve", udp_ports=(6081,)),
    Carrier("GRE", ip_protocols=(47,), udp_ports=(4754,)),
    Carrier("IP-in-IP", ip_protocols=(4, 41)),
    Carrier("IPsec", ip_protocols=(50, 51), udp_ports=(4500,)),
    Carrier("WireGuard", udp_ports=(51820, 51821, 51871)),
    Carrier("OpenVPN", udp_ports=(1194,)),
    Carrier("L2TP", ip_protocols=(115,), udp_ports=(1701,)),
    Carrier("GTP", udp_ports=(2152,)),
    Carrier("MPLS", link_protocols=(0x8847,), ip_protocols=(137,), udp_ports=(6635,)),
    Carrier("PPPoE", link_protocols=(0x8864,)),
    Carrier("RoCE", is_tunnel=False, link_protocols=(0x8915,), udp_ports=(4791,)),
)


class Segments(NamedTuple):
    """The TCP packets of a batch. Each list and array has an entry for each."""

    data: bytes
    keys: list[bytes]
    """Each packet's flow: its source and target as IPv6 addresses, and their ports."""
    time_ns: Ints
    sequence: Ints
    flags: Ints
    payload: Ints
    """The payload's length as IP's header gives it, however little was captured."""
    payload_at: Ints
    payload_kept: Ints
    ip_and_tcp_bytes: Ints
    ethernet_bytes: Ints
    announced_mtu: Ints
    """The MTU that follows from a SYN's maximum segment size, or 0."""

    def wire(self, mtus: Ints) -> tuple[Ints, Ints]:
        """Return the number of segments that each packet is on a wire, without GSO, and their frames' bytes."""
        count = np.maximum(1, -(-self.payload // np.maximum(1, mtus - self.ip_and_tcp_bytes)))
        return count, self.payload + count * (self.ip_and_tcp_bytes + self.ethernet_bytes)


@dataclass
class Others:
    """The counts of the packets that gave no TCP segment."""

    unknown_links: Counter[int] = field(default_factory=Counter)
    too_short: int = 0
    """The number of packets that were cut off before the end of TCP's flags."""
    not_tcp: int = 0
    not_tcp_bytes: int = 0
    carried: Counter[Carrier] = field(default_factory=Counter)
    """The number of packets of each carrier, among those that are not TCP."""


def decode(frames: Frames, others: Others) -> Segments:
    """Decode a batch's TCP packets, and add the rest to `others`."""
    data, end = np.frombuffer(frames.data, np.uint8), frames.at + frames.kept

    def byte(at: Ints) -> Ints:
        """Read a byte of each packet. Beyond a packet's end it is any value, and `end` rules that packet out."""
        return data.take(at, mode="clip").astype(np.int64)

    def half(at: Ints) -> Ints:
        return byte(at) << 8 | byte(at + 1)

    ip, kind, tags = frames.at.copy(), np.zeros_like(end), np.zeros_like(end)
    for link in np.unique(frames.link_type).tolist():
        on = frames.link_type == link
        if link in _LINKS:
            kind[on] = half(ip[on] + _LINKS[link][0])
            ip[on] += _LINKS[link][1]
        elif link in _BARE_LINKS:
            ip[on] += _BARE_LINKS[link]
            kind[on] = np.where(byte(ip[on]) >> 4 == 6, _IPV6, _IPV4)
        else:
            others.unknown_links[link] += int(on.sum())
    for _ in range(_MOST_NESTED):
        if not (on := np.isin(kind, _VLAN_TAGS)).any():
            break
        kind[on] = half(ip[on] + 2)
        ip[on] += 4
        tags[on] += 1

    first = byte(ip)
    v4, v6 = (kind == _IPV4) & (first >> 4 == 4) & (first & 15 >= 5), (kind == _IPV6) & (first >> 4 == 6)
    tcp, protocol = ip + np.where(v4, (first & 15) * 4, 40), byte(ip + np.where(v4, 9, 6))
    stated = half(ip + np.where(v4, 2, 4))
    # Offloads leave the length at 0 where it would not fit.
    on_wire = frames.length - (ip - frames.at)
    ip_bytes = np.minimum(np.where(stated == 0, on_wire, stated + 40 * v6), on_wire)
    later_fragment = v4 & (half(ip + 6) & 0x1FFF > 0)
    for _ in range(_MOST_NESTED):
        if not (on := v6 & np.isin(protocol, _EXTENSIONS) & (tcp + 8 <= end)).any():
            break
        fragment = protocol[on] == _FRAGMENT
        later_fragment[on] |= fragment & (half(tcp[on] + 2) >> 3 > 0)
        protocol[on] = byte(tcp[on])
        tcp[on] += np.where(fragment, 8, (byte(tcp[on] + 1) + 1) * 8)

    is_tcp = (v4 | v6) & (protocol == _TCP) & ~later_fragment
    known = np.isin(frames.link_type, [*_LINKS, *_BARE_LINKS])
    too_short = known & (frames.kept < frames.length) & ((ip + 10 > end) | is_tcp & (tcp + _TCP_NEEDED_BYTES > end))
    body = tcp + (byte(tcp + 12) >> 4) * 4
    good = is_tcp & (tcp + _TCP_NEEDED_BYTES <= end) & (body >= tcp + 20) & (body - ip <= ip_bytes)
    rest = known & ~good & ~too_short
    others.too_short += int(too_short.sum())
    if rest.any():
        others.not_tcp += int(rest.sum())
        others.not_tcp_bytes += int(frames.length[rest].sum())
        within = np.where(v4 | v6, protocol, -1)
        port = np.where((within == _UDP) & ~later_fragment & (tcp + 4 <= end), half(tcp + 2), -1)
        others.carried += _carried(kind[rest], within[rest], port[rest])

    ip, tcp, body, end, v4, v6 = (each[good] for each in (ip, tcp, body, end, v4, v6))
    keys = np.empty((len(ip), _KEY_BYTES), np.uint8)
    keys[v6, :32] = data[ip[v6, None] + np.arange(8, 40)]
    for column, offset in ((0, 12), (16, 16)):
        keys[v4, column : column + 12] = _MAPPED
        keys[v4, column + 12 : column + 16] = data[ip[v4, None] + np.arange(offset, offset + 4)]
    keys[:, 32:] = data[tcp[:, None] + np.arange(4)]
    flags, payload = byte(tcp + 13), ip_bytes[good] - (body - ip)
    # Every common TCP puts this option first.
    announces = (flags & SYN > 0) & (tcp + 24 <= np.minimum(body, end)) & (half(tcp + 20) == 0x0204)
    return Segments(
        data=frames.data,
        keys=keys.view(f"V{_KEY_BYTES}").ravel().tolist(),
        time_ns=frames.time_ns[good],
        sequence=half(tcp + 4) << 16 | half(tcp + 6),
        flags=flags,
        payload=payload,
        payload_at=body,
        payload_kept=np.clip(end - body, 0, payload),
        ip_and_tcp_bytes=body - ip,
        ethernet_bytes=_ETHERNET_BYTES + 4 * tags[good],
        announced_mtu=np.where(announces, half(tcp + 22) + np.where(v4, 40, 60), 0),
    )


def _carried(link_protocol: Ints, ip_protocol: Ints, udp_port: Ints) -> Counter[Carrier]:
    counts: Counter[Carrier] = Counter()
    for carrier in _CARRIERS:
        on = np.isin(link_protocol, carrier.link_protocols) | np.isin(ip_protocol, carrier.ip_protocols)
        counts[carrier] = int((on | np.isin(udp_port, carrier.udp_ports)).sum())
    return counts


def endpoints(key: bytes) -> tuple[str, str, int, int]:
    """Return a flow's source and target, and their ports."""
    source, target = (ipaddress.IPv6Address(key[at : at + 16]) for at in (0, 16))
    ports = int.from_bytes(key[32:34]), int.from_bytes(key[34:])
    return str(source.ipv4_mapped or source), str(target.ipv4_mapped or target), *ports


def reversed_key(key: bytes) -> bytes:
    return key[16:32] + key[:16] + key[34:] + key[32:34]

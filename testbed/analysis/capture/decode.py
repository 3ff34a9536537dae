"""The link, IP and TCP headers of a whole batch of frames at once."""

import ipaddress
from collections import Counter
from typing import NamedTuple

import numpy as np

from testbed.analysis.capture.files import Frames, Ints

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
        """Return the number of segments that each packet is on a wire, without GSO, and their bytes
        with headers.
        """
        count = np.maximum(1, -(-self.payload // np.maximum(1, mtus - self.ip_and_tcp_bytes)))
        return count, self.payload + count * (self.ip_and_tcp_bytes + self.ethernet_bytes)


class Others(NamedTuple):
    """The counts of a batch's packets that gave no TCP segment."""

    unknown_links: Counter[int]
    too_short: int
    """The number of packets that were cut off before the end of TCP's flags."""
    not_tcp: int
    not_tcp_bytes: int
    carried: Counter[Carrier]
    """The number of packets of each carrier, among those that are not TCP."""


def decode(frames: Frames) -> tuple[Segments, Others]:
    data, end = np.frombuffer(frames.data, np.uint8), frames.at + frames.kept

    def byte(at: Ints) -> Ints:
        """Read a byte of each packet. Beyond a packet's end it is any value, and `end` rules that packet out."""
        return data.take(at, mode="clip").astype(np.int64)

    def half(at: Ints) -> Ints:
        return byte(at) << 8 | byte(at + 1)

    ip, kind, tags = frames.at.copy(), np.zeros_like(end), np.zeros_like(end)
    unknown_links: Counter[int] = Counter()
    for link in np.unique(frames.link_type).tolist():
        on = frames.link_type == link
        if link in _LINKS:
            kind[on] = half(ip[on] + _LINKS[link][0])
            ip[on] += _LINKS[link][1]
        elif link in _BARE_LINKS:
            ip[on] += _BARE_LINKS[link]
            kind[on] = np.where(byte(ip[on]) >> 4 == 6, _IPV6, _IPV4)
        else:
            unknown_links[link] = int(on.sum())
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
    carried: Counter[Carrier] = Counter()
    if rest.any():
        within = np.where(v4 | v6, protocol, -1)
        port = np.where((within == _UDP) & ~later_fragment & (tcp + 4 <= end), half(tcp + 2), -1)
        carried = _carried(kind[rest], within[rest], port[rest])
    others = Others(unknown_links, int(too_short.sum()), int(rest.sum()), int(frames.length[rest].sum()), carried)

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
    segments = Segments(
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
    return segments, others


def _carried(link_protocol: Ints, ip_protocol: Ints, udp_port: Ints) -> Counter[Carrier]:
    counts: Counter[Carrier] = Counter()
    for carrier in _CARRIERS:
        on = np.isin(link_protocol, carrier.link_protocols) | np.isin(ip_protocol, carrier.ip_protocols)
        counts[carrier] = int((on | np.isin(udp_port, carrier.udp_ports)).sum())
    return +counts


def endpoints(key: bytes) -> tuple[str, str, int, int]:
    """Return a flow's source and target, and their ports."""
    source, target = (ipaddress.IPv6Address(key[at : at + 16]) for at in (0, 16))
    ports = int.from_bytes(key[32:34]), int.from_bytes(key[34:])
    return str(source.ipv4_mapped or source), str(target.ipv4_mapped or target), *ports


def reversed_key(key: bytes) -> bytes:
    return key[16:32] + key[:16] + key[34:] + key[32:34]

"""Captures that are made up, and tshark as the reference."""

import shutil
import socket
import struct
import subprocess
from collections import Counter

import pytest

from testbed.analysis.capture.gloo import DATA, KINDS, RECEIVE_READY, SEND_READY

EPOCH_S = 1_700_000_000


def frame(source, target, sequence, payload, *, ports=(1000, 2000), flags=0x10, kept=65_000):
    """An Ethernet frame between two numbered hosts, and its length. `payload` is bytes, or a number of zeros."""
    size = payload if isinstance(payload, int) else len(payload)
    addresses = socket.inet_aton(f"10.0.0.{source}") + socket.inet_aton(f"10.0.0.{target}")
    ip = struct.pack("!BBHIBBH", 0x45, 0, 40 + size, 0, 64, 6, 0) + addresses
    tcp = struct.pack("!HHIIBBHI", *ports, sequence % 2**32, 0, 0x50, flags, 65535, 0)
    data = b"" if isinstance(payload, int) else payload[:kept]
    return bytes(12) + b"\x08\x00" + ip + tcp + data, 54 + size


def pcap(packets, *, link=1, order="<", nanoseconds=False):
    """`packets` are (seconds, data, length)."""
    magic, ticks = (0xA1B23C4D, 10**9) if nanoseconds else (0xA1B2C3D4, 10**6)
    records = (
        struct.pack(f"{order}IIII", *divmod(EPOCH_S * ticks + round(at_s * ticks), ticks), len(data), length) + data
        for at_s, data, length in packets
    )
    return struct.pack(f"{order}IHHiIII", magic, 2, 4, 0, 0, 2**18, link) + b"".join(records)


def pcapng(packets, *, link=1, order="<", dropped=None):
    def block(kind, body):
        body += bytes(-len(body) % 4)
        size = struct.pack(f"{order}I", len(body) + 12)
        return struct.pack(f"{order}I", kind) + size + body + size

    blocks = [
        block(0x0A0D0D0A, struct.pack(f"{order}IHHq", 0x1A2B3C4D, 1, 0, -1)),
        block(1, struct.pack(f"{order}HHI", 147, 0, 0)),  # an interface that stays silent
        block(1, struct.pack(f"{order}HHIHHB3x4x", link, 0, 0, 9, 1, 9)),
    ]
    for at_s, data, length in packets:
        time = divmod(EPOCH_S * 10**9 + round(at_s * 1e9), 2**32)
        blocks.append(block(6, struct.pack(f"{order}5I", 1, *time, len(data), length) + data))
    if dropped is not None:
        blocks.append(block(5, struct.pack(f"{order}IIIHHQ4x", 1, 0, 0, 5, 8, dropped)))
    return b"".join(blocks)


def header(opcode, kind, number, length):
    slot = KINDS.index(kind) << 56 | number << 24
    return struct.pack("<6Q", 48 + length * (opcode == DATA), opcode, slot, 0, length, 0)


def ring_all_reduces(hosts, sizes, *, kept=65_000, merged=False, first=0):
    """As gloo sends them, with a handshake and an end. If `merged`, all steps share one packet."""
    packets, positions = [], Counter()

    def send(source, target, data, flags=0x10):
        ports = (1000 + source, 1000 + target)
        made = frame(source, target, first + positions[source, target], data, ports=ports, flags=flags, kept=kept)
        packets.append((len(packets) * 1e-5, *made))
        positions[source, target] += len(data) + (flags == 2)

    legs = [(host, (host - 1) % hosts) for host in range(hosts)]
    pairs = sorted({*legs, *(leg[::-1] for leg in legs)})
    for pair in pairs:
        send(*pair, b"", flags=2)
    for number, size in enumerate(sizes):
        piece, steps = size // hosts, 2 * (hosts - 1)
        step = header(SEND_READY, "all-reduce", number, piece) + header(DATA, "all-reduce", number, piece)
        for _ in range(1 if merged else steps):
            for source, target in legs:
                for _ in range(steps if merged else 1):
                    send(target, source, header(RECEIVE_READY, "all-reduce", number, piece))
                send(source, target, (step + b"\7" * piece) * (steps if merged else 1))
    for pair in pairs:
        send(*pair, b"", flags=0x11)
    return packets


def tshark_totals(path):
    """TCP packets, and their payload by source and target address."""
    if not shutil.which("tshark"):
        pytest.skip("tshark is not on $PATH: scripts/test installs it")
    fields = [word for name in ("ip.src", "ipv6.src", "ip.dst", "ipv6.dst", "tcp.len") for word in ("-e", name)]
    command = ["tshark", "-n", "-r", path, "-Y", "tcp", "-T", "fields", *fields]
    rows = [line.split() for line in subprocess.check_output(command, text=True).splitlines()]
    payload = Counter()
    for source, target, size in rows:
        payload[source, target] += int(size)
    return len(rows), dict(+payload)


def totals(seen):
    return seen.tcp.packets, {(pair.source, pair.target): pair.payload_bytes for pair in seen.matrix}

"""Netlink messages and attributes.

pyroute2 cannot encode fq or bfifo, misreads u32 keys, and is too slow to sample every port ten times a second.
"""

import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

ECHO, ACK, REPLACE, EXCLUSIVE, DUMP, CREATE, APPEND = 0x8, 0x4, 0x100, 0x200, 0x300, 0x400, 0x800
NESTED = 0x8000

_REQUEST = 0x1
_ERROR, _DONE = 2, 3
_HEADER = struct.Struct("IHHII")
_TYPE_MASK = 0x3FFF
_TIMEOUT_S = 30


class Message(NamedTuple):
    kind: int
    flags: int
    body: bytes


class Netlink:
    """Stays in the network namespace of the thread that made it. For one thread at a time."""

    def __init__(self, protocol: int) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
        self._socket.settimeout(_TIMEOUT_S)
        self._sequence = 0

    def close(self) -> None:
        self._socket.close()

    def ask(self, *messages: Message) -> list[bytes]:
        """The bodies of the replies, up to the first acknowledgement or the end of a dump."""
        self._sequence += 1
        self._socket.send(
            b"".join(
                _HEADER.pack(_HEADER.size + len(body), kind, flags | _REQUEST, self._sequence, 0) + body
                for kind, flags, body in messages
            )
        )
        replies: list[bytes] = []
        while True:
            data, at = self._socket.recv(2**16), 0
            while at < len(data):
                size, kind, _, sequence, _ = _HEADER.unpack_from(data, at)
                body = data[at + _HEADER.size : at + size]
                at += _aligned(size)
                if sequence != self._sequence:
                    continue
                if kind in (_ERROR, _DONE):
                    if code := -struct.unpack_from("i", body)[0]:
                        raise OSError(code, os.strerror(code))
                    return replies
                replies.append(body)


def attribute(kind: int, value: bytes | str) -> bytes:
    data = value.encode() + b"\0" if isinstance(value, str) else value
    return struct.pack("HH", 4 + len(data), kind) + data.ljust(_aligned(len(data)), b"\0")


def each_attribute(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at + 4 <= len(data):
        size, kind = struct.unpack_from("HH", data, at)
        yield kind & _TYPE_MASK, data[at + 4 : at + size]
        at += _aligned(max(size, 4))


def attributes(data: bytes) -> dict[int, bytes]:
    return dict(each_attribute(data))


def _aligned(size: int) -> int:
    return (size + 3) & ~3

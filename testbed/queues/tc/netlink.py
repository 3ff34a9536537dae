"""Talks netlink to the kernel, to set and list the qdiscs, classes and filters of an interface.

Their options stay encoded here. pyroute2 is not used: it cannot encode fq or bfifo, misreads u32 keys, and is too
slow to sample every port ten times a second.
"""

import errno
import os
import socket
import struct
import sys
from collections.abc import Iterator
from typing import Literal, NamedTuple

from testbed.core.errors import RunError

ECHO, ACK, REPLACE, EXCLUSIVE, DUMP, CREATE, APPEND = 0x8, 0x4, 0x100, 0x200, 0x300, 0x400, 0x800
NESTED = 0x8000

_REQUEST = 0x1
_ERROR, _DONE = 2, 3
_HEADER = struct.Struct("IHHII")
_TYPE_MASK = 0x3FFF
_TIMEOUT_S = 30

ROOT = 0xFFFF_FFFF
_NEW = {"qdisc": 36, "class": 40, "filter": 44}
_DELETE, _GET = 1, 2
_FLAGS = {"add": CREATE | EXCLUSIVE, "change": 0, "replace": CREATE | REPLACE}
_TCMSG = struct.Struct("4xiIII")
_KIND, _OPTIONS, _STATS = 1, 2, 3
_MORE_STATS, _OWN_STATS = 7, 4
_SETTINGS = (8, 11, 14)  # a size table, a filter's chain, and a block that is shared with other interfaces
_STATS_LAYOUT = struct.Struct("QII16xI")

Thing = Literal["qdisc", "class", "filter"]
Verb = Literal["add", "change", "replace"]


class Message(NamedTuple):
    kind: int
    flags: int
    body: bytes


class Netlink:
    """A netlink socket for one thread at a time. It stays in the network namespace of the thread that made it."""

    def __init__(self, protocol: int) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
        self._socket.settimeout(_TIMEOUT_S)
        self._sequence = 0

    def close(self) -> None:
        self._socket.close()

    def ask(self, *messages: Message) -> list[bytes]:
        """Send messages, and return the replies' bodies up to the first acknowledgement or the end of a dump."""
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


def number(value: bytes) -> int:
    return int.from_bytes(value, sys.byteorder)


def text(value: bytes) -> str:
    return value.rstrip(b"\0").decode(errors="replace")


def _aligned(size: int) -> int:
    return (size + 3) & ~3


class QdiscState(NamedTuple):
    kind: str
    options: bytes
    sent_bytes: int
    sent_packets: int
    drops: int
    backlog_bytes: int
    own_statistics: bytes
    """The counters that only this kind of qdisc has, encoded."""


class Traffic(NamedTuple):
    """The counters of one class. Each segment of a GSO packet counts as a packet, with its own headers."""

    sent_bytes: int = 0
    sent_packets: int = 0
    backlog_bytes: int = 0


class Entry(NamedTuple):
    """All that is needed to make a qdisc, a class or a filter again."""

    thing: Thing
    kind: str
    handle: int
    parent: int
    options: bytes
    info: int = 0
    """A filter's priority and protocol."""
    settings: bytes = b""
    """The entry's further attributes, encoded."""


class Tc(Netlink):
    """The traffic control of one interface."""

    def __init__(self, interface: str) -> None:
        self._index = socket.if_nametoindex(interface)
        super().__init__(socket.NETLINK_ROUTE)

    def put(self, verb: Verb, entry: Entry) -> None:
        body = _TCMSG.pack(self._index, entry.handle, entry.parent, entry.info) + attribute(_KIND, entry.kind)
        body += (attribute(_OPTIONS, entry.options) if entry.options else b"") + entry.settings
        self._do(f"{verb} a {entry.kind} {entry.thing}", Message(_NEW[entry.thing], _FLAGS[verb] | ACK, body))

    def delete(self, thing: Thing, handle: int, parent: int, *, info: int = 0) -> None:
        body = _TCMSG.pack(self._index, handle, parent, info)
        self._do(f"delete a {thing}", Message(_NEW[thing] + _DELETE, ACK, body))

    def entries(self, thing: Thing, parent: int = 0) -> Iterator[Entry]:
        request = Message(_NEW[thing] + _GET, DUMP, _TCMSG.pack(self._index, 0, parent, 0))
        for reply in self._do(f"list each {thing}", request):
            index, handle, above, info = _TCMSG.unpack_from(reply)
            if index == self._index:
                found = attributes(reply[_TCMSG.size :])
                kind, options = text(found[_KIND]), found.get(_OPTIONS, b"")
                settings = b"".join(attribute(each, found[each]) for each in _SETTINGS if each in found)
                yield Entry(thing, kind, handle, above, options, info * (thing == "filter"), settings)

    def traffic(self, qdisc: int) -> dict[int, Traffic]:
        """The counters of all classes of a qdisc, by their handles."""
        request = Message(_NEW["class"] + _GET, DUMP, _TCMSG.pack(self._index, 0, qdisc, 0))
        found = {}
        for reply in self._do("list each class", request):
            sent, packets, _, backlog = _STATS_LAYOUT.unpack_from(attributes(reply[_TCMSG.size :])[_STATS])
            found[_TCMSG.unpack_from(reply)[1]] = Traffic(sent, packets, backlog)
        return found

    def qdisc(self, handle: int) -> QdiscState:
        # A dump would list the qdiscs of every port of a switch.
        request = Message(_NEW["qdisc"] + _GET, ECHO | ACK, _TCMSG.pack(self._index, handle, 0, 0))
        try:
            found = attributes(self.ask(request)[0][_TCMSG.size :])
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENODEV):
                raise RunError("something removed the HTB tree of a port") from error
            raise
        counters = _STATS_LAYOUT.unpack_from(found.get(_STATS, bytes(_STATS_LAYOUT.size)))
        own = attributes(found.get(_MORE_STATS, b"")).get(_OWN_STATS, b"")
        return QdiscState._make((text(found[_KIND]), found.get(_OPTIONS, b""), *counters, own))

    def _do(self, action: str, request: Message) -> list[bytes]:
        try:
            return self.ask(request)
        except OSError as error:
            raise RunError(f"the kernel refused to {action}: {error.strerror or error}") from error

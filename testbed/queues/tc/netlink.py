"""Talks netlink to the kernel, to set and list the qdiscs, classes and filters of an interface.

Their options stay encoded here. pyroute2 is not used: it cannot encode fq or bfifo, misreads u32 keys, and is too
slow to sample every port ten times a second.
"""

import errno
import os
import socket
import struct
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


def _aligned(size: int) -> int:
    return (size + 3) & ~3


ROOT = 0xFFFF_FFFF

_NEW = {"qdisc": 36, "class": 40, "filter": 44}
_DELETE, _GET = 1, 2
_TCMSG = struct.Struct("4xiIII")
_KIND, _OPTIONS, _STATS = 1, 2, 3
_SETTINGS = (8, 11, 14)  # a size table, a filter's chain, and a block that is shared with other interfaces
_STATS_LAYOUT = struct.Struct("QII16xI")

Thing = Literal["qdisc", "class", "filter"]


class Item(NamedTuple):
    handle: int
    kind: str
    options: bytes
    sent_bytes: int = 0
    sent_packets: int = 0
    drops: int = 0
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


class Tc:
    """The traffic control of one interface, in the network namespace of the thread that made this."""

    def __init__(self, interface: str) -> None:
        self._index = socket.if_nametoindex(interface)
        self._netlink = Netlink(socket.NETLINK_ROUTE)

    def close(self) -> None:
        self._netlink.close()

    def put(
        self, thing: Thing, kind: str, handle: int, parent: int, options: bytes, *, new: bool, info: int = 0
    ) -> None:
        flags = CREATE | EXCLUSIVE if new else 0
        body = _TCMSG.pack(self._index, handle, parent, info) + attribute(_KIND, kind)
        body += attribute(_OPTIONS, options) if options else b""
        self._ask(f"{'add' if new else 'change'} a {kind} {thing}", Message(_NEW[thing], flags | ACK, body))

    def make(self, entry: Entry) -> None:
        """Add an entry. A qdisc takes the place of the one that the kernel has put there."""
        flags = CREATE | (REPLACE if entry.thing == "qdisc" else EXCLUSIVE) | ACK
        body = _TCMSG.pack(self._index, entry.handle, entry.parent, entry.info) + attribute(_KIND, entry.kind)
        body += (attribute(_OPTIONS, entry.options) if entry.options else b"") + entry.settings
        self._ask(f"add a {entry.kind} {entry.thing}", Message(_NEW[entry.thing], flags, body))

    def delete(self, thing: Thing, handle: int, parent: int, *, info: int = 0) -> None:
        body = _TCMSG.pack(self._index, handle, parent, info)
        self._ask(f"delete a {thing}", Message(_NEW[thing] + _DELETE, ACK, body))

    def delete_root(self, handle: int) -> None:
        self.delete("qdisc", handle, ROOT)

    def entries(self, thing: Thing, parent: int = 0) -> Iterator[Entry]:
        request = Message(_NEW[thing] + _GET, DUMP, _TCMSG.pack(self._index, 0, parent, 0))
        for reply in self._ask(f"list each {thing}", request):
            index, handle, above, info = _TCMSG.unpack_from(reply)
            if index == self._index:
                item, found = _item(reply), attributes(reply[_TCMSG.size :])
                settings = b"".join(attribute(kind, found[kind]) for kind in _SETTINGS if kind in found)
                yield Entry(thing, item.kind, handle, above, item.options, info * (thing == "filter"), settings)

    def qdisc(self, handle: int) -> Item:
        # A dump would list the qdiscs of every port of a switch.
        request = Message(_NEW["qdisc"] + _GET, ECHO | ACK, _TCMSG.pack(self._index, handle, 0, 0))
        try:
            return _item(self._netlink.ask(request)[0])
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENODEV):
                raise RunError("something removed the HTB tree of a port") from error
            raise

    def dump(self, thing: Literal["class", "filter"], parent: int) -> list[Item]:
        request = Message(_NEW[thing] + _GET, DUMP, _TCMSG.pack(self._index, 0, parent, 0))
        return [_item(reply) for reply in self._ask(f"list each {thing}", request)]

    def _ask(self, action: str, request: Message) -> list[bytes]:
        try:
            return self._netlink.ask(request)
        except OSError as error:
            raise RunError(f"the kernel refused to {action}: {error.strerror or error}") from error


def _item(reply: bytes) -> Item:
    found = attributes(reply[_TCMSG.size :])
    stats = _STATS_LAYOUT.unpack_from(found[_STATS]) if _STATS in found else ()
    return Item(_TCMSG.unpack_from(reply)[1], found[_KIND].rstrip(b"\0").decode(), found.get(_OPTIONS, b""), *stats)

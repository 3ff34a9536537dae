"""Looks up a network interface and what depends on it. Nothing here changes one or needs a privilege."""

import socket
import struct
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from testbed.core.errors import InputError, RunError, suggest
from testbed.queues.tc import netlink
from testbed.queues.tc.netlink import Message, Netlink, attributes

LINK, _LINK_TYPE = struct.Struct("4xi8x"), struct.Struct("2xHi")
_ADDRESS, _ROUTE, _NEXT_HOP = struct.Struct("4xI"), struct.Struct("BB5xB4x"), struct.Struct("H2xi")
# The numbers are those of linux/rtnetlink.h and linux/if_link.h.
_GET_LINK, _GET_ADDRESS, _GET_ROUTE = 18, 22, 26
NAME, MTU, LINK_INFO, SEND_QUEUES = 3, 4, 18, 31
_LOWER, _MASTER, _OTHER_NAMESPACE, _GSO_BYTES = 5, 10, 37, 41
_LOCAL = 2
_OUTPUT, _MULTIPATH, _UNICAST = 4, 9, 1
_SO_NETNS_COOKIE = 71
_LINK_FLAGS, _LOWER_UP = struct.Struct("8xI"), 0x10000
_VLAN = "vlan"
_ETHERNET_TYPES = (1, 772)  # of linux/if_arp.h. Loopback has Ethernet's header too


class Interface(NamedTuple):
    name: str
    number: int
    mtu: int
    gso_bytes: int
    send_queues: int

    def address(self) -> str | None:
        """The interface's first IPv4 address."""
        for reply in _dump(_GET_ADDRESS, _ADDRESS):
            if reply[0] == socket.AF_INET and _ADDRESS.unpack_from(reply)[0] == self.number:
                return socket.inet_ntoa(attributes(reply[_ADDRESS.size :])[_LOCAL])
        return None

    def is_ethernet(self) -> bool:
        """Whether its frames are Ethernet's. Tunnels and IP over InfiniBand frame their packets otherwise."""
        links = map(_LINK_TYPE.unpack_from, _dump(_GET_LINK, LINK))
        return any(number == self.number and kind in _ETHERNET_TYPES for kind, number in links)

    def has_carrier(self) -> bool:
        """Whether it is up and has a link. Raise RunError if the interface is gone."""
        with closing(Netlink(socket.NETLINK_ROUTE)) as kernel:
            try:
                (reply,) = kernel.ask(Message(_GET_LINK, netlink.ACK, LINK.pack(self.number)))
            except OSError as error:
                raise RunError(f"{self.name} is gone: {error.strerror}") from None
        return bool(_LINK_FLAGS.unpack_from(reply)[0] & _LOWER_UP)

    def vlans(self) -> list[str]:
        """Name this namespace's VLANs whose tagged packets leave through it, also by way of a bond or a bridge."""
        links = _links()
        tagging = (number for number, link in links.items() if _kind(link) == _VLAN and number != self.number)
        return [netlink.text(links[each][NAME]) for each in tagging if self.number in _beneath(links, {each})]

    def carries_default_route(self) -> bool:
        """Tell whether a default route of any table or family uses it, also through a bond, a bridge or a VLAN."""
        return self.number in _beneath(_links(), set(_default_outputs()))


def find(name: str) -> Interface:
    known = {netlink.text(link[NAME]): (at, link) for at, link in _links().items()}
    if name not in known:
        raise InputError(f"this host has no interface {name!r}. {suggest(name, known)}")
    number, link = known[name]
    return Interface(name, number, *(_number(link, kind) for kind in (MTU, _GSO_BYTES, SEND_QUEUES)))


def namespace_id() -> str:
    """Return an id that tells this network namespace from the others of this boot."""
    try:
        with socket.socket(socket.AF_UNIX) as asking:
            return str(netlink.number(asking.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8)))
    except OSError:  # before Linux 5.14. Unlike the cookie, this may be used again
        return f"inode{Path('/proc/thread-self/ns/net').stat().st_ino}"


def _default_outputs() -> Iterator[int]:
    for reply in _dump(_GET_ROUTE, _ROUTE):
        family, prefix_bits, kind = _ROUTE.unpack_from(reply)
        # A VPN overrides the default route with its two halves.
        if family in (socket.AF_INET, socket.AF_INET6) and prefix_bits <= 1 and kind == _UNICAST:
            found = attributes(reply[_ROUTE.size :])
            if _OUTPUT in found:
                yield _number(found, _OUTPUT)
            hops = found.get(_MULTIPATH, b"")
            while hops:
                size, number = _NEXT_HOP.unpack_from(hops)
                yield number
                hops = hops[size:]


def _beneath(links: dict[int, dict[int, bytes]], carrying: set[int]) -> set[int]:
    """Return these interfaces, and all through which their packets leave."""
    beneath = {number for number, link in links.items() if _number(link, _MASTER) in carrying}
    beneath |= {_lower(links[number]) for number in carrying & links.keys()} - {0}
    return carrying if beneath <= carrying else _beneath(links, carrying | beneath)


def _kind(link: dict[int, bytes]) -> str:
    return netlink.text(attributes(link.get(LINK_INFO, b"")).get(1, b""))


def _lower(link: dict[int, bytes]) -> int:
    """Return the number of the interface beneath a link. A veth names its peer in the same attribute."""
    return 0 if _kind(link) == "veth" or _OTHER_NAMESPACE in link else _number(link, _LOWER)


def _links() -> dict[int, dict[int, bytes]]:
    return {LINK.unpack_from(reply)[0]: attributes(reply[LINK.size :]) for reply in _dump(_GET_LINK, LINK)}


def _dump(kind: int, header: struct.Struct) -> list[bytes]:
    with closing(Netlink(socket.NETLINK_ROUTE)) as kernel:
        return kernel.ask(Message(kind, netlink.DUMP, bytes(header.size)))


def _number(found: dict[int, bytes], kind: int) -> int:
    return netlink.number(found.get(kind, b""))

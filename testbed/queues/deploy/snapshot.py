"""Copies whatever tree of qdiscs, classes and filters an interface has, and puts it back.

The kernel mostly accepts what it has dumped. Whether it does so for a given tree is tried beforehand, on a spare
interface in a namespace of its own.
"""

import operator
import socket
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from testbed.core import linux
from testbed.core.errors import RunError
from testbed.queues.deploy.interface import LINK, LINK_INFO, MTU, NAME, SEND_QUEUES, Interface
from testbed.queues.tc import netlink, options
from testbed.queues.tc.netlink import ROOT, Entry, Message, Netlink, Tc, attribute, attributes, number

Snapshot = Sequence[Entry]
"""An interface's tree, each entry after those that it needs. The kernel's own qdiscs have no handle."""

_MAJOR = 0xFFFF_0000
_NEW_LINK = 16
_HTB_INIT = 2
_U32_HASH, _U32_COUNTERS, _U32_FLAGS = 2, 9, 11
_U32_NODE, _U32_OWN_TABLES, _U32_SKIP_FLAGS = 0xFFF, 0x800 << 20, 0x3
_CODEL_TIMES = {"fq_codel": {1, 3, 7}, "codel": {1, 3, 5}}
_CAKE_NAT = 11
_SFQ_LIMIT_AND_FLOWS = struct.Struct("8xI4xI")
_SPARE = "spare"


def take(interface: str) -> Snapshot:
    """Copy an interface's tree. Ingress and clsact qdiscs hang beside the root, and are no part of it."""
    with closing(Tc(interface)) as tc:
        qdiscs = sorted(tc.entries("qdisc"))
        return [entry for root in qdiscs if root.parent == ROOT for entry in _below(tc, root, qdiscs)]


def is_default(snapshot: Snapshot) -> bool:
    return not any(entry.handle for entry in snapshot)


def kinds(snapshot: Snapshot) -> tuple[str, ...]:
    """Return the kinds of a snapshot's qdiscs, the root's first. An interface that has never been up has none."""
    return tuple(dict.fromkeys(entry.kind for entry in snapshot if entry.thing == "qdisc")) or ("noop",)


def same(first: Snapshot, second: Snapshot) -> bool:
    """Compare two snapshots without the kernel's own qdiscs, as it chooses those anew."""
    return [entry for entry in first if entry.handle] == [entry for entry in second if entry.handle]


def clear(interface: str) -> None:
    """Remove an interface's root qdisc. The kernel then puts its default there."""
    with closing(Tc(interface)) as tc:
        for root in [entry for entry in tc.entries("qdisc") if entry.parent == ROOT and entry.handle]:
            tc.delete("qdisc", root.handle, ROOT)


def restore(interface: str, snapshot: Snapshot) -> None:
    clear(interface)
    with closing(Tc(interface)) as tc:
        for entry in snapshot:
            if entry.handle:
                # A qdisc takes the place of the one that the kernel has put there.
                tc.put("replace" if entry.thing == "qdisc" else "add", entry)
    if not same(take(interface), snapshot):
        raise RunError("the tree that was read back is not the one that was saved")


def why_not_restorable(interface: Interface, snapshot: Snapshot) -> str | None:
    with ThreadPoolExecutor(1) as thread:  # the namespace ends with it
        try:
            thread.submit(_rehearse, interface, snapshot).result()
        except (OSError, RunError) as error:
            return str(error)
    return None


def _rehearse(like: Interface, snapshot: Snapshot) -> None:
    linux.unshare(linux.CLONE_NEWNET)
    body = LINK.pack(0) + attribute(NAME, _SPARE) + attribute(LINK_INFO, attribute(1, "veth"))
    body += attribute(MTU, struct.pack("I", min(like.mtu, 0xFFFF)))
    body += attribute(SEND_QUEUES, struct.pack("I", like.send_queues))
    with closing(Netlink(socket.NETLINK_ROUTE)) as kernel:
        kernel.ask(Message(_NEW_LINK, netlink.CREATE | netlink.ACK, body))
    restore(_SPARE, snapshot)


def _below(tc: Tc, qdisc: Entry, qdiscs: Sequence[Entry]) -> Iterator[Entry]:
    yield _settable(qdisc)
    if qdisc.handle:
        # A class without options is one that its qdisc makes by itself.
        classes = {each.handle: each for each in tc.entries("class", qdisc.handle) if each.options}

        def depth(entry: Entry) -> int:
            return 1 + depth(classes[entry.parent]) if entry.parent in classes else 0

        yield from sorted(classes.values(), key=lambda entry: (depth(entry), entry.handle))
        for parent in (qdisc.handle, *sorted(classes)):
            filters = (entry for entry in tc.entries("filter", parent) if entry.parent == parent and entry.handle)
            yield from (_settable(entry) for entry in filters if not _is_own_table(entry))
    for child in qdiscs:
        if child is not qdisc and child.parent != ROOT and child.parent & _MAJOR == qdisc.handle:
            yield from _below(tc, child, qdiscs) if child.handle else (child,)


def _is_own_table(entry: Entry) -> bool:
    """Tell a hash table that u32 made itself. It makes one for each priority, and numbers them as it goes."""
    return entry.kind == "u32" and entry.handle >= _U32_OWN_TABLES and not entry.handle & _U32_NODE


def _settable(entry: Entry) -> Entry:
    """Return an entry as the kernel must be asked for it, which is not quite as the kernel dumps it."""
    found, handle = attributes(entry.options), entry.handle
    if entry.kind == "htb":
        _, divisor, default_minor = struct.unpack_from("III", found[_HTB_INIT])
        found |= attributes(options.htb_root(default_minor, divisor))
    elif entry.kind == "u32":
        found.pop(_U32_COUNTERS, None)
        if _U32_FLAGS in found:
            found[_U32_FLAGS] = struct.pack("I", number(found[_U32_FLAGS]) & _U32_SKIP_FLAGS)
        if handle >= _U32_OWN_TABLES:
            found.pop(_U32_HASH, None)
            handle &= _U32_NODE
    elif entry.kind in _CODEL_TIMES:  # rounded down to microseconds on the way out, and to ticks on the way in
        for time in _CODEL_TIMES[entry.kind] & found.keys():
            found[time] = struct.pack("I", number(found[time]) + 1)
    elif entry.kind == "cake" and not any(found.get(_CAKE_NAT, b"")):
        found.pop(_CAKE_NAT, None)  # a kernel without conntrack refuses even to turn it off
    elif entry.kind == "sfq" and operator.lt(*_SFQ_LIMIT_AND_FLOWS.unpack_from(entry.options)):
        # That is the default limit, which would cap the flows if it were asked for.
        return entry._replace(options=entry.options[:8] + bytes(4) + entry.options[12:])
    else:
        return entry
    return entry._replace(handle=handle, options=b"".join(attribute(*pair) for pair in found.items()))

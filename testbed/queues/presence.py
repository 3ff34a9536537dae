"""Look for a queue on an interface, without changing anything or needing a privilege."""

import fcntl
import socket
import struct
from collections.abc import Container, Sequence
from contextlib import suppress

from testbed.errors import RunError
from testbed.queues.base import Queue, Seen
from testbed.queues.htb import open_htb
from testbed.queues.tree import Leaf, Shaper
from testbed.spec.scaling import Scaling

_SIOCGIFADDR = 0x8915


def interface_with(addresses: Container[str]) -> str:
    """The one whose first IPv4 address is among these, or else an empty name."""
    with socket.socket() as asking:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                reply = fcntl.ioctl(asking, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                own = socket.inet_ntoa(reply[20:24])
                if own in addresses or (own == "127.0.0.1" and "127.0.1.1" in addresses):
                    return name
    return ""


def is_on(queue: Queue, interface: str, *, learnt: bool) -> bool:
    """With `learnt`, a queue that watches flows must also have ranked some, in its own way."""
    wanted = queue.qdisc(Shaper(rate_bps=1e9, buffer_bytes=2**20), Scaling())
    try:
        with open_htb(interface) as htb:
            htb.qdisc = wanted
            state = htb.read()
    except (OSError, RunError, LookupError, ValueError, TypeError, struct.error):  # it is somebody else's tree
        return False
    if wanted and (not state.qdisc or state.qdisc.kind != wanted.kind):
        return False
    if queue.watches and not learnt:
        return True
    flows = [leaf.flow for leaf in state.leaves if leaf.flow]
    port = Seen(jobs=max(1, sum(leaf.job is not None for leaf in state.leaves)))
    return bool(flows) == queue.watches and _outline(queue.leaves(flows, port)) == _outline(state.leaves)


def _outline(leaves: Sequence[Leaf]) -> list[tuple[object, ...]]:
    return [(leaf.flow, leaf.mark, leaf.job is None, leaf.level) for leaf in leaves]

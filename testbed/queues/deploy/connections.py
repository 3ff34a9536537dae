"""What a real host tells of its TCP connections: by their packets, and by their sockets where it has those."""

import errno
import socket
import struct
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from testbed.queues.deploy.interface import Interface
from testbed.queues.deploy.selection import Selection
from testbed.queues.tc import bpf, netlink
from testbed.queues.tc.bpf import DROP, PASS, HeaderRing, Instruction
from testbed.queues.tc.netlink import Message, Netlink
from testbed.queues.tc.sniffer import BULK
from testbed.schema.queue_tree import Flow

_HEADERS = struct.Struct("!4s4sHHI5xB")
_FLAGS_AT, _FIN, _SYN, _RST = 47, 0x1, 0x2, 0x4
_ENDS = _FIN | _SYN | _RST
"""A SYN shows that an earlier connection between the same ports has ended, even if that went unheard."""
# The numbers are those of linux/sock_diag.h, linux/inet_diag.h and net/tcp_states.h.
_NETLINK_SOCK_DIAG, _BY_FAMILY = 4, 20
_ESTABLISHED, _CLOSE_WAIT, _LISTEN = 1, 8, 10
_ANY_COOKIE = b"\xff" * 8


class Packet(NamedTuple):
    flow: Flow
    reach: int | None
    """How far into the flow its data goes, in TCP's sequence numbers plus its headers. None if the flow ends."""


class Tap(HeaderRing):
    """Hears the data that selected flows send, unless they are muted, and hears them end."""

    def __init__(self, interface: Interface, selection: Selection) -> None:
        self._head = [
            *bpf.drop_unless(*bpf.PLAIN_TCP),
            # Of what arrives, only a reset ends a flow that leaves.
            *(Instruction(bpf.LOAD_WORD, bpf.PACKET_TYPE), Instruction(bpf.IF_EQUAL, bpf.OUTGOING, skip_if_true=4)),
            *(*_pass_if_flagged(_RST), DROP),
            *selection.drop_others(),
            *_pass_if_flagged(_ENDS),
            *bpf.drop_unless(BULK),
        ]
        super().__init__([*self._head, PASS], interface.name)

    def mute(self, flows: Sequence[Flow]) -> None:
        # The old program is charged to the socket until the new one is in place, and two long ones may not fit.
        self.filter([*self._head, PASS])
        self.filter([*self._head, *bpf.pass_unless_among(flows)])

    def packets(self) -> Iterator[Packet]:
        # A link that goes down leaves an error on the socket, which hears again once the link is up.
        self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        for length, headers in self.frames():
            source, target, source_port, target_port, sequence, flags = _HEADERS.unpack(headers)
            flow = Flow.unpacked(source, target, source_port, target_port)
            yield Packet(flow, None if flags & _ENDS else sequence + length)
            if flags & _RST:
                yield Packet(Flow.unpacked(target, source, target_port, source_port), None)


def _pass_if_flagged(flags: int) -> list[Instruction]:
    return [Instruction(bpf.LOAD_BYTE, _FLAGS_AT), Instruction(bpf.IF_ANY_BIT, flags, skip_if_false=1), PASS]


class Sockets(Netlink):
    """Looks up single sockets, which costs the same however many the host has."""

    def __init__(self, interface: Interface) -> None:
        self._index = interface.number
        super().__init__(_NETLINK_SOCK_DIAG)

    def state(self, flow: Flow) -> Literal["open", "closed", "absent"]:
        """A flow that is forwarded, as a container's, has no socket here. Nor has one that was reset."""
        ends = socket.inet_aton(flow.source), socket.inet_aton(flow.target)
        request = struct.pack("BB6x", socket.AF_INET, socket.IPPROTO_TCP)
        request += struct.pack("!HH16s16s", flow.source_port, flow.target_port, *ends)
        request += struct.pack("I", self._index) + _ANY_COOKIE
        try:
            state = self.ask(Message(_BY_FAMILY, netlink.ACK, request))[0][1]
        except OSError as error:
            if error.errno != errno.ENOENT:
                raise
            return "absent"
        if state == _LISTEN:  # the kernel falls back to the socket that would accept such a connection
            return "absent"
        return "open" if state in (_ESTABLISHED, _CLOSE_WAIT) else "closed"

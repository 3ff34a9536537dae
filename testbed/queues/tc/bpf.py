"""Classic BPF programs that choose TCP packets, and a ring that gets the headers of those which they pass.

Neither needs a privilege beyond the namespace.

A program must be short. The kernel converts it to eBPF, and charges 8 bytes for each instruction to the socket's
`net.core.optmem_max`, while the program that it replaces is still charged. Before Linux 6.8 that limit is 20,480
bytes, which leaves under five instructions for each of 256 flows. Comparing a flow's three words in turn takes
eight or more, and a load from the packet takes about ten.

So each packet's flow is first mixed into a 32-bit key, from which the ports follow if the addresses are given. A
known flow then takes four instructions: one compares the key, two load the flow's addresses into the registers, and
one jumps to shared code that compares those with the packet's. All 96 bits are thus compared, and no new flow can
pass for a known one.
"""

import mmap
import socket
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from testbed.core import linux
from testbed.schema.queue_tree import Flow

_TPACKET_V2, _STATUS_USER = 1, 1
_FRAMES, _FRAME_BYTES = 4096, 128
_SOURCE_AT, TARGET_AT, PORTS_AT, _HEADERS_END = 26, 30, 34, 48
PACKET_TYPE = 0xFFFFF000 + 4
OUTGOING = 4
LOAD_WORD, LOAD_HALF, LOAD_BYTE, LOAD_LENGTH = 0x20, 0x28, 0x30, 0x80
_SET_A, _SET_X, _STORE, _RECALL, _RECALL_X, A_TO_X = 0x00, 0x01, 0x02, 0x60, 0x61, 0x07
_ADD_X, _MULTIPLY, _SHIFT_RIGHT = 0x0C, 0x24, 0x74
_JUMP, IF_EQUAL, _IF_EQUALS_X, IF_GREATER, IF_ANY_BIT, _RETURN = 0x05, 0x15, 0x1D, 0x25, 0x45, 0x06
_SOURCE, _TARGET, _SPARE = range(3)
"""The cells of the program's memory."""
_MIXERS = (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2E)


class HeaderRing(linux.PacketRing):
    """The headers that a program passes on one interface, in the network namespace of the thread that made this."""

    def __init__(self, program: linux.Program, interface: str) -> None:
        self._next_frame = 0
        # A ring holds headers alone. A socket's own buffer counts whole packets, so a few of one new
        # flow would fill it and hide the next.
        layout = mmap.PAGESIZE, _FRAMES * _FRAME_BYTES // mmap.PAGESIZE, _FRAME_BYTES, _FRAMES
        super().__init__(program, _TPACKET_V2, layout, interface)

    def fileno(self) -> int:
        return self.socket.fileno()

    def frames(self) -> Iterator[tuple[int, bytes]]:
        """Take a ringful of frames at most: each one's length, and its bytes from the addresses to TCP's flags."""
        for _ in range(_FRAMES):
            frame = self._next_frame * _FRAME_BYTES
            status, length, _, packet = struct.unpack_from("IIIH", self.memory, frame)
            if not status & _STATUS_USER:
                return
            headers = self.memory[frame + packet + _SOURCE_AT : frame + packet + _HEADERS_END]
            struct.pack_into("I", self.memory, frame, 0)
            self._next_frame = (self._next_frame + 1) % _FRAMES
            yield length, headers


class Instruction(NamedTuple):
    code: int
    constant: int = 0
    skip_if_true: int = 0
    skip_if_false: int = 0


class _Words(NamedTuple):
    source: int
    target: int
    ports: int

    def key(self, mixer: int) -> int:
        return ((self.source * mixer + self.target) * mixer + self.ports) % 2**32


Condition = tuple[int, int, int, int]
"""A load and its offset, then a test and its value."""
PLAIN_TCP: Sequence[Condition] = (
    (LOAD_HALF, 12, IF_EQUAL, 0x0800),  # IPv4
    (LOAD_BYTE, 14, IF_EQUAL, 0x45),  # without options
    (LOAD_BYTE, 23, IF_EQUAL, socket.IPPROTO_TCP),
)
DROP, PASS = Instruction(_RETURN, 0), Instruction(_RETURN, _HEADERS_END)
_COMPARE_ADDRESSES = (
    *(Instruction(_STORE, _SPARE), Instruction(_RECALL, _SOURCE), Instruction(_IF_EQUALS_X, skip_if_false=4)),
    *(Instruction(_RECALL_X, _SPARE), Instruction(_RECALL, _TARGET), Instruction(_IF_EQUALS_X, skip_if_false=1)),
    DROP,
    PASS,
)


def pass_unless_among(known: Sequence[Flow]) -> list[Instruction]:
    """Return the end of a program, which passes a TCP packet unless its flow is known."""
    flows = [
        _Words(_word(each.source), _word(each.target), each.source_port << 16 | each.target_port) for each in known
    ]
    # Of two known flows with the same key, the second would keep reaching user space.
    mixer = max(_MIXERS, key=lambda mixer: len({flow.key(mixer) for flow in flows}))
    return [*_store_flow(mixer), *_look_up(flows, mixer), *_COMPARE_ADDRESSES]


def drop_unless(*conditions: Condition) -> list[Instruction]:
    steps = []
    for load, offset, test, value in conditions:
        steps += [Instruction(load, offset), Instruction(test, value, skip_if_true=1), DROP]
    return steps


def _store_flow(mixer: int) -> list[Instruction]:
    """Return code that stores the packet's addresses, and leaves its key in A, as `_Words.key` computes it."""
    mix = [Instruction(_MULTIPLY, mixer), Instruction(A_TO_X)]
    return [
        *(Instruction(LOAD_WORD, _SOURCE_AT), Instruction(_STORE, _SOURCE), *mix),
        *(Instruction(LOAD_WORD, TARGET_AT), Instruction(_STORE, _TARGET), Instruction(_ADD_X), *mix),
        *(Instruction(LOAD_WORD, PORTS_AT), Instruction(_ADD_X)),
    ]


def _look_up(flows: Sequence[_Words], mixer: int) -> list[Instruction]:
    """Return code that passes the packet, or ends with the addresses of the flow that has its key in X and A.

    A comparison with a constant whose top bit is set takes a second instruction. So even and odd keys have a list
    each, which compares the other 31 bits.
    """

    def keys_ending_in(bit: int, beyond: int) -> list[Instruction]:
        own = [flow for flow in flows if flow.key(mixer) % 2 == bit]
        steps = [Instruction(_SHIFT_RIGHT, 1)]
        for position, flow in enumerate(own, 1):
            steps += [
                Instruction(IF_EQUAL, flow.key(mixer) >> 1, skip_if_false=3),
                Instruction(_SET_X, flow.source),
                Instruction(_SET_A, flow.target),
                Instruction(_JUMP, 4 * (len(own) - position) + 1 + beyond),
            ]
        return [*steps, PASS]

    even = keys_ending_in(0, beyond=0)
    odd = keys_ending_in(1, beyond=len(even))
    return [Instruction(IF_ANY_BIT, 1, skip_if_true=1), Instruction(_JUMP, len(odd)), *odd, *even]


def _word(address: str) -> int:
    return int.from_bytes(socket.inet_aton(address))

"""Finds the flows that carry bulk data out of an interface, from packets alone.

The kernel passes on the headers of outgoing bulk TCP packets unless their flow is known. Once all flows are known,
nothing reaches user space.
"""

import os
import socket
import struct
from collections.abc import Sequence

from testbed.core.errors import RunError
from testbed.queues.tc import bpf
from testbed.schema.queue_tree import Flow

BULK_BYTES = 270
"""Longer frames are data. ACKs, and up to four of gloo's 48-byte control messages, are not."""
BULK: bpf.Condition = (bpf.LOAD_LENGTH, 0, bpf.IF_GREATER, BULK_BYTES)
MAX_FLOWS = 256


class Sniffer(bpf.HeaderRing):
    """Watches one interface of an emulation for new flows."""

    def __init__(self, interface: str) -> None:
        self.flows: list[Flow] = []
        """The known flows, in the order in which they first carried bulk data."""
        super().__init__(program(self.flows), interface)

    def read(self) -> None:
        """Add the flows of all waiting packets to `flows`."""
        if code := self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code))
        for _, headers in self.frames():
            flow = Flow.unpacked(*struct.unpack_from("!4s4sHH", headers))
            if flow not in self.flows:
                if len(self.flows) == MAX_FLOWS:
                    raise RunError(f"more than {MAX_FLOWS} flows carried data")
                self.flows.append(flow)
                self.filter(program(self.flows))

    def forget(self) -> None:
        """Forget all flows, so that each counts as new when it next carries data."""
        self.flows = []
        self.filter(program(self.flows))


def program(known: Sequence[Flow]) -> list[bpf.Instruction]:
    """Return the BPF program that passes bulk packets of all but the known flows."""
    outgoing = (bpf.LOAD_WORD, bpf.PACKET_TYPE, bpf.IF_EQUAL, bpf.OUTGOING)
    return [*bpf.drop_unless(outgoing, BULK, *bpf.PLAIN_TCP), *bpf.pass_unless_among(known)]

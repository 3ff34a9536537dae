"""Find the flows that carry bulk data out of an interface, from packets alone.

A classic BPF filter, which needs no privilege beyond the namespace, passes only the first packets
of a flow that is not yet known. Once all are known, nothing reaches user space.
"""

import ctypes
import mmap
import os
import socket
import struct
from collections.abc import Container

from testbed import linux
from testbed.errors import RunError
from testbed.queues import flow_filter
from testbed.queues.tree import Flow

MAX_FLOWS = 256

_ETH_P_ALL = 0x0003
_SO_ATTACH_FILTER = 26
_SOL_PACKET, _PACKET_RX_RING, _PACKET_VERSION, _TPACKET_V2, _STATUS_USER = 263, 5, 10, 1, 1
_FRAMES, _FRAME_BYTES = 4096, 128


class Sniffer:
    """Opens its socket in the calling thread's network namespace."""

    def __init__(self, interface: str) -> None:
        self.flows: list[Flow] = []
        """In the order in which they first carried bulk data."""
        self._next_frame = 0
        self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
        try:
            self._attach_filter()
            # A ring holds headers alone. A socket's own buffer counts whole packets, so a few of one new
            # flow would fill it and hide the next.
            self._socket.setsockopt(_SOL_PACKET, _PACKET_VERSION, _TPACKET_V2)
            size = _FRAMES * _FRAME_BYTES
            layout = struct.pack("IIII", mmap.PAGESIZE, size // mmap.PAGESIZE, _FRAME_BYTES, _FRAMES)
            linux.set_socket_option(self._socket.fileno(), _SOL_PACKET, _PACKET_RX_RING, layout)
            self._socket.bind((interface, _ETH_P_ALL))
            self._ring = mmap.mmap(self._socket.fileno(), size)
        except OSError:
            self._socket.close()
            raise

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._ring.close()
        self._socket.close()

    def read(self) -> None:
        """Add the flows of all waiting packets to `flows`."""
        if code := self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code))
        while True:
            frame = self._next_frame * _FRAME_BYTES
            status, _, _, packet = struct.unpack_from("IIIH", self._ring, frame)
            if not status & _STATUS_USER:
                return
            addresses = struct.unpack_from("!4s4sHH", self._ring, frame + packet + flow_filter.SOURCE_AT)
            struct.pack_into("I", self._ring, frame, 0)
            self._next_frame = (self._next_frame + 1) % _FRAMES
            flow = Flow.unpacked(*addresses)
            if flow not in self.flows:
                if len(self.flows) == MAX_FLOWS:
                    raise RunError(f"more than {MAX_FLOWS} flows carried data")
                self.flows.append(flow)
                self._attach_filter()

    def forget(self, flows: Container[Flow]) -> None:
        """Each counts as new when it next carries data."""
        self.flows = [flow for flow in self.flows if flow not in flows]
        self._attach_filter()

    def _attach_filter(self) -> None:
        program = flow_filter.program(self.flows)
        code = ctypes.create_string_buffer(b"".join(step.packed() for step in program))
        header = struct.pack("HP", len(program), ctypes.addressof(code))
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, header)

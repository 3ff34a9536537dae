"""Record the first bytes of every packet that a host sends.

The kernel fills a ring of blocks in memory without waking anyone. While the ranks run, the recorder only copies
those blocks, and it makes the pcap file afterwards.
"""

import heapq
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager

from testbed.core import linux
from testbed.core.errors import MachineError
from testbed.schema.capture import Capture

WHOLE_BYTES = 512
"""Packets up to this length are kept whole, as they may be several of gloo's control messages."""
HEAD_BYTES = 162
"""The bytes kept of a longer packet: the headers of Ethernet, IP and TCP, and two of gloo's."""
BLOCK_TIMEOUT_S = 0.1
"""The kernel hands a block over when it is full, or after one to two times this long."""

_STATISTICS, _TPACKET_V3 = 6, 2
_BLOCK_BYTES, _BLOCKS, _FRAME_BYTES = 2**17, 32, 2**11
_BLOCK = struct.Struct("8xIIII")
"""A block's header: whether the block is ours, its packets, the first packet's offset, and its length."""
_STATUS_AT = 8
_FRAME = struct.Struct("IIIII4xH")
"""A frame's header: the way to the next frame, seconds, nanoseconds, bytes captured, length and offset."""
_ETHERNET_ONLY = ((0x28, 0xFFFFF000 + 28, 0, 0), (0x15, 1, 0, 5))  # which leaves out the loopback
_OUTGOING_ONLY = ((0x20, 0xFFFFF000 + 4, 0, 0), (0x15, 4, 0, 3))
_BY_LENGTH = ((0x80, 0, 0, 0), (0x25, WHOLE_BYTES, 2, 0), (0x06, WHOLE_BYTES, 0, 0))
_DROP, _KEEP_HEAD = (0x06, 0, 0, 0), (0x06, HEAD_BYTES, 0, 0)
_FILTER = (*_ETHERNET_ONLY, *_OUTGOING_ONLY, *_BY_LENGTH, _DROP, _KEEP_HEAD)
_RECORD = struct.Struct("<IIII")
_FILE_HEADER = struct.pack("<IHHiIII", 0xA1B23C4D, 2, 4, 0, 0, WHOLE_BYTES, 1)
_DRAIN_S = 0.05
_CHUNK_BYTES = 2**20
_FRAME_EXCESS_BYTES = 74
"""A packet takes at most this much more in a ring than in the file, apart from each block's own header."""
_BLOCK_HEADER_BYTES = 48


@contextmanager
def recording(namespaces: Iterable[str], limit_bytes: int) -> Iterator["Recorder"]:
    """Record what the hosts with these network namespaces send, while the block lasts."""
    with ExitStack() as cleanup:
        rings = []
        try:
            for namespace in namespaces:
                with linux.in_network(namespace):
                    rings.append(cleanup.enter_context(closing(Ring())))
        except OSError as error:
            raise MachineError(f"this machine refuses a packet socket ({error}): leave out --capture") from None
        yield cleanup.enter_context(closing(Recorder(rings, limit_bytes)))


class Recorder:
    """The recorder drains the rings on a thread of its own, until it is closed."""

    def __init__(self, rings: Iterable["Ring"], limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._blocks: dict[Ring, list[bytes]] = {ring: [] for ring in rings}
        self._taken = self._kept_bytes = 0
        self._keep_until = 0.0
        self._clock_offset_ns = time.time_ns() - time.monotonic_ns()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_draining, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        self._thread.join()

    def finish(self, origin: float, write: Callable[[bytes], None]) -> Capture:
        """Stop, and write the file piece by piece. `origin` is a time of the monotonic clock."""
        self.close()
        seen, dropped = map(sum, zip(*(ring.stop() for ring in self._blocks), strict=True))
        deadline = time.monotonic() + 10 * BLOCK_TIMEOUT_S
        while self._taken < seen - dropped and time.monotonic() < deadline:
            time.sleep(BLOCK_TIMEOUT_S / 10)
            self._drain()
        written = self._write(write)
        return Capture(
            packets=written,
            dropped=max(dropped, seen - self._taken),
            left_out=self._taken - written,
            limit_bytes=self._limit_bytes,
            origin_ns=round(origin * 1e9) + self._clock_offset_ns,
        )

    def _write(self, write: Callable[[bytes], None]) -> int:
        chunk, size, written = bytearray(_FILE_HEADER), len(_FILE_HEADER), 0
        for _, _, record in heapq.merge(*map(records, self._blocks.values())):
            if (size := size + len(record)) > self._limit_bytes:
                break
            chunk += record
            written += 1
            if len(chunk) >= _CHUNK_BYTES:
                write(bytes(chunk))
                chunk.clear()
        write(bytes(chunk))
        return written

    def _keep_draining(self) -> None:
        while not self._stopping.wait(_DRAIN_S):
            self._drain()

    def _drain(self) -> None:
        # Blocks are kept a little beyond the limit, so that the file ends at the same moment for all hosts.
        if self._kept_bytes <= self._limit_bytes:
            self._keep_until = time.monotonic() + 3 * BLOCK_TIMEOUT_S
        keeping = time.monotonic() < self._keep_until
        for ring, blocks in self._blocks.items():
            for packets, block in ring.take():
                self._taken += packets
                if keeping:
                    blocks.append(block)
                    self._kept_bytes += len(block) - _BLOCK_HEADER_BYTES - packets * _FRAME_EXCESS_BYTES


class Ring(linux.PacketRing):
    """A ring that gets the packets of all interfaces in the calling thread's namespace, behind their queues."""

    def __init__(self) -> None:
        self._next = 0
        frames, timeout_ms = _BLOCK_BYTES * _BLOCKS // _FRAME_BYTES, round(1000 * BLOCK_TIMEOUT_S)
        super().__init__(_FILTER, _TPACKET_V3, (_BLOCK_BYTES, _BLOCKS, _FRAME_BYTES, frames, timeout_ms, 0, 0))
        self.socket.getsockopt(linux.SOL_PACKET, _STATISTICS, 12)  # which counts from here

    def take(self) -> Iterator[tuple[int, bytes]]:
        """Yield the blocks that are ready, each with its number of packets."""
        for _ in range(_BLOCKS):
            at = self._next * _BLOCK_BYTES
            status, packets, _, length = _BLOCK.unpack_from(self.memory, at)
            if not status & 1:
                return
            block = self.memory[at : at + length]
            self.memory[at + _STATUS_AT : at + _STATUS_AT + 4] = bytes(4)
            self._next = (self._next + 1) % _BLOCKS
            yield packets, block

    def stop(self) -> tuple[int, int]:
        """Stop taking packets. Returns how many the kernel saw, and how many of those it dropped."""
        self.filter([_DROP])
        seen, dropped, _ = struct.unpack("3I", self.socket.getsockopt(linux.SOL_PACKET, _STATISTICS, 12))
        return seen, dropped


def records(blocks: Iterable[bytes]) -> Iterator[tuple[int, int, bytes]]:
    """Yield each packet's seconds and nanoseconds, and its record for a pcap file."""
    for block in blocks:
        _, packets, at, _ = _BLOCK.unpack_from(block)
        for _ in range(packets):
            step, seconds, nanoseconds, kept, length, offset = _FRAME.unpack_from(block, at)
            data = block[at + offset : at + offset + kept]
            yield seconds, nanoseconds, _RECORD.pack(seconds, nanoseconds, kept, length) + data
            at += step

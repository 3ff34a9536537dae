"""The relay: a program that holds each frame for its delay, and sends it out of its hop's other interface.

Its arguments are a seed, the size of the largest packet, and the interfaces, two for each hop. It takes commands
on standard input until that closes. It starts for every run, so it imports only a little of the standard library.
"""

import ctypes
import gc
import mmap
import os
import socket
import struct
import sys
from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from random import Random
from select import select
from threading import Thread
from time import monotonic_ns, time_ns

_ETH_P_ALL = 0x0003
_SO_ATTACH_FILTER, _SO_SNDBUFFORCE = 26, 32
_SOL_PACKET, _RX_RING, _STATISTICS, _VERSION, _VNET_HDR, _IGNORE_OUTGOING = 263, 5, 6, 10, 15, 23
_TPACKET_V2, _STATUS_USER = 1, 1
_LOAD_LENGTH, _IF_GREATER, _RETURN = 0x80, 0x25, 0x06
_PR_SET_NAME, _PR_SET_TIMERSLACK = 15, 29
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274, "riscv64": 274}

_SLOT = struct.Struct("4xIIH2xII12xi")
"""A ring slot's header: length, length captured, the frame's offset, seconds, nanoseconds and interface."""
_VNET_BYTES = 10
"""This header precedes each frame. It keeps a GSO packet whole, and its checksum offloaded."""
_BLOCK_BYTES = 2**20
_SMALL_FRAME_BYTES = 1900
_SLOT_STEP_BYTES = 1024
_MAX_HELD_BYTES = 2**27
_BATCH = 64
_MAX_UNWATCHED_NS = 500_000
_LAST_NAP_NS = 120_000
"""A CPU wakes late from a long sleep, and promptly from a short one, so a long wait ends with a short one."""
_COMMANDS, _ANSWERS = 0, 1

_libc = ctypes.CDLL(None, use_errno=True)


class Ring:
    """The small or the large frames that arrive on any interface.

    Without real root, a socket's own buffer may be capped at a few GSO packets, and a ring is not. Its slots
    are of one size, so there are two rings. One for each interface would take seconds to open and close.
    """

    def __init__(self, largest_bytes: int | None = None) -> None:
        """With a size, the ring takes the large frames. The smaller those are, the faster they come."""
        large = largest_bytes is not None
        slot_bytes, blocks = 2048, 16
        if largest_bytes is not None:  # with room for the slot's own header and the frame's
            slot_bytes, blocks = (largest_bytes // _SLOT_STEP_BYTES + 2) * _SLOT_STEP_BYTES, 64
        starts = range(0, _BLOCK_BYTES - slot_bytes + 1, slot_bytes)
        self._slots = deque(block * _BLOCK_BYTES + start for block in range(blocks) for start in starts)
        self.slots = len(self._slots)
        self.socket = _packet_socket()
        self.socket.setsockopt(_SOL_PACKET, _IGNORE_OUTGOING, 1)
        self.socket.setsockopt(_SOL_PACKET, _VERSION, _TPACKET_V2)
        steps = (
            (_LOAD_LENGTH, 0, 0, 0),
            (_IF_GREATER, int(not large), int(large), _SMALL_FRAME_BYTES),
            (_RETURN, 0, 0, slot_bytes),
            (_RETURN, 0, 0, 0),
        )
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        program = struct.pack("HP", len(steps), ctypes.addressof(code))
        self.socket.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
        # Through libc, which lets the other ring be made meanwhile, and can bind to every interface.
        layout = struct.pack("IIII", _BLOCK_BYTES, blocks, slot_bytes, self.slots)
        _check(_libc.setsockopt(self.socket.fileno(), _SOL_PACKET, _RX_RING, layout, len(layout)))
        address = struct.pack("HH16x", socket.AF_PACKET, socket.htons(_ETH_P_ALL))
        _check(_libc.bind(self.socket.fileno(), address, len(address)))
        self._memory = mmap.mmap(self.socket.fileno(), blocks * _BLOCK_BYTES)
        self._words = memoryview(self._memory).cast("I")

    def is_ready(self) -> int:
        return self._words[self._slots[0] >> 2] & _STATUS_USER

    def arrival(self) -> tuple[int, ...]:
        return _SLOT.unpack_from(self._memory, self._slots[0])[3:5]

    def take(self) -> tuple[int, int, bytes]:
        """Take one frame. Returns its interface, its time of arrival, and its bytes, or none if it did not fit."""
        slot = self._slots[0]
        length, captured, offset, seconds, nanoseconds, interface = _SLOT.unpack_from(self._memory, slot)
        start = slot + offset
        frame = self._memory[start - _VNET_BYTES : start + length] if captured == length else b""
        self._words[slot >> 2] = 0
        self._slots.rotate(-1)
        return interface, seconds * 1_000_000_000 + nanoseconds, frame

    def new_drops(self) -> int:
        return int(struct.unpack("II", self.socket.getsockopt(_SOL_PACKET, _STATISTICS, 8))[1])

    def close(self) -> None:
        self._words.release()
        self._memory.close()
        self.socket.close()


class Sender:
    """A frame counts against its socket's buffer for as long as it waits in a switch further on.

    Without real root that buffer may be smaller than the switch's, so this opens as many sockets as it takes.
    """

    def __init__(self) -> None:
        self.sockets: deque[socket.socket] = deque()
        self._add_socket()

    def send(self, frame: bytes, address: tuple[str, int]) -> None:
        for _ in range(len(self.sockets)):
            try:
                self.sockets[0].sendto(frame, address)
            except BlockingIOError:
                self.sockets.rotate(-1)
            else:
                return
        self._add_socket()
        self.sockets[0].sendto(frame, address)

    def _add_socket(self) -> None:
        added = _packet_socket()
        try:
            added.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, 2**29)
        except PermissionError:
            added.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**29)
        self.sockets.appendleft(added)


class Direction:
    def __init__(self, interface: str, seed: str) -> None:
        self.address = (interface, 0)
        self.random = Random(seed).random
        self.least_delay_ns = self.spread_ns = self.last_due_ns = self.held_bytes = 0
        self.loss = 0.0


class Lateness:
    """A histogram whose bins are at most 3% wide."""

    def __init__(self) -> None:
        self._bins: dict[int, int] = {}
        self._total_ns = self._max_ns = 0

    def add(self, late_ns: int) -> None:
        edge = late_ns | (1 << (late_ns >> 6).bit_length()) - 1
        self._bins[edge] = self._bins.get(edge, 0) + 1
        self._total_ns += late_ns
        if late_ns > self._max_ns:
            self._max_ns = late_ns

    def figures(self) -> dict[str, float]:
        count = sum(self._bins.values())
        p99_ns = below = 0
        for edge in sorted(self._bins):
            if below < 0.99 * count:
                p99_ns = min(edge, self._max_ns)
            below += self._bins[edge]
        mean_ns = self._total_ns / max(count, 1)
        return {"late_mean_s": mean_ns / 1e9, "late_p99_s": p99_ns / 1e9, "late_max_s": self._max_ns / 1e9}


class Forwarder:
    def __init__(self, seed: str, largest_bytes: int, interfaces: list[str]) -> None:
        self._directions = [Direction(name, f"{seed} {number}") for number, name in enumerate(interfaces)]
        self._by_arrival = {
            socket.if_nametoindex(name): self._directions[number ^ 1] for number, name in enumerate(interfaces)
        }
        rings: dict[bool, Ring] = {}
        _side_by_side([lambda: rings.update({False: Ring()}), lambda: rings.update({True: Ring(largest_bytes)})])
        self._small, self._large = rings[False], rings[True]
        self._batches_in_rings = (self._small.slots + self._large.slots) // _BATCH + 1
        self._sender = Sender()
        self._held: list[tuple[int, int, bytes, Direction]] = []
        self._lateness = Lateness()
        self._received = self._forwarded = self._lost = self._overflowed = self._unwatched_ns = 0

    def run(self) -> None:
        only_commands = [_COMMANDS]
        everything = [_COMMANDS, self._small.socket.fileno(), self._large.socket.fileno()]
        partial = b""
        more = False
        os.write(_ANSWERS, b"ready\n")
        while True:
            # select, since poll and epoll round their timeouts to milliseconds.
            if more:
                ready = select(only_commands, (), (), 0)[0]
            elif self._held:
                wait_ns = max(self._held[0][0] - monotonic_ns(), 0)
                if wait_ns > 2 * _LAST_NAP_NS:
                    wait_ns -= _LAST_NAP_NS
                # What arrives meanwhile cannot be due sooner, and has its timestamp. That saves a wake-up.
                watched = only_commands if wait_ns <= self._unwatched_ns else everything
                ready = select(watched, (), (), wait_ns / 1e9)[0]
            else:
                ready = select(everything, (), ())[0]
            self._send_due()
            more = self._receive()
            self._send_due()
            if _COMMANDS in ready:
                if not (data := os.read(_COMMANDS, 4096)):
                    return
                # What arrived before a command comes before it. The bound keeps an overloaded relay answering.
                for _ in range(self._batches_in_rings):
                    more = self._receive()
                    self._send_due()
                    if not more:
                        break
                *lines, partial = (partial + data).split(b"\n")
                for line in lines:
                    os.write(_ANSWERS, f"{self._obey(*line.decode().split())}\n".encode())

    def close(self) -> None:
        _side_by_side([self._small.close, self._large.close, *(item.close for item in self._sender.sockets)])

    def _receive(self) -> bool:
        """Receive the frames that are waiting, and return whether there may be more."""
        small, large = self._small, self._large
        # Read in this order, a pause between the two clocks cannot make a packet early.
        to_monotonic_ns = -time_ns() + monotonic_ns()
        for _ in range(_BATCH):
            # Once either ring is seen to hold a frame, the other must be looked at again for an earlier one.
            if not (small.is_ready() or large.is_ready()):
                return False
            if not large.is_ready():
                ring = small
            else:
                ring = small if small.is_ready() and small.arrival() <= large.arrival() else large
            interface, arrival_ns, frame = ring.take()
            if direction := self._by_arrival.get(interface):
                self._hold(direction, arrival_ns + to_monotonic_ns, frame)
        return True

    def _hold(self, direction: Direction, arrival_ns: int, frame: bytes) -> None:
        if direction.loss and direction.random() < direction.loss:
            self._lost += 1
        elif not frame or direction.held_bytes > _MAX_HELD_BYTES:
            self._overflowed += 1
        else:
            delay_ns = direction.least_delay_ns
            if direction.spread_ns:
                delay_ns = max(delay_ns + int(direction.random() * direction.spread_ns), 0)
            direction.last_due_ns = due_ns = max(arrival_ns + delay_ns, direction.last_due_ns)
            direction.held_bytes += len(frame)
            self._received += 1
            heappush(self._held, (due_ns, self._received, frame, direction))

    def _send_due(self) -> None:
        held = self._held
        for _ in range(_BATCH):
            if not held or (late_ns := monotonic_ns() - held[0][0]) < 0:
                return
            _, _, frame, direction = heappop(held)
            try:
                self._sender.send(frame, direction.address)
            except OSError:
                self._overflowed += 1
            else:
                self._forwarded += 1
            direction.held_bytes -= len(frame)
            self._lateness.add(late_ns)

    def _obey(self, command: str, *arguments: str) -> str:
        if command == "report":
            self._overflowed += self._small.new_drops() + self._large.new_drops()
            counts = {"forwarded": self._forwarded, "lost": self._lost, "overflowed": self._overflowed}
            figures = {**counts, **self._lateness.figures()}
            return " ".join(["report", *(f"{name}={value}" for name, value in figures.items())])
        if command == "begin":
            self._lateness = Lateness()
        else:
            self._set(int(arguments[0]), *map(float, arguments[1:]))
        return "done"

    def _set(self, hop: int, delay_s: float, jitter_s: float, loss: float) -> None:
        for direction in self._directions[2 * hop : 2 * hop + 2]:
            direction.least_delay_ns = round((delay_s - jitter_s) * 1e9)
            direction.spread_ns = round(2 * jitter_s * 1e9)
            direction.loss = loss
        self._unwatched_ns = min(_MAX_UNWATCHED_NS, *(item.least_delay_ns for item in self._directions))


def _packet_socket() -> socket.socket:
    opened = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    opened.setsockopt(_SOL_PACKET, _VNET_HDR, 1)
    opened.setblocking(False)
    return opened


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _side_by_side(tasks: list[Callable[[], None]]) -> None:
    """Making a ring or closing a packet socket waits for every CPU, which takes tens of milliseconds."""
    errors: list[OSError] = []

    def run(task: Callable[[], None]) -> None:
        try:
            task()
        except OSError as error:
            errors.append(error)

    threads = [Thread(target=run, args=(task,)) for task in tasks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


def _be_prompt() -> None:
    """Make this process wake promptly. None of it needs privilege, so the relay is as accurate without root."""
    gc.disable()
    _libc.prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1))
    # Since Linux 6.12, a task that asks for short turns preempts the others when it wakes.
    if number := _SCHED_SETATTR.get(os.uname().machine):
        attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, os.nice(0), 0, 100_000, 0, 0)
        _libc.syscall(ctypes.c_long(number), ctypes.c_long(0), attributes, ctypes.c_long(0))


def main() -> None:
    _libc.prctl(_PR_SET_NAME, b"testbed-relay")
    _be_prompt()
    try:
        forwarder = Forwarder(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
        forwarder.run()
    except OSError as error:
        os.write(_ANSWERS, f"error {error}\n".encode())
        sys.exit(1)
    forwarder.close()


if __name__ == "__main__":
    main()

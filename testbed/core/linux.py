"""The few Linux calls that Python 3.11 lacks, and a packet socket's ring."""

import ctypes
import mmap
import os
import signal
import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

CLONE_NEWNS = 0x00020000
CLONE_NEWUTS = 0x04000000
CLONE_NEWIPC = 0x08000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000
MS_NOSUID_NODEV_NOEXEC = 0x2 | 0x4 | 0x8
MS_PRIVATE_RECURSIVE = 0x40000 | 0x4000
MS_BIND = 0x1000
_MNT_DETACH = 2
_MADV_POPULATE_WRITE = 23
_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_NAME = 15
_PR_GET_SECUREBITS, _PR_SET_SECUREBITS, _SECBIT_NO_SETUID_FIXUP = 27, 28, 4
_ETH_P_ALL, SOL_PACKET, _PACKET_RX_RING, _PACKET_VERSION, _SO_ATTACH_FILTER = 3, 263, 5, 10, 26
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8

Program = Sequence[tuple[int, int, int, int]]
"""Instructions of classic BPF: a code, a constant, and how many to skip if a test is true, and if it is false."""


def _call(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments) != 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{function}: {os.strerror(code)}")


def unshare(flags: int) -> None:
    _call("unshare", flags)


def mount(source: str, target: str, filesystem: str, flags: int, options: str = "") -> None:
    paths = map(os.fsencode, (source, target))
    _call("mount", *paths, filesystem.encode(), ctypes.c_ulong(flags), os.fsencode(options) or None)


def unmount(target: str) -> None:
    _call("umount2", target.encode(), _MNT_DETACH)


def take_host_name(name: str) -> None:
    """Set the host name of the caller and its children alone."""
    unshare(CLONE_NEWUTS)
    socket.sethostname(name)


def die_with_parent() -> None:
    _call("prctl", _PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def become(user: int, group: int, groups: Sequence[int]) -> None:
    """Stop being root, for good."""
    os.setgroups(groups)
    os.setgid(group)
    os.setuid(user)
    _call("prctl", _PR_SET_DUMPABLE, ctypes.c_ulong(1))  # or its own /proc/self stays root's


def create_files_as(user: int, group: int) -> None:
    """Stay root, but let this user own what the calling thread and its later threads make. exec undoes it."""
    libc = ctypes.CDLL(None)
    bits = libc.prctl(_PR_GET_SECUREBITS)
    _call("prctl", _PR_SET_SECUREBITS, ctypes.c_ulong(bits | _SECBIT_NO_SETUID_FIXUP))  # or root's access goes too
    libc.setfsgid(ctypes.c_uint(group))
    libc.setfsuid(ctypes.c_uint(user))
    _call("prctl", _PR_SET_SECUREBITS, ctypes.c_ulong(bits))


def allow_many_files() -> None:
    """Raise the limit on open files. Each lane needs a socket for each peer, which can exceed the usual 1,024."""
    import resource  # Windows lacks it

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**16), most))


def name_process(name: str) -> None:
    """Set the name that ps and top show."""
    _call("prctl", _PR_SET_NAME, name.encode())


def keep_one_heap(*, for_any_size: bool = False) -> None:
    """Make glibc's malloc use one heap for all threads, and never hand it back.

    gloo allocates scratch space for every all-reduce. With a heap for each thread, each lane would keep
    its own; and memory that is handed back is faulted in again by the next all-reduce. So are a real model's
    activations in every step, unless it is `for_any_size`.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_THRESHOLD, 2**22), (_M_TRIM_THRESHOLD, -1)):
            libc.mallopt(option, value)
        if for_any_size:
            libc.mallopt(_M_MMAP_MAX, 0)


def populate_heap(size_bytes: int) -> None:
    """Give glibc's heap this much free memory whose pages are all there. Call `keep_one_heap` first."""
    libc, piece_bytes = ctypes.CDLL(None), 2**21  # a larger piece would get a mapping of its own
    libc.malloc.restype = ctypes.c_void_p
    pieces = [libc.malloc(piece_bytes) for _ in range(size_bytes // piece_bytes)]
    for piece in filter(None, pieces):
        start = ctypes.c_void_p(piece - piece % mmap.PAGESIZE)
        libc.madvise(start, ctypes.c_size_t(piece_bytes + mmap.PAGESIZE), _MADV_POPULATE_WRITE)
    for piece in pieces:
        libc.free(ctypes.c_void_p(piece))


def trim_heap() -> None:
    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def join_network(namespace: str) -> None:
    """Move the calling thread into the network namespace at this path."""
    descriptor = os.open(namespace, os.O_RDONLY)
    try:
        _call("setns", descriptor, CLONE_NEWNET)
    finally:
        os.close(descriptor)


@contextmanager
def in_network(namespace: str) -> Iterator[None]:
    """Visit a network namespace with the calling thread. Sockets opened there stay there."""
    home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    try:
        join_network(namespace)
        try:
            yield
        finally:
            _call("setns", home, CLONE_NEWNET)
    finally:
        os.close(home)


class PacketRing:
    """A packet socket in the calling thread's namespace, whose ring in `memory` gets what a program passes."""

    def __init__(self, program: Program, version: int, layout: Sequence[int], interface: str | None = None) -> None:
        """`layout` has the fields of a tpacket_req of this version. Without an `interface`, it hears them all."""
        self.socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0 if interface else socket.htons(_ETH_P_ALL))
        try:
            self.filter(program)
            self.socket.setsockopt(SOL_PACKET, _PACKET_VERSION, version)
            request = struct.pack(f"{len(layout)}I", *layout)
            # Unlike the socket's own method, this lets other threads run while the kernel waits.
            _call("setsockopt", self.socket.fileno(), SOL_PACKET, _PACKET_RX_RING, request, len(request))
            if interface:
                self.socket.bind((interface, _ETH_P_ALL))
            self.memory = mmap.mmap(self.socket.fileno(), layout[0] * layout[1])
        except OSError:
            self.socket.close()
            raise

    def close(self) -> None:
        self.memory.close()
        self.socket.close()

    def filter(self, program: Program) -> None:
        steps = (struct.pack("HBBI", code, true, false, constant) for code, constant, true, false in program)
        packed = ctypes.create_string_buffer(b"".join(steps))
        header = struct.pack("HP", len(program), ctypes.addressof(packed))
        self.socket.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, header)

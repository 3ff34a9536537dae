"""What goes wrong inside guests: schedulers that spin, and first processes that need no torch."""

import contextlib
import mmap
import os
import socket
import time
from pathlib import Path

from testbed.backends.virtual.init import started
from testbed.schedulers.baselines import Overlap


class Spinning(Overlap):
    """In its second iteration, rank 1 calls `spin` for ever."""

    ranks = (1,)

    def spin(self):
        pass

    def on_gradient(self, iteration, bucket):
        while iteration and self.rank in self.ranks:
            self.spin()
        yield from super().on_gradient(iteration, bucket)


class Calling(Spinning):
    def spin(self):
        os.getppid()


class AllReadingTheClock(Spinning):
    ranks = (0, 1)

    def spin(self):
        time.monotonic()


def main(scratch):
    """Each request names a function of this module."""
    with started(scratch) as channel:
        while True:
            request = channel.receive()
            channel.send("done", value=globals()[request["kind"]](*request.get("arguments", ())))


def look_around(*folders):
    writable = []
    for folder in folders:
        with contextlib.suppress(OSError):
            Path(folder, "written").touch()
            writable.append(folder)
    return {"links": [name for _, name in socket.if_nameindex()], "writable": writable, "folder": str(Path.cwd())}


def tell_time():
    return time.monotonic()


def panic():
    os._exit(3)


def fill_memory():
    kept = []
    while True:
        kept.append(mmap.mmap(-1, 2**24, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))


def use_up_mappings(most):
    """Each page that has no neighbour is a mapping on the machine. All are the same page of zeros."""
    memory = mmap.mmap(-1, 2 * most * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    for page in range(most):
        sum(range(2000), memory[2 * page * mmap.PAGESIZE])  # about as long as filling a page takes

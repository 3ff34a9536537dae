"""The guests of this process: at most one for each core, within the free memory, and kept between runs."""

import compileall
import itertools
import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import testbed
from testbed.backends.channel import Message
from testbed.backends.lock import take_name
from testbed.backends.machine import free_memory_bytes
from testbed.backends.threads import check_interrupted
from testbed.backends.virtual.guest import Guest
from testbed.kernel.cache import Kernel
from testbed.spec.limits import MAX_MEMORY_SHARE

_WAIT_S = 0.05


class Pool:
    """Entering keeps its guests alive, so that torch is imported once. The last to leave ends them."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._users = 0
        self._guests: dict[Guest, ExitStack] = {}
        self._idle: list[Guest] = []
        self._budget_bytes = 0.0

    def __enter__(self) -> None:
        with self._changed:
            if not self._users:
                self._budget_bytes = MAX_MEMORY_SHARE * free_memory_bytes()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._users -= 1
            for guest in () if self._users else list(self._guests):
                self._end(guest)

    def room(self, memory_bytes: int) -> int:
        """How many guests of this size may run at once."""
        return max(1, min(len(os.sched_getaffinity(0)), int(self._budget_bytes // memory_bytes)))

    def try_to_boot(self, kernel: Kernel, memory_bytes: int) -> None:
        """Raises MachineError if guests do not start on this machine. The one that did goes on booting."""
        with self._changed:
            if not self._guests:
                guest = self._boot(kernel, memory_bytes)
                try:
                    guest.wait_until_started()
                except BaseException:
                    self._end(guest)
                    raise
                self._idle.append(guest)

    def warm(self, kernel: Kernel, memory_bytes: int, count: int) -> None:
        """Begin to boot guests, up to this many in all."""
        with self._changed:
            for guest in [guest for guest in self._idle if guest.memory_bytes < memory_bytes]:
                self._end(guest)
            while len(self._guests) < count and self._has_room(memory_bytes):
                self._idle.append(self._boot(kernel, memory_bytes))

    @contextmanager
    def lease(self, kernel: Kernel, memory_bytes: int, network: Message | None = None) -> Iterator[Guest]:
        """Lend a guest, if possible one that has this network already. After an error it is not used again."""
        with self._changed:
            while not (guest := self._take(kernel, memory_bytes, network)):
                check_interrupted()
                self._changed.wait(_WAIT_S)
        try:
            yield guest
        except BaseException:
            with self._changed:
                self._end(guest)
            raise
        with self._changed:
            self._idle.append(guest)
            self._changed.notify_all()

    def _take(self, kernel: Kernel, memory_bytes: int, network: Message | None) -> Guest | None:
        for guest in [guest for guest in self._idle if not guest.alive]:
            self._end(guest)
        if large_enough := [guest for guest in self._idle if guest.memory_bytes >= memory_bytes]:
            self._idle.remove(best := max(large_enough, key=lambda guest: guest.network == network))
            return best
        while self._idle and not self._has_room(memory_bytes):
            self._end(self._idle[-1])
        return self._boot(kernel, memory_bytes) if self._has_room(memory_bytes) else None

    def _has_room(self, memory_bytes: int) -> bool:
        fits = memory_bytes + sum(guest.memory_bytes for guest in self._guests) <= self._budget_bytes
        return not self._guests or (fits and len(self._guests) < len(os.sched_getaffinity(0)))

    def _boot(self, kernel: Kernel, memory_bytes: int) -> Guest:
        # A guest cannot store bytecode, and would compile anew.
        if not self._guests and not sys.dont_write_bytecode:
            compileall.compile_dir(Path(testbed.__file__).parent, quiet=2)
        with ExitStack() as cleanup:
            guest = Guest(kernel, memory_bytes, cleanup.enter_context(least_used_core()))
            cleanup.callback(guest.close)
            self._guests[guest] = cleanup.pop_all()
        return guest

    def _end(self, guest: Guest) -> None:
        if guest in self._idle:
            self._idle.remove(guest)
        self._guests.pop(guest).close()
        self._changed.notify_all()


POOL = Pool()


@contextmanager
def least_used_core() -> Iterator[int]:
    """The core with the fewest guests of any process. A claim is an abstract socket's name, and never waits."""
    with socket.socket(socket.AF_UNIX) as claim:
        for layer in itertools.count():
            for core in sorted(os.sched_getaffinity(0)):
                if take_name(claim, f"\0allreduce-testbed-core{core}-{layer}"):
                    yield core
                    return

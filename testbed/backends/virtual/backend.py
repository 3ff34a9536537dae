"""The virtual clock's backend, which lends each trial a guest from a pool.

The pool holds at most one guest for each core, within the free memory, and keeps them between trials.
"""

import compileall
import itertools
import math
import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from testbed.backends.base import Backend, OnPackets, network_of
from testbed.backends.channel import Message
from testbed.backends.kernel.cache import Kernel
from testbed.backends.machine import free_memory_bytes, take_name
from testbed.backends.virtual.guest import Guest
from testbed.core.concurrency import check_interrupted
from testbed.core.limits import MAX_MEMORY_SHARE
from testbed.runtime.trial import Trial, TrialReport
from testbed.schema.scenario import Scenario

_WAIT_S = 0.05
_OWN_BYTES = 2**30
"""The memory that a guest needs for its kernel, torch, the server and the sockets."""
_MARGIN = 1.25
_BURST_S = 20e-6
"""The shapers' burst. A guest's timers are never late, and on its fast links the usual one would be a megabyte."""
_STEP_BYTES = 2**29
"""Memory sizes are rounded up to a multiple of this, so that one guest serves many scenarios."""


class VirtualBackend(Backend):
    """The backend on the virtual clock. Use it only while the pool is entered."""

    clock = "virtual"

    def __init__(self, kernel: Kernel, scenario: Scenario, members_bytes: float, most_at_once: int) -> None:
        """Begin to boot guests, with memory for members that need `members_bytes` together."""
        self.kernel = kernel.release
        self._built = kernel
        self._scenario = scenario
        self._network = network_of(scenario)
        self._memory_bytes = guest_bytes(members_bytes)
        self.width = min(most_at_once, POOL.room(self._memory_bytes))
        POOL.warm(kernel, self._memory_bytes, self.width)

    def run(self, trial: Trial, on_packets: OnPackets = lambda _: None) -> TrialReport:
        captured_bytes = trial.capture * trial.capture_limit_bytes
        memory_bytes = max(self._memory_bytes, guest_bytes(trial.memory_bytes + captured_bytes))
        with POOL.lease(self._built, memory_bytes, self._network) as guest:
            guest.build(self._scenario)
            return guest.run(trial.model_copy(update={"burst_s": _BURST_S}), on_packets)


def guest_bytes(members_bytes: float) -> int:
    """Return the memory to give a guest. It takes from the machine only as much of this as it touches."""
    return _OWN_BYTES + max(1, math.ceil(_MARGIN * members_bytes / _STEP_BYTES)) * _STEP_BYTES


class Pool:
    """The guests of this process. They live while anyone has entered the pool, so that torch is imported once."""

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
        """Return how many guests of this size may run at once."""
        return max(1, min(len(os.sched_getaffinity(0)), int(self._budget_bytes // memory_bytes)))

    def try_to_boot(self, kernel: Kernel, memory_bytes: int) -> None:
        """Raise MachineError if guests do not start on this machine. A guest that did start goes on booting."""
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
            compileall.compile_dir(Path(__file__).parents[2], quiet=2)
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
    """Claim the core that has the fewest guests of any process, without waiting. A claim is a socket's name."""
    with socket.socket(socket.AF_UNIX) as claim:
        for layer in itertools.count():
            for core in sorted(os.sched_getaffinity(0)):
                if take_name(claim, f"\0allreduce-testbed-core{core}-{layer}"):
                    yield core
                    return

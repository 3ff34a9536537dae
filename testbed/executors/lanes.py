"""Lanes as gloo process groups, and transfers as calls on them."""

import os
import queue
import random
import socket
import threading
import zlib
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from testbed.schedulers.actions import POINT_TO_POINT, Transfer
from testbed.schedulers.base import LANE_WIDTH

# The watchdog ends a stuck run, and unlike gloo it can tell which rank is at fault.
_TIMEOUT = timedelta(days=1)

Gloo: Any = dist.ProcessGroupGloo
Wait = Callable[[], object]
Done = Callable[[BaseException | None], None]


class Lanes:
    """One rank's end of each lane that it belongs to: a TCP connection to each other member."""

    def __init__(
        self,
        members: Sequence[tuple[int, ...]],
        rank: int,
        *,
        store: Any,
        address: str | None,
        seed: int,
        tos: Sequence[int] = (),
        timeout: timedelta = _TIMEOUT,
    ) -> None:
        """Without an address, gloo chooses one as it does for torch.distributed."""
        self._members = members
        self._rank = rank
        options = gloo_options(address, timeout)
        # Shuffled, so that neither the ports nor the order of the handshakes tells a queue which layer a
        # lane carries. The seed is the same on every rank.
        self.order = random.Random(seed).sample(range(len(members)), len(members))
        self._groups = {}
        self._waiting: dict[tuple[int, tuple[int, ...]], queue.SimpleQueue[tuple[Wait, Done]]] = {}
        for lane in self.order:
            if rank in members[lane]:
                # gloo sets no TOS, and does not tell its sockets, so they are found as the new ones.
                older = {descriptor for descriptor, _ in connections()} if tos else set()
                own_store = dist.PrefixStore(f"lane{lane}", store)
                self._groups[lane] = Gloo(own_store, members[lane].index(rank), len(members[lane]), options)
                for _, connection in connections(older) if tos else ():
                    connection.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, tos[lane])

    def group(self, lane: int) -> Any:
        return self._groups[lane]

    def start(self, transfer: Transfer, tensor: torch.Tensor, done: Done) -> None:
        """Calls `done` from another thread, with the error if there was one."""
        group = self._groups[transfer.lane]
        first, second = (self._members[transfer.lane].index(rank) for rank in transfer.members[:2])
        if transfer.kind in POINT_TO_POINT:
            tag = zlib.crc32(transfer.name.encode()) >> 1
            sending = self._rank == transfer.members[0]
            work = group.send([tensor], second, tag) if sending else group.recv([tensor], first, tag)
            # gloo offers no future for these, so each direction of a connection has a thread that waits in turn.
            if (key := (transfer.lane, transfer.members)) not in self._waiting:
                self._waiting[key] = queue.SimpleQueue()
                threading.Thread(target=_report_each, args=(self._waiting[key],), daemon=True).start()
            self._waiting[key].put((work.wait, done))
            return
        if transfer.kind == "all-gather":
            parts = list(tensor.chunk(len(transfer.members)))
            work = group.allgather([parts], [parts[self._members[transfer.lane].index(self._rank)]])
        else:
            work = group.allreduce([tensor]) if transfer.kind == "all-reduce" else group.broadcast(tensor, first)
        work.get_future().add_done_callback(lambda future: _report(future.value, done))


def gloo_options(address: str | None, timeout: timedelta = _TIMEOUT) -> Any:
    options = Gloo._Options()
    if address:
        options._devices = [Gloo.create_device(hostname=address)]
    elif interface := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]:
        options._devices = [Gloo.create_device(interface=interface)]
    else:
        options._devices = [Gloo.create_default_device()]
    options._threads = LANE_WIDTH
    options._timeout = timeout
    return options


def connections(but: Container[int] = ()) -> Iterator[tuple[int, socket.socket]]:
    """This process's connected TCP sockets, with their descriptors."""
    for entry in list(Path("/proc/self/fd").iterdir()):
        descriptor = int(entry.name)
        if descriptor in but:
            continue
        try:
            connection = socket.socket(fileno=descriptor)
        except OSError:
            continue
        try:
            with suppress(OSError):
                if connection.family == socket.AF_INET and connection.getpeername():
                    yield descriptor, connection
        finally:
            connection.detach()


def _report_each(waiting: queue.SimpleQueue[tuple[Wait, Done]]) -> None:
    while True:
        _report(*waiting.get())


def _report(wait: Wait, done: Done) -> None:
    try:
        wait()
    except RuntimeError as error:
        done(error)
    else:
        done(None)

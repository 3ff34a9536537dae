"""Lanes as gloo process groups, and transfers as calls on them."""

import os
import queue
import random
import socket
import threading
import zlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist

from testbed.collectives import gloo
from testbed.core.actions import POINT_TO_POINT, Transfer
from testbed.core.errors import InputError
from testbed.schedulers.base import LANE_WIDTH
from testbed.topology.addresses import on_rail

# The watchdog ends a stuck run, and unlike gloo it can tell which rank is at fault.
_TIMEOUT = timedelta(days=1)

Gloo: Any = dist.ProcessGroupGloo
Wait = Callable[[], object]
Done = Callable[[BaseException | None], None]


class Heard(Protocol):
    def __call__(self, error: BaseException | None, numbers: tuple[float, ...] = (), /) -> None:
        """A transfer has ended, with the numbers that it brought, if it carries any."""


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
        rails: Mapping[int, int] | None = None,
        timeout: timedelta = _TIMEOUT,
    ) -> None:
        """Without an address, gloo chooses one as it does for torch.distributed."""
        self._members = members
        self._rank = rank
        options = gloo_options(address, timeout)
        elsewhere = {rail: gloo_options(address, timeout, rail) for rail in set((rails or {}).values())}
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
                own = elsewhere[rails[lane]] if rails and lane in rails else options
                self._groups[lane] = Gloo(own_store, members[lane].index(rank), len(members[lane]), own)
                for _, connection in connections(older) if tos else ():
                    connection.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, tos[lane])

    def group(self, lane: int) -> Any:
        return self._groups[lane]

    def start(self, transfer: Transfer, tensor: torch.Tensor, done: Done) -> None:
        """Calls `done` from another thread, with the error if there was one."""
        group = self._groups[transfer.lane]
        first, second = (self._members[transfer.lane].index(rank) for rank in transfer.members[:2])
        if transfer.kind in POINT_TO_POINT:
            tag, sending = _tag(transfer), self._rank == transfer.members[0]
            work = group.send([tensor], second, tag) if sending else group.recv([tensor], first, tag)
            self._wait_in_turn(transfer, work.wait, done)
            return
        if transfer.kind in ("tree-reduce", "direct-all-gather"):
            begin = self._reduce if transfer.kind == "tree-reduce" else self._gather
            self._wait_in_turn(transfer, begin(transfer, tensor), done)
            return
        if transfer.kind == "all-gather":
            parts = list(tensor.chunk(len(transfer.members)))
            work = group.allgather([parts], [parts[self._members[transfer.lane].index(self._rank)]])
        else:
            work = group.allreduce([tensor]) if transfer.kind == "all-reduce" else group.broadcast(tensor, first)
        work.get_future().add_done_callback(lambda future: _report(future.value, done))

    def tell(self, transfer: Transfer, heard: Heard) -> None:
        """A transfer of the scheduler's own numbers."""
        copies = len(transfer.members) if transfer.kind == "all-gather" else 1
        numbers = torch.tensor(transfer.numbers * copies, dtype=torch.float32, device="cpu")
        self.start(transfer, numbers, lambda error: heard(error, tuple(numbers.tolist())))

    def _reduce(self, transfer: Transfer, tensor: torch.Tensor) -> Wait:
        """gloo's own reduce is a ring. This one posts its receives now, and returns the rest of its work."""
        group, tag, position = self._groups[transfer.lane], _tag(transfer), transfer.members.index(self._rank)
        peers = [self._members[transfer.lane].index(rank) for rank in transfer.members]
        parts = {child: torch.empty_like(tensor) for child in reversed(gloo.children(position, len(peers)))}
        receiving = [(part, group.recv([part], peers[child], tag)) for child, part in parts.items()]

        def finish() -> None:
            for part, work in receiving:
                work.wait()
                tensor.add_(part)
            if position:
                group.send([tensor], peers[gloo.parent(position)], tag).wait()

        return finish

    def _gather(self, transfer: Transfer, tensor: torch.Tensor) -> Wait:
        """The receives come first, so that their "ready" messages do not wait behind its own data."""
        group, tag, own = (
            self._groups[transfer.lane],
            _tag(transfer),
            self._members[transfer.lane].index(self._rank),
        )
        parts = tensor.chunk(len(transfer.members))
        others = [(own + step) % len(parts) for step in range(1, len(parts))]
        works = [group.recv([parts[peer]], peer, tag) for peer in others]
        works += [group.send([parts[own]], peer, tag) for peer in others]
        return lambda: [work.wait() for work in works]

    def _wait_in_turn(self, transfer: Transfer, wait: Wait, done: Done) -> None:
        """gloo offers no future for sends and receives, so each direction of a connection has a waiting thread."""
        if (key := (transfer.lane, transfer.members)) not in self._waiting:
            self._waiting[key] = queue.SimpleQueue()
            threading.Thread(target=_report_each, args=(self._waiting[key],), daemon=True).start()
        self._waiting[key].put((wait, done))


def _tag(transfer: Transfer) -> int:
    return zlib.crc32(transfer.name.encode()) >> 1


def interfaces(least: int = 0) -> list[str]:
    """Those that the user has named for gloo: one for each rail."""
    named = [name for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(",") if name]
    if len(named) < least:
        raise InputError(
            f"this policy uses {least} links of each host: name them in GLOO_SOCKET_IFNAME, as in eth0,eth1"
        )
    return named


def gloo_options(address: str | None, timeout: timedelta = _TIMEOUT, rail: int | None = None) -> Any:
    """`rail` is another than the job's own."""
    options = Gloo._Options()
    if address:
        options._devices = [Gloo.create_device(hostname=address if rail is None else on_rail(address, rail))]
    elif named := interfaces(0 if rail is None else rail + 1):
        options._devices = [Gloo.create_device(interface=named[rail or 0])]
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

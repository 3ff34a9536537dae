"""Lanes as gloo process groups, and the transport over which an algorithm runs on one."""

import math
import os
import queue
import random
import socket
import threading
import zlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Protocol, cast

import torch
import torch.distributed as dist

from testbed.collectives import algorithm_of
from testbed.collectives.base import LANE_WIDTH, Tensor, Wait
from testbed.core.actions import Transfer
from testbed.core.errors import InputError
from testbed.runtime.buffers import Pool, Values, part_values
from testbed.schema.scaling import VALUE_BYTES
from testbed.topology.placement import on_rail

# The watchdog ends a stuck run, and unlike gloo it can tell which rank is at fault.
_TIMEOUT = timedelta(days=1)

Gloo: Any = dist.ProcessGroupGloo
Done = Callable[[BaseException | None], None]
"""The callback for a transfer's end, which gets the error if there was one."""


class Heard(Protocol):
    def __call__(self, error: BaseException | None, numbers: tuple[float, ...] = (), /) -> None:
        """A transfer has ended, with the numbers that it brought, if it carries any."""


class Lanes:
    """One rank's end of each lane that it belongs to: for each channel, a TCP connection to each other member."""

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
        channels: int = 1,
        thin: float = 1.0,
        timeout: timedelta = _TIMEOUT,
    ) -> None:
        """Connect the lanes. Without an address, gloo chooses one as it does for torch.distributed.

        `thin` is needed only to cut the tensor of an uneven collective into its parts.
        """
        self.members = members
        self.rank = rank
        self.thin = thin
        self.pool = Pool()
        """The pool lends algorithms room for what arrives."""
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
                own = elsewhere[rails[lane]] if rails and lane in rails else options
                for channel in range(channels):
                    own_store = dist.PrefixStore(f"lane{lane}.{channel}", store)
                    self._groups[lane, channel] = Gloo(
                        own_store, members[lane].index(rank), len(members[lane]), own
                    )
                for _, connection in connections(older) if tos else ():
                    connection.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, tos[lane])

    def group(self, lane: int, channel: int = 0) -> Any:
        return self._groups[lane, channel]

    def start(self, transfer: Transfer, tensor: torch.Tensor, done: Done) -> None:
        """Begin a transfer. `done` is called from another thread."""
        transport = _Transport(self, transfer)
        rest = algorithm_of(transfer.kind).run(transport, tensor)
        if isinstance(rest, _Collective):
            rest.work.get_future().add_done_callback(lambda future: _report(future.value, done))
        else:
            self._wait_in_turn(transfer, partial(transport.finish, rest), done)

    def tell(self, transfer: Transfer, heard: Heard) -> None:
        """Begin a transfer of the scheduler's own numbers."""
        parts = algorithm_of(transfer.kind).parts(len(transfer.members))
        numbers = torch.tensor(transfer.numbers * parts, dtype=torch.float32, device="cpu")
        self.start(transfer, numbers, lambda error: heard(error, tuple(numbers.tolist())))

    def _wait_in_turn(self, transfer: Transfer, wait: Wait, done: Done) -> None:
        """gloo offers no future for sends and receives, so each direction of a connection has a waiting thread."""
        if (key := (transfer.lane, transfer.members)) not in self._waiting:
            self._waiting[key] = queue.SimpleQueue()
            threading.Thread(target=_report_each, args=(self._waiting[key],), daemon=True).start()
        self._waiting[key].put((wait, done))


@dataclass(slots=True)
class _Collective:
    """One of gloo's own collectives, under way. It has a future, so no thread need wait for it."""

    work: Any

    def __call__(self) -> None:
        self.work.wait()


class _Transport:
    """The `Transport` of one transfer. It turns positions in the transfer into those of its lane's group."""

    def __init__(self, lanes: Lanes, transfer: Transfer) -> None:
        self.position = transfer.members.index(lanes.rank)
        self.members = len(transfer.members)
        self._lanes, self._transfer = lanes, transfer
        self._group = lanes.group(transfer.lane)
        self._borrowed: list[Values] = []

    def send(self, tensor: Tensor, target: int, step: int = 0, channel: int = 0) -> Wait:
        group = self._lanes.group(self._transfer.lane, channel)
        return cast(Wait, group.send([tensor], self._peer(target), self._tag(step)).wait)

    def receive(self, tensor: Tensor, source: int, step: int = 0, channel: int = 0) -> Wait:
        group = self._lanes.group(self._transfer.lane, channel)
        return cast(Wait, group.recv([tensor], self._peer(source), self._tag(step)).wait)

    def spare(self, like: Any) -> Tensor:
        self._borrowed.append(room := self._lanes.pool.take(math.ceil(like.nbytes / VALUE_BYTES)))
        return torch.frombuffer(room, dtype=like.dtype, count=len(like)) if len(like) else torch.empty_like(like)

    def all_reduce(self, tensor: Tensor) -> Wait:
        return _Collective(self._group.allreduce([tensor]))

    def all_gather(self, tensor: Tensor) -> Wait:
        parts = list(tensor.chunk(self.members))
        return _Collective(self._group.allgather([parts], [parts[self._peer(self.position)]]))

    def all_to_all(self, tensor: Tensor) -> Wait:
        sizes = part_values(self._transfer, self.position, self._lanes.thin)
        sent, received = sizes[: self.members], sizes[self.members :]
        return _Collective(self._group.alltoall_base(tensor[sum(sent) :], tensor[: sum(sent)], received, sent))

    def broadcast(self, tensor: Tensor) -> Wait:
        return _Collective(self._group.broadcast(tensor, self._peer(0)))

    def finish(self, rest: Wait) -> None:
        """Do the rest of the algorithm's work, and give back what it has borrowed."""
        rest()
        for room in self._borrowed:
            self._lanes.pool.give_back(room)

    def _peer(self, position: int) -> int:
        return self._lanes.members[self._transfer.lane].index(self._transfer.members[position])

    def _tag(self, step: int) -> int:
        return zlib.crc32(self._transfer.name.encode(), step) >> 1


def interfaces(least: int = 0) -> list[str]:
    """The interfaces that the user has named for gloo: one for each rail."""
    named = [name for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(",") if name]
    if len(named) < least:
        raise InputError(
            f"this policy uses {least} links of each host: name them in GLOO_SOCKET_IFNAME, as in eth0,eth1"
        )
    return named


def gloo_options(address: str | None, timeout: timedelta = _TIMEOUT, rail: int | None = None) -> Any:
    """The options of a process group. `rail` is given only if it is not the job's own."""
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
    except Exception as error:  # noqa: BLE001  (an algorithm's own mistake too, or its rank would wait for ever)
        done(error)
    else:
        done(None)

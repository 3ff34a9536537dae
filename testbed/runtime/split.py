"""Replay of parallel jobs: messages with known values, all-to-all, and a true reduce-scatter."""

import itertools
import zlib
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from testbed.core.actions import Move, Transfer, Update
from testbed.core.program import NO_BUCKET, OWN
from testbed.runtime.buffers import Buffers, Values, zeros
from testbed.runtime.lanes import Done, Lanes
from testbed.schedulers.base import Plan
from testbed.schema.scaling import VALUE_BYTES, thinned_values
from testbed.workloads.split.plan import RankLayout

_PROBES = 32


class ParallelBuffers(Buffers):
    """The stage's gradients, and the program's own messages.

    Those have probes whose values depend on the transfer, the sender and the part, and are checked on arrival.
    """

    def __init__(self, plan: Plan, rank: int, thin: float) -> None:
        seat = RankLayout(plan, rank)
        self._scheduled = seat.layout.scheduled
        gradients = seat.stage_plan if self._scheduled else seat.stage_plan.model_copy(update={"buckets": ()})
        super().__init__(gradients, seat.replica, thin)
        self._own_rank = rank
        self._thin = thin
        self._spare: defaultdict[tuple[str, int], list[Values]] = defaultdict(list)

    @property
    def bytes(self) -> int:
        return super().bytes + VALUE_BYTES * sum(len(each) for spare in self._spare.values() for each in spare)

    def add_gradient(self, iteration: int, bucket: int) -> None:
        if self._scheduled and bucket != NO_BUCKET:
            super().add_gradient(iteration, bucket)

    def apply(self, action: Move | Update) -> None:
        if self._scheduled:
            super().apply(action)

    def stage(self, transfer: Transfer) -> tuple[Values, Callable[[], None]]:
        if transfer.buffer != OWN:
            return super().stage(transfer)
        own, count = transfer.members.index(self._own_rank), len(transfer.members)
        sizes = part_sizes(transfer, own, self._thin)
        # Sizes of all-to-alls seldom repeat, so they share buffers of a few sizes.
        room = 1 << (sum(sizes) - 1).bit_length() if transfer.kind == "all-to-all" else sum(sizes)
        spare = self._spare[transfer.kind, room]
        whole = spare.pop() if spare else zeros(room)
        edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
        # Counted from the end, so that a message that was cut short shows.
        parts = [whole[start:stop][:: -max(1, (stop - start) // _PROBES)] for start, stop in edges]
        salt = zlib.crc32(transfer.name.encode()) % 251 + 1

        def value(member: int, part: int = 0) -> int:
            return salt + member * count + part

        expected: dict[int, int]
        if transfer.kind == "pull":
            sent, expected = {0: value(own)}, {0: value(0)}
        elif transfer.kind == "all-reduce":
            sent, expected = {0: value(own)}, {0: sum(map(value, range(count)))}
        elif transfer.kind == "all-gather":
            sent, expected = {own: value(own)}, {member: value(member) for member in range(count)}
        else:
            sent = {part: value(own, part) for part in range(count)}
            expected = {count + member: value(member, own) for member in range(count)}
            if transfer.kind == "reduce-scatter":
                expected = {own: sum(expected.values())}
        for index, part in enumerate(parts):
            part.fill(sent.get(index, 0))

        def check() -> None:
            if not all((parts[index] == wanted).all() for index, wanted in expected.items()):
                self.wrong.append(f"{transfer.kind} {transfer.name}")
            self.checked += 1
            spare.append(whole)

        return whole[: sum(sizes)], check


def part_sizes(transfer: Transfer, own: int, thin: float) -> list[int]:
    """In values. An all-to-all and a reduce-scatter have the parts to send, and then room for what arrives."""
    count = len(transfer.members)
    if transfer.kind == "all-to-all":
        pieces = transfer.slices[own * count : (own + 1) * count] + transfer.slices[own::count]
        return [thinned_values(piece.stop, thin) for piece in pieces]
    if transfer.kind in ("all-gather", "reduce-scatter"):
        parts = count if transfer.kind == "all-gather" else 2 * count - 1
        return [thinned_values(transfer.bytes, thin * count)] * parts
    return [thinned_values(transfer.bytes, thin)]


class ParallelLanes(Lanes):
    def __init__(self, *arguments: Any, thin: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._thin = thin
        self._rings: defaultdict[int, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))

    def start(self, transfer: Transfer, tensor: torch.Tensor, done: Done) -> None:
        if transfer.kind not in ("all-to-all", "reduce-scatter"):
            super().start(transfer, tensor, done)
            return
        group, own, count = self.group(transfer.lane), transfer.members.index(self._rank), len(transfer.members)
        if transfer.kind == "reduce-scatter":
            ring = self._rings[transfer.lane].submit(reduce_scatter, group, own, count, tensor, transfer.name)
            ring.add_done_callback(lambda future: done(future.exception()))
            return
        sizes = part_sizes(transfer, own, self._thin)
        outgoing, incoming = torch.split(tensor, [sum(sizes[:count]), sum(sizes[count:])])
        work = group.alltoall_base(incoming, outgoing, sizes[count:], sizes[:count])
        waiting = self._rings[transfer.lane].submit(work.wait)
        waiting.add_done_callback(lambda future: done(future.exception()))


def reduce_scatter(group: Any, own: int, count: int, tensor: torch.Tensor, name: str) -> None:
    """A ring toward rank + 1, which leaves part `own` with the sum. gloo's own is a whole all-reduce.

    After its `count` parts, the tensor has room for the count - 1 that arrive.
    """
    parts = tensor.chunk(2 * count - 1)
    tags = [zlib.crc32(f"{name}/{step}".encode()) >> 1 for step in range(count - 1)]
    arrivals = [group.recv([parts[count + step]], (own - 1) % count, tag) for step, tag in enumerate(tags)]
    sends = []
    for step, (tag, arrival) in enumerate(zip(tags, arrivals, strict=True)):
        sends.append(group.send([parts[(own - 1 - step) % count]], (own + 1) % count, tag))
        arrival.wait()
        parts[(own - 2 - step) % count].add_(parts[count + step])
    for send in sends:
        send.wait()

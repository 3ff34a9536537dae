"""Replay's tensors: gradients with known values, so that every update can be checked.

Replay's stand-ins for compressed gradients: messages of the right size, with known values that are checked.
"""

import itertools
import mmap
import zlib
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from testbed.collectives.gloo import GATHERS
from testbed.core.actions import GRADIENT, Move, Slice, Transfer, Update
from testbed.schedulers.base import Plan
from testbed.schema.scaling import VALUE_BYTES, thinned_values

Values = NDArray[np.float32]

_PROBES = 1024
_PATTERN = 251


class Buffers:
    """Flat float32 buffers, each holding every bucket.

    The first iteration's gradients are dense, and are checked value by value. Writing and reading that
    much would disturb the timed iterations, so theirs are zero but for evenly spread probes. A value depends
    on its rank, iteration and position, and is a small whole number, so that sums are exact in any order.
    """

    def __init__(self, plan: Plan, rank: int, thin: float) -> None:
        self._rank = rank
        self._workers = plan.workers
        self._bytes = [bucket.bytes for bucket in plan.buckets]
        self._edges = [0, *itertools.accumulate(thinned_values(size, thin) for size in self._bytes)]
        self._buffers = {name: zeros(self._edges[-1]) for name in plan.buffers}
        if GRADIENT in self._buffers and rank in self._workers:
            self._buffers[GRADIENT].fill(rank + 1)  # the dense part of the first gradients
        self._pattern = (np.arange(2 * _PROBES) % _PATTERN).astype(np.float32)
        self._dense_in: list[str | None] = [GRADIENT] * len(self._bytes)
        self.checked = 0
        self.wrong: list[str] = []

    @property
    def bytes(self) -> int:
        return len(self._buffers) * self._edges[-1] * VALUE_BYTES

    def add_gradient(self, iteration: int, bucket: int) -> None:
        probes = probes_of(self._bucket(GRADIENT, bucket))
        probes += self._pattern[: len(probes)] + _salt(self._rank, iteration, bucket)

    def apply(self, action: Move | Update) -> None:
        for bucket in action.buckets:
            if isinstance(action, Move):
                source, target = self._bucket(action.source, bucket), self._bucket(action.target, bucket)
                if self._dense_in[bucket] == action.source:
                    self._dense_in[bucket] = action.target
                else:
                    source, target = probes_of(source), probes_of(target)
                target += source
                source.fill(0)
            elif self._rank not in self._workers:  # it holds only shards, which every worker has checked
                values = self._bucket(action.buffer, bucket)
                (values if 0 in action.iterations else probes_of(values)).fill(0)
            elif not self._update(self._bucket(action.buffer, bucket), bucket, action):
                self.wrong.append(f"bucket {bucket} in update {action.name}")

    def stage(self, transfer: Transfer) -> tuple[Values, Callable[[], None]]:
        """The values to hand to gloo, and what to do when it has finished with them."""
        buffer = self._buffers[transfer.buffer]
        ranges = join([locate(piece, self._edges, self._bytes) for piece in transfer.slices])
        adding = transfer.kind == "push" and self._rank == transfer.members[1]
        if len(ranges) == 1 and not adding:
            return buffer[ranges[0]], lambda: None
        if adding:
            staged = np.empty(sum(part.stop - part.start for part in ranges), np.float32)
        else:
            staged = np.concatenate([buffer[part] for part in ranges])

        def unstage() -> None:
            at = 0
            for part in ranges:
                arrived = staged[at : (at := at + part.stop - part.start)]
                if adding:
                    buffer[part] += arrived
                else:
                    buffer[part] = arrived

        return staged, unstage

    def _update(self, values: Values, bucket: int, update: Update) -> bool:
        ranks, iterations = update.of or self._workers, update.iterations
        probes = probes_of(values)
        salts = [_salt(rank, iteration, bucket) for rank in ranks for iteration in iterations]
        probes -= self._pattern[: len(probes)] * len(salts) + sum(salts)
        if 0 in iterations:
            expected, region = sum(rank + 1 for rank in ranks), values
            self._dense_in[bucket] = None
        else:
            expected, region = 0, probes
        correct = bool(region.min() == expected == region.max())
        region.fill(0)
        self.checked += 1
        return correct

    def _bucket(self, buffer: str, bucket: int) -> Values:
        return self._buffers[buffer][self._edges[bucket] : self._edges[bucket + 1]]


def zeros(count: int) -> Values:
    """Its pages are all there at once, so none is faulted in while iterations are timed.

    In a guest kernel that is also ten times as quick, and the pages lie together. Each scattered one would be a
    mapping of its own on the machine, which allows only so many.
    """
    flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
    return np.frombuffer(mmap.mmap(-1, max(1, count) * VALUE_BYTES, flags=flags), np.float32, count)


def locate(piece: Slice, edges: Sequence[int], bucket_bytes: Sequence[int]) -> slice:
    """Its values in a flat buffer whose buckets lie between these edges."""
    first, size = edges[piece.bucket], bucket_bytes[piece.bucket]
    count = edges[piece.bucket + 1] - first
    return slice(first + piece.start * count // size, first + piece.stop * count // size)


def probes_of(values: Values) -> Values:
    return values[:: max(1, len(values) // _PROBES)]


def _salt(rank: int, iteration: int, bucket: int) -> int:
    return (rank + 1) * (iteration % 13 + 1) + bucket % 17


def join(ranges: list[slice]) -> list[slice]:
    joined = ranges[:1]
    for part in ranges[1:]:
        if part.start == joined[-1].stop:
            joined[-1] = slice(joined[-1].start, part.stop)
        else:
            joined.append(part)
    return joined


class Messages:
    """As in `Buffers`, a message is zero but for evenly spread probes."""

    def __init__(self, rank: int, thin: float) -> None:
        self._rank, self._thin = rank, thin
        self._spare: dict[tuple[int, int, str], Values] = {}
        self.checked = 0
        self.wrong: list[str] = []

    @property
    def bytes(self) -> int:
        return sum(values.nbytes for values in self._spare.values())

    def add_gradient(self, iteration: int, bucket: int) -> None:
        """Nothing of it is sent."""

    def apply(self, action: Move | Update) -> None:
        """Each message was checked as it arrived."""

    def stage(self, transfer: Transfer) -> tuple[Values, Callable[[], None]]:
        members, gathered = transfer.members, transfer.kind in GATHERS
        count = len(members) if gathered else 1
        size = count * thinned_values(transfer.bytes // count, self._thin)
        key = transfer.lane, transfer.slices[0].bucket, transfer.buffer
        room = self._spare.pop(key, None)  # until this transfer has ended, as the next may begin before that
        if room is None or len(room) < size:
            room = zeros(size)
        values = room[:size]
        parts = [probes_of(part) for part in values.reshape(count, -1)]
        salt = 1 + zlib.crc32(transfer.name.encode()) % 251
        parts[members.index(self._rank) if gathered else 0].fill(salt + self._rank)
        if gathered or transfer.kind == "tree-broadcast":
            expected = [salt + rank for rank in members[:count]]
        else:
            expected = [sum(salt + rank for rank in members)]

        def check() -> None:
            if transfer.kind != "tree-reduce" or self._rank == members[0]:
                self.checked += 1
                if any(not part.min() == own == part.max() for part, own in zip(parts, expected, strict=True)):
                    self.wrong.append(f"the {transfer.kind} {transfer.name}")
            for part in parts:
                part.fill(0)
            self._spare[key] = room

        return values, check

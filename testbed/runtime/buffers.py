"""Replay's tensors, whose values are known, so that all that arrives can be checked.

Gradients that travel whole lie in buffers, which are checked when an update applies them. Any other transfer is a
message, such as an activation or a compressed gradient. It has the right size, and is checked as it arrives.
"""

import bisect
import itertools
import mmap
import sys
import threading
import zlib
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from testbed.collectives import algorithm_of
from testbed.core.actions import GRADIENT, Move, Slice, Transfer, Update
from testbed.core.program import NO_BUCKET
from testbed.schedulers.base import Plan
from testbed.schema.scaling import VALUE_BYTES, thinned_values

Values = NDArray[np.float32]
Staged = tuple[Values, Callable[[], None]]
"""The values to hand to gloo, and what to do when it has finished with them."""

_PROBES = 1024
"""The number of evenly spread values that are written and checked, in a bucket or a message."""
_LEAST_PART_PROBES = 32
_PATTERN = 251


class Buffers:
    """One rank's tensors. They count the buckets and messages that were `checked`, and name the `wrong` ones."""

    def __init__(self, plan: Plan, rank: int, thin: float) -> None:
        whole = plan.whole_gradients(rank)
        self._gradients = _Gradients(*whole, thin, self._note) if whole else None
        self._rank, self._thin, self._pool = rank, thin, Pool()
        self.checked = 0
        self.wrong: list[str] = []

    @property
    def bytes(self) -> int:
        buffers = self._gradients.buffers.values() if self._gradients else ()
        return sum(buffer.nbytes for buffer in buffers) + self._pool.bytes

    def add_gradient(self, iteration: int, bucket: int) -> None:
        if self._gradients and bucket != NO_BUCKET:
            self._gradients.add_gradient(iteration, bucket)

    def apply(self, action: Move | Update) -> None:
        if self._gradients:
            self._gradients.apply(action)

    def stage(self, transfer: Transfer) -> Staged:
        if self._gradients and transfer.buffer in self._gradients.buffers:
            return self._gradients.stage(transfer)
        return self._stage_message(transfer)

    def _stage_message(self, transfer: Transfer) -> Staged:
        """Only a message's probes mean anything. Their value depends on the transfer, the member and the part."""
        algorithm, position = algorithm_of(transfer.kind), transfer.members.index(self._rank)
        edges = [0, *itertools.accumulate(part_values(transfer, position, self._thin))]
        # Uneven sizes seldom repeat, so they share arrays of a few sizes.
        room = self._pool.take(1 << (edges[-1] - 1).bit_length() if algorithm.uneven else edges[-1])
        count = max(_LEAST_PART_PROBES, _PROBES // (len(edges) - 1))
        # Probes are counted from the end, so that a message that was cut short shows.
        probes = [_probes_of(room[start:stop][::-1], count) for start, stop in itertools.pairwise(edges)]
        salt = 1 + zlib.crc32(transfer.name.encode()) % _PATTERN

        def value(member: int, part: int) -> int:
            return salt + member * len(probes) + part

        for part, own in enumerate(probes):
            own.fill(value(position, part))

        def check() -> None:
            if result := algorithm.result(position, len(transfer.members)):
                sums = ((probes[part], sum(itertools.starmap(value, terms))) for part, terms in result.items())
                self._note(f"the {transfer.kind} {transfer.name}", all((own == total).all() for own, total in sums))
            self._pool.give_back(room)

        return room[: edges[-1]], check

    def _note(self, what: str, correct: bool) -> None:
        self.checked += 1
        if not correct:
            self.wrong.append(what)


class _Gradients:
    """The buffers of a plan, each of which is flat and holds every bucket.

    The first iteration's gradients are dense, and are checked value by value. Writing and reading that
    much would disturb the timed iterations, so theirs are zero but for evenly spread probes. A value depends
    on its rank, iteration and position, and is a small whole number, so that sums are exact in any order.
    """

    def __init__(self, plan: Plan, rank: int, thin: float, note: Callable[[str, bool], None]) -> None:
        self._note = note
        self._rank = rank
        self._workers = plan.workers
        self._bytes = [bucket.bytes for bucket in plan.buckets]
        self._edges = [0, *itertools.accumulate(thinned_values(size, thin) for size in self._bytes)]
        self.buffers = {name: _zeros(self._edges[-1]) for name in plan.buffers}
        if GRADIENT in self.buffers and rank in self._workers:
            self.buffers[GRADIENT].fill(rank + 1)  # the dense part of the first gradients
        self._pattern = (np.arange(2 * _PROBES) % _PATTERN).astype(np.float32)
        self._dense_in: list[str | None] = [GRADIENT] * len(self._bytes)

    def add_gradient(self, iteration: int, bucket: int) -> None:
        probes = _probes_of(self._bucket(GRADIENT, bucket))
        probes += self._pattern[: len(probes)] + _salt(self._rank, iteration, bucket)

    def apply(self, action: Move | Update) -> None:
        for bucket in action.buckets:
            if isinstance(action, Move):
                source, target = self._bucket(action.source, bucket), self._bucket(action.target, bucket)
                if self._dense_in[bucket] == action.source:
                    self._dense_in[bucket] = action.target
                else:
                    source, target = _probes_of(source), _probes_of(target)
                target += source
                source.fill(0)
            elif action.of is None or self._rank not in self._workers:  # a server's shards are checked by workers
                values = self._bucket(action.buffer, bucket)
                (values if 0 in action.iterations else _probes_of(values)).fill(0)
            else:
                self._update(bucket, action)

    def stage(self, transfer: Transfer) -> Staged:
        buffer = self.buffers[transfer.buffer]
        ranges = join([locate(piece, self._edges, self._bytes) for piece in transfer.slices])
        adding = algorithm_of(transfer.kind).adds_to_receiver and self._rank == transfer.members[1]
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

    def _update(self, bucket: int, update: Update) -> None:
        values = self._bucket(update.buffer, bucket)
        ranks, iterations = update.of or self._workers, update.iterations
        probes = _probes_of(values)
        salts = [_salt(rank, iteration, bucket) for rank in ranks for iteration in iterations]
        probes -= self._pattern[: len(probes)] * len(salts) + sum(salts)
        if 0 in iterations:
            expected, region = sum(rank + 1 for rank in ranks), values
            self._dense_in[bucket] = None
        else:
            expected, region = 0, probes
        self._note(f"bucket {bucket} in update {update.name}", region.min() == expected == region.max())
        region.fill(0)

    def _bucket(self, buffer: str, bucket: int) -> Values:
        return self.buffers[buffer][self._edges[bucket] : self._edges[bucket + 1]]


class Pool:
    """Arrays to borrow, so that hardly any is allocated while iterations are timed. Any thread may use it."""

    def __init__(self) -> None:
        self._spare: list[Values] = []
        self._lock = threading.Lock()

    @property
    def bytes(self) -> int:
        """The size of the arrays that are not lent."""
        return sum(room.nbytes for room in self._spare)

    def take(self, count: int) -> Values:
        """Lend the smallest array that has at least this many values."""
        with self._lock:
            if (at := bisect.bisect_left(self._spare, count, key=len)) < len(self._spare):
                return self._spare.pop(at)
            if self._spare and len(self._spare[-1]) > count / 2:  # or slowly growing messages would fill the memory
                self._spare.pop()
        return _zeros(count)

    def give_back(self, room: Values) -> None:
        with self._lock:
            bisect.insort(self._spare, room, key=len)


def part_values(transfer: Transfer, position: int, thin: float) -> list[int]:
    """The number of values in each part of this member's message."""
    return [thinned_values(size, thin) for size in algorithm_of(transfer.kind).part_bytes(transfer, position)]


def locate(piece: Slice, edges: Sequence[int], bucket_bytes: Sequence[int]) -> slice:
    """Where a slice's values lie, in a flat buffer whose buckets lie between these edges."""
    first, size = edges[piece.bucket], bucket_bytes[piece.bucket]
    count = edges[piece.bucket + 1] - first
    return slice(first + piece.start * count // size, first + piece.stop * count // size)


def join(ranges: list[slice]) -> list[slice]:
    """Merge each range into the one before it, where the two touch."""
    joined = ranges[:1]
    for part in ranges[1:]:
        if part.start == joined[-1].stop:
            joined[-1] = slice(joined[-1].start, part.stop)
        else:
            joined.append(part)
    return joined


def _zeros(count: int) -> Values:
    """An array whose pages are all there at once, so that none is faulted in while iterations are timed.

    In a guest kernel that is also ten times as quick, and the pages lie together. Each scattered one would be a
    mapping of its own on the machine, which allows only so many.
    """
    if sys.platform != "linux":  # only a rehearsal runs there
        return np.zeros(count, np.float32)
    flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
    return np.frombuffer(mmap.mmap(-1, max(1, count) * VALUE_BYTES, flags=flags), np.float32, count)


def _probes_of(values: Values, count: int = _PROBES) -> Values:
    return values[:: max(1, len(values) // count)]


def _salt(rank: int, iteration: int, bucket: int) -> int:
    return (rank + 1) * (iteration % 13 + 1) + bucket % 17

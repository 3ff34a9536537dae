"""ByteScheduler's core: partition tensors, send the input side first, and bound what is in flight.

gloo cannot negotiate an order between ranks, so the order is planned from the profile and the cost of
the link, and every rank follows it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import ClassVar, Self

from pydantic import Field, model_validator

from testbed.errors import InputError
from testbed.schedulers.actions import Action, Slice, Transfer
from testbed.schedulers.base import LANE_WIDTH, Phase, Plan, Scheduler, Situation, workers_of
from testbed.spec.buckets import Bucket, boundaries, merge
from testbed.spec.fields import Size
from testbed.spec.units import format_size

# An urgent piece waits for at most one other, so a piece's time bounds the loss against the optimum.
# Each piece also has a start-up cost, which the other piece in flight hides only if both are long enough.
PIECES_PER_ITERATION = 50
LARGER_PIECES = (1, 2, 5, 12)
MORE_LANES = (1, 2, 8)
SHORTEST_PIECE = 0.25
MAX_PIECES = 50_000


class Priority(Scheduler):
    knows: ClassVar[tuple[str, ...]] = ("layer order", "layer times")

    class Settings(Scheduler.Settings):
        partition: Size | None = None
        """The largest piece. By default it is sized for the link."""
        credit: Size | None = None
        """A piece starts while fewer bytes than this are in flight. By default two pieces for each lane."""
        lanes: int | None = Field(default=None, ge=1, le=64, strict=True)

        @model_validator(mode="after")
        def _credit_covers_a_piece(self) -> Self:
            if self.partition and self.credit and self.credit < self.partition:
                raise ValueError("credit must be at least one partition")
            return self

    @classmethod
    def candidates(cls, situation: Situation, settings: Settings) -> list[Plan]:
        """With delay, larger pieces and more lanes hide the round trips, and preempt less finely."""
        delayed = situation.alone_s(1) > 1000 * situation.seconds_per_byte
        usual = min(_partition_for(situation), settings.credit or 2**62)
        sizes = [settings.partition] if settings.partition else [usual * factor for factor in LARGER_PIECES]
        widths = [settings.lanes] if settings.lanes else MORE_LANES
        choices = [(size, width) for width in widths for size in sizes if size <= (settings.credit or size)]
        return [cls._plan(situation, settings, *choice) for choice in (choices if delayed else choices[:1])]

    @classmethod
    def _plan(cls, situation: Situation, settings: Settings, partition: int, lanes: int) -> Plan:
        credit = settings.credit or LANE_WIDTH * lanes * partition
        buckets = _fuse(situation, partition)
        if sum(math.ceil(bucket.bytes / partition) for bucket in buckets) > MAX_PIECES:
            raise InputError(
                f"a partition of {format_size(partition)} cuts this workload into more than "
                f"{MAX_PIECES:,} pieces: choose a larger one"
            )
        at_once = min(LANE_WIDTH * lanes, math.ceil(credit / partition))
        seconds_per_byte = max(situation.seconds_per_byte, situation.alone_s(partition) / partition / at_once)
        return cls.new_plan(
            situation,
            buckets=buckets,
            lanes=(workers_of(situation.roles),) * lanes,
            chosen={"partition_bytes": partition, "credit_bytes": credit},
            details={"order": _order(buckets, partition, seconds_per_byte / situation.slowest)},
        )

    def __init__(self, plan: Plan, rank: int) -> None:
        super().__init__(plan, rank)
        self._order = [Slice(*piece) for piece in plan.details["order"]]
        self._positions: list[list[int]] = [[] for _ in plan.buckets]
        for position, piece in enumerate(self._order):
            self._positions[piece.bucket].append(position)
        self._credit = int(str(plan.chosen["credit_bytes"]))
        self._iteration = self._next = self._in_flight = 0
        self._ready_from = len(plan.buckets)

    def on_phase_start(self, iteration: int, phase: Phase) -> tuple[Action, ...]:
        if phase == "backward":
            self._iteration, self._next, self._ready_from = iteration, 0, len(self.buckets)
        return ()

    def on_gradient(self, iteration: int, bucket: int) -> Iterator[Action]:
        self._ready_from = bucket
        yield from self._send()
        yield self.update(iteration, (bucket,), tuple(map(self._name, self._positions[bucket])))

    def on_transfer_done(self, transfer: Transfer) -> Iterator[Action]:
        self._in_flight -= transfer.bytes
        return self._send()

    def _send(self) -> Iterator[Action]:
        while self._next < len(self._order) and self._in_flight < self._credit:
            piece = self._order[self._next]
            if piece.bucket < self._ready_from:
                return
            lane = self._next % len(self.lanes)
            transfer = Transfer(self._name(self._next), "all-reduce", self.lanes[lane], lane, (piece,))
            self._next += 1
            self._in_flight += transfer.bytes
            yield transfer

    def _name(self, position: int) -> str:
        return f"{self._iteration}/{self._order[position].bucket}/{position}"


def _partition_for(situation: Situation) -> int:
    compute_s = situation.slowest * sum(layer.forward_ms + layer.backward_ms for layer in situation.layers) / 1000
    transfer_s = sum(layer.bytes for layer in situation.layers) * situation.seconds_per_byte
    return math.ceil(max(compute_s, transfer_s) / PIECES_PER_ITERATION / situation.seconds_per_byte)


def _fuse(situation: Situation, partition: int) -> tuple[Bucket, ...]:
    """Join small neighbours up to one piece, but never across a default bucket's edge.

    So it pays for few messages, and still knows the model at least as finely as the policies it rivals.
    """
    edges, held = set(boundaries(situation.layers, "default")), 0
    for index, layer in enumerate(situation.layers):
        if index in edges or held + layer.bytes > partition:
            edges.add(index)
            held = 0
        held += layer.bytes
    return merge(situation.layers, sorted(edges))


def _order(buckets: Sequence[Bucket], partition: int, seconds_per_byte: float) -> list[Slice]:
    """Whenever the link falls free, give it a piece of the ready bucket that is nearest the input.

    The plan knows when the next gradient comes, so a piece ends there if that leaves it a useful size.
    """
    order: list[Slice] = []
    unsent: list[Slice] = []  # the most urgent is last
    ready_s = link_free_s = 0.0

    def send_until(until_s: float) -> None:
        nonlocal link_free_s
        while unsent and link_free_s < until_s:
            bucket, start, stop = unsent.pop()
            size = math.ceil((stop - start) / math.ceil((stop - start) / partition))
            room = max((until_s - link_free_s) / seconds_per_byte, partition * SHORTEST_PIECE)
            if room < size - partition * SHORTEST_PIECE:
                size = math.ceil(room)
            order.append(Slice(bucket, start, start + size))
            link_free_s += size * seconds_per_byte
            if start + size < stop:
                unsent.append(Slice(bucket, start + size, stop))

    for index in reversed(range(len(buckets))):
        ready_s += buckets[index].backward_s
        send_until(ready_s)
        link_free_s = max(link_free_s, ready_s)
        unsent.append(Slice(index, 0, buckets[index].bytes))
    send_until(math.inf)
    return order

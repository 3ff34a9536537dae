"""What every algorithm must say about itself, and the transport that it runs over.

The members of a transfer are counted by their position in it, from 0. Each hands in one flat tensor, which the
algorithm cuts into parts and changes in place. A size is in bytes, counted as nccl-tests does: for an all-gather
it is that of the whole result.

In gloo, every message waits for the receiver's "ready", and so costs a round trip unless it is posted ahead.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Protocol, Self

from testbed.core.actions import Transfer

SEGMENT_BYTES = 2**20
"""gloo's all-reduce sends segments of at most this size, and keeps two in flight."""
LANE_WIDTH = 2
"""How many of gloo's own collectives one lane runs at once: the worker threads of a process group."""


class Edge(NamedTuple):
    """One direction of a connection that a transfer uses."""

    source: int
    target: int
    payload: float
    """The bytes that the edge carries for each byte of the transfer."""


class Place(NamedTuple):
    """Where a member is."""

    switch: str
    """The switch that its host hangs on."""
    is_machine: bool
    """Whether that switch stands for the inside of a machine."""


class Timing(NamedTuple):
    startup_s: float
    """The time that a transfer takes beyond that of its busiest port."""
    most_bytes_per_s: float = math.inf
    """The speed that the algorithm's window allows."""


Outcome = dict[int, list[tuple[int, int]]]
"""For each part of a member's tensor that ends with a meaning, the (member, part) pairs that it is the sum of."""
Wait = Callable[[], object]
"""A function that blocks until some work is complete."""


class Tensor(Protocol):
    """What an algorithm may do with a tensor, other than hand it to the transport."""

    def __len__(self) -> int: ...

    def __getitem__(self, values: slice, /) -> Self: ...

    def chunk(self, parts: int, /) -> Sequence[Self]: ...

    def add_(self, other: Self, /) -> Self: ...


class Transport(Protocol):
    """One member's end of one transfer. Every call returns at once."""

    position: int
    members: int

    def send(self, tensor: Tensor, target: int, step: int = 0, channel: int = 0) -> Wait:
        """Messages from one member to another with the same `step` and `channel` meet their receives in order."""

    def receive(self, tensor: Tensor, source: int, step: int = 0, channel: int = 0) -> Wait: ...

    def spare(self, like: Tensor) -> Tensor:
        """Lend a tensor of this size and type, with any values, until the transfer has ended."""

    # These are gloo's own collectives.

    def all_reduce(self, tensor: Tensor) -> Wait: ...

    def all_gather(self, tensor: Tensor) -> Wait: ...

    def all_to_all(self, tensor: Tensor) -> Wait: ...

    def broadcast(self, tensor: Tensor) -> Wait: ...


class Algorithm(ABC):
    """One way to run a collective. It has no state."""

    point_to_point: ClassVar[bool] = False
    """The transfer is one message between two members of a lane, and queues only behind others between them."""
    adds_to_receiver: ClassVar[bool] = False
    """The second member adds what arrives to its buffer."""
    uneven: ClassVar[bool] = False
    """The parts differ in size from one transfer to the next, so `edges` gives only their average."""
    copies_result: ClassVar[bool] = False
    """Every member copies the whole result once more, while the links idle."""
    runs_ahead: ClassVar[bool] = False
    """Some members finish early, and can begin the next transfer while the others are still busy with this one."""
    channels: int = 1
    """The number of connections that it needs between each two members of a lane."""
    channels_of_edge: int = 1
    """The number of those that share one edge's payload."""
    at_once: ClassVar[int] = LANE_WIDTH
    """How many such transfers one lane runs at the same time."""
    spare_share: ClassVar[float] = 0.0
    """The memory that it borrows for what arrives, as a share of its tensor."""
    few_bytes: ClassVar[bool] = False
    """It carries only a few numbers, so its load on the ports holds nothing back."""
    all_reduce_share: ClassVar[float] = 0.0
    """The share of an all-reduce's measured time that it takes, or 0 if such times say nothing about it."""
    flow: ClassVar[str] = ""
    """Kinds with the same name here use the same connections in the same direction, so a queue sees one flow."""

    def variant(self, places: Sequence[Place]) -> int | None:
        """The number that its edges depend on, if they depend on where its members are. May raise InputError."""
        return None

    def varied(self, variant: int) -> "Algorithm":
        return self

    # What it computes

    @abstractmethod
    def result(self, position: int, members: int) -> Outcome:
        """What this member's tensor must hold in the end. Replay checks its values against this."""

    def bus_factor(self, members: int) -> float:
        """The factor from algorithm bandwidth to bus bandwidth, as nccl-tests defines it."""
        return 1.0

    def parts(self, members: int) -> int:
        """The number of parts in each member's tensor."""
        return 1

    def part_bytes(self, transfer: Transfer, position: int) -> list[int]:
        parts = self.parts(len(transfer.members))
        return [transfer.bytes // parts] * parts

    # How it runs

    @abstractmethod
    def run(self, transport: Transport, tensor: Tensor) -> Wait:
        """Post what can be posted without blocking, and return the rest of the work.

        That runs in another thread, after the rest of every earlier transfer with the same lane and members.
        """

    # What it asks of the network

    @abstractmethod
    def edges(self, members: Sequence[int]) -> list[Edge]:
        """Who sends how much to whom, given the rank at each position."""

    def stages(self, members: Sequence[int]) -> list[list[Edge]]:
        """The edges in groups that are busy one after another. By default, all are busy at once."""
        return [self.edges(members)]

    def converges(self, members: int) -> bool:
        """Whether several senders meet at one member with nothing but their sockets to hold them back."""
        return False

    def typical_trip_s(self, trips_s: Sequence[float]) -> float:
        """The round trip that `timing` is given, from those of all edges."""
        return max(trips_s)

    def host_steps(self, members: int) -> int | None:
        """The steps for which a host model charges. None for what is only messages, which it does not charge."""
        return None if self.point_to_point or self.uneven else self.round_trips(members)

    @abstractmethod
    def round_trips(self, members: int) -> int:
        """The number of its steps that follow one another, each of which costs a round trip."""

    def timing(self, members: int, size: float, round_trip_s: float, link_s_per_byte: float) -> Timing:
        """What holds a transfer of this size back. By default all edges are busy at once, so only delay does."""
        return Timing(self.round_trips(members) * round_trip_s if size else 0.0)

    def busiest_port(self, members: int) -> float:
        """The bytes on the busiest port for each byte of the transfer, where all hosts hang on one switch."""
        return _busiest_port(self, members)

    def alone_s(self, members: int, size: float, round_trip_s: float, link_s_per_byte: float) -> float:
        """The time of a transfer among hosts on one switch that is otherwise idle."""
        startup_s, most_bytes_per_s = self.timing(members, size, round_trip_s, link_s_per_byte)
        return startup_s + size * max(self.busiest_port(members) * link_s_per_byte, 1 / most_bytes_per_s)

    def messages(self, transfer: Transfer, rank: int) -> tuple[Transfer, ...]:
        """Transfers that `edges` describes exactly, and that make up this rank's share of this one."""
        return (transfer,)

    # What it costs the emulator

    def cost_in_all_reduces(self, members: int, ranks: int) -> float:
        """The machine's time for a small transfer, in units of the calibrated all-reduce among all the ranks."""
        return self.round_trips(members) / (2 * ranks - 2)

    def least_segments(self, members: int) -> int:
        """The number of messages on the busiest connection, however small the transfer is."""
        return 1

    def segments(self, members: int, size: float) -> float:
        """The number of messages on the busiest connection, for a transfer of this real size."""
        payload = max(edge.payload for edge in self.edges(range(members)))
        return max(self.least_segments(members), size * payload / SEGMENT_BYTES)


class Sum(Algorithm):
    """Every member ends with the sum."""

    all_reduce_share = 1.0

    def result(self, position: int, members: int) -> Outcome:
        return {0: [(member, 0) for member in range(members)]}


class AllReduce(Sum):
    """A sum that can exchange gradients."""

    def bus_factor(self, members: int) -> float:
        return 2 * (members - 1) / members


class InParts(Algorithm):
    """The tensor has a part for each member, and only a member's own part stays off the network."""

    def parts(self, members: int) -> int:
        return members

    def bus_factor(self, members: int) -> float:
        return (members - 1) / members


class AllGather(InParts):
    """Every member ends with each one's own part."""

    def result(self, position: int, members: int) -> Outcome:
        return {member: [(member, member)] for member in range(members)}


class ScatteredSum(InParts):
    """Every member ends with the sum of its own part."""

    def result(self, position: int, members: int) -> Outcome:
        return {position: [(member, position) for member in range(members)]}


def cut(tensor: Tensor, parts: int) -> list[Tensor]:
    """Exactly so many views of nearly equal length. Some are empty if the tensor is shorter than that."""
    return [tensor[part_of(len(tensor), part, parts)] for part in range(parts)]


def part_of(length: int, part: int, parts: int) -> slice:
    return slice(length * part // parts, length * (part + 1) // parts)


def wait_for_all(waits: Sequence[Wait]) -> Wait:
    return lambda: [wait() for wait in waits]


@functools.cache
def _busiest_port(algorithm: Algorithm, members: int) -> float:
    payloads: defaultdict[tuple[str, int], list[float]] = defaultdict(list)
    for source, target, payload in algorithm.edges(range(members)):
        payloads["out", source].append(payload)
        payloads["in", target].append(payload)
    return max(map(math.fsum, payloads.values()), default=0.0)

"""The four ways to exchange a top k: their collectives, their bytes and their costs.

In `direct` and `allgather`, each worker sends its own positions and values to all others. `ring` and `tree` are
AR-Topk: a leader broadcasts its positions, and all sum their values at those, around a ring or along a tree.
"""

import math
from typing import Literal, NamedTuple

from testbed.collectives import algorithm_of
from testbed.core.actions import (
    INDICES,
    PAIRS,
    VALUES,
)

Exchange = Literal["direct", "allgather", "ring", "tree"]
EXCHANGES: tuple[Exchange, ...] = ("direct", "allgather", "ring", "tree")
GATHERING: dict[Exchange, str] = {"direct": "direct-all-gather", "allgather": "all-gather"}
"""The exchanges in which each worker sends its own top k, with their collectives."""
WORD_BYTES = 4
"""The size of a float32 value, and of an int32 index."""


class Network(NamedTuple):
    latency_s: float
    """The one-way latency between two workers."""
    seconds_per_byte: float


class Message(NamedTuple):
    kind: str
    buffer: str
    bytes: int


def kept(values: int, ratio: float) -> int:
    """The k of a top k among this many values."""
    return max(1, round(values * ratio))


def messages(exchange: Exchange, workers: int, keep: int) -> list[Message]:
    """The collectives of one exchange, which run one after the other."""
    size = WORD_BYTES * keep
    if exchange in GATHERING:
        return [Message(GATHERING[exchange], PAIRS, 2 * size * workers)]
    summing = ("all-reduce",) if exchange == "ring" else ("tree-reduce", "tree-broadcast")
    return [Message("tree-broadcast", INDICES, size), *(Message(kind, VALUES, size) for kind in summing)]


def payload_bytes(exchange: Exchange, workers: int, keep: int) -> int:
    """What all workers together send in one step."""
    return WORD_BYTES * keep * (workers - 1) * (2 * workers if exchange in GATHERING else 3)


def gloo_s(exchange: Exchange, workers: int, keep: int, network: Network) -> float:
    """The time of one exchange, as gloo runs its collectives."""
    round_trip_s, seconds_per_byte = 2 * network.latency_s, network.seconds_per_byte
    sent = messages(exchange, workers, keep)
    return sum(algorithm_of(kind).alone_s(workers, size, round_trip_s, seconds_per_byte) for kind, _, size in sent)


def paper_s(exchange: Exchange, workers: int, keep: int, network: Network) -> float:
    """The time of one exchange by the AR-Topk paper's formulas, which assume an ideal collective library."""
    alpha, bytes_s, rounds = network.latency_s, WORD_BYTES * keep * network.seconds_per_byte, math.log2(workers)
    if exchange in GATHERING:
        return alpha * rounds + 2 * bytes_s * (workers - 1)
    if exchange == "ring":
        return alpha * (2 * (workers - 1) + rounds) + bytes_s * (2 * (workers - 1) / workers + rounds)
    return 3 * rounds * (alpha + bytes_s)

"""Which sizes of piece, and how many in flight, are worth a simulation where each piece has a start-up cost."""

import bisect
import math
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

from testbed.schedulers.base import Situation, workers_of
from testbed.schedulers.ordered import fuse_small
from testbed.spec.buckets import Bucket, cut
from testbed.spec.gloo import SEGMENT_BYTES

# These were tuned on the built-in workloads, with 4 and 16 workers, 1 to 400 Gbit/s and delays of 5 µs to 5 ms.
_MOST_PIECES = 500
_HELD_UP = 0.5
"""An urgent bucket waits for about this much of another piece."""
_PRICE_OF_A_PIECE = 1e-4
_PRICE_IN_FLIGHT = 2e-4
"""Real pieces and lanes cost CPU time, which the simulator leaves out, so each must save this share of the time."""


class Pieces(NamedTuple):
    size: int
    at_once: int
    even: bool = False
    """A bucket is cut into equal parts. Otherwise a piece may end early, to make way for a more urgent one."""


def has_startup(situation: Situation) -> bool:
    return bool(situation.busy_s) or situation.alone_s(1) > 1000 * situation.seconds_per_byte


def each_s(situation: Situation, size: float, at_once: int) -> float:
    """The time that each piece adds to a long row of them."""
    on_links_s = situation.busy_s(size) if situation.busy_s else size * situation.seconds_per_byte
    return max(on_links_s, situation.alone_s(size) / at_once)


def ladder(situation: Situation) -> list[int]:
    """Sizes from the largest down. They do not depend on the links, so that faster links lose none of them.

    They are fractions and multiples of the largest all-reduce for which gloo needs no extra round trips.
    """
    sizes = [bucket.bytes for bucket in cut(situation.layers, "default")]
    anchor = 2 * len(workers_of(situation.roles)) * SEGMENT_BYTES
    rungs = [round(anchor * step * 2.0**power) for power in range(-12, 20) for step in (1, 1.5)]
    rungs = rungs[: bisect.bisect_left(rungs, max(sizes)) + 1]
    return [size for size in reversed(rungs) if size * _MOST_PIECES >= sum(sizes)]


def promising(situation: Situation, choices: Sequence[Pieces], most: int) -> list[Pieces]:
    """Those with the best estimates, from the best on."""
    buckets = cache(partial(fuse_small, situation))

    def estimate_s(choice: Pieces) -> float:
        own = buckets(choice.size)
        count = sum(math.ceil(bucket.bytes / choice.size) for bucket in own)
        price = _PRICE_OF_A_PIECE * count + _PRICE_IN_FLIGHT * choice.at_once
        return (1 + price) * least_s(situation, own, choice, _HELD_UP * situation.alone_s(choice.size))

    return sorted(choices, key=estimate_s)[:most]


def least_s(situation: Situation, buckets: Sequence[Bucket], choice: Pieces, wait_s: float = 0.0) -> float:
    """The closed form of the optimal iteration time with these pieces, if each bucket first waits this long."""
    longest_s, sent_s = 0.0, wait_s
    compute_s = situation.slowest * sum(bucket.forward_s + bucket.backward_s for bucket in buckets)
    for bucket in buckets:
        count = max(1, math.ceil(bucket.bytes / choice.size))
        sent_s += count * each_s(situation, bucket.bytes / count, choice.at_once)
        longest_s = max(longest_s, compute_s + max(sent_s, situation.alone_s(bucket.bytes / count)))
        compute_s -= situation.slowest * (bucket.forward_s + bucket.backward_s)
    return longest_s

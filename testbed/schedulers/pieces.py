"""The pieces into which the rivals cut gradients: which sizes suit a link, and what each piece costs.

Where a piece has a start-up cost, these estimates tell which sizes, and how many in flight, are worth simulating.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

from testbed.collectives import algorithm_of
from testbed.collectives.base import LANE_WIDTH, SEGMENT_BYTES
from testbed.core.errors import InputError
from testbed.core.units import format_size
from testbed.schedulers.base import CLEARLY_FASTER, PlanContext
from testbed.schedulers.buckets import Bucket, boundaries, cut, merge

# An urgent piece waits for at most one other, so a piece's time bounds the loss against the optimum.
# Each piece also has a start-up cost, which the other piece in flight hides only if both are long enough.
PIECES_PER_ITERATION = 50
MAX_PIECES = 50_000

# The estimates were tuned on the built-in workloads, with 4 and 16 workers, 1 to 400 Gbit/s and 5 µs to 5 ms.
_MOST_PIECES = 500
_HELD_UP = 0.5
"""An urgent bucket waits for about this much of another piece."""
_PRICE_OF_A_PIECE = 1e-4
_PRICE_IN_FLIGHT = 2e-4
"""Real pieces and lanes cost CPU time, which the simulator leaves out, so each must save this share of the time."""


class Pieces(NamedTuple):
    """One way to cut gradients: the largest piece in bytes, and how many are in flight at once."""

    size: int
    at_once: int
    even: bool = False
    """A bucket is cut into equal parts. Otherwise a piece may end early, to make way for a more urgent one."""


def usual_piece(context: PlanContext) -> int:
    """The size in bytes that suits links on which an all-reduce has no start-up cost."""
    compute_s = context.slowest * sum(layer.forward_ms + layer.backward_ms for layer in context.layers) / 1000
    compute_s -= context.slowest * context.accumulating_s
    transfer_s = context.bytes * context.seconds_per_byte
    return math.ceil(max(compute_s, transfer_s) / PIECES_PER_ITERATION / context.seconds_per_byte)


def check_piece(context: PlanContext, size: int, setting: str) -> None:
    if context.bytes / size > MAX_PIECES:
        raise InputError(
            f"a {setting} of {format_size(size)} cuts this workload into more than "
            f"{MAX_PIECES:,} pieces: choose a larger one"
        )


def fuse_small(context: PlanContext, size: float) -> tuple[Bucket, ...]:
    """Join small neighbours up to this size, but never across a default bucket's edge.

    So it pays for few messages, and still knows the model at least as finely as the policies it rivals.
    """
    edges, held = set(boundaries(context.layers, "default")), 0
    for index, layer in enumerate(context.layers):
        if index in edges or held + layer.bytes > size:
            edges.add(index)
            held = 0
        held += layer.bytes
    return merge(context.layers, sorted(edges))


def pieces_in(context: PlanContext, buckets: Sequence[Bucket], size: int) -> tuple[tuple[int, ...], list[Bucket]]:
    """Each bucket's number of pieces, and the buckets with the hosts' time for those in their backward pass.

    Every layer counts, also one that travels fused with its neighbours, since the cost is that of a hook on each.
    """
    layers = iter(context.layers)
    own = ([math.ceil(each.bytes / size) for each in itertools.islice(layers, bucket.layers)] for bucket in buckets)
    counts = tuple(map(sum, own))
    piece_s = context.piece_s / context.slowest
    paid = zip(buckets, counts, strict=True)
    return counts, [bucket._replace(backward_s=bucket.backward_s + count * piece_s) for bucket, count in paid]


def has_startup(context: PlanContext) -> bool:
    """Whether a piece costs more than its bytes' time on the links, be it a small piece or a large one."""
    one_at_a_time = algorithm_of(context.algorithm).at_once < LANE_WIDTH
    idles = (
        one_at_a_time and CLEARLY_FASTER * context.alone_s(context.bytes) > context.bytes * context.seconds_per_byte
    )
    return bool(context.busy_s or context.piece_s or idles) or context.alone_s(1) > 1000 * context.seconds_per_byte


def each_s(context: PlanContext, size: float, at_once: int) -> float:
    """The time that each piece adds to a long row of pieces."""
    on_links_s = context.busy_s(size) if context.busy_s else size * context.seconds_per_byte
    running = math.ceil(at_once * algorithm_of(context.algorithm).at_once / LANE_WIDTH)
    return max(on_links_s, context.alone_s(size) / running, context.route.host_s if context.route else 0.0)


def ladder(context: PlanContext) -> list[int]:
    """The sizes of piece to try, from the largest down.

    They are fractions and multiples of the largest all-reduce for which gloo needs no extra round trips. They do
    not depend on the links, so that faster links lose none of them.
    """
    sizes = [bucket.bytes for bucket in cut(context.layers, "default")]
    anchor = 2 * len(context.workers) * SEGMENT_BYTES
    rungs = [round(anchor * step * 2.0**power) for power in range(-12, 20) for step in (1, 1.5)]
    rungs = rungs[: bisect.bisect_left(rungs, max(sizes)) + 1]
    return [size for size in reversed(rungs) if size * _MOST_PIECES >= sum(sizes)]


def promising(context: PlanContext, choices: Sequence[Pieces], most: int) -> list[Pieces]:
    """The choices whose estimated iteration times are the shortest, with the best first."""
    buckets: Callable[[int], Sequence[Bucket]] = cache(partial(fuse_small, context))

    def estimate_s(choice: Pieces) -> float:
        own = buckets(choice.size)
        own = pieces_in(context, own, choice.size)[1] if context.piece_s else own
        count = sum(math.ceil(bucket.bytes / choice.size) for bucket in own)
        price = _PRICE_OF_A_PIECE * count + _PRICE_IN_FLIGHT * choice.at_once
        return (1 + price) * least_s(context, own, choice, _HELD_UP * context.alone_s(choice.size))

    return sorted(choices, key=estimate_s)[:most]


def least_s(context: PlanContext, buckets: Sequence[Bucket], choice: Pieces, wait_s: float = 0.0) -> float:
    """The closed form of the optimal iteration time with these pieces, if each bucket first waits this long."""
    longest_s, sent_s = 0.0, wait_s
    compute_s = context.slowest * sum(bucket.forward_s + bucket.backward_s for bucket in buckets)
    for bucket in buckets:
        count = max(1, math.ceil(bucket.bytes / choice.size))
        sent_s += count * each_s(context, bucket.bytes / count, choice.at_once)
        longest_s = max(longest_s, compute_s + max(sent_s, context.alone_s(bucket.bytes / count)))
        compute_s -= context.slowest * (bucket.forward_s + bucket.backward_s)
    return longest_s

"""Iteration times of ideal schedules on one link, with no cost per message. docs/model.md derives them."""

from collections.abc import Sequence
from itertools import accumulate

from testbed.schedulers.buckets import Bucket


def serial_s(buckets: Sequence[Bucket], seconds_per_byte: float) -> float:
    return sum(bucket.forward_s + bucket.backward_s + bucket.bytes * seconds_per_byte for bucket in buckets)


def barrier_s(buckets: Sequence[Bucket], seconds_per_byte: float) -> float:
    """Any order with a barrier, and first in, first out with or without one."""
    return sum(bucket.forward_s for bucket in buckets) + max(_exchanged_s(buckets, seconds_per_byte))


def optimal_s(buckets: Sequence[Bucket], seconds_per_byte: float) -> float:
    """Preemptive priority for the input side. No schedule that computes the same update is faster."""
    forward_left_s = _sums_from([bucket.forward_s for bucket in buckets])
    return max(map(sum, zip(_exchanged_s(buckets, seconds_per_byte), forward_left_s, strict=True)))


def _exchanged_s(buckets: Sequence[Bucket], seconds_per_byte: float) -> list[float]:
    """For each bucket, its ready time plus the transfer time of it and of all that are ready later."""
    ready_s = _sums_from([bucket.backward_s for bucket in buckets])
    transfer_s = accumulate(bucket.bytes * seconds_per_byte for bucket in buckets)
    return [ready + transfer for ready, transfer in zip(ready_s, transfer_s, strict=True)]


def _sums_from(values: list[float]) -> list[float]:
    return list(accumulate(reversed(values)))[::-1]

"""Cut a workload's layers into buckets, the units in which gradients are handed over."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from testbed.core.units import format_size, parse_size
from testbed.schema.workload import Layer

DEFAULT_COUNT = 16
DDP_BUCKETS = "25MiB"
AUTO = "auto"
"""The rule by which `wrap` chooses the number of buckets from the traced times. It is not model-blind."""


class Bucket(NamedTuple):
    """A run of adjacent layers. Its gradient is ready when the last of them is."""

    layers: int
    bytes: int
    forward_s: float
    backward_s: float


def check_rule(rule: str) -> str:
    """Return the rule in its stored spelling, or raise ValueError."""
    text = rule.strip()
    if text.lower() in ("default", "layer"):
        return text.lower()
    try:
        if (int(text) if text.isdecimal() else parse_size(text)) > 0:
            return text
    except ValueError:
        pass
    raise ValueError(f"{rule!r} is no bucket rule: give a count (16), a size (25MiB), 'layer' or 'default'")


def check_wrap_rule(rule: str) -> str:
    """The same for `wrap`, which has one more rule."""
    try:
        return AUTO if rule.strip().lower() == AUTO else check_rule(rule)
    except ValueError as error:
        raise ValueError(f"{error}. Or let '{AUTO}' choose") from None


def describe(rule: str, count: int, layers: int) -> str:
    buckets = f"{count} bucket{'s' * (count != 1)}"
    if count == layers:
        return f"{buckets}, one per layer"
    if rule == "default" or rule.isdecimal():
        return f"{buckets} of equally many layers"
    return f"{buckets} filled to {format_size(parse_size(rule))}"


def cut(layers: Sequence[Layer], rule: str) -> tuple[Bucket, ...]:
    """The buckets that a rule makes of these layers, with the input side first."""
    return merge(layers, boundaries(layers, rule))


def boundaries(layers: Sequence[Layer], rule: str) -> list[int]:
    """The first layer of each bucket, and then the number of layers."""
    if rule == "layer":
        return list(range(len(layers) + 1))
    if rule == "default" or rule.isdecimal():
        count = min(DEFAULT_COUNT if rule == "default" else int(rule), len(layers))
        return [index * len(layers) // count for index in range(count + 1)]
    return filled(layers, parse_size(rule))


def filled(layers: Sequence[Layer], size_bytes: int, *, first_bytes: int | None = None) -> list[int]:
    """The boundaries that DDP gives: it fills buckets as gradients appear, and closes each once it is full."""
    size, edges, held = first_bytes or size_bytes, [len(layers)], 0
    for index in reversed(range(len(layers))):
        held += layers[index].bytes
        if held >= size or index == 0:
            edges.append(index)
            size, held = size_bytes, 0
    return edges[::-1]


def merge(layers: Sequence[Layer], edges: Iterable[int]) -> tuple[Bucket, ...]:
    """The buckets between these boundaries."""
    runs = (layers[start:stop] for start, stop in itertools.pairwise(edges))
    return tuple(
        Bucket(
            layers=len(run),
            bytes=sum(layer.bytes for layer in run),
            forward_s=sum(layer.forward_ms for layer in run) / 1000,
            backward_s=sum(layer.backward_ms for layer in run) / 1000,
        )
        for run in runs
    )

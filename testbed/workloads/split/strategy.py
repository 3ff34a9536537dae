"""A strategy as the user writes it, such as tp2-pp2-dp4, and the sizes that it gives a number of workers."""

import math
import re
from typing import cast, get_args

from testbed.core.errors import InputError, suggest
from testbed.core.limits import MAX_WORKERS
from testbed.schema.parallel import Dimension

Strategy = tuple[tuple[Dimension, int | None], ...]
"""The dimensions as they were written. One without a size takes the workers that the others leave."""

_OPEN_SIZE = 4
"""The size of a dimension that has none, if the number of workers is not given either."""


def parse_strategy(text: str) -> Strategy:
    sizes: dict[Dimension, int | None] = {}
    for word in re.split(r"[-\s]+", text.strip().lower()):
        if not (match := re.fullmatch(r"([a-z]+)([0-9]{0,6})", word)):
            raise ValueError(f"{text!r:.60} is no strategy. Write dimensions and sizes, as in tp2-pp2-dp4 or fsdp.")
        if match[1] not in get_args(Dimension):
            raise ValueError(f"unknown dimension {match[1]!r:.40}. {suggest(match[1], get_args(Dimension))}")
        if match[1] in sizes:
            raise ValueError(f"{text!r:.60} names {match[1]} twice")
        if match[2] and not int(match[2]):
            raise ValueError(f"the size of {match[1]} must be at least 1")
        sizes[cast(Dimension, match[1])] = int(match[2]) if match[2] else None
    if sum(size is None for size in sizes.values()) > 1:
        raise ValueError(f"{text!r:.60} leaves several sizes open, and the workers can settle only one")
    if "fsdp" in sizes and sizes.keys() & {"dp", "ep"}:
        raise ValueError("fsdp shards over all data-parallel ranks, so it does not combine with dp or ep")
    strategy = tuple(sizes.items())
    if (workers := _fixed(strategy)) > MAX_WORKERS:
        raise ValueError(f"{text!r:.60} needs {workers} workers, beyond the limit of {MAX_WORKERS}")
    return strategy


def usual_workers(strategy: Strategy) -> int:
    """The number of workers for a strategy when the user gives none."""
    left_open = any(size is None for _, size in strategy)
    return max(2, _fixed(strategy) * (min(_OPEN_SIZE, MAX_WORKERS // _fixed(strategy)) if left_open else 1))


def fits(strategy: Strategy, workers: int) -> bool:
    """Whether a strategy can use exactly this many workers."""
    sizes = dict(strategy)
    closed = None not in sizes.values() and sizes.keys() & {"dp", "fsdp"}
    return workers == _fixed(strategy) if closed else workers % _fixed(strategy) == 0


def sized(strategy: Strategy, workers: int) -> tuple[tuple[Dimension, int], ...]:
    """The size of each dimension that is larger than 1. Workers left over become data-parallel replicas."""
    fixed = _fixed(strategy)
    if not fits(strategy, workers):
        multiple = " or a multiple of that" * fits(strategy, 2 * fixed)
        raise InputError(f"these sizes need {fixed} worker{'s' * (fixed > 1)}{multiple}, not {workers}")
    whole: Strategy = strategy if None in dict(strategy).values() else (*strategy, ("dp", None))
    sizes = ((dimension, size or workers // fixed) for dimension, size in whole)
    return tuple(pair for pair in sizes if pair[1] > 1)


def _fixed(strategy: Strategy) -> int:
    return math.prod(size or 1 for _, size in strategy)

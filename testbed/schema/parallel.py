"""How a job's model is split over its ranks. docs/parallelism.md describes each way."""

import math
import re
from typing import Literal, cast, get_args

from pydantic import Field

from testbed.core.errors import InputError, suggest
from testbed.core.limits import MAX_WORKERS
from testbed.core.record import Record

Dimension = Literal["tp", "pp", "dp", "fsdp", "ep"]
Traffic = Literal["tp", "pp", "dp", "ep"]
"""What a message is for. Sharded parameters and all gradients count as dp."""
Strategy = tuple[tuple[Dimension, int | None], ...]
"""As it was written. A dimension without a size takes the workers that the others leave."""
Group = tuple[int, ...]

HALF_BYTES = 2
ATTENTION_SHARE = 1 / 3
"""Of a block's parameters and compute. The rest is its MLP, or its expert."""
_OPEN_SIZE = 4


class Transformer(Record):
    blocks: int
    hidden: int
    sequence: int
    batch: int
    """The sequences in one micro-batch."""
    micro_batches: int
    parameters: int
    recompute: bool = True

    @property
    def activation_bytes(self) -> int:
        return HALF_BYTES * self.batch * self.sequence * self.hidden

    @property
    def passes(self) -> int:
        """How often each micro-batch goes through a block."""
        return 2 + self.recompute


class Parallel(Record):
    sizes: tuple[tuple[Dimension, int], ...]
    """Neighbouring ranks differ in the first, and the furthest in the last."""
    transformer: Transformer | None = None
    """None is any other workload, which can only be sharded."""
    prefetch: int = 2
    skew: float = 1.0
    drift: float = 0.5
    seed: int = 0
    """Of the experts' popularity."""
    measured_bytes_per_s: dict[Traffic, float] = Field(default_factory=dict)
    """Bus bandwidths for the formulas, in place of the links' own."""

    def size(self, dimension: Dimension) -> int:
        return dict(self.sizes).get(dimension, 1)

    @property
    def ranks(self) -> int:
        return math.prod(size for _, size in self.sizes)

    @property
    def micro_batches(self) -> int:
        return self.transformer.micro_batches if self.transformer else 1

    @property
    def text(self) -> str:
        return "-".join(f"{dimension}{size}" for dimension, size in self.sizes)

    def position(self, rank: int, dimension: Dimension) -> int:
        for own, size in self.sizes:
            rank, position = divmod(rank, size)
            if own == dimension:
                return position
        return 0

    def groups(self, *dimensions: Dimension) -> list[Group]:
        """The sets of two or more ranks that differ in these alone."""
        found: dict[Group, list[int]] = {}
        for rank in range(self.ranks):
            others = tuple(self.position(rank, own) for own, _ in self.sizes if own not in dimensions)
            found.setdefault(others, []).append(rank)
        return [tuple(group) for group in found.values() if len(group) > 1]

    def stage_layers(self, stage: int, layers: int) -> range:
        """The first stages take one more, if they do not divide."""
        each, extra = divmod(layers, self.size("pp"))
        first = stage * each + min(stage, extra)
        return range(first, first + each + (stage < extra))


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
    left_open = any(size is None for _, size in strategy)
    return max(2, _fixed(strategy) * (min(_OPEN_SIZE, MAX_WORKERS // _fixed(strategy)) if left_open else 1))


def fits(strategy: Strategy, workers: int) -> bool:
    sizes = dict(strategy)
    closed = None not in sizes.values() and sizes.keys() & {"dp", "fsdp"}
    return workers == _fixed(strategy) if closed else workers % _fixed(strategy) == 0


def sized(strategy: Strategy, workers: int) -> tuple[tuple[Dimension, int], ...]:
    """Workers that it leaves over are data-parallel replicas. Dimensions of size 1 are dropped."""
    fixed = _fixed(strategy)
    if not fits(strategy, workers):
        multiple = " or a multiple of that" * fits(strategy, 2 * fixed)
        raise InputError(f"these sizes need {fixed} worker{'s' * (fixed > 1)}{multiple}, not {workers}")
    whole: Strategy = strategy if None in dict(strategy).values() else (*strategy, ("dp", None))
    sizes = ((dimension, size or workers // fixed) for dimension, size in whole)
    return tuple(pair for pair in sizes if pair[1] > 1)


def _fixed(strategy: Strategy) -> int:
    return math.prod(size or 1 for _, size in strategy)

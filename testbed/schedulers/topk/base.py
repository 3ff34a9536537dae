"""What every top-k scheduler does with a bucket, and the two that keep to one exchange and one ratio."""

import random
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, StrictBool

from testbed.core.actions import (
    NUMBERS,
    PAIRS,
    VALUES,
    Action,
    Compress,
    Compressed,
    Slice,
    Transfer,
    Update,
)
from testbed.core.errors import InputError
from testbed.core.fields import Ratio
from testbed.core.units import format_duration, parse_time
from testbed.schedulers.base import Plan, PlanContext, Scheduler
from testbed.schedulers.buckets import cut
from testbed.schedulers.lanes import Lanes
from testbed.schedulers.topk.exchanges import GATHERING, WORD_BYTES, Exchange, kept, messages, payload_bytes
from testbed.schema.workload import CompressionTime

ASSUMED_S_PER_VALUE = 0.25e-9
_MOST_VALUES = 2**31

Leader = Literal["star", "var"]
"""Whose positions count in AR-Topk: each worker's in turn, or those of the one whose top k has the largest norm."""


def _time_or_measured(value: Any) -> float | str | None:
    return value if value is None or value == "measured" else parse_time(str(value))


class TopkSettings(Scheduler.Settings):
    leader: Leader = "star"
    compression_time: Annotated[float | Literal["measured"] | None, BeforeValidator(_time_or_measured)] = None
    """The time that replay charges for compressing the whole model."""


class RatioSettings(TopkSettings):
    ratio: Ratio = 0.01


class TopkPlan(Plan):
    values: tuple[int, ...]
    """The number of values in each bucket."""
    ratios: tuple[float, ...]
    """The shares of the values that it may keep, with the largest first."""
    exchanges: tuple[Exchange, ...]
    """The exchanges that it may use. It begins with the first."""
    leader: Leader
    compression: CompressionTime

    @classmethod
    def keeping(
        cls,
        ratios: Sequence[float],
        scheduler: type[Scheduler],
        context: PlanContext,
        settings: TopkSettings,
        **fields: Any,
    ) -> Self:
        """As `Plan.of`, but the whole model is one bucket unless `fields` differ."""
        buckets = fields.setdefault("buckets", cut(context.layers, "1"))
        values = [max(1, bucket.bytes // context.value_bytes) for bucket in buckets]
        if max(values) > _MOST_VALUES:
            raise InputError(
                f"top-k's 32-bit indices reach {_MOST_VALUES:,} values: use topk-lanes, with more buckets"
            )
        time, source = _compression_time(context, settings, sum(values))
        step_s = time.at(ratios[0])
        fields["chosen"] = {**fields.get("chosen", {}), "compression_ms": 1000 * step_s, "compression": source}
        assumed = f"compression takes {format_duration(step_s)} in each step, which is {source}"
        fields["assumes"] = (assumed, *fields.get("assumes", ()))
        return cls.of(
            scheduler, context, values=values, ratios=ratios, leader=settings.leader, compression=time, **fields
        )

    @property
    def iterations_alike(self) -> bool:
        """Its iterations differ, since the leader changes from one to the next."""
        return False

    @property
    def largest_message_bytes(self) -> int:
        return WORD_BYTES * kept(max(self.values), self.ratios[0])

    @property
    def small_collectives(self) -> bool:
        return True

    def whole_gradients(self, rank: int) -> None:
        return None


class Order(NamedTuple):
    """What all ranks do in one step."""

    exchange: Exchange
    ratio: float
    trial: bool = False
    """Whether the step only explores, and will be undone."""


class Compressing(Scheduler):
    """Compresses each bucket, finds a leader if it needs one, and exchanges it as the step's `order` says."""

    lossless = False
    sparsifies = True
    with_servers = False

    def __init__(self, plan: TopkPlan, rank: int) -> None:
        super().__init__(plan, rank)
        self.workers, self.values, self.time = plan.workers, plan.values, plan.compression
        self._by_norm = plan.leader == "var"
        self._electing: dict[str, Compress] = {}

    def order(self, iteration: int) -> Order:
        raise NotImplementedError

    def waits_for(self, iteration: int, bucket: int) -> tuple[str, ...]:
        """The actions that must be done before this bucket is sent."""
        return ()

    def updates(self, iteration: int, bucket: int) -> Iterator[Update]:
        order = self.order(iteration)
        buffer = PAIRS if order.exchange in GATHERING else VALUES
        update = self.update(iteration, (bucket,), (f"{iteration}/{bucket}",))
        yield update._replace(buffer=buffer, trial=order.trial)

    def on_gradient(self, iteration: int, bucket: int) -> Iterator[Action]:
        ratio, share = self.order(iteration).ratio, self.values[bucket] / sum(self.values)
        yield Compress(iteration, bucket, kept(self.values[bucket], ratio), share * self.time.at(ratio))

    def on_compressed(self, asked: Compress, found: Compressed) -> Iterator[Action]:
        iteration, bucket = asked[:2]
        if self._by_norm and self.order(iteration).exchange not in GATHERING:
            norm = found.squared_norm
            if norm is None:  # replay has no gradients, so chance decides
                norm = random.Random(f"{iteration}/{self.rank}").random()
            name, size = f"{iteration}/{bucket}/norms", (Slice(bucket, 0, WORD_BYTES * len(self.workers)),)
            self._electing[name] = asked
            yield Transfer(name, "all-gather", self.workers, self.lane_of(bucket), size, (), NUMBERS, (norm,))
        else:
            yield from self._exchange(asked, iteration % len(self.workers))
        yield from self.updates(iteration, bucket)

    def on_transfer_done(self, transfer: Transfer) -> Iterator[Action]:
        if asked := self._electing.pop(transfer.name, None):
            yield from self._exchange(asked, transfer.numbers.index(max(transfer.numbers)))

    def _exchange(self, asked: Compress, leader: int) -> Iterator[Transfer]:
        """The transfers of one bucket, of which the last has the bucket's plain name."""
        iteration, bucket = asked[:2]
        sent = messages(self.order(iteration).exchange, len(self.workers), asked.keep)
        after = self.waits_for(iteration, bucket)
        for number, (kind, buffer, size) in enumerate(sent):
            name = f"{iteration}/{bucket}" + ("" if number == len(sent) - 1 else f"/{buffer}")
            first = leader if buffer not in (PAIRS, VALUES) else 0
            members = self.workers[first:] + self.workers[:first]
            yield Transfer(name, kind, members, self.lane_of(bucket), (Slice(bucket, 0, size),), after, buffer)
            after = (name,)


class Topk(Compressing):
    """Compresses the whole model, with one exchange and one ratio."""

    class Settings(RatioSettings):
        exchange: Exchange = "allgather"

    @classmethod
    def plan(cls, context: PlanContext, settings: Settings) -> Plan:
        return _with_payload(
            TopkPlan.keeping([settings.ratio], cls, context, settings, exchanges=[settings.exchange])
        )

    def __init__(self, plan: TopkPlan, rank: int) -> None:
        super().__init__(plan, rank)
        self._order = Order(plan.exchanges[0], plan.ratios[0])

    def order(self, iteration: int) -> Order:
        return self._order


class TopkBucketsPlan(TopkPlan):
    barrier: bool
    """Whether the buckets go one at a time, and the next forward pass waits for all."""


class TopkBuckets(Topk):
    """All-gathers each bucket's own top k, as `lanes` all-reduces it, or as `overlap` does."""

    class Settings(Topk.Settings, Lanes.Settings):
        exchange: Literal["allgather"] = "allgather"
        barrier: StrictBool = False

    @classmethod
    def plan(cls, context: PlanContext, settings: Settings) -> Plan:  # type: ignore[override]
        buckets = cut(context.layers, context.bucket_rule)
        lanes = (context.workers,) * (1 if settings.barrier else min(len(buckets), settings.max_lanes))
        own = {"buckets": buckets, "lanes": lanes, "exchanges": [settings.exchange], "barrier": settings.barrier}
        return _with_payload(TopkBucketsPlan.keeping([settings.ratio], cls, context, settings, **own))

    def __init__(self, plan: TopkBucketsPlan, rank: int) -> None:
        super().__init__(plan, rank)
        self._barrier = plan.barrier

    def lane_of(self, bucket: int) -> int:
        return bucket * len(self.lanes) // len(self.buckets)

    def waits_for(self, iteration: int, bucket: int) -> tuple[str, ...]:
        return (f"{iteration}/{bucket + 1}",) if self._barrier and bucket + 1 < len(self.buckets) else ()

    def updates(self, iteration: int, bucket: int) -> Iterator[Update]:
        if not self._barrier:
            yield from super().updates(iteration, bucket)
        elif bucket == 0:
            yield self.update(iteration, range(len(self.buckets)), (f"{iteration}/0",))._replace(buffer=PAIRS)


def _with_payload(plan: TopkPlan) -> Plan:
    """Note a fixed exchange and ratio for the stored result, with the bytes that they make."""
    (exchange,), (ratio,) = plan.exchanges, plan.ratios
    size = sum(payload_bytes(exchange, len(plan.workers), kept(values, ratio)) for values in plan.values)
    chosen = {"exchange": exchange, "ratio": ratio, "payload_bytes": size, **plan.chosen}
    return plan.model_copy(update={"chosen": chosen})


def _compression_time(context: PlanContext, settings: TopkSettings, values: int) -> tuple[CompressionTime, str]:
    """The time to compress this many values, and where that figure comes from."""
    if context.compression:
        return context.compression, "measured on the model's device"
    if settings.compression_time is None:
        return CompressionTime(fixed_s=ASSUMED_S_PER_VALUE * values), "assumed"
    if settings.compression_time != "measured":
        return CompressionTime(fixed_s=settings.compression_time), "stated"
    from testbed.schedulers.topk.selection import measure_s  # numpy is slow to import

    return CompressionTime.through(lambda ratio: measure_s(values, ratio)), "measured on this machine's CPU"

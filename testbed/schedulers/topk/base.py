"""What every top-k scheduler does with a bucket: compress it, find a leader if it needs one, and exchange it.

The ways to exchange a top k: their collectives, their bytes and their costs.

Top-k with one exchange and one ratio, on the whole model or bucket by bucket.
"""

import math
import random
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, StrictBool

from testbed.collectives import gloo
from testbed.core.actions import (
    INDICES,
    NUMBERS,
    PAIRS,
    VALUES,
    Action,
    Compress,
    Compressed,
    Kind,
    Slice,
    Transfer,
    Update,
)
from testbed.core.errors import InputError
from testbed.core.fields import Ratio
from testbed.core.units import format_duration, parse_time
from testbed.schedulers.base import Plan, PlanContext, Scheduler, workers_of
from testbed.schedulers.buckets import cut
from testbed.schedulers.lanes import Lanes
from testbed.schema.workload import CompressionTime

Exchange = Literal["direct", "allgather", "ring", "tree"]
EXCHANGES: tuple[Exchange, ...] = ("direct", "allgather", "ring", "tree")
GATHERING: dict[Exchange, Kind] = {"direct": "direct-all-gather", "allgather": "all-gather"}
"""With these each worker sends its own top k. The others are AR-Topk, where a leader's positions count."""
WORD_BYTES = 4
"""Of a float32 value, and of an int32 index."""


class Network(NamedTuple):
    latency_s: float
    """One-way."""
    seconds_per_byte: float


class Message(NamedTuple):
    kind: Kind
    buffer: str
    bytes: int


def kept(values: int, ratio: float) -> int:
    return max(1, round(values * ratio))


def messages(exchange: Exchange, workers: int, keep: int) -> list[Message]:
    """One after the other."""
    size = WORD_BYTES * keep
    if exchange in GATHERING:
        return [Message(GATHERING[exchange], PAIRS, 2 * size * workers)]
    summing: tuple[Kind, ...] = ("all-reduce",) if exchange == "ring" else ("tree-reduce", "tree-broadcast")
    return [Message("tree-broadcast", INDICES, size), *(Message(kind, VALUES, size) for kind in summing)]


def payload_bytes(exchange: Exchange, workers: int, keep: int) -> int:
    """What all workers together send in one step."""
    return WORD_BYTES * keep * (workers - 1) * (2 * workers if exchange in GATHERING else 3)


def gloo_s(exchange: Exchange, workers: int, keep: int, network: Network) -> float:
    round_trip_s, seconds_per_byte = 2 * network.latency_s, network.seconds_per_byte
    sent = messages(exchange, workers, keep)
    return sum(gloo.alone_s(kind, workers, size, round_trip_s, seconds_per_byte) for kind, _, size in sent)


def paper_s(exchange: Exchange, workers: int, keep: int, network: Network) -> float:
    """The paper's formulas, for an ideal collective library."""
    alpha, bytes_s, rounds = network.latency_s, WORD_BYTES * keep * network.seconds_per_byte, math.log2(workers)
    if exchange in GATHERING:
        return alpha * rounds + 2 * bytes_s * (workers - 1)
    if exchange == "ring":
        return alpha * (2 * (workers - 1) + rounds) + bytes_s * (2 * (workers - 1) / workers + rounds)
    return 3 * rounds * (alpha + bytes_s)


ASSUMED_S_PER_VALUE = 0.25e-9
_MOST_VALUES = 2**31


def _time_or_measured(value: Any) -> float | str | None:
    return value if value is None or value == "measured" else parse_time(str(value))


class TopkSettings(Scheduler.Settings):
    leader: Literal["star", "var"] = "star"
    compression_time: Annotated[float | Literal["measured"] | None, BeforeValidator(_time_or_measured)] = None
    """For the whole model."""


class RatioSettings(TopkSettings):
    ratio: Ratio = 0.01


class Order(NamedTuple):
    """What all ranks do in one step."""

    exchange: Exchange
    ratio: float
    trial: bool = False


class TopkPlan(Plan):
    @property
    def iterations_alike(self) -> bool:
        return False

    @property
    def largest_message_bytes(self) -> int:
        return int(self.details["largest_bytes"])

    @property
    def data_lanes(self) -> int:
        return 1 if len(self.buckets) == 1 else len(self.lanes)

    @property
    def small_collectives(self) -> bool:
        return True


class Compressing(Scheduler):
    lossless = False
    sparsifies = True
    with_servers = False

    @classmethod
    def compressing_plan(cls, context: PlanContext, settings: TopkSettings, ratio: float, **fields: Any) -> Plan:
        """The whole model is one bucket, unless `fields` differ. `ratio` is the largest that it will use."""
        context.refuse_servers("top-k compression")
        buckets = fields.setdefault("buckets", cut(context.layers, "1"))
        values = [max(1, bucket.bytes // context.value_bytes) for bucket in buckets]
        if max(values) > _MOST_VALUES:
            raise InputError(
                f"top-k's 32-bit indices reach {_MOST_VALUES:,} values: use topk-lanes, with more buckets"
            )
        time, source = _compression_time(context, settings, sum(values))
        fields["details"] = {
            "values": values,
            "time": dict(time),
            "leader": settings.leader,
            "largest_bytes": WORD_BYTES * kept(max(values), ratio),
            **fields["details"],
        }
        fields["chosen"] = {
            **fields.get("chosen", {}),
            "compression_ms": 1000 * time.at(ratio),
            "compression": source,
        }
        assumed = f"compression takes {format_duration(time.at(ratio))} in each step, which is {source}"
        fields["assumes"] = (assumed, *fields.get("assumes", ()))
        return TopkPlan.of(cls, context, compresses=True, **fields)

    def __init__(self, plan: Plan, rank: int) -> None:
        super().__init__(plan, rank)
        self.workers = plan.workers
        self.values: list[int] = plan.details["values"]
        self.time = CompressionTime(**plan.details["time"])
        self._by_norm = plan.details["leader"] == "var"
        self._electing: dict[str, Compress] = {}

    def order(self, iteration: int) -> Order:
        raise NotImplementedError

    def waits_for(self, iteration: int, bucket: int) -> tuple[str, ...]:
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
        """Its last transfer has the bucket's plain name."""
        iteration, bucket = asked[:2]
        sent, after = (
            messages(self.order(iteration).exchange, len(self.workers), asked.keep),
            self.waits_for(*asked[:2]),
        )
        for number, (kind, buffer, size) in enumerate(sent):
            name = f"{iteration}/{bucket}" + ("" if number == len(sent) - 1 else f"/{buffer}")
            first = leader if buffer not in (PAIRS, VALUES) else 0
            members = self.workers[first:] + self.workers[:first]
            yield Transfer(name, kind, members, self.lane_of(bucket), (Slice(bucket, 0, size),), after, buffer)
            after = (name,)


def _compression_time(context: PlanContext, settings: TopkSettings, values: int) -> tuple[CompressionTime, str]:
    if context.compression:
        return context.compression, "measured on the model's device"
    if settings.compression_time is None:
        return CompressionTime(fixed_s=ASSUMED_S_PER_VALUE * values), "assumed"
    if settings.compression_time != "measured":
        return CompressionTime(fixed_s=settings.compression_time), "stated"
    from testbed.schedulers.topk.selection import measure_s  # numpy is slow to import

    return CompressionTime.through(lambda ratio: measure_s(values, ratio)), "measured on this machine's CPU"


class Topk(Compressing):
    class Settings(RatioSettings):
        exchange: Exchange = "allgather"

    @classmethod
    def plan(cls, context: PlanContext, settings: Settings) -> Plan:
        details = {"order": (settings.exchange, settings.ratio)}
        return _with_bytes(cls.compressing_plan(context, settings, settings.ratio, details=details))

    def __init__(self, plan: Plan, rank: int) -> None:
        super().__init__(plan, rank)
        self._order = Order(*plan.details["order"])

    def order(self, iteration: int) -> Order:
        return self._order


class TopkBuckets(Topk):
    """All-gathers each bucket's own top k, as `lanes` all-reduces it, or as `overlap` does."""

    class Settings(Topk.Settings, Lanes.Settings):
        exchange: Literal["allgather"] = "allgather"
        barrier: StrictBool = False

    @classmethod
    def plan(cls, context: PlanContext, settings: Settings) -> Plan:  # type: ignore[override]
        buckets = cut(context.layers, context.bucket_rule)
        lanes = (workers_of(context.roles),) * (1 if settings.barrier else min(len(buckets), settings.max_lanes))
        details = {"order": (settings.exchange, settings.ratio), "barrier": settings.barrier}
        return _with_bytes(
            cls.compressing_plan(context, settings, settings.ratio, buckets=buckets, lanes=lanes, details=details)
        )

    def __init__(self, plan: Plan, rank: int) -> None:
        super().__init__(plan, rank)
        self._barrier: bool = plan.details["barrier"]

    def lane_of(self, bucket: int) -> int:
        return bucket * len(self.lanes) // len(self.buckets)

    def waits_for(self, iteration: int, bucket: int) -> tuple[str, ...]:
        return (f"{iteration}/{bucket + 1}",) if self._barrier and bucket + 1 < len(self.buckets) else ()

    def updates(self, iteration: int, bucket: int) -> Iterator[Update]:
        if not self._barrier:
            yield from super().updates(iteration, bucket)
        elif bucket == 0:
            yield self.update(iteration, range(len(self.buckets)), (f"{iteration}/0",))._replace(buffer=PAIRS)


def _with_bytes(plan: Plan) -> Plan:
    exchange, ratio = plan.details["order"]
    size = sum(payload_bytes(exchange, len(plan.workers), kept(values, ratio)) for values in plan.details["values"])
    chosen = {"exchange": exchange, "ratio": ratio, "payload_bytes": size, **plan.chosen}
    return plan.model_copy(update={"chosen": chosen})

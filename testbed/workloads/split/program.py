"""One rank's program in a parallel job: micro-batches in 1F1B order, and what each pass sends.

The transfers that a parallel program makes itself.

FSDP: gather each bucket's parameters before both of its passes, and reduce-scatter its gradients.

Where a mixture of experts sends its tokens: seeded, uneven, drifting, and ever more even.
"""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence

from testbed.core.actions import Kind, Slice, Transfer, Update
from testbed.core.pace import EVEN, Pace
from testbed.core.program import (
    NO_BUCKET,
    OWN,
    Announce,
    Await,
    Communicate,
    Compute,
    Issue,
    Mark,
    Pause,
    Phase,
    Step,
    data_parallel,
)
from testbed.core.timeline import TransferSpan
from testbed.schedulers.base import Plan
from testbed.schema.parallel import Parallel, Traffic
from testbed.workloads.split.plan import ATTENTION_SHARE, RankLayout, exchanges, expert_bytes, is_parallel, stage_of

_EVENING_ITERATIONS = 40
_LASTING_SKEW = 0.2
_FORGOTTEN = 1e-3
_LONGEST_MEMORY = 200


def shares(parallel: Parallel, iteration: int, block: int) -> tuple[float, ...]:
    """Each expert's share of every rank's tokens."""
    return _shares(parallel.seed, parallel.size("ep"), parallel.skew, parallel.drift, iteration, block)


def token_bytes(parallel: Parallel, iteration: int, block: int, *, returning: bool) -> list[list[int]]:
    """From each member of an expert group to each. Tokens go to their experts, and then return."""
    assert parallel.transformer
    own_bytes = parallel.transformer.activation_bytes / parallel.size("tp")
    sizes = [max(1, round(own_bytes * share)) for share in shares(parallel, iteration, block)]
    return [[size] * len(sizes) if returning else sizes for size in sizes]


@functools.lru_cache(maxsize=4096)
def _shares(seed: int, experts: int, skew: float, drift: float, iteration: int, block: int) -> tuple[float, ...]:
    """Log-popularity is a first-order autoregression, summed from its shocks so that any iteration stands alone."""
    kept = 1 - drift
    first = max(0, iteration - _LONGEST_MEMORY) if drift else iteration
    popularity = [0.0] * experts
    for step in range(first, iteration + 1):
        if (weight := kept ** (iteration - step) * (math.sqrt(1 - kept**2) if step > first else 1)) > _FORGOTTEN:
            dice = random.Random(f"{seed}/{block}/{step if drift else 0}")
            popularity = [value + weight * dice.gauss(0, 1) for value in popularity]
    spread = skew * (_LASTING_SKEW + (1 - _LASTING_SKEW) * math.exp(-iteration / _EVENING_ITERATIONS))
    weights = [math.exp(spread * value) for value in popularity]
    return tuple(weight / sum(weights) for weight in weights)


RETURN = "return"


def own_transfer(
    seat: RankLayout, lane: int, name: str, kind: Kind, size: int, after: tuple[str, ...] = ()
) -> Transfer:
    """Its name gets the lane's number, as other groups do the same at the same time."""
    return Transfer(f"{name}@{lane}", kind, seat.members[lane], lane, (Slice(0, 0, size),), after, OWN)


def all_to_all(seat: RankLayout, name: str) -> Transfer:
    """It has a slice from each member to each, row by row. Its name is iteration/block/.../way."""
    sizes = itertools.chain(*_sizes(seat, name))
    transfer = own_transfer(seat, seat.lanes["ep"][0], name, "all-to-all", 0)
    return transfer._replace(slices=tuple(Slice(0, 0, size) for size in sizes))


def as_pulls(transfer: Transfer, rank: int) -> tuple[Transfer, ...]:
    """This rank's part of an all-to-all, in gloo's order: a send and then a receive, to ever further members."""
    members, own = transfer.members, transfer.members.index(rank)
    pieces = dict(zip(itertools.product(members, repeat=2), transfer.slices, strict=True))
    return tuple(
        transfer._replace(name=f"{transfer.name}/{pair}", kind="pull", members=pair, slices=(pieces[pair],))
        for step in range(1, len(members))
        for pair in ((rank, members[(own + step) % len(members)]), (members[own - step], rank))
    )


def in_pairs(program: Iterable[Step], rank: int) -> Iterator[Step]:
    """A program with a message for each pair in place of each all-to-all."""
    for step in program:
        if isinstance(step, Communicate) and step.transfer.kind == "all-to-all":
            yield from _together(as_pulls(step.transfer, rank))
        else:
            yield step


def with_pairs(plan: Plan, rank: int, spans: Sequence[TransferSpan]) -> Iterable[TransferSpan]:
    """A rank's spans, with its messages in place of each all-to-all, so that every link's bytes can be told."""
    return _with_pairs(RankLayout(plan, rank), spans) if is_parallel(plan) else spans


def _with_pairs(seat: RankLayout, spans: Sequence[TransferSpan]) -> Iterator[TransferSpan]:
    for span in spans:
        if span.kind != "all-to-all":
            yield span
            continue
        for pull in as_pulls(all_to_all(seat, span.name.partition("@")[0]), seat.rank):
            yield span._replace(kind=pull.kind, members=pull.members, bytes=pull.bytes)


def _sizes(seat: RankLayout, name: str) -> list[list[int]]:
    parallel = seat.layout.parallel
    if seat.layout.bench:
        parallel = parallel.model_copy(update={"skew": 0.0})
    iteration, block, *_, way = name.split("/")
    return token_bytes(parallel, int(iteration), int(block), returning=way == RETURN)


class Shards:
    """`serial` waits for every transfer. `overlap` prefetches, one transfer at a time in the order of issue.

    `lanes` prefetches as far, with all that it has issued in flight, and leaves the order to the network.
    """

    def __init__(self, seat: RankLayout) -> None:
        self._seat = seat
        self._scheduler = seat.layout.scheduler
        self._ahead = 0 if self._scheduler == "serial" else seat.layout.parallel.prefetch
        self._lane_of = seat.stage_plan.start(0).lane_of
        self._previous: tuple[str, ...] = ()
        self._gathers: dict[int, str] = {}
        self._updated_by: dict[int, str] = {}
        self.scattered: dict[int, str] = {}
        """The latest reduce-scatter of each bucket."""

    def begin_iteration(self) -> None:
        self._updated_by = dict(self.scattered)

    def gather(self, name: str, coming: Sequence[int]) -> Iterator[Step]:
        """Wait for the first of these buckets, and ask for the next few."""
        for bucket in coming[: 1 + self._ahead]:
            if bucket not in self._gathers:
                update = (self._updated_by.pop(bucket),) if bucket in self._updated_by else ()
                yield self._issue(f"{name}/{bucket}/gather", "all-gather", bucket, update)
                (self._gathers[bucket],) = self._previous
        yield Await((self._gathers.pop(coming[0]),))

    def scatter(self, name: str, bucket: int) -> Iterator[Step]:
        earlier = (self.scattered[bucket],) if bucket in self.scattered else ()
        yield self._issue(f"{name}/{bucket}/scatter", "reduce-scatter", bucket, earlier)
        (self.scattered[bucket],) = self._previous
        if self._scheduler == "serial":
            yield Await(self._previous)

    def _issue(self, name: str, kind: Kind, bucket: int, needs: tuple[str, ...]) -> Issue:
        seat = self._seat
        lane, size = seat.lanes["dp"][self._lane_of(bucket)], seat.stage_plan.buckets[bucket].bytes
        transfer = own_transfer(
            seat, lane, name, kind, size, needs if self._scheduler == "lanes" else self._previous
        )
        self._previous = (transfer.name,)
        return Issue((transfer,))


Pass = tuple[Phase, int]
"""Of one micro-batch."""


def rank_program(
    plan: Plan,
    rank: int,
    *,
    warmup: int,
    iterations: int,
    pace: Pace = EVEN,
    keep_going: Callable[[int], bool] = lambda _: False,
) -> Iterator[Step]:
    """As `data_parallel`, for any plan. An iteration is timed from the end of its first forward pass.

    The simulator knows only even collectives, so a `simulated` all-to-all is a message for each pair.
    """
    if not is_parallel(plan):
        yield from data_parallel(plan, rank, warmup=warmup, iterations=iterations, pace=pace, keep_going=keep_going)
        return
    stage, first_timed = _Stage(RankLayout(plan, rank), pace), warmup + plan.lead_in
    for iteration in itertools.count():
        if iteration == warmup:  # here, as the stages are not in step at any later point
            yield from stage.drain(iteration)
            yield Pause()
        yield from stage.begin(iteration)
        if iteration >= first_timed:
            yield Mark()
        if iteration >= first_timed + iterations and not keep_going(iteration):
            yield from stage.end()
            return
        yield from stage.complete(iteration)


def one_forward_one_backward(stage: int, stages: int, micro_batches: int) -> list[Pass]:
    ahead = min(stages - 1 - stage, micro_batches)
    order: list[Pass] = [("forward", micro) for micro in range(ahead)]
    for micro in range(micro_batches):
        if micro + ahead < micro_batches:
            order.append(("forward", micro + ahead))
        order.append(("backward", micro))
    return order


class _Stage:
    def __init__(self, seat: RankLayout, pace: Pace) -> None:
        self._seat, self._pace = seat, pace
        self._parallel = parallel = seat.layout.parallel
        self._exchanges = exchanges(parallel, seat.layout.layers)
        self._blocks = parallel.stage_layers(seat.stage, len(seat.layout.layers))
        self._layers = dict(zip(self._blocks, stage_of(parallel, seat.layout.layers, seat.stage), strict=True))
        edges = [0, *itertools.accumulate(bucket.layers for bucket in seat.stage_plan.buckets)]
        self._buckets = [self._blocks[start:stop] for start, stop in itertools.pairwise(edges)]
        self._order = one_forward_one_backward(seat.stage, parallel.size("pp"), parallel.micro_batches)
        self._shards = Shards(seat) if parallel.size("fsdp") > 1 else None
        self._outbox: tuple[Transfer, ...] = ()

    def drain(self, iteration: int) -> Iterator[Step]:
        """Wait for the last iteration's gradients."""
        yield Await(tuple(self._shards.scattered.values()) if self._shards else ())
        for bucket in range(len(self._buckets)):
            yield Compute(iteration, "forward", bucket, 0.0)

    def begin(self, iteration: int) -> Iterator[Step]:
        if self._seat.layout.bench:
            yield Compute(iteration, "forward", NO_BUCKET, 0.0)
            return
        if self._shards:
            self._shards.begin_iteration()
        yield Announce("iteration", iteration)
        yield from self._pass(iteration, *self._order[0])

    def complete(self, iteration: int) -> Iterator[Step]:
        seat = self._seat
        if seat.layout.bench:
            yield from self._bench(iteration, seat.layout.bench)
        else:
            for phase, micro in self._order[1:]:
                yield from self._pass(iteration, phase, micro)
            yield from self.end()
        for lane in seat.lanes.get("experts", ()):
            size = expert_bytes(self._parallel, [seat.layout.layers[block] for block in self._blocks])
            yield Communicate(own_transfer(seat, lane, f"{iteration}/experts", "all-reduce", size))
        if not seat.layout.scheduled:
            after = (self._shards.scattered[0],) if self._shards and self._shards.scattered else ()
            yield Issue((Update(f"{iteration}/update", (0,), (iteration,), after, OWN),))

    def end(self) -> Iterator[Step]:
        """Send what the last pass made."""
        yield from self._exchange(())

    def _pass(self, iteration: int, phase: Phase, micro: int) -> Iterator[Step]:
        """As in Megatron-LM, a stage sends one pass's result while it receives the next one's input."""
        forward, name = phase == "forward", f"{iteration}/{micro}/{phase}"
        yield from self._exchange(self._messages(name, forward, receiving=True))
        # The scheduler sees one pass each way: the first needs its updates, and the last completes its gradients.
        seen = micro == (0 if forward else self._parallel.micro_batches - 1)
        if seen:
            yield Announce("phase-start", iteration, phase)
        stretch = self._pace.factor(self._seat.rank, self._parallel.ranks, iteration, phase)
        buckets = range(len(self._buckets))[:: 1 if forward else -1]
        for position, bucket in enumerate(buckets):
            if self._shards:
                yield from self._shards.gather(name, buckets[position:])
            for block in self._buckets[bucket][:: 1 if forward else -1]:
                yield from self._block(iteration, phase, micro, block, bucket if forward else NO_BUCKET, stretch)
            if not forward and (seen or self._shards):
                yield Compute(iteration, phase, bucket, 0.0)
                yield from self._shards.scatter(name, bucket) if self._shards else ()
        if seen:
            yield Announce("phase-end", iteration, phase)
        self._outbox = self._messages(name, forward, receiving=False)

    def _block(
        self, iteration: int, phase: Phase, micro: int, block: int, bucket: int, stretch: float
    ) -> Iterator[Step]:
        layer, parallel = self._layers[block], self._parallel
        forward_s, backward_s = layer.forward_ms * stretch / 1000, layer.backward_ms * stretch / 1000
        if not self._seat.lanes.keys() & {"tp", "ep"}:
            yield Compute(iteration, phase, bucket, forward_s if phase == "forward" else backward_s)
            return
        assert parallel.transformer
        sweeps = [("forward", forward_s)]
        if phase == "backward":
            again = [("again", forward_s)] * parallel.transformer.recompute
            sweeps = [*again, ("backward", backward_s - forward_s * len(again))]
        load = parallel.size("ep") * shares(parallel, iteration, block)[parallel.position(self._seat.rank, "ep")]
        for sweep, seconds in sweeps:
            for half in ("mlp", "attention") if sweep == "backward" else ("attention", "mlp"):
                name = f"{iteration}/{block}/{micro}/{sweep}/{half}"
                share = ATTENTION_SHARE if half == "attention" else (1 - ATTENTION_SHARE) * load
                routed = half == "mlp" and "ep" in self._seat.lanes
                yield from self._all_to_all(f"{name}/dispatch") if routed else ()
                yield Compute(iteration, phase, bucket, seconds * share)
                yield from self._all_to_all(f"{name}/{RETURN}") if routed else ()
                for lane in self._seat.lanes.get("tp", ()):
                    yield Communicate(
                        own_transfer(self._seat, lane, name, "all-reduce", self._exchanges["tp"].bytes)
                    )

    def _all_to_all(self, name: str) -> Iterator[Step]:
        yield Communicate(all_to_all(self._seat, name))

    def _messages(self, name: str, forward: bool, *, receiving: bool) -> tuple[Transfer, ...]:
        """The one from or to the neighbouring stage, if there is such a stage."""
        found = []
        for lane in self._seat.lanes.get("pp", ()):
            message = own_transfer(self._seat, lane, name, "pull", self._exchanges["pp"].bytes)
            found.append(message if forward else message._replace(members=message.members[::-1]))
        return tuple(message for message in found if message.members[receiving] == self._seat.rank)

    def _exchange(self, incoming: tuple[Transfer, ...]) -> Iterator[Step]:
        outgoing, self._outbox = self._outbox, ()
        yield from _together((*incoming, *outgoing))

    def _bench(self, iteration: int, traffic: Traffic) -> Iterator[Step]:
        kind, _, size = self._exchanges[traffic]
        if traffic == "ep":
            yield from self._all_to_all(f"{iteration}/0/dispatch")
        else:
            lanes = self._seat.lanes[traffic]
            yield from _together(
                tuple(own_transfer(self._seat, lane, str(iteration), kind, size) for lane in lanes)
            )


def _together(transfers: tuple[Transfer, ...]) -> Iterator[Step]:
    if transfers:
        yield Issue(transfers)
        yield Await(tuple(transfer.name for transfer in transfers))

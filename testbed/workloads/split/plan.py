"""The plan of a split model, and what each rank does under it.

A rank's program runs micro-batches in 1F1B order, with the transfers that each pass waits for. An ordinary
scheduler is in charge of each stage's gradients, unless they are sharded: `shards` has those transfers.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, Self

from testbed.collectives import algorithm_of
from testbed.core.actions import GRADIENT, NUMBERS, Action, Dependent, Hold, Transfer, Update
from testbed.core.program import (
    EVEN,
    NO_BUCKET,
    OWN,
    Announce,
    Await,
    Barrier,
    Compute,
    Issue,
    Mark,
    Pace,
    Pause,
    Phase,
    Step,
)
from testbed.core.timeline import TransferSpan
from testbed.schedulers.base import Plan, Scheduler, reference_to
from testbed.schedulers.sharded import ShardPlan
from testbed.schema.scaling import VALUE_BYTES
from testbed.workloads.split.layout import (
    ATTENTION_SHARE,
    RETURN,
    Layout,
    RankLayout,
    exchanges,
    stage_of,
    token_shares,
)
from testbed.workloads.split.shards import Pass, shards_of


class SplitPlan(Plan):
    """A plan whose ranks run the program of a pipeline's stage. Its buckets are those of the first stage."""

    layout: Layout

    @classmethod
    def following(cls, layout: Layout) -> Self:
        first = layout.stages[0]
        return cls(
            scheduler=reference_to(Staged),
            roles=("worker",) * layout.parallel.ranks,
            buckets=first.buckets,
            lanes=tuple(members for _, members in layout.lanes),
            algorithm=first.algorithm,
            chosen=first.chosen,
            least_s=min(stage.least_s for stage in layout.stages) if layout.parallel.sharded else 0.0,
            lead_in=max(int(_first_is_untypical(layout)), *(stage.lead_in for stage in layout.stages)),
            layout=layout,
        )

    @property
    def data_lanes(self) -> int:
        return max(sum(rank in lane for lane in self.lanes) for rank in self.workers)

    @property
    def small_collectives(self) -> bool:
        return True

    def program(
        self,
        rank: int,
        *,
        warmup: int,
        iterations: int,
        pace: Pace = EVEN,
        keep_going: Callable[[int], bool] = lambda _: False,
    ) -> Iterator[Step]:
        stage = (TimedTraffic if self.layout.bench else Stage)(RankLayout(self.layout, rank), pace)
        return stage.steps(warmup, warmup + self.lead_in, iterations, keep_going)

    def marks(self, hint: Literal["layer", "size"] | None, levels: int) -> tuple[int, ...]:
        """Gradients are marked as their stage's plan says. The lanes that compute waits for are the most urgent."""
        if hint is None:
            return ()
        layout, marks = self.layout, list[int]()
        while len(marks) < len(self.lanes):
            purpose, members = layout.lanes[len(marks)]
            stage = layout.stages[layout.parallel.position(members[0], "pp")]
            marks += stage.marks(hint, levels) if purpose in ("dp", "hsdp") else [0]
        return tuple(marks)

    def messages(self, rank: int, spans: Sequence[TransferSpan]) -> Iterator[TransferSpan]:
        own = RankLayout(self.layout, rank)
        for span in spans:
            if not (algorithm := algorithm_of(span.kind)).uneven:
                yield span
                continue
            for message in algorithm.messages(own.all_to_all(span.name.partition("@")[0]), rank):
                yield span._replace(kind=message.kind, members=message.members, bytes=message.bytes)

    def whole_gradients(self, rank: int) -> tuple[Plan, int] | None:
        own = RankLayout(self.layout, rank)
        return (own.stage_plan, own.replica) if self.layout.scheduled else None


def _first_is_untypical(layout: Layout) -> bool:
    """Whether the first forward pass of all ends in another state than those of the later iterations."""
    parallel = layout.parallel
    if layout.bench:
        return layout.bench == "pp"  # a stage sends its next message while the later ones still receive the last
    if not parallel.zero and any(isinstance(stage, ShardPlan) for stage in layout.stages):
        return True  # the next pass's all-gathers are under way
    return parallel.size("pp") > 1 and (
        layout.clip or bool(parallel.zero) or parallel.hybrid or parallel.defer_scatter
    )


class Staged(Scheduler):
    """This runs a stage's scheduler among a rank's replicas, and gives its transfers the job's ranks and lanes."""

    def __init__(self, plan: SplitPlan, rank: int) -> None:
        super().__init__(plan, rank)
        self._own = own = RankLayout(plan.layout, rank)
        self._inner = own.stage_plan.start(own.replica) if plan.layout.scheduled else Scheduler(plan, rank)
        self.pieces = own.stage_plan.pieces
        self._prefix = f"dp{own.replicas[0]}/"
        self._sent: dict[str, Transfer] = {}
        self._iteration = 0

    def on_iteration(self, iteration: int) -> Iterable[Action]:
        self._iteration = iteration
        return self._placed(self._inner.on_iteration(iteration))

    def on_phase_start(self, iteration: int, phase: Phase) -> Iterable[Action]:
        return self._placed(self._inner.on_phase_start(iteration, phase))

    def on_phase_end(self, iteration: int, phase: Phase) -> Iterable[Action]:
        return self._placed(self._inner.on_phase_end(iteration, phase))

    def on_gradient(self, iteration: int, bucket: int) -> Iterable[Action]:
        return () if bucket == NO_BUCKET else self._placed(self._inner.on_gradient(iteration, bucket))

    def on_transfer_done(self, transfer: Transfer) -> Iterable[Action]:
        if transfer.buffer != GRADIENT:
            return ()
        return self._placed(self._inner.on_transfer_done(self._sent.pop(transfer.name)))

    def on_finish(self) -> Iterable[Action]:
        return self._placed(self._inner.on_finish())

    def _placed(self, actions: Iterable[Action]) -> Iterator[Action]:
        for action in actions:
            assert isinstance(action, Dependent)  # a scheduler that is `in_stages` emits no others
            name, after = self._prefix + action.name, tuple(self._prefix + each for each in action.after)
            if isinstance(action, Transfer) and action.buffer == NUMBERS and "norm" in self._own.lanes:
                experts = tuple(each.name for each in self._own.experts_sum(self._iteration))
                norm = _norm(self._own, self._iteration, after + experts)
                yield from norm
                yield Hold(name, (), tuple(each.name for each in norm))
            elif isinstance(action, Transfer):
                self._sent[name] = action
                lane = self._own.lanes["dp"][action.lane]
                yield action._replace(name=name, after=after, lane=lane, members=self._own.replicas)
            else:
                yield action._replace(name=name, after=after)


class Stage:
    """The program of a rank that holds one stage of a pipeline. Without a pipeline, that is all blocks."""

    def __init__(self, own: RankLayout, pace: Pace) -> None:
        self._own = own
        self._pace = pace
        self._parallel = parallel = own.layout.parallel
        self._exchanges = exchanges(parallel, own.layout.layers, own.stage_plan.algorithm)
        self._blocks = parallel.stage_layers(own.stage, len(own.layout.layers))
        self._layers = dict(zip(self._blocks, stage_of(parallel, own.layout.layers, own.stage), strict=True))
        edges = [0, *itertools.accumulate(bucket.layers for bucket in own.stage_plan.buckets)]
        self._buckets = [self._blocks[start:stop] for start, stop in itertools.pairwise(edges)]
        self._order = one_forward_one_backward(own.stage, parallel.size("pp"), own.layout.micro_batches)
        self._shards = shards_of(own)
        self._outbox: tuple[Transfer, ...] = ()
        """The last pass's result, which is sent when the next pass begins."""

    def steps(
        self, warmup: int, first_timed: int, iterations: int, keep_going: Callable[[int], bool]
    ) -> Iterator[Step]:
        """The whole program. An iteration is timed from the end of its first forward pass."""
        for iteration in itertools.count():
            if iteration == warmup:  # here, as the stages are not in step at any later point
                yield from self._drain(iteration)
                yield Pause()
            yield from self._first_pass(iteration)
            if iteration >= first_timed:
                yield Mark()
            if iteration >= first_timed + iterations and not keep_going(iteration):
                yield from self._exchange(())
                return
            yield from self._other_passes(iteration)
            yield from self._update(iteration)

    def _drain(self, iteration: int) -> Iterator[Step]:
        """Wait for the last iteration's gradients."""
        yield Await(self._shards.issued())
        for bucket in range(len(self._buckets)):
            yield Compute(iteration, "forward", bucket, 0.0)

    def _first_pass(self, iteration: int) -> Iterator[Step]:
        yield Announce("iteration", iteration)
        yield from self._pass(iteration, *self._order[0])

    def _other_passes(self, iteration: int) -> Iterator[Step]:
        for phase, micro in self._order[1:]:
            yield from self._pass(iteration, phase, micro)
        yield from self._exchange(())

    def _update(self, iteration: int) -> Iterator[Step]:
        """Sum the experts' gradients. Then find the norm and update, unless the stage's scheduler does."""
        layout = self._own.layout
        yield from _together(*self._own.experts_sum(iteration))
        if layout.waits_to_clip:
            yield Barrier() if layout.scheduled else Await(self._shards.sums(range(len(self._buckets))))
            yield from _together(*_norm(self._own, iteration))
        if not layout.scheduled:
            yield Issue((Update(f"{iteration}/update", (0,), (iteration,), self._shards.sums([0]), OWN),))

    def _pass(self, iteration: int, phase: Phase, micro: int) -> Iterator[Step]:
        """One micro-batch's pass. As in Megatron-LM, a stage receives its input while it sends the last result."""
        forward, current = phase == "forward", Pass(iteration, phase, micro)
        # The scheduler sees one pass each way: the first needs its updates, and the last completes its gradients.
        seen = micro == (0 if forward else self._own.layout.micro_batches - 1)
        stretch = self._pace.factor(self._own.rank, self._parallel.ranks, iteration, phase)
        buckets = range(len(self._buckets))[:: 1 if forward else -1]
        updates = self._updates(iteration, stretch) if seen and forward else {}
        if seen and forward:
            yield from self._shards.begin_iteration(iteration, [*updates.values()])
            updates = {} if self._shards.updates_first else updates
        if early := bool(updates and self._own.stage):  # or the stages' optimizers would run one after another
            yield Announce("phase-start", iteration, phase)
            yield from updates.values()
        yield from self._exchange(self._messages(current.name, forward, receiving=True))
        if seen and not early:
            yield Announce("phase-start", iteration, phase)
        for position, bucket in enumerate(buckets):
            yield from self._shards.before(current, buckets[position:])
            if updates and not early:
                yield updates[bucket]
            yield from self._bucket(current, bucket, stretch)
            if not forward and (seen or self._parallel.scatters_always):
                yield Compute(iteration, phase, bucket, 0.0)
            yield from self._shards.after(current, bucket)
        if seen:
            yield Announce("phase-end", iteration, phase)
        self._outbox = self._messages(current.name, forward, receiving=False)

    def _updates(self, iteration: int, stretch: float) -> dict[int, Compute]:
        """The optimizer's work on each bucket, if it takes any time."""
        s_per_byte = self._own.layout.update_s_per_byte * stretch
        buckets = enumerate(self._own.stage_plan.buckets if s_per_byte else ())
        return {at: Compute(iteration, "forward", at, s_per_byte * bucket.bytes) for at, bucket in buckets}

    def _bucket(self, current: Pass, bucket: int, stretch: float) -> Iterator[Step]:
        """A bucket's compute: block by block, or in one step if its layers are a plain workload's many tensors."""
        iteration, phase, micro = current
        blocks, waiting = (
            (self._buckets[bucket], bucket) if phase == "forward" else (self._buckets[bucket][::-1], NO_BUCKET)
        )
        if self._parallel.transformer:
            for block in blocks:
                yield from self._block(iteration, phase, micro, block, waiting, stretch)
        else:
            own = self._own.stage_plan.buckets[bucket]
            yield Compute(
                iteration, phase, waiting, stretch * (own.forward_s if phase == "forward" else own.backward_s)
            )

    def _block(
        self, iteration: int, phase: Phase, micro: int, block: int, bucket: int, stretch: float
    ) -> Iterator[Step]:
        """One block's compute. Tensor and expert parallelism interrupt it in each of its halves."""
        layer, parallel = self._layers[block], self._parallel
        forward_s, backward_s = layer.forward_ms * stretch / 1000, layer.backward_ms * stretch / 1000
        if not self._own.lanes.keys() & {"tp", "ep"}:
            yield Compute(iteration, phase, bucket, forward_s if phase == "forward" else backward_s)
            return
        assert parallel.transformer
        sweeps = [("forward", forward_s)]
        if phase == "backward":
            again = [("again", forward_s)] * parallel.transformer.recompute
            sweeps = [*again, ("backward", backward_s - forward_s * len(again))]
        expert = parallel.position(self._own.rank, "ep")
        load = parallel.size("ep") * token_shares(parallel, iteration, block)[expert]
        for sweep, seconds in sweeps:
            for half in ("mlp", "attention") if sweep == "backward" else ("attention", "mlp"):
                name = f"{iteration}/{block}/{micro}/{sweep}/{half}"
                share = ATTENTION_SHARE if half == "attention" else (1 - ATTENTION_SHARE) * load
                routed = half == "mlp" and "ep" in self._own.lanes
                yield from _together(self._own.all_to_all(f"{name}/dispatch")) if routed else ()
                yield Compute(iteration, phase, bucket, seconds * share)
                yield from _together(self._own.all_to_all(f"{name}/{RETURN}")) if routed else ()
                for lane in self._own.lanes.get("tp", ()):
                    yield from _together(self._own.transfer(lane, name, "all-reduce", self._exchanges["tp"].bytes))

    def _messages(self, name: str, forward: bool, *, receiving: bool) -> tuple[Transfer, ...]:
        """A pass's message from or to the neighbouring stage, if there is such a stage."""
        found = []
        for lane in self._own.lanes.get("pp", ()):
            message = self._own.transfer(lane, name, "pull", self._exchanges["pp"].bytes)
            found.append(message if forward else message._replace(members=message.members[::-1]))
        return tuple(message for message in found if message.members[receiving] == self._own.rank)

    def _exchange(self, incoming: tuple[Transfer, ...]) -> Iterator[Step]:
        """Send what the last pass made while these messages arrive, and wait for all."""
        outgoing, self._outbox = self._outbox, ()
        yield from _together(*incoming, *outgoing)


class TimedTraffic(Stage):
    """The program for `testbed bench`: an iteration is one typical message of one kind of traffic."""

    def _first_pass(self, iteration: int) -> Iterator[Step]:
        yield Compute(iteration, "forward", NO_BUCKET, 0.0)

    def _other_passes(self, iteration: int) -> Iterator[Step]:
        own, traffic = self._own, self._own.layout.bench
        assert traffic
        if traffic == "ep":
            return _together(own.all_to_all(f"{iteration}/0/dispatch"))
        kind, _, size = self._exchanges[traffic]
        return _together(*(own.transfer(lane, str(iteration), kind, size) for lane in own.lanes[traffic]))


def one_forward_one_backward(stage: int, stages: int, micro_batches: int) -> list[tuple[Phase, int]]:
    """The order of a stage's passes, each with its micro-batch."""
    ahead = min(stages - 1 - stage, micro_batches)
    order: list[tuple[Phase, int]] = [("forward", micro) for micro in range(ahead)]
    for micro in range(micro_batches):
        if micro + ahead < micro_batches:
            order.append(("forward", micro + ahead))
        order.append(("backward", micro))
    return order


def _norm(own: RankLayout, iteration: int, after: tuple[str, ...] = ()) -> tuple[Transfer, ...]:
    """The all-reduce of one number, if other ranks hold other parts of the gradients."""
    lanes = own.lanes.get("norm", ())
    return tuple(own.transfer(lane, f"{iteration}/norm", "tree-sum", VALUE_BYTES, after) for lane in lanes)


def _together(*transfers: Transfer) -> Iterator[Step]:
    """Start these transfers, and wait for them all."""
    if transfers:
        yield Issue(transfers)
        yield Await(tuple(transfer.name for transfer in transfers))

"""What a rank of a sharded job sends around its compute: under FSDP, under ZeRO, and in the rival's planned order.

The stage's scheduler says how. "blocking" waits for every transfer. "in-order" overlaps them with compute as the
stock frameworks do, one at a time. "concurrent" has all that it issued in flight, for the network to order.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from testbed.core.actions import Transfer
from testbed.core.program import Await, Compute, Issue, Phase, Step
from testbed.schedulers.buckets import Bucket
from testbed.schedulers.sharded import Round, ShardPlan, Task, Work
from testbed.schema.parallel import Parallel
from testbed.workloads.split.layout import RankLayout, shard_bytes, shard_kind

Names = tuple[str, ...]


class Pass(NamedTuple):
    """One micro-batch's way through a stage."""

    iteration: int
    phase: Phase
    micro: int

    @property
    def name(self) -> str:
        return f"{self.iteration}/{self.micro}/{self.phase}"


class Shards:
    """The steps that a stage's program takes at each point of its passes. Without sharding there are none."""

    updates_first = False
    """Whether `begin_iteration` runs the whole optimizer. Otherwise each bucket's share precedes its compute."""

    def begin_iteration(self, iteration: int, updates: Sequence[Compute]) -> Iterable[Step]:
        return ()

    def before(self, current: Pass, coming: Sequence[int]) -> Iterable[Step]:
        """The first of these buckets is about to compute. The others are the rest of the pass."""
        return ()

    def after(self, current: Pass, bucket: int) -> Iterable[Step]:
        return ()

    def sums(self, buckets: Iterable[int]) -> Names:
        """The transfers that complete these buckets' gradients, once the last backward pass has ended."""
        return ()

    def issued(self) -> Names:
        """Transfers after which none of those that were issued is in flight."""
        return ()


def shards_of(own: RankLayout) -> Shards:
    if isinstance(own.stage_plan, ShardPlan):
        return _Planned(own, own.stage_plan)
    parallel = own.layout.parallel
    return _Zero(own) if parallel.zero else _Fsdp(own) if parallel.sharded else Shards()


class _AsIssued(Shards):
    """Each bucket's gradients are reduce-scattered when they are ready, and then summed among any replicas."""

    def __init__(self, own: RankLayout) -> None:
        scheduler = own.stage_plan.start(0)
        self._own, self._parallel = own, own.layout.parallel
        self._buckets = range(len(own.stage_plan.buckets))
        self._blocking, self._concurrent = scheduler.sharding == "blocking", scheduler.sharding == "concurrent"
        self._lane_of = scheduler.lane_of
        self._previous: dict[bool, Names] = {False: (), True: ()}
        """The last transfer among the shards, and the last among the replicas, which have a stream of their own."""
        self._latest: dict[Work, dict[int, Names]] = {"gather": {}, "scatter": {}, "sum": {}}
        self.updates_first = not self._concurrent

    def after(self, current: Pass, bucket: int) -> Iterator[Step]:
        if current.phase == "forward":
            return
        if self._parallel.scatters_always:
            yield from self._reduce(current, bucket)
            if self._blocking:
                yield Await(self.sums([bucket]))
        elif self._is_last(current) and not self._blocking:
            yield from self._reduce(current, bucket)
        elif self._is_last(current) and bucket == 0:  # as with whole gradients, the earlier stages need not wait
            for each in reversed(self._buckets):
                yield from self._reduce(current, each)

    def sums(self, buckets: Iterable[int]) -> Names:
        latest = self._latest["sum" if self._parallel.hybrid else "scatter"]
        return tuple(name for bucket in buckets for name in latest.get(bucket, ()))

    def issued(self) -> Names:
        return tuple(name for latest in self._latest.values() for names in latest.values() for name in names)

    def _is_last(self, current: Pass) -> bool:
        return current.phase == "backward" and current.micro == self._own.layout.micro_batches - 1

    def _reduce(self, current: Pass, bucket: int) -> Iterator[Step]:
        yield self._issue(current.name, "scatter", bucket, self._latest["scatter"].get(bucket, ()))
        if self._parallel.hybrid:
            needs = self._latest["scatter"][bucket] + self._latest["sum"].get(bucket, ())
            yield self._issue(current.name, "sum", bucket, needs)

    def _issue(self, name: str, work: Work, bucket: int, needs: Names) -> Issue:
        own, stream = self._own, work == "sum" and not self._blocking
        size = shard_bytes(self._parallel, work, own.stage_plan.buckets[bucket].bytes)
        after = needs if self._concurrent else needs + self._previous[stream]
        transfer = _transfer(own, f"{name}/{bucket}/{work}", work, self._lane_of(bucket), size, after)
        self._previous[stream] = self._latest[work][bucket] = (transfer.name,)
        return Issue((transfer,))


class _Fsdp(_AsIssued):
    """A bucket's parameters are gathered before both of its passes, and a few buckets ahead within a pass."""

    def __init__(self, own: RankLayout) -> None:
        super().__init__(own)
        self._ahead = 0 if self._blocking else self._parallel.prefetch
        self._gathering: set[int] = set()
        self._updated_by: dict[int, Names] = {}

    def begin_iteration(self, iteration: int, updates: Sequence[Compute]) -> Iterator[Step]:
        self._updated_by = {bucket: self.sums([bucket]) for bucket in self._buckets}
        if self.updates_first:
            self._updated_by[0] = self.sums(self._buckets)
            if updates:
                yield Await(self._updated_by[0])
                yield from updates

    def before(self, current: Pass, coming: Sequence[int]) -> Iterator[Step]:
        for bucket in coming[: 1 + self._ahead]:
            if bucket not in self._gathering:
                self._gathering.add(bucket)
                yield self._issue(current.name, "gather", bucket, self._updated_by.pop(bucket, ()))
        self._gathering.remove(coming[0])
        yield Await(self._latest["gather"][coming[0]])


class _Zero(_AsIssued):
    """Every rank keeps whole parameters, so they are gathered only after their update."""

    def begin_iteration(self, iteration: int, updates: Sequence[Compute]) -> Iterator[Step]:
        if self.updates_first:
            yield Await(self.sums(self._buckets))
            yield from updates
        if iteration and not self._gathers_early:
            yield from (self._issue(str(iteration), "gather", bucket, ()) for bucket in self._buckets)
            if self.updates_first:
                yield Await(self.issued())

    def before(self, current: Pass, coming: Sequence[int]) -> Iterator[Step]:
        """A bucket has room for one micro-batch's whole gradients. Stock ZeRO-2 waits for all at once."""
        if self._concurrent:
            yield Await(self._latest["gather" if current.phase == "forward" else "scatter"].get(coming[0], ()))
        elif len(coming) == len(self._buckets):
            yield Await(self.issued())

    def after(self, current: Pass, bucket: int) -> Iterator[Step]:
        yield from super().after(current, bucket)
        if self._gathers_early and self._is_last(current):
            yield self._issue(current.name, "gather", bucket, self.sums([bucket]))

    @property
    def _gathers_early(self) -> bool:
        """Whether a bucket is updated as soon as its own gradients are summed."""
        return self._concurrent and not self._own.layout.clip


def round_of(
    parallel: Parallel,
    passes: Sequence[tuple[Phase, int]],
    buckets: Sequence[Bucket],
    *,
    clip: bool,
    update_s_per_byte: float,
) -> Round:
    """A stage's work from its second pass to the end of the next iteration's first, with a slot for each bucket.

    It has the transfers of the other policies, and under FSDP no more buckets are gathered ahead than there.
    """
    count = len(buckets)
    slots = [
        (phase, bucket)
        for phase, _ in (*passes[1:], passes[0])
        for bucket in range(count)[:: 1 if phase == "forward" else -1]
    ]
    update = len(slots) - count  # the first slot of the next iteration
    tasks: list[Task] = []

    def add(work: Work, bucket: int, release: int, deadline: int, after: Iterable[int] = ()) -> tuple[int, ...]:
        size = shard_bytes(parallel, work, buckets[bucket].bytes)
        tasks.append(Task(work, bucket, size, release, deadline, tuple(after)))
        return (len(tasks) - 1,)

    backward: defaultdict[int, list[int]] = defaultdict(list)
    for slot, (phase, bucket) in enumerate(slots):
        backward[bucket] += [slot] * (phase == "backward")
    summed: dict[int, tuple[int, ...]] = {}
    for bucket in reversed(range(count)):
        own, due = backward[bucket][0 if parallel.scatters_always else -1 :], update + (0 if clip else bucket)
        for slot, following in zip(own, (*own[1:], due), strict=True):
            last = add("scatter", bucket, 2 * slot + 1, following)
            if parallel.hybrid:
                last = add("sum", bucket, 2 * slot + 1, due, last + summed.get(bucket, ()))
            summed[bucket] = last

    ahead = min(parallel.prefetch, count - 1)
    for slot in range(update, len(slots)) if parallel.zero else range(ahead, len(slots) + ahead):
        bucket, release = slots[slot % len(slots)][1], 0 if parallel.zero else max(0, 2 * (slot - ahead) - 1)
        if slot < update:
            add("gather", bucket, release, slot)
        else:
            add("gather", bucket, max(release, 2 * update * clip), slot, summed[bucket])

    slots_s = [buckets[at].forward_s if phase == "forward" else buckets[at].backward_s for phase, at in slots]
    for at, each in enumerate(buckets):
        slots_s[update + at] += update_s_per_byte * each.bytes
    return Round(tuple(slots_s), tuple(tasks), update if clip else None)


class _Planned(Shards):
    """The pieces of the rival's plan are issued at their points, round after round.

    The program begins with the last pass of a round, of which it sends only the all-gathers that FSDP needs.
    """

    def __init__(self, own: RankLayout, plan: ShardPlan) -> None:
        self._own, self._plan = own, plan
        self._slots = 2 * own.layout.micro_batches * len(plan.buckets)
        self._round, self._slot, self._next = -1, self._slots - len(plan.buckets), 0
        self._of_task: defaultdict[int, list[int]] = defaultdict(list)
        for number, piece in enumerate(plan.order):
            self._of_task[piece.task].append(number)
        self._last_sum = {task.bucket: at for at, task in enumerate(plan.tasks) if task.work != "gather"}
        self._sent: dict[int, Names] = {}
        self._due: defaultdict[int, list[str]] = defaultdict(list)
        """What each slot waits for. These slots are counted through all rounds."""
        self._flying: defaultdict[bool, deque[Names]] = defaultdict(deque)
        self._turns = {False: 0, True: 0}

    def begin_iteration(self, iteration: int, updates: Sequence[Compute]) -> Iterator[Step]:
        return self._issue_until(2 * self._slot)

    def before(self, current: Pass, coming: Sequence[int]) -> Iterator[Step]:
        yield from self._issue_until(2 * self._slot)
        yield Await(tuple(self._due.pop(self._round * self._slots + self._slot, ())))

    def after(self, current: Pass, bucket: int) -> Iterator[Step]:
        yield from self._issue_until(2 * self._slot + 1)
        self._slot += 1
        if self._slot == self._slots:
            self._round, self._slot, self._next, self._sent = self._round + 1, 0, 0, {}

    def sums(self, buckets: Iterable[int]) -> Names:
        return self._names(self._last_sum[bucket] for bucket in buckets)

    def issued(self) -> Names:
        return tuple(name for names in self._due.values() for name in names)

    def _names(self, tasks: Iterable[int]) -> Names:
        return tuple(name for task in tasks for piece in self._of_task[task] for name in self._sent.get(piece, ()))

    def _issue_until(self, point: int) -> Iterator[Step]:
        order, tasks = self._plan.order, self._plan.tasks
        while self._next < len(order) and order[self._next].point <= point:
            task = tasks[order[self._next].task]
            gathers_anyway = task.work == "gather" and not self._own.layout.parallel.zero
            if self._round >= 0 or (gathers_anyway and task.deadline >= self._slot):
                yield self._issue(task, order[self._next].bytes)
            self._next += 1

    def _issue(self, task: Task, size: int) -> Issue:
        plan, among_replicas = self._plan, task.work == "sum"
        flying = self._flying[among_replicas and not plan.joint]
        after = self._names(task.after) + (flying.popleft() if len(flying) == plan.in_flight else ())
        first_lane = self._turns[among_replicas] % plan.in_flight * plan.stripes
        self._turns[among_replicas] += 1
        name = f"{self._round + 1}/{task.bucket}/{self._next}/{task.work}"
        sizes = (size * (at + 1) // plan.stripes - size * at // plan.stripes for at in range(plan.stripes))
        stripes = tuple(
            _transfer(self._own, name, task.work, first_lane + at, own, after)
            for at, own in enumerate(sizes)
            if own
        )
        names = self._sent[self._next] = tuple(stripe.name for stripe in stripes)
        flying.append(names)
        self._due[self._round * self._slots + task.deadline] += names
        return Issue(stripes)


def _transfer(own: RankLayout, name: str, work: Work, lane: int, size: int, after: Names) -> Transfer:
    """`lane` is counted among the rank's lanes for this work."""
    lanes = own.lanes["hsdp" if work == "sum" else "dp"]
    return own.transfer(lanes[lane], name, shard_kind(own.layout.parallel, work), size, after)

"""Rehearse a plan: its ranks run in one process, each at a random pace, with collectives on replay's real buffers.

The simulator moves no values and keeps the ranks in step. So it would give a fine time to a scheduler that loses
gradients, or whose ranks disagree once they drift apart. A rehearsal finds those faults without a network.
"""

import heapq
import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from testbed.collectives import algorithm_of
from testbed.collectives.base import part_of
from testbed.core.actions import NUMBERS, Compress, Compressed, Move, Transfer, Update
from testbed.core.program import Compute
from testbed.runtime.buffers import Buffers, Values
from testbed.schedulers.base import Plan
from testbed.schedulers.driver import Driver
from testbed.schedulers.guard import ScheduleError

_BUFFER_BYTES = 40_000


def rehearse(plan: Plan, seed: int, iterations: int) -> Sequence["Rank"]:
    """Raise ScheduleError unless every rank applies every gradient once, alike, and summed over all ranks."""
    ranks = Cluster(plan, seed, iterations).run()
    due = Counter(itertools.product(range(1 + plan.lead_in + iterations), range(len(plan.buckets))))
    for rank in ranks:
        updates = [update for update in rank.updates if update.of is not None]
        applied = Counter(pair for each in updates for pair in itertools.product(each.iterations, each.buckets))
        for iteration, bucket in sorted((due - applied) + (applied - due))[:1]:
            raise ScheduleError(
                f"bucket {bucket} of iteration {iteration} is in {applied[iteration, bucket]} updates on rank "
                f"{rank.rank}, and each gradient must be in one",
                [each.name for each in updates if bucket in each.buckets and iteration in each.iterations],
            )
        if sorted(rank.updates) != sorted(ranks[0].updates):
            raise ScheduleError(f"ranks {ranks[0].rank} and {rank.rank} make different updates")
    return ranks


class Cluster:
    """The last rank is sometimes far slower than the others, and every rank hears of an end at its own time."""

    def __init__(
        self, plan: Plan, seed: int, iterations: int, make_rank: Callable[..., "Rank"] | None = None
    ) -> None:
        self.dice, self.now_s = random.Random(seed), 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._sequence = itertools.count()
        self._arrived: defaultdict[str, dict[int, tuple[Values, Callable[[], None]]]] = defaultdict(dict)
        self._orders: defaultdict[int, list[Transfer]] = defaultdict(list)
        self.ranks = [(make_rank or ReplayingRank)(self, plan, rank, iterations) for rank in plan.workers]

    def run(self) -> Sequence["Rank"]:
        for rank in self.ranks:
            rank.driver.start()
        while self._events:
            self.now_s, _, event = heapq.heappop(self._events)
            event()
        for rank in self.ranks:
            rank.driver.check_finished(rank.rank)
        return self.ranks

    def later(self, rank: "Rank", event: Callable[[], None]) -> None:
        delay_s = self.dice.expovariate(1) * (self.dice.choice([1, 30]) if rank is self.ranks[-1] else 1)
        heapq.heappush(self._events, (self.now_s + delay_s, next(self._sequence), event))

    def check_order(self, transfer: Transfer, position: int) -> None:
        """gloo pairs the collectives of a lane by their order alone."""
        if position == len(order := self._orders[transfer.lane]):
            order.append(transfer)
        elif (other := order[position])[:5] != transfer[:5]:
            raise ScheduleError(
                f"the ranks disagree on lane {transfer.lane} once they drift apart: one starts {other.name!r} with "
                f"{other.bytes:,} bytes where another starts {transfer.name!r} with {transfer.bytes:,}",
                [transfer.name],
            )

    def arrive(self, rank: int, transfer: Transfer, values: Values, done: Callable[[], None]) -> None:
        arrived = self._arrived[transfer.name]
        arrived[rank] = values, done
        if len(arrived) < len(transfer.members):
            return
        algorithm, count = algorithm_of(transfer.kind), len(transfer.members)

        def parts(whole: Values) -> list[Values]:
            many = algorithm.parts(count)
            return [whole[part_of(len(whole), part, many)] for part in range(many)]

        arrays = [arrived[member][0] for member in transfer.members]
        before = [parts(own.copy()) for own in arrays]
        for position, own in enumerate(arrays):
            for part, terms in algorithm.result(position, count).items():
                parts(own)[part][:] = sum(before[member][at] for member, at in terms)
        for member, (_, finish) in self._arrived.pop(transfer.name).items():
            self.later(self.ranks[member], finish)


class Rank:
    """The executor of one rank. A subclass has the gradients."""

    def __init__(self, cluster: Cluster, plan: Plan, rank: int, iterations: int) -> None:
        self.cluster, self.rank = cluster, rank
        self.order: defaultdict[int, list[tuple[Any, ...]]] = defaultdict(list)
        self.updates: list[Update] = []
        self.driver = Driver(plan.program(rank, warmup=1, iterations=iterations), plan.start(rank), self)

    def compute(self, step: Compute | Compress) -> Compressed | None:
        raise NotImplementedError

    def send(self, transfer: Transfer, done: Callable[..., None]) -> None:
        raise NotImplementedError

    @property
    def now_s(self) -> float:
        return self.cluster.now_s

    def after(self, seconds: float, callback: Callable[[], None]) -> None:
        self.cluster.later(self, callback)

    def start_pause(self) -> None:
        self.cluster.later(self, self.driver.step_done)

    def start_compute(self, step: Compute | Compress) -> None:
        self.cluster.later(self, lambda: self.driver.step_done(self.compute(step)))

    def start_transfer(self, transfer: Transfer) -> None:
        algorithm = algorithm_of(transfer.kind)
        if not algorithm.point_to_point:
            self.cluster.check_order(transfer, len(self.order[transfer.lane]))
            self.order[transfer.lane].append(transfer[:5])

        def done(numbers: tuple[float, ...] = ()) -> None:
            self.driver.transfer_done(transfer._replace(numbers=numbers))

        if transfer.buffer != NUMBERS:
            self.send(transfer, done)
            return
        numbers = np.array(transfer.numbers * algorithm.parts(len(transfer.members)), np.float32)
        self.cluster.arrive(self.rank, transfer, numbers, lambda: done(tuple(numbers.tolist())))

    def apply(self, action: Move | Update) -> None:
        if isinstance(action, Update):
            self.updates.append(action)


class ReplayingRank(Rank):
    def __init__(self, cluster: Cluster, plan: Plan, rank: int, iterations: int) -> None:
        super().__init__(cluster, plan, rank, iterations)
        self.buffers = Buffers(plan, rank, max(1, sum(bucket.bytes for bucket in plan.buckets) / _BUFFER_BYTES))
        self._lossless, self._applied = plan.scheduler_class.lossless, set[tuple[int, int]]()

    def start_compute(self, step: Compute | Compress) -> None:
        due = self._lossless and isinstance(step, Compute) and step.phase == "forward" and step.iteration
        if due and (step.iteration - 1, step.bucket) not in self._applied:
            raise ScheduleError(
                f"the next forward pass reaches bucket {step.bucket} before its update. Give the update, or a "
                "Hold, as soon as the gradient is ready, or declare lossless = False"
            )
        super().start_compute(step)

    def compute(self, step: Compute | Compress) -> None:
        if isinstance(step, Compute) and step.phase == "backward":
            self.buffers.add_gradient(step.iteration, step.bucket)

    def send(self, transfer: Transfer, done: Callable[..., None]) -> None:
        values, unstage = self.buffers.stage(transfer)

        def arrived() -> None:
            unstage()
            self._check(transfer.name)
            done()

        self.cluster.arrive(self.rank, transfer, values, arrived)

    def apply(self, action: Move | Update) -> None:
        super().apply(action)
        self.buffers.apply(action)
        self._check(action.name)
        if isinstance(action, Update):
            self._applied.update(itertools.product(action.iterations, action.buckets))

    def _check(self, name: str) -> None:
        if self.buffers.wrong:
            raise ScheduleError(
                f"{self.buffers.wrong[0]} does not hold the sum of the ranks' gradients. Each byte must be sent "
                "once, after its gradient is ready, and its update must come after that transfer",
                [name],
            )

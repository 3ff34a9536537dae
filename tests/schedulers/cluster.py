"""Ranks in one process, each at its own random pace, with collectives that work on their real buffers."""

import heapq
import itertools
import random
from collections import defaultdict

import numpy as np

from testbed.collectives import algorithm_of
from testbed.collectives.base import cut
from testbed.core.actions import NUMBERS, Update
from testbed.runtime.buffers import Buffers
from testbed.schedulers.driver import Driver


class Cluster:
    """The last rank is sometimes far slower than the others, and every rank hears of an end at its own time."""

    def __init__(self, plan, seed, iterations, make_rank=None):
        self.dice, self.now_s = random.Random(seed), 0.0
        self._events, self._sequence, self._arrived = [], itertools.count(), defaultdict(dict)
        self.ranks = [(make_rank or ReplayingRank)(self, plan, rank, iterations) for rank in plan.workers]

    def run(self):
        for rank in self.ranks:
            rank.driver.start()
        while self._events:
            self.now_s, _, event = heapq.heappop(self._events)
            event()
        assert [rank.driver.unfinished for rank in self.ranks] == [[]] * len(self.ranks)
        assert all(rank.driver.finished for rank in self.ranks)
        for lane in {lane for rank in self.ranks for lane in rank.order}:
            assert len({tuple(rank.order[lane]) for rank in self.ranks if lane in rank.order}) == 1
        return self.ranks

    def later(self, rank, event):
        delay_s = self.dice.expovariate(1) * (self.dice.choice([1, 30]) if rank is self.ranks[-1] else 1)
        heapq.heappush(self._events, (self.now_s + delay_s, next(self._sequence), event))

    def arrive(self, rank, transfer, values, done):
        arrived = self._arrived[transfer.name]
        arrived[rank] = values, done
        if len(arrived) < len(transfer.members):
            return
        arrays = [arrived[member][0] for member in transfer.members]
        algorithm, count = algorithm_of(transfer.kind), len(arrays)
        before = [cut(own.copy(), algorithm.parts(count)) for own in arrays]
        for position, own in enumerate(arrays):
            for part, terms in algorithm.result(position, count).items():
                cut(own, algorithm.parts(count))[part][:] = sum(before[member][at] for member, at in terms)
        for member, (_, finish) in self._arrived.pop(transfer.name).items():
            self.later(self.ranks[member], finish)


class Rank:
    def __init__(self, cluster, plan, rank, iterations):
        self.cluster, self.rank = cluster, rank
        self.order, self.updates = defaultdict(list), []
        self.driver = Driver(plan.program(rank, warmup=1, iterations=iterations), plan.start(rank), self)

    @property
    def now_s(self):
        return self.cluster.now_s

    def start_pause(self):
        self.cluster.later(self, self.driver.step_done)

    def start_compute(self, step):
        self.cluster.later(self, lambda: self.driver.step_done(self.compute(step)))

    def start_transfer(self, transfer):
        self.order[transfer.lane].append(transfer[:5])
        if transfer.buffer != NUMBERS:
            self.send(transfer, lambda numbers=(): self.driver.transfer_done(transfer._replace(numbers=numbers)))
            return
        numbers = np.float32(transfer.numbers * algorithm_of(transfer.kind).parts(len(transfer.members)))
        self.cluster.arrive(
            self.rank,
            transfer,
            numbers,
            lambda: self.driver.transfer_done(transfer._replace(numbers=tuple(numbers.tolist()))),
        )

    def apply(self, action):
        if isinstance(action, Update):
            self.updates.append(action)


class ReplayingRank(Rank):
    def __init__(self, cluster, plan, rank, iterations):
        super().__init__(cluster, plan, rank, iterations)
        thin = max(1, sum(bucket.bytes for bucket in plan.buckets) / 40_000)
        self.buffers = Buffers(plan, rank, thin)

    def compute(self, step):
        if getattr(step, "phase", None) == "backward":
            self.buffers.add_gradient(step.iteration, step.bucket)

    def send(self, transfer, done):
        values, unstage = self.buffers.stage(transfer)
        self.cluster.arrive(self.rank, transfer, values, lambda: (unstage(), done()))

    def apply(self, action):
        super().apply(action)
        self.buffers.apply(action)

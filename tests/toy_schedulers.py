"""Schedulers that prove the reach of the interface, and some that misuse it."""

from testbed.core.actions import GRADIENT, Hold, Move, Slice, Transfer, Update
from testbed.schedulers.base import Plan, Scheduler
from testbed.schedulers.baselines import Lanes, Overlap


class Delayed(Scheduler):
    """Sums `every` iterations locally, exchanges them during the next ones, and applies them after those."""

    lossless = False
    every = 1

    @classmethod
    def plan(cls, context, settings):
        return Plan.of(cls, context, buffers=(GRADIENT, "set0", "set1"), lead_in=4)

    def __init__(self, plan, rank):
        super().__init__(plan, rank)
        self.summed, self.sending, self.sets = [], [], 0

    def on_phase_end(self, iteration, phase):
        if phase == "backward":
            self.summed.append(iteration)
            if len(self.summed) == self.every:
                yield from self.rotate()

    def on_finish(self):
        if self.summed:
            yield from self.rotate()
        yield from self.sending

    def rotate(self):
        name, buffer, buckets = f"set/{self.sets}", f"set{self.sets % 2}", tuple(range(len(self.buckets)))
        slices = tuple(piece for bucket in buckets for piece in self.whole(bucket))
        earlier = tuple(update.name for update in self.sending)
        yield from self.sending
        yield Move(f"{name}/move", buckets, GRADIENT, buffer, earlier)
        yield Transfer(name, "all-reduce", self.lanes[0], 0, slices, (f"{name}/move",), buffer)
        self.sending = [Update(f"{name}/update", buckets, tuple(self.summed), (name,), buffer)]
        self.summed, self.sets = [], self.sets + 1


class Merged(Delayed):
    every = 2


class PushPull(Scheduler):
    """Each bucket is pushed to one server, and pulled back once all workers have pushed it."""

    @classmethod
    def plan(cls, context, settings):
        return Plan.of(cls, context, lanes=(tuple(range(len(context.roles))),))

    def __init__(self, plan, rank):
        super().__init__(plan, rank)
        self.workers = plan.workers
        self.servers = [number for number, role in enumerate(plan.roles) if role == "server"]

    def server(self, bucket):
        return self.servers[bucket % len(self.servers)]

    def send(self, kind, iteration, bucket, worker, after):
        members = (worker, self.server(bucket)) if kind == "push" else (self.server(bucket), worker)
        return Transfer(f"{iteration}/{bucket}/{kind}{worker}", kind, members, 0, self.whole(bucket), after)

    def on_gradient(self, iteration, bucket):
        yield (push := self.send("push", iteration, bucket, self.rank, ()))
        yield (pull := self.send("pull", iteration, bucket, self.rank, (push.name,)))
        yield self.update(iteration, [bucket], (pull.name,))

    def on_phase_start(self, iteration, phase):
        for bucket in reversed(range(len(self.buckets))):
            if phase == "backward" and self.server(bucket) == self.rank:
                cleared = (f"{iteration - 1}/{bucket}/update",) if iteration else ()
                pushes = [self.send("push", iteration, bucket, worker, cleared) for worker in self.workers]
                summed = tuple(push.name for push in pushes)
                pulls = [self.send("pull", iteration, bucket, worker, summed) for worker in self.workers]
                yield from pushes + pulls
                yield self.update(iteration, [bucket], tuple(pull.name for pull in pulls))


class Fetching(Overlap):
    """A collective in the forward pass: each bucket is broadcast before it computes."""

    @classmethod
    def plan(cls, context, settings):
        return Plan.of(cls, context, buffers=(GRADIENT, "parameters"))

    def on_iteration(self, iteration):
        previous = self._previous
        for bucket in range(len(self.buckets)):
            name = f"{iteration}/{bucket}/fetch"
            yield Transfer(name, "broadcast", self.lanes[0], 0, self.whole(bucket), previous, "parameters")
            yield Hold(f"{name}/hold", (bucket,), previous := (name,))


class Chained(Scheduler):
    """As compression would: a short broadcast on one lane, then an all-reduce of scattered slices on another."""

    @classmethod
    def plan(cls, context, settings):
        everyone = tuple(range(len(context.roles)))
        return Plan.of(cls, context, buffers=(GRADIENT, "indices"), lanes=(everyone, everyone))

    def on_gradient(self, iteration, bucket):
        size, members = self.buckets[bucket].bytes, self.lanes[0]
        leader = iteration % len(members)
        led, name = members[leader:] + members[:leader], f"{iteration}/{bucket}"
        yield Transfer(f"{name}/indices", "broadcast", led, 0, (Slice(bucket, 0, size // 10),), (), "indices")
        halves = (Slice(bucket, size // 2, size), Slice(bucket, 0, size // 2))
        yield Transfer(name, "all-reduce", members, 1, halves, (f"{name}/indices",))
        yield self.update(iteration, [bucket], (name,))


class Forgetful(Lanes):
    """Sends only half of each bucket."""

    def whole(self, bucket):
        return (Slice(bucket, 0, self.buckets[bucket].bytes // 2),)


class StuckOnRankOne(Overlap):
    """Rank 1 lives on, but from the second iteration it waits for something that never comes."""

    def all_reduce(self, iteration, bucket, lane=0, after=()):
        return super().all_reduce(iteration, bucket, lane, ("never",) if self.rank == 1 and iteration else after)


TOYS = {
    toy.__name__.lower(): toy for toy in (Delayed, Merged, PushPull, Fetching, Chained, Forgetful, StuckOnRankOne)
}

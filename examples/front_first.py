"""A scheduler that holds back the input side's buckets, and sends them in the order of the next forward pass.

The backward pass ends with the buckets that the next forward pass needs first. The baseline sends those last, and
waits for them all. Here the forward pass begins after the first of them, and hides the others.

    testbed compare --policy overlap --policy app-priority --policy examples/front-first.toml
"""

from collections.abc import Iterator

from testbed.extend import Action, Plan, PlanContext, Scheduler


class FrontFirstPlan(Plan):
    held: int
    """The number of buckets, from the input side, that wait for the end of the backward pass."""


class FrontFirst(Scheduler):
    knows = ("layer order", "layer times")
    planned: FrontFirstPlan

    @classmethod
    def candidates(cls, context: PlanContext, settings: Scheduler.Settings) -> list[Plan]:
        """The simulator tries each of these plans, and keeps the fastest."""
        counts = range(1, len(context.buckets) + 1)
        return [FrontFirstPlan.of(cls, context, held=held, chosen={"held": held}) for held in counts]

    def on_iteration(self, iteration: int) -> list[Action]:
        self.previous: tuple[str, ...] = ()
        return []

    def on_gradient(self, iteration: int, bucket: int) -> Iterator[Action]:
        if bucket >= self.planned.held:
            yield from self.send(iteration, bucket)
        elif bucket == 0:
            for each in range(self.planned.held):
                yield from self.send(iteration, each)

    def send(self, iteration: int, bucket: int) -> Iterator[Action]:
        """Send a bucket after the one before it. Only its own forward pass waits for its update."""
        transfer = self.all_reduce(iteration, bucket, after=self.previous)
        self.previous = (transfer.name,)
        yield transfer
        yield self.update(iteration, [bucket], after=self.previous)

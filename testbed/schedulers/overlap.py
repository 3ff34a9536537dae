"""Send each bucket when it is ready, one at a time, with a barrier before the next forward pass."""

from collections.abc import Iterator

from testbed.schedulers.actions import Action
from testbed.schedulers.base import Scheduler


class Overlap(Scheduler):
    _previous: tuple[str, ...] = ()

    def on_gradient(self, iteration: int, bucket: int) -> Iterator[Action]:
        transfer = self.all_reduce(iteration, bucket, after=self._previous)
        self._previous = (transfer.name,)
        yield transfer
        if bucket == 0:
            yield self.update(iteration, range(len(self.buckets)), self._previous)

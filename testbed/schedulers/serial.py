"""No overlap: communicate after the backward pass, one bucket at a time."""

from collections.abc import Iterator
from typing import ClassVar

from testbed.schedulers.actions import Action
from testbed.schedulers.base import Phase, Scheduler


class Serial(Scheduler):
    one_direction_at_a_time: ClassVar[bool] = True

    def on_phase_end(self, iteration: int, phase: Phase) -> Iterator[Action]:
        if phase == "backward":
            previous: tuple[str, ...] = ()
            for bucket in reversed(range(len(self.buckets))):
                transfer = self.all_reduce(iteration, bucket, after=previous)
                previous = (transfer.name,)
                yield transfer
            yield self.update(iteration, range(len(self.buckets)), previous)

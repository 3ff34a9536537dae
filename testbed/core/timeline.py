"""What one rank did and when, in the scenario's own time and bytes. Simulation and replay both write it."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import Field

from testbed.core.record import Record


class ComputeSpan(NamedTuple):
    start_s: float
    end_s: float
    iteration: int
    phase: str
    bucket: int


class TransferSpan(NamedTuple):
    """A transfer's span begins at the moment that it was handed to its lane."""

    start_s: float
    end_s: float
    name: str
    kind: str
    members: tuple[int, ...]
    lane: int
    bytes: int


class StepChoice(Record):
    """What a compressing scheduler did in one step, and what it had sensed when it chose that."""

    at_s: float = 0.0
    iteration: int
    exchange: str
    ratio: float
    gain: float | None = None
    exploring: bool = False
    """The step was undone afterwards."""
    latency_s: float | None = None
    goodput_bps: float | None = None


class Tradeoff(NamedTuple):
    """What one compression ratio would cost and keep. It is on the front if no other is better in every way."""

    ratio: float
    compression_s: float
    exchange_s: float
    gain: float
    on_front: bool


class Front(Record):
    """The ratios that a scheduler chose among."""

    at_s: float = 0.0
    points: tuple[Tradeoff, ...]
    chosen: float


Silence = tuple[TransferSpan, float]
"""A transfer that began with no other in flight, and for how long none had been."""


class Timeline(Record):
    computes: list[ComputeSpan] = Field(default_factory=list)
    transfers: list[TransferSpan] = Field(default_factory=list)
    marks_s: list[float] = Field(default_factory=list)
    """The times between which the timed iterations lie."""
    updates_s: list[float] = Field(default_factory=list)
    """The times at which the first bucket got an update that was not undone."""
    choices: list[StepChoice] = Field(default_factory=list)
    fronts: list[Front] = Field(default_factory=list)

    @property
    def updates_per_s(self) -> float:
        """The rate of updates in the timed iterations. What a scheduler flushes at the last mark does not count."""
        first_s, last_s = self.marks_s[0], self.marks_s[-1]
        return sum(first_s <= at_s < last_s for at_s in self.updates_s) / (last_s - first_s or 1)


def trim_marks(jobs: Sequence[Sequence[Timeline]], iterations: int, span_s: float) -> None:
    """Time all jobs over one window: until each has done its iterations, and for at least `span_s`.

    A job keeps every iteration that lies mostly within it. `jobs` holds the timelines of each one's workers.
    """
    firsts = [workers[0].marks_s for workers in jobs]
    end_s = max(max(marks_s[iterations], marks_s[0] + span_s) for marks_s in firsts)
    for workers, marks_s in zip(jobs, firsts, strict=True):
        within = sum((start + end) / 2 <= end_s for start, end in itertools.pairwise(marks_s))
        for worker in workers:
            del worker.marks_s[within + 1 :]

"""What one rank did and when, in the scenario's own time and bytes. Simulation and replay both write it."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import Field

from testbed.spec.base import Record


class ComputeSpan(NamedTuple):
    start_s: float
    end_s: float
    iteration: int
    phase: str
    bucket: int


class TransferSpan(NamedTuple):
    """From the moment that it was handed to its lane."""

    start_s: float
    end_s: float
    name: str
    kind: str
    members: tuple[int, ...]
    lane: int
    bytes: int


class Timeline(Record):
    computes: list[ComputeSpan] = Field(default_factory=list)
    transfers: list[TransferSpan] = Field(default_factory=list)
    marks_s: list[float] = Field(default_factory=list)
    """The timed iterations lie between these."""
    updates_s: list[float] = Field(default_factory=list)
    """When the first bucket was updated."""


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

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
    """From the moment that it was handed to its lane."""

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


class Timeline(Record):
    computes: list[ComputeSpan] = Field(default_factory=list)
    transfers: list[TransferSpan] = Field(default_factory=list)
    marks_s: list[float] = Field(default_factory=list)
    """The timed iterations lie between these."""
    updates_s: list[float] = Field(default_factory=list)
    """When the first bucket was updated, for good."""
    choices: list[StepChoice] = Field(default_factory=list)
    fronts: list[Front] = Field(default_factory=list)

    @property
    def updates_per_s(self) -> float:
        """What a scheduler flushes at the last mark does not count."""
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


def match_ends(ranks: Sequence[Timeline]) -> None:
    """Give a push or a pull the same span at both ends: from when both had started it, until it had arrived.

    A receive is posted long before, and a send returns while its socket still holds the data.
    """
    spans: dict[str, TransferSpan] = {}
    for span in (span for rank in ranks for span in rank.transfers if span.kind in ("push", "pull")):
        other = spans.get(span.name, span)
        spans[span.name] = span._replace(
            start_s=max(span.start_s, other.start_s), end_s=max(span.end_s, other.end_s)
        )
    for rank in ranks if spans else ():
        rank.transfers[:] = [spans.get(span.name, span) for span in rank.transfers]

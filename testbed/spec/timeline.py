"""What one rank did and when, in the scenario's own time and bytes. Simulation and replay both write it."""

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

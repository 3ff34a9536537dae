"""One typical iteration of a policy, read back from a rank's stored timeline."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from testbed.analysis.summary import summary_ms
from testbed.schema.result import PolicyResult
from testbed.schema.scenario import Scenario

_ROUNDING_MS = 0.0025
"""A trace holds whole microseconds."""


class Span(NamedTuple):
    start_ms: float
    end_ms: float


class Iteration(NamedTuple):
    """Its spans are counted from its start, and cut off at its ends."""

    length_ms: float
    computes: dict[str, list[Span]]
    """By phase."""
    transfers: list[list[Span]]
    """A row for each lane, and more where a lane had several transfers at once. The earliest comes first."""
    start_ms: float = 0.0
    """In its timeline."""

    @property
    def stalls(self) -> list[Span]:
        gaps, free_ms = [], 0.0
        busy = sorted(span for spans in self.computes.values() for span in spans)
        for start_ms, end_ms in [*busy, (self.length_ms, self.length_ms)]:
            if start_ms > free_ms + _ROUNDING_MS:
                gaps.append(Span(free_ms, start_ms))
            free_ms = max(free_ms, end_ms)
        return gaps

    @property
    def stalled_ms(self) -> float:
        return sum(end_ms - start_ms for start_ms, end_ms in self.stalls)


class NoTimelineError(Exception):
    """Its text says why, to follow a policy's name."""


def typical_iteration(folder: Path, scenario: Scenario, policy: PolicyResult, job: int = 0) -> Iteration:
    """Of the job's first worker: the iteration nearest to the policy's time, in the repeat nearest to it."""
    times = policy.jobs[job].iteration_ms
    if times is None or not policy.runs:
        raise NoTimelineError("it did not run")
    runs = [run.jobs[job] for run in policy.runs]
    run = min(runs, key=lambda run: abs(summary_ms(run, scenario.steady_under(policy.name)) - times.median))
    rank = next((number for number, rank in enumerate(scenario.jobs[job].ranks) if rank.role != "server"), 0)
    if rank >= len(run.timelines):
        raise NoTimelineError("no timeline was stored")
    name = run.timelines[rank]
    try:
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise NoTimelineError(f"{name} lies outside the result's folder")
        return _nearest(json.loads((folder / name).read_bytes())["traceEvents"], times.median)
    except FileNotFoundError:
        raise NoTimelineError("the file is missing") from None
    except OSError as error:
        raise NoTimelineError(f"{name} cannot be read ({error.strerror})") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise NoTimelineError(f"{name} is damaged") from None


def _nearest(events: list[dict[str, Any]], wanted_ms: float) -> Iteration:
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    spans = [event for event in events if event["ph"] == "X"]
    timed = [span for span in spans if tracks[span["tid"]] == "iterations" and span["dur"] > 0]
    chosen = min(timed, key=lambda span: abs(span["dur"] / 1000 - wanted_ms))
    computes: defaultdict[str, list[Span]] = defaultdict(list)
    transfers: defaultdict[int, list[Span]] = defaultdict(list)
    for span in spans:
        start_us = max(0, span["ts"] - chosen["ts"])
        end_us = min(chosen["dur"], span["ts"] + span["dur"] - chosen["ts"])
        track = tracks[span["tid"]]
        if start_us < end_us and track != "iterations":
            row = computes[span["name"].partition(" ")[0]] if track == "compute" else transfers[span["tid"]]
            row.append(Span(start_us / 1000, end_us / 1000))
    return Iteration(
        chosen["dur"] / 1000, dict(computes), sorted(map(sorted, transfers.values())), chosen["ts"] / 1000
    )

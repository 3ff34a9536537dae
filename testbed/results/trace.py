"""A rank's timeline in the Trace Event format, which Perfetto opens."""

import itertools
from collections import defaultdict

from testbed.spec.timeline import Timeline

Event = dict[str, object]


def trace(timeline: Timeline, rank: int, title: str) -> dict[str, object]:
    tracks: defaultdict[tuple[int, int], list[Event]] = defaultdict(list)
    for number, (start_s, end_s) in enumerate(itertools.pairwise(timeline.marks_s), 1):
        tracks[-2, 0].append(_span(f"timed iteration {number}", start_s, end_s))
    for step in timeline.computes:
        name = f"{step.phase} {step.bucket}"
        tracks[-1, 0].append(_span(name, step.start_s, step.end_s, iteration=step.iteration, bucket=step.bucket))
    # Spans on one track may not overlap, so a lane gets as many rows as it had transfers at once.
    free_at_s: defaultdict[int, list[float]] = defaultdict(list)
    for sent in sorted(timeline.transfers):
        rows = free_at_s[sent.lane]
        row = next((row for row, free_s in enumerate(rows) if free_s <= sent.start_s), len(rows))
        rows[row : row + 1] = [sent.end_s]
        name = f"{sent.kind} {sent.name}"
        tracks[sent.lane, row].append(_span(name, sent.start_s, sent.end_s, bytes=sent.bytes, lane=sent.lane))

    process = rank + 1  # Perfetto takes 0 for the kernel
    events: list[Event] = [{"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}}]
    for number, ((lane, _), spans) in enumerate(sorted(tracks.items(), key=lambda item: item[0]), 1):
        where = {"pid": process, "tid": 1000 * process + number}
        name = {-2: "iterations", -1: "compute"}.get(lane, f"lane {lane}")
        events.append({"ph": "M", "name": "thread_name", **where, "args": {"name": name}})
        events += [{**span, **where} for span in spans]
    return {"displayTimeUnit": "ms", "traceEvents": events}


def _span(name: str, start_s: float, end_s: float, **arguments: int) -> Event:
    start_us, end_us = round(start_s * 1e6), round(end_s * 1e6)
    return {"ph": "X", "name": name, "ts": start_us, "dur": end_us - start_us, "args": arguments}

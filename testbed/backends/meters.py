"""The meters that run while a trial is timed: one for the processor, and one for the queues of the ports."""

import itertools
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from testbed.queues.tc.attachment import Attachment
from testbed.runtime.trial import WINDOW_S, CpuUse, PortReport
from testbed.schema.queue_tree import Counters


class _Sample(NamedTuple):
    at: float
    idle_s: float
    steal_s: float


class CpuMeter:
    """A meter of the cores' idle time, which the kernel counts exactly. Busy time is only sampled at its ticks."""

    def __init__(self, window_s: float = WINDOW_S) -> None:
        self._window_s = window_s
        self._cores = {f"cpu{core}" for core in os.sched_getaffinity(0)}
        self._samples = [self._read()]

    def sample(self) -> bool:
        """Take a sample if a window has ended, and return whether it has."""
        if due := time.monotonic() - self._samples[-1].at >= self._window_s:
            self._samples.append(self._read())
        return due

    def finish(self) -> CpuUse:
        samples, last = self._samples, self._read()
        if last.at - samples[-1].at >= self._window_s / 2:  # in less, the counters' steps of 10 ms dominate
            samples.append(last)
        busy = [
            max(0.0, 1 - (after.idle_s - before.idle_s) / (after.at - before.at))
            for before, after in itertools.pairwise(samples)
        ]
        steal = (last.steal_s - samples[0].steal_s) / max(last.at - samples[0].at, self._window_s)
        return CpuUse(cores=len(self._cores), busy=[round(share, 3) for share in busy], steal=steal)

    def _read(self) -> _Sample:
        rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
        ours = [row for row in rows if row[0] in self._cores] or [row for row in rows[1:] if "cpu" in row[0]]
        ticks = os.sysconf("SC_CLK_TCK") * len(ours)
        idle = sum(int(row[4]) + int(row[5]) for row in ours)
        return _Sample(time.monotonic(), idle / ticks, sum(int(row[8]) for row in ours) / ticks)


def has_idle_cores() -> bool:
    """Return True if the cores are idle for most of one of the next few windows."""
    for _ in range(3):
        meter = CpuMeter()
        time.sleep(WINDOW_S)
        if meter.finish().busy[0] < 0.4:
            return True
    return False


class Ports:
    """The queues of one trial, and what they count while its iterations are timed."""

    def __init__(self, queues: Mapping[str, Attachment]) -> None:
        self.queues = queues
        """The queue of each port, by the port's name."""
        self._settled: dict[str, Counters] = {}
        self._backlogs: dict[str, list[int]] = {name: [] for name in queues}

    def settle(self) -> None:
        """Wait until the queues have ranked the flows that they have seen, and count from there."""
        while not all(queue.settled for queue in self.queues.values()):
            time.sleep(0.005)
        self._settled = {name: queue.count() for name, queue in self.queues.items()}

    def sample(self) -> None:
        for name, queue in self.queues.items():
            self._backlogs[name].append(queue.backlog_bytes())

    def reports(self) -> dict[str, PortReport]:
        reports = {}
        for name, queue in self.queues.items():
            final, backlogs = queue.read(), self._backlogs[name] or [0]
            reports[name] = PortReport(
                settled=self._settled[name],
                final=final,
                as_asked=queue.matches(final),
                watcher_failure=queue.failure,
                tracker_late=queue.late,
                peak_backlog_bytes=max(backlogs),
                mean_backlog_bytes=sum(backlogs) / len(backlogs),
            )
        return reports

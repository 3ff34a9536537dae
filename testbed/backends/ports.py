"""The queues of one trial, and what they count while its iterations are timed."""

import time
from collections.abc import Mapping

from testbed.backends.trial import PortReport
from testbed.queues.attachment import Attachment
from testbed.queues.tree import Counters


class Ports:
    def __init__(self, queues: Mapping[str, Attachment]) -> None:
        self.queues = queues
        """By the name of the port."""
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
                peak_backlog_bytes=max(backlogs),
                mean_backlog_bytes=sum(backlogs) / len(backlogs),
            )
        return reports

"""What the shaper's bursts give a parallel job for free.

A port that was idle sends 1 ms or two packets at once, whichever is more. Gradients leave it idle a few times in an
iteration. Tensor and expert parallelism do so in every block, and the gifts add up.
"""

import math
from collections.abc import Iterator

from testbed.model.routes import Routes
from testbed.queues.tree import BURST_S
from testbed.runner.strain import timed_transfers
from testbed.spec.scaling import Scaling
from testbed.spec.scenario import Job
from testbed.spec.timeline import Timeline
from testbed.spec.topology import Topology

AIM = 0.02
"""Of an iteration."""
BURST_PACKETS = 2


class Bursts:
    """Of one job, from its first rank's timeline. Jobs that are only data-parallel have none that matter."""

    def __init__(self, topology: Topology, job: Job, timeline: Timeline) -> None:
        self._timed_s = timeline.marks_s[-1] - timeline.marks_s[0]
        self._gaps = list(_gaps(Routes(topology, job.hosts, job.rail), timeline)) if job.parallel else []

    def share(self, scaling: Scaling, packet_bytes: int) -> float:
        """The most by which they shorten the timed iterations."""
        least_s, burst_bytes = BURST_S / scaling.slow, BURST_PACKETS * packet_bytes * scaling.thin
        free_s = sum(min(idle_s, max(least_s, burst_bytes * s_per_byte)) for idle_s, s_per_byte in self._gaps)
        return free_s / self._timed_s

    @property
    def largest_packet_bytes(self) -> float:
        """In the scenario's bytes, for a share within the aim."""
        s_per_byte = BURST_PACKETS * sum(own for _, own in self._gaps)
        return 0.99 * AIM * self._timed_s / s_per_byte if s_per_byte else math.inf


def _gaps(routes: Routes, timeline: Timeline) -> Iterator[tuple[float, float]]:
    """For each transfer that follows a silence: how long that was, and its slowest link's seconds per byte."""
    busy_until_s = timeline.marks_s[0]
    for span in timed_transfers(timeline):
        if span.start_s > busy_until_s:
            ring = routes.of("pull" if span.kind == "pull" else "all-gather", span.members)
            yield span.start_s - busy_until_s, ring.seconds_per_byte / ring.payload
        busy_until_s = max(busy_until_s, span.end_s)

"""How far a scaling strains this machine. The choice of scaling aims below what the trust checks allow.

What the shaper's bursts give a parallel job for free.

A port that was idle sends 1 ms or two packets at once, whichever is more. Gradients leave it idle a few times in an
iteration. Tensor and expert parallelism do so in every block, and the gifts add up.
"""

import math
import os
from collections.abc import Iterator, Sequence

from testbed.collectives.base import SEGMENT_BYTES
from testbed.collectives.routes import Routes
from testbed.core.actions import POINT_TO_POINT
from testbed.core.timeline import Timeline, TransferSpan
from testbed.schedulers.base import Plan
from testbed.schema.queue_tree import BURST_S
from testbed.schema.result import Calibration
from testbed.schema.scaling import Scaling
from testbed.schema.scenario import Job, Scenario
from testbed.schema.topology import Topology
from testbed.simulator.crowding import senders, waits_at_switch
from testbed.topology.packets import may_drop
from testbed.workloads.split.plan import is_parallel

_LANES_AHEAD = 3


class Load:
    """What a scenario asks of the machine, whatever the scaling."""

    def __init__(self, scenario: Scenario, plans: Sequence[Plan]) -> None:
        phases = [senders(scenario, topology) for _, topology in scenario.topology.phases]
        self.bytes_per_s = max(
            sum(count * route.payload * min(1 / route.seconds_per_byte, most) for route, count, most in found)
            for found in phases
        )
        """What all senders together send at full speed."""
        for rail in {rail for plan in plans for rail in plan.rails.values()}:
            for job in scenario.jobs:
                ring = Routes(scenario.topology, job.hosts, rail).ring()
                self.bytes_per_s += ring.members * ring.payload / ring.seconds_per_byte
        pings = [flow for flow in scenario.background if flow.kind == "ping"]
        trips_s = [
            Routes(scenario.topology, (ping.source, ping.target), ping.rail).ring().round_trip_s for ping in pings
        ]
        self._ping_s = min(filter(None, trips_s), default=math.inf)
        self.why_not_thin: str | None = None
        """What thinning would change. Packets and windows do not shrink with it."""
        trained = [job.training for job in scenario.jobs for _ in job.ranks if job.training]
        self.trains = bool(trained)
        on_gpus = [each.gpus for each in trained if each.model.device == "cuda"]
        self.crowding = max(len(trained) / len(os.sched_getaffinity(0)), len(on_gpus) / min(on_gpus, default=1))
        """The ranks that really compute, for each core or for each GPU."""
        if trained:
            self.why_not_thin = "real gradients"
        elif may_drop(scenario.topology):
            self.why_not_thin = "loss and buffers"
        elif any(map(_may_fill_window, plans)) and any(
            sender.route.window_limited for found in phases for sender in found
        ):
            self.why_not_thin = "a delay at which gloo's window is the limit"
        elif any(waits_at_switch(scenario)):
            # gloo's window bounds that queue. Even with one lane, the "ready" messages wait in it.
            self.why_not_thin = "packets that wait at a switch"

    def capacity_used(self, scaling: Scaling, calibration: Calibration) -> float:
        """As a share of what the machine carried at most."""
        return scaling.rate_bps(self.bytes_per_s) / calibration.capacity_bytes_per_s

    def ping_cost(self, scaling: Scaling, calibration: Calibration) -> float:
        """The most that the machine adds to a ping's round trip, as a share of the delay on its path."""
        return calibration.round_trip_s / scaling.slow / self._ping_s


def _may_fill_window(plan: Plan) -> bool:
    """An all-reduce of up to two segments for each worker is cut alike however it is thinned."""
    return not plan.compresses or plan.details["largest_bytes"] > 2 * len(plan.workers) * SEGMENT_BYTES


def collective_cost(
    timeline: Timeline, scaling: Scaling, calibration: Calibration, plan: Plan | None = None
) -> float:
    """The share of the timed iterations that is the emulator's own cost per collective, at most.

    The cost leaves the link idle unless another transfer is in flight, and matters only while compute waits.
    """
    start_s, end_s = timeline.marks_s[0], timeline.marks_s[-1]
    computing_s = sum(step.end_s - step.start_s for step in timeline.computes if start_s <= step.start_s < end_s)
    spans = timed_transfers(timeline)
    split_ranks = len(plan.roles) if plan and is_parallel(plan) else 0
    # Every member copies the whole result of an all-gather once more, about as fast as the machine can send.
    # In a split model, the other groups do so at the same time.
    gathers = (span for span in spans if span.kind == "all-gather")
    copied_bytes = sum(span.bytes * (split_ranks or len(span.members)) for span in gathers) / scaling.thin
    alone = alone_at_start(spans)
    count = _in_all_reduces(alone, plan) if plan and _has_small_collectives(plan) else len(alone)
    real_s = count * calibration.collective_s + copied_bytes / calibration.capacity_bytes_per_s
    exposed_s = real_s / scaling.slow
    return max(0.0, min(exposed_s, end_s - start_s - computing_s)) / (end_s - start_s)


def copying(timeline: Timeline, calibration: Calibration) -> float:
    """Unscaled, the share of the time that the copies of all-gathers' results would take."""
    copied = sum(span.bytes * len(span.members) for span in timed_transfers(timeline) if span.kind == "all-gather")
    return copied / calibration.capacity_bytes_per_s / (timeline.marks_s[-1] - timeline.marks_s[0])


def packet_grain(scenario: Scenario, scaling: Scaling, largest: int, plan: Plan, iteration_s: float) -> float:
    """The share of an iteration that a ring may wait behind other flows only because packets cannot shrink.

    Each of its steps sends a "ready" message and then data, and each finds the backlogs of a few ahead of it.
    """
    lanes = 1 if plan.compresses and len(plan.buckets) == 1 else len(plan.lanes)  # its others only sense and decide
    ring = len(plan.workers)
    if is_parallel(plan):  # a rank is in few of its lanes, and each is a ring of few ranks
        lanes = max(sum(rank in lane for lane in plan.lanes) for rank in plan.workers)
        ring = max(map(len, plan.lanes))
    if lanes + len(scenario.jobs) + len(scenario.background) == 2:
        return 0.0
    packets, packet_bytes = scaling.backlog(scenario.tcp.backlog_bytes, largest)
    excess_bytes = _LANES_AHEAD * max(0.0, packets * (packet_bytes - 1) * scaling.thin - scenario.tcp.backlog_bytes)
    slowest = min(link.goodput_bytes_per_s for link in scenario.topology.links)
    return 4 * (ring - 1) * excess_bytes / slowest / iteration_s


def timed_transfers(timeline: Timeline) -> list[TransferSpan]:
    return sorted(span for span in timeline.transfers if timeline.marks_s[0] <= span.start_s < timeline.marks_s[-1])


def collectives(timeline: Timeline, plan: Plan) -> float:
    """In the timed iterations. A push or a pull by every worker costs about one rank's part of a collective."""
    spans = timed_transfers(timeline)
    if _has_small_collectives(plan):
        return _in_all_reduces(spans, plan)
    return sum(1 / len(plan.roles) if span.kind in POINT_TO_POINT else 1 for span in spans)


def collectives_busy(timeline: Timeline, plan: Plan, scaling: Scaling, calibration: Calibration) -> float:
    """The calibrated cost of all collectives, as a share of the time. Other transfers hide it only while small."""
    timed_s = timeline.marks_s[-1] - timeline.marks_s[0]
    return collectives(timeline, plan) * calibration.collective_s / scaling.slow / timed_s


def _has_small_collectives(plan: Plan) -> bool:
    return plan.compresses or is_parallel(plan)


def _in_all_reduces(spans: Sequence[TransferSpan], plan: Plan) -> float:
    """Each counts for its share of the round trips of the calibrated all-reduce, which is among all ranks."""
    ranks, count = len(plan.roles), 0.0
    for span in spans:
        others = len(span.members) - 1
        if span.kind == "direct-all-gather":  # one round trip, but a message between every two members
            count += max(1 / (2 * ranks - 2), others * (others + 1) / (4 * ranks * (ranks - 1)))
        elif span.kind in ("broadcast", "tree-broadcast", "tree-reduce"):
            count += others.bit_length() / (2 * ranks - 2)
        else:
            count += others * (1 + (span.kind == "all-reduce")) / (2 * ranks - 2)
    return count


def alone_at_start(spans: Sequence[TransferSpan]) -> list[TransferSpan]:
    """Those that began with no other in flight."""
    found, busy_until_s = [], 0.0
    for span in spans:
        if span.start_s >= busy_until_s:
            found.append(span)
        busy_until_s = max(busy_until_s, span.end_s)
    return found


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

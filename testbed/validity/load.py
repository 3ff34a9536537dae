"""What a scenario asks of the machine that emulates it.

`Load` holds what follows from the scenario alone. An `Emulation` adds a scaling and the timelines of one policy,
which are simulated before a run and measured after it. The checks in `overhead` find their figures from either.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from testbed.collectives import algorithm_of
from testbed.collectives.base import SEGMENT_BYTES
from testbed.collectives.routes import Routes
from testbed.core.timeline import Timeline, TransferSpan
from testbed.schedulers.base import Plan
from testbed.schema.result import Calibration
from testbed.schema.scaling import Scaling
from testbed.schema.scenario import Scenario
from testbed.schema.topology import Topology
from testbed.simulator.predict import senders, waits_at_switch
from testbed.workloads import workload_of
from testbed.workloads.base import JobWorkload


class Load:
    """What a scenario asks of the machine under these plans, whatever the scaling."""

    def __init__(self, scenario: Scenario, plans: Sequence[Plan]) -> None:
        topology = scenario.topology
        self.workloads = [workload_of(job) for job in scenario.jobs]
        self.demands = [workload.demands for workload in self.workloads]
        self.trains = any(workload.trains for workload in self.workloads)

        phases = [senders(scenario, phase) for _, phase in topology.phases]
        self.bytes_per_s = max(
            sum(count * route.payload * min(1 / route.seconds_per_byte, most) for route, count, most in found)
            for found in phases
        )
        """The rate of all senders together, at full speed."""
        for rail in {rail for plan in plans for rail in plan.rails.values()}:
            for job in scenario.jobs:
                ring = Routes(topology, job.hosts, rail).ring()
                self.bytes_per_s += ring.members * ring.payload / ring.seconds_per_byte

        pings = [flow for flow in scenario.background if flow.kind == "ping"]
        trips_s = [Routes(topology, (ping.source, ping.target), ping.rail).ring().round_trip_s for ping in pings]
        self.ping_s = min(filter(None, trips_s), default=math.inf)
        """The shortest round trip that the links' delay gives any ping."""

        on_gpus = [each for each in self.demands if each.gpus]
        self.crowding = max(
            sum(each.computing_ranks for each in self.demands) / len(os.sched_getaffinity(0)),
            sum(each.computing_ranks for each in on_gpus) / min((each.gpus for each in on_gpus), default=1),
        )
        """The number of ranks that really compute, for each core or for each GPU."""

        self.why_not_thin: str | None = None
        """What thinning would change, in words. Packets and windows do not shrink with it."""
        if reasons := [each.why_not_thin for each in self.demands if each.why_not_thin]:
            self.why_not_thin = reasons[0]
        elif topology.may_drop:
            self.why_not_thin = "loss and buffers"
        elif any(map(_may_fill_window, plans)) and any(
            sender.route.window_limited for found in phases for sender in found
        ):
            self.why_not_thin = "a delay at which gloo's window is the limit"
        elif any(waits_at_switch(scenario)):
            # gloo's window bounds that queue. Even with one lane, the "ready" messages wait in it.
            self.why_not_thin = "packets that wait at a switch"


def _may_fill_window(plan: Plan) -> bool:
    """An all-reduce of up to two segments for each worker is cut alike however it is thinned."""
    return plan.largest_message_bytes is None or plan.largest_message_bytes > 2 * len(plan.workers) * SEGMENT_BYTES


@dataclass(frozen=True)
class JobTraffic:
    """One job's timed iterations, as its first worker's timeline shows them."""

    topology: Topology
    workload: JobWorkload
    plan: Plan
    timeline: Timeline
    iteration_s: float

    @property
    def timed_s(self) -> float:
        return self.timeline.marks_s[-1] - self.timeline.marks_s[0]

    @property
    def iterations(self) -> int:
        return len(self.timeline.marks_s) - 1

    @cached_property
    def transfers(self) -> list[TransferSpan]:
        return timed_transfers(self.timeline)

    @cached_property
    def after_silence(self) -> list[tuple[TransferSpan, float]]:
        """Each transfer that began with no other in flight, and for how long none had been."""
        found, busy_until_s = [], self.timeline.marks_s[0]
        for span in self.transfers:
            if span.start_s >= busy_until_s:
                found.append((span, span.start_s - busy_until_s))
            busy_until_s = max(busy_until_s, span.end_s)
        return found

    @cached_property
    def idle_gaps(self) -> list[tuple[float, float]]:
        """Each silence after which a port may burst: its length, and the slowest link's seconds for each byte.

        Gradients leave a port idle only a few times in an iteration, which does not matter. Tensor and expert
        parallelism do so in every block.
        """
        job, gaps = self.workload.job, []
        routes = Routes(self.topology, job.hosts, job.rail)
        for span, idle_s in self.after_silence if self.workload.in_groups else ():
            if idle_s:
                route = routes.of(
                    span.kind if algorithm_of(span.kind).point_to_point else "all-gather", span.members
                )
                gaps.append((idle_s, route.seconds_per_byte / route.payload))
        return gaps

    @cached_property
    def collectives(self) -> float:
        """The machine's work for all the transfers, as a number of calibrated all-reduces."""
        if self.plan.small_collectives:
            return self.in_all_reduces(self.transfers)
        # A push or a pull by every worker costs about one rank's part of a collective.
        ranks = len(self.plan.roles)
        return sum(1 / ranks if algorithm_of(span.kind).point_to_point else 1 for span in self.transfers)

    def in_all_reduces(self, spans: Sequence[TransferSpan]) -> float:
        """The round trips of these transfers, against those of the calibrated all-reduce among all the ranks."""
        ranks = len(self.plan.roles)
        return sum(algorithm_of(span.kind).cost_in_all_reduces(len(span.members), ranks) for span in spans)

    @cached_property
    def copied_bytes(self) -> int:
        """The bytes of results that the workers copy once more. Those in other groups do so at the same time."""
        copied = (span.bytes for span in self.transfers if algorithm_of(span.kind).copies_result)
        return len(self.plan.workers) * sum(copied)

    @cached_property
    def sent_bytes(self) -> float:
        """The bytes that all ranks send in one iteration."""
        if self.plan.largest_message_bytes is None:
            return self.workload.demands.sent_bytes
        edges = ((span, edge) for span in self.transfers for edge in algorithm_of(span.kind).edges(span.members))
        return sum(span.bytes * edge.payload for span, edge in edges) / self.iterations

    def segments(self, thin: float) -> float:
        """The number of segments that gloo sends over the busiest connection in one iteration."""
        counts = (algorithm_of(span.kind).segments(len(span.members), span.bytes / thin) for span in self.transfers)
        return sum(counts) / self.iterations


@dataclass(frozen=True, kw_only=True)
class Emulation:
    """One policy on one machine at one scaling."""

    scenario: Scenario
    load: Load
    calibration: Calibration
    scaling: Scaling
    packet_bytes: int
    """The real size of the largest packet."""
    jobs: Sequence[JobTraffic]


def timed_transfers(timeline: Timeline) -> list[TransferSpan]:
    return sorted(span for span in timeline.transfers if timeline.marks_s[0] <= span.start_s < timeline.marks_s[-1])

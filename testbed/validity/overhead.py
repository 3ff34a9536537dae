"""Checks on the emulation's overhead: what the machine adds to a time, or hides from it, at a given scaling.

Each can also be predicted from a simulation, and has an aim well within its limit. The scalers choose a scaling
that meets every aim, so an overhead that is added here steers them too. The limits and aims were set on the
machines with two cores that docs/benchmarks.md describes.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from testbed.schema.queue_tree import BURST_S
from testbed.schema.scenario import Clock, Scenario
from testbed.topology.packets import impaired_links
from testbed.validity.check import Check, Remedy
from testbed.validity.evidence import EmulatedRun
from testbed.validity.load import Emulation, JobTraffic, Load

BURST_PACKETS = 2
"""A port that was idle sends this many packets at once, or its burst's time if that is more."""


@dataclass(frozen=True, kw_only=True)
class PlannedEmulation(Emulation):
    """An emulation that has not run yet, with simulated timelines."""

    simulate: Callable[[float], Sequence[JobTraffic]]
    """It simulates the jobs again, with this further start-up time for every transfer."""


class Overhead(Check[EmulatedRun]):
    """A check whose figure follows from the timelines, be they measured or simulated."""

    aims: ClassVar[Mapping[Clock, float]]
    """The figure that automatic scaling stays below, on each clock where it must."""

    @abstractmethod
    def share(self, emulation: Emulation) -> float:
        """The figure for these timelines."""

    def measure(self, run: EmulatedRun) -> float:
        return self.share(run.emulation)

    def predict(self, planned: PlannedEmulation) -> float:
        """The figure that `measure` is expected to find."""
        return self.share(planned)

    def aim(self, scenario: Scenario, load: Load, clock: Clock) -> float:
        return self.aims.get(clock, math.inf)


class CapacityUsed(Overhead):
    """The rate of all scaled links together, against the most that the machine carried in the calibration."""

    id, title = "capacity_used", "Capacity used"
    limit, remedy = 0.5, Remedy.SLOW
    doubt = "the links ask for {value:.0%} of what this CPU can carry"
    # Shaped links cost far more CPU for each byte than the calibration's unshaped ones, in timers and wake-ups.
    aims: ClassVar = {"real": 0.12, "virtual": 0.05}

    def share(self, emulation: Emulation) -> float:
        return emulation.scaling.rate_bps(emulation.load.bytes_per_s) / emulation.calibration.capacity_bytes_per_s

    def limit_for(self, run: EmulatedRun) -> float:
        """A guest's one processor holds up its links, which lose a third to a half of the share that they use.

        At the real clock's limit, it let times pass that were 11% to 14% too long.
        """
        return self.limit if run.clock == "real" else 0.1

    def aim(self, scenario: Scenario, load: Load, clock: Clock) -> float:
        if any(each.gathers_parameters for each in load.demands):
            return 0.02  # torch copies each result while the links idle, for about the share that they use
        if clock == "real" and (scenario.topology.may_drop or impaired_links(scenario.topology)):
            return 0.25  # with a relay or small packets, the calibration has paid for most timers and wake-ups
        return self.aims[clock]


class CollectiveCost(Overhead):
    """The most of the timed iterations that can be the emulator's own cost per collective.

    The cost leaves the link idle unless another transfer is in flight, and matters only while compute waits.
    """

    id, title = "collective_cost", "Emulator's cost"
    limit, remedy = 0.05, Remedy.SLOW
    doubt = "up to {value:.0%} of the time is the emulator's cost per collective"
    aims: ClassVar = {"real": 0.04, "virtual": 0.001}

    def share(self, emulation: Emulation) -> float:
        calibration, scaling, shares = emulation.calibration, emulation.scaling, [0.0]
        for job in emulation.jobs:
            start_s, end_s = job.timeline.marks_s[0], job.timeline.marks_s[-1]
            steps = (step for step in job.timeline.computes if start_s <= step.start_s < end_s)
            waiting_s = job.timed_s - sum(step.end_s - step.start_s for step in steps)
            alone = [span for span, _ in job.after_silence]
            count = job.in_all_reduces(alone) if job.plan.small_collectives else len(alone)
            # A result is copied about as fast as the machine can send.
            copying_s = job.copied_bytes / scaling.thin / calibration.capacity_bytes_per_s
            exposed_s = (count * calibration.collective_s + copying_s) / scaling.slow
            shares.append(min(exposed_s, waiting_s) / job.timed_s)
        return max(shares)

    def predict(self, planned: PlannedEmulation) -> float:
        """The cost changes what overlaps, so it is simulated. That would charge small groups too much."""
        cost_s = planned.calibration.collective_s / planned.scaling.slow
        if not cost_s or any(job.workload.in_groups for job in planned.jobs):
            return self.share(planned)
        return self.share(replace(planned, jobs=planned.simulate(cost_s)))


class CollectivesBusy(Overhead):
    """The calibrated cost of all jobs' collectives. Other transfers hide it only while it is small.

    At 46%, `app-priority` on BERT was 5% too slow.
    """

    id, title = "collectives_busy", "Busy with collectives"
    limit, remedy = 0.4, Remedy.SLOW
    doubt = "handling the collectives may take the machine {value:.0%} of the time"
    aims: ClassVar = {"real": 0.3, "virtual": 0.02}

    def share(self, emulation: Emulation) -> float:
        cost_s = emulation.calibration.collective_s / emulation.scaling.slow
        return sum(job.collectives * cost_s / job.timed_s for job in emulation.jobs)


class PacketGrain(Overhead):
    """The share of an iteration that a ring may wait behind other flows only because packets cannot shrink.

    Each of its steps sends a "ready" message and then data, and each finds the backlogs of a few lanes ahead of it.
    """

    id, title = "packet_grain", "Wait behind whole packets"
    limit, remedy = 0.05, Remedy.LESS_THIN
    doubt = "thinned this far, whole packets may delay a lane by {value:.0%} of an iteration"
    aims: ClassVar = {"real": 0.02, "virtual": 0.01}
    _LANES_AHEAD = 3
    """The number of those lanes. It was set with `lanes` over a FIFO, on ResNet-101."""

    def share(self, emulation: Emulation) -> float:
        scenario, scaling = emulation.scenario, emulation.scaling
        packets, size = scaling.backlog(scenario.tcp.backlog_bytes, emulation.packet_bytes)
        excess_bytes = self._LANES_AHEAD * max(
            0.0, packets * (size - 1) * scaling.thin - scenario.tcp.backlog_bytes
        )
        wait_s = excess_bytes / min(link.goodput_bytes_per_s for link in scenario.topology.links)
        alone, shares = len(scenario.jobs) + len(scenario.background) == 1, [0.0]
        for job in emulation.jobs:
            if job.plan.data_lanes > 1 or not alone:
                workers = set(job.plan.workers)
                ring = max(len(workers.intersection(lane)) for lane in job.plan.lanes)
                shares.append(4 * (ring - 1) * wait_s / job.iteration_s)
        return max(shares)


class Headers(Overhead):
    """The share of the time that headers and gloo's control messages take, because they do not shrink with `thin`.

    The ports' counters show it in a run. The real clock has no aim, since it thins only as far as it must.
    """

    id, title = "headers", "Headers, from thinning"
    limit, remedy = 0.02, Remedy.LESS_THIN
    doubt = "thinned this far, headers and control messages take {value:.0%} of the time"
    aims: ClassVar = {"virtual": 0.007}
    _MESSAGE_BYTES = 400
    """The bytes on each link for each of gloo's segments: its header, the "ready" message, and their ACKs."""

    def share(self, emulation: Emulation) -> float:
        extra_bytes = self._MESSAGE_BYTES * emulation.scaling.thin
        return max(share_of_link(emulation, job, extra_bytes) for job in emulation.jobs)

    def measure(self, run: EmulatedRun) -> float:
        real_run_s = max(step.end_s for step in run.ranks[0].timeline.computes) * run.trial.scaling.slow
        # Unthinned, a real network would carry these headers too.
        return run.counted.extra_s * (1 - 1 / run.trial.scaling.thin) / real_run_s if run.counted else 0.0


class PingCost(Overhead):
    """The most that the machine adds to a ping's round trip, as a share of the delay on its path."""

    id, title = "ping_cost", "Added to a ping"
    limit, remedy = 0.05, Remedy.SLOW
    doubt = "the machine may add {value:.0%} to a ping's round trip"
    aims: ClassVar = {"real": 0.025, "virtual": 0.005}

    def share(self, emulation: Emulation) -> float:
        return emulation.calibration.round_trip_s / emulation.scaling.slow / emulation.load.ping_s


class Bursts(Overhead):
    """The most by which the shaper's bursts shorten the timed iterations, as each silence earns the port one."""

    id, title = "bursts", "Gained from bursts"
    limit, remedy = 0.05, Remedy.SLOW
    doubt = "the shaper's bursts may shorten an iteration by {value:.0%}"
    aims: ClassVar = {"real": 0.02, "virtual": 0.02}

    def share(self, emulation: Emulation) -> float:
        least_s = BURST_S / emulation.scaling.slow
        burst_bytes = BURST_PACKETS * emulation.packet_bytes * emulation.scaling.thin
        return max(
            sum(min(idle_s, max(least_s, burst_bytes * s_per_byte)) for idle_s, s_per_byte in job.idle_gaps)
            / job.timed_s
            for job in emulation.jobs
        )

    def predict(self, planned: PlannedEmulation) -> float:
        """Only the burst's time is left for `slow` to mend, since `largest_packet_bytes` bounds its packets."""
        return self.share(replace(planned, packet_bytes=0))

    @classmethod
    def largest_packet_bytes(cls, job: JobTraffic, clock: Clock) -> float:
        """The largest packet whose bursts stay just within the aim, in the scenario's bytes."""
        s_per_byte = BURST_PACKETS * sum(own for _, own in job.idle_gaps)
        return 0.99 * cls.aims[clock] * job.timed_s / s_per_byte if s_per_byte else math.inf


def share_of_link(emulation: Emulation, job: JobTraffic, extra_bytes: float) -> float:
    """The share of an iteration that a host's link needs for so many more bytes with every segment."""
    scenario = emulation.scenario
    ports = (port for each in scenario.jobs for port in scenario.topology.ports_of(each.hosts[0]))
    link_bytes_per_s = min(port.link.rate_bps for port in ports) / 8
    return job.segments(emulation.scaling.thin) * extra_bytes / link_bytes_per_s / job.iteration_s

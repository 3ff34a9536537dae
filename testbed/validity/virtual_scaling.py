"""Choose `--slow` and `--thin` for the virtual clock.

There, emulated seconds are nearly free and packets are not. So `thin` is as large as accuracy allows, and `slow` as
large as is needed to make the virtual processor's own cost vanish.
"""

import itertools
import os
from collections.abc import Collection
from functools import cached_property

from testbed.collectives.routes import Routes
from testbed.core import limits
from testbed.runtime.trial import WINDOW_S
from testbed.schema.result import Calibration
from testbed.schema.scaling import Scaling
from testbed.topology.packets import largest_packet_bytes
from testbed.validity.check import Remedy
from testbed.validity.load import JobTraffic
from testbed.validity.overhead import BURST_PACKETS, share_of_link
from testbed.validity.scaling import PACING_MARGIN, Scaler, ladder

_HIDDEN_DELAY = 0.01
"""The share of an iteration that bursts may hide in the links' delay. Unbounded, they made a time 7% too short."""
_SMALL_PACKET_BYTES = 30_000
"""At this size ACKs take 0.2% of a link, and smaller packets would not be fewer."""
_WINDOWS_PER_ITERATION = 10
# The machine's time, fitted on a 2.6 GHz Xeon with Linux 7.3 in seccomp mode. Only estimates of duration use these.
_RANK_S, _TRAINER_S, _CONNECTION_S = 0.15, 1.0, 0.001
_SEGMENT_S, _PACKET_S, _BYTE_S = 4e-4, 7e-5, 6e-10
_IDLE_S = 0.003
"""The machine's time for each rank and virtual second, since gloo's poll thread wakes every 10 ms."""


class VirtualScaler(Scaler):
    clock = "virtual"

    def choose(self, calibration: Calibration) -> Scaling:
        if self.scenario.run.slow is None and self.scenario.cannot_be_slowed and not self.load.trains:
            return self._thinned(1.0, calibration)  # any other would be untrusted
        return super().choose(calibration)

    def more(self, scaling: Scaling, remedies: Collection[Remedy]) -> Scaling | None:
        if self.scenario.cannot_be_slowed and scaling.slow == 1:
            return None
        return super().more(scaling, remedies)

    def largest_packet_bytes(self, scaling: Scaling) -> int:
        usual = super().largest_packet_bytes(scaling)
        return min(usual, max(_SMALL_PACKET_BYTES, self._fine_packet_bytes(scaling)))

    def at_once(self) -> int:
        return len(os.sched_getaffinity(0))

    def run_s(self, policy: str, scaling: Scaling, calibration: Calibration, more_iterations: int = 0) -> float:
        jobs, ranks = self._traffic[policy], self._ranks()
        pairs = sum(len(lane) ** 2 for job in jobs for lane in job.plan.lanes)
        start_s = ranks * (_TRAINER_S if self.load.trains else _RANK_S) + pairs * _CONNECTION_S
        slowest_s = max(job.iteration_s for job in jobs)
        timed_s = max((self._iterations(policy) + more_iterations) * slowest_s, self.span_s)
        bytes_per_s = sum(job.sent_bytes for job in jobs) / slowest_s
        if self.scenario.background:
            bytes_per_s = max(bytes_per_s, self.load.bytes_per_s)
        busy = bytes_per_s * (_PACKET_S / self._bytes_per_packet(scaling.thin) + _BYTE_S / scaling.thin)
        busy += ranks * scaling.slow * _IDLE_S
        for job, traffic, demands in zip(self.scenario.jobs, jobs, self.load.demands, strict=True):
            busy += len(job.ranks) * traffic.segments(scaling.thin) * _SEGMENT_S / traffic.iteration_s
            compute_s = (job.workload.forward_ms + job.workload.backward_ms) / 1000
            busy += demands.computing_ranks * compute_s / traffic.iteration_s
        return start_s + busy * timed_s

    def window_s(self, scaling: Scaling) -> float:
        return max(WINDOW_S, self._fastest_s * scaling.slow / _WINDOWS_PER_ITERATION)

    def _least_slow_for_training(self, calibration: Calibration) -> float:
        return PACING_MARGIN

    def _wanted_thin(self, slow: float, calibration: Calibration) -> float:
        """The harmless `thin` with the fewest packets. They are cut to fit TCP's backlog, so more may not help."""
        harmless = itertools.takewhile(
            lambda thin: self._is_harmless(Scaling(slow=slow, thin=thin), calibration), ladder(1.0)
        )
        return max(harmless, key=lambda thin: (self._bytes_per_packet(thin), thin), default=1.0)

    def _is_harmless(self, scaling: Scaling, calibration: Calibration) -> bool:
        planned = self.planned(scaling, calibration)
        if min(planned[0].packet_bytes, self._fine_packet_bytes(scaling)) < _SMALL_PACKET_BYTES:
            return False
        if scaling.rate_bps(self._slowest_bps) < limits.MIN_SCALED_RATE_BPS:
            return False
        more_burst_bytes = BURST_PACKETS * (self._bytes_per_packet(scaling.thin) - self._bytes_per_packet(1))
        if more_burst_bytes > 0 and any(flow.kind == "ping" for flow in self.scenario.background):
            return False  # a ping waits behind whole packets
        # A port saves up tokens while a ring waits, and then makes up for the wait with a burst.
        if any(share_of_link(planned[0], job, more_burst_bytes) > _HIDDEN_DELAY for job in self._delayed):
            return False
        return self._meets_aims(planned, Remedy.LESS_THIN)

    def _fine_packet_bytes(self, scaling: Scaling) -> int:
        """Half the usual packet, so that the two which an idle port sends at once are 0.25% of an iteration."""
        return largest_packet_bytes(self.scenario.topology, scaling, self._at_slowest_s / 2)

    def _bytes_per_packet(self, thin: float) -> float:
        """The number of the scenario's bytes that one packet stands for."""
        scaling = Scaling(thin=thin)
        return thin * scaling.backlog(self.scenario.tcp.backlog_bytes, self.largest_packet_bytes(scaling))[1]

    @cached_property
    def _delayed(self) -> list[JobTraffic]:
        """The jobs, under any policy, to which the links' delay adds enough for bursts to hide."""
        phases = [phase for _, phase in self.scenario.topology.phases if any(link.delay_s for link in phase.links)]
        routes = [[Routes(phase, job.hosts, job.rail) for phase in phases] for job in self.scenario.jobs]
        return [
            job
            for jobs in self._traffic.values()
            for job, own in zip(jobs, routes, strict=True)
            if any(_delay_s(job, phase) > _HIDDEN_DELAY * job.iteration_s for phase in own)
        ]


def _delay_s(job: JobTraffic, routes: Routes) -> float:
    """The time that delay adds in an iteration to the transfers that no other one covers."""
    routed = ((routes.of(span.kind, span.members), span.bytes) for span, _ in job.after_silence)
    return sum(route.alone_s(size) - route.busy_s(size) for route, size in routed) / job.iterations

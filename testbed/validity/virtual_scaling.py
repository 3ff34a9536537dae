"""Choose `--slow` and `--thin` for the virtual clock.

There, emulated seconds are nearly free and packets are not. So `thin` is as large as accuracy allows, and `slow` as
large as is needed to make the virtual processor's own cost vanish.
"""

import itertools
import os
from collections.abc import Collection
from functools import cached_property

from testbed.collectives.base import SEGMENT_BYTES
from testbed.collectives.routes import Routes, connections
from testbed.core import limits
from testbed.runtime.trial import WINDOW_S
from testbed.schema.result import Calibration
from testbed.schema.scaling import Scaling
from testbed.simulator.predict import Forecast
from testbed.topology.packets import largest_packet_bytes
from testbed.validity import overhead
from testbed.validity.overhead import BURST_PACKETS
from testbed.validity.scaling import PACING_MARGIN, Aims, Scaler, ladder

_MESSAGES = 0.007
"""Of an iteration: what gloo's control messages may take, as they do not shrink with `thin`."""
_MESSAGE_BYTES = 400
"""On each link, for each segment that gloo sends: its header, the "ready" message, and their ACKs."""
_PACKET_GRAIN = 0.01
_HIDDEN_DELAY = 0.01
"""Of an iteration. A port saves up tokens while a ring waits, and then makes up for the wait with a burst."""
_SMALL_PACKET_BYTES = 30_000  # ACKs then take 0.2% of a link, and smaller packets would not be fewer
_WINDOWS_PER_ITERATION = 10
# The machine's time, fitted on a 2.6 GHz Xeon with Linux 7.3 in seccomp mode. Only estimates of duration use these.
_RANK_S, _TRAINER_S, _CONNECTION_S = 0.15, 1.0, 0.001
_SEGMENT_S, _PACKET_S, _BYTE_S = 4e-4, 7e-5, 6e-10
_IDLE_S = 0.003
"""For each rank and virtual second, since gloo's poll thread wakes every 10 ms."""


class VirtualScaler(Scaler):
    aims = Aims(
        collective_cost=0.001,
        collectives_busy=0.02,
        capacity_used=0.05,
        capacity_used_by_packets=0.05,
        ping_cost=0.005,
    )

    def choose(self, calibration: Calibration) -> Scaling:
        if self.scenario.run.slow is None and self.scenario.cannot_be_slowed and not self.load.trains:
            return self._thinned(1.0, calibration)  # any other would be untrusted
        return super().choose(calibration)

    def largest_packet_bytes(self, scaling: Scaling) -> int:
        usual = super().largest_packet_bytes(scaling)
        return min(usual, max(_SMALL_PACKET_BYTES, self._fine_packet_bytes(scaling)))

    def more(self, scaling: Scaling, causes: Collection[str]) -> Scaling | None:
        if self.scenario.cannot_be_slowed and scaling.slow == 1:
            return None
        return super().more(scaling, causes)

    def at_once(self) -> int:
        return len(os.sched_getaffinity(0))

    def run_s(self, policy: str, scaling: Scaling, calibration: Calibration, more_iterations: int = 0) -> float:
        forecasts, ranks = self.forecasts[policy], self._ranks()
        pairs = sum(len(lane) ** 2 for each in forecasts for lane in each.plan.lanes)
        start_s = ranks * (_TRAINER_S if self.load.trains else _RANK_S) + pairs * _CONNECTION_S
        slowest_s = max(each.iteration_s for each in forecasts)
        timed_s = max((self._iterations(policy) + more_iterations) * slowest_s, self.span_s)
        sent_bytes = self._sent_bytes(policy) / slowest_s
        if self.scenario.background:
            sent_bytes = max(sent_bytes, self.load.bytes_per_s)
        busy = sent_bytes * (_PACKET_S / self._bytes_per_packet(scaling.thin) + _BYTE_S / scaling.thin)
        busy += ranks * scaling.slow * _IDLE_S
        for job, each in zip(self.scenario.jobs, forecasts, strict=True):
            busy += len(job.ranks) * _segments(each, scaling.thin) * _SEGMENT_S / each.iteration_s
            if job.training:
                compute_s = (job.workload.forward_ms + job.workload.backward_ms) / 1000
                busy += len(job.ranks) * compute_s / each.iteration_s
        return start_s + busy * timed_s

    def window_s(self, scaling: Scaling) -> float:
        return max(WINDOW_S, self._fastest_s * scaling.slow / _WINDOWS_PER_ITERATION)

    def _least_slow_for_training(self, calibration: Calibration) -> float:
        return PACING_MARGIN

    def _thinned(self, slow: float, calibration: Calibration) -> Scaling:
        thin = self.scenario.run.thin
        if thin is None and not self.load.why_not_thin:
            for_memory = next(ladder(max(1.0, self._thin_for_memory())))
            harmless = itertools.takewhile(
                lambda thin: self._is_harmless(Scaling(slow=slow, thin=thin)), ladder(1.0)
            )
            # Packets are cut to fit TCP's backlog, so more thinning need not mean fewer of them.
            fewest_packets = max(harmless, key=lambda thin: (self._bytes_per_packet(thin), thin), default=1.0)
            thin = max(for_memory, fewest_packets)
        return Scaling(slow=slow, thin=thin or 1)

    def _fine_packet_bytes(self, scaling: Scaling) -> int:
        """An idle port sends two packets at once. At half the usual size, those are 0.25% of an iteration."""
        return largest_packet_bytes(self.scenario.topology, scaling, self._at_slowest_s / 2)

    def _bytes_per_packet(self, thin: float) -> float:
        """How many of the scenario's bytes one packet stands for."""
        scaling = Scaling(thin=thin)
        return thin * scaling.backlog(self.scenario.tcp.backlog_bytes, self.largest_packet_bytes(scaling))[1]

    def _is_harmless(self, scaling: Scaling) -> bool:
        thin, largest = scaling.thin, self.largest_packet_bytes(scaling)
        if min(largest, self._fine_packet_bytes(scaling)) < _SMALL_PACKET_BYTES:
            return False
        if scaling.rate_bps(self._slowest_bps) < limits.MIN_SCALED_RATE_BPS:
            return False
        more_burst_bytes = BURST_PACKETS * (self._bytes_per_packet(thin) - self._bytes_per_packet(1))
        if more_burst_bytes > 0 and any(flow.kind == "ping" for flow in self.scenario.background):
            return False  # a ping waits behind whole packets
        if any(self._share(each, thin, more_burst_bytes) > _HIDDEN_DELAY for each in self._delayed):
            return False
        return all(
            self._share(each, thin, _MESSAGE_BYTES * thin) <= _MESSAGES
            and overhead.packet_grain(self.scenario, scaling, largest, each.plan, each.iteration_s) <= _PACKET_GRAIN
            for each in self._all
        )

    def _share(self, forecast: Forecast, thin: float, segment_bytes: float) -> float:
        """The share of an iteration that a host's link needs for so many more bytes with every segment."""
        ports = (port for job in self.scenario.jobs for port in self.scenario.topology.ports_of(job.hosts[0]))
        link_bytes_per_s = min(port.link.rate_bps for port in ports) / 8
        return _segments(forecast, thin) * segment_bytes / link_bytes_per_s / forecast.iteration_s

    @cached_property
    def _delayed(self) -> list[Forecast]:
        """Those to which the links' delay adds enough for bursts to hide."""
        phases = [phase for _, phase in self.scenario.topology.phases if any(link.delay_s for link in phase.links)]
        routes = [[Routes(phase, job.hosts, job.rail) for phase in phases] for job in self.scenario.jobs]
        return [
            each
            for forecasts in self.forecasts.values()
            for each, own in zip(forecasts, routes, strict=True)
            if any(_delay_s(each, phase) > _HIDDEN_DELAY * each.iteration_s for phase in own)
        ]


def _delay_s(forecast: Forecast, routes: Routes) -> float:
    """What delay adds in an iteration to the transfers that no other one covers."""
    spans = overhead.alone_at_start(overhead.timed_transfers(forecast.timeline))
    routed = ((routes.of(span.kind, span.members), span.bytes) for span in spans)
    added_s = sum(route.alone_s(size) - route.busy_s(size) for route, size in routed)
    return added_s / (len(forecast.timeline.marks_s) - 1)


def _segments(forecast: Forecast, thin: float) -> float:
    """How many segments gloo sends over the busiest connection of a job, in each iteration."""
    count = 0.0
    for span in overhead.timed_transfers(forecast.timeline):
        steps = {"all-reduce": 4, "all-gather": 2, "reduce-scatter": 1}.get(span.kind, 0) * (len(span.members) - 1)
        payload = max(payload for *_, payload in connections(span.kind, span.members))
        count += max(1, steps, span.bytes * payload / thin / SEGMENT_BYTES)
    return count / (len(forecast.timeline.marks_s) - 1)

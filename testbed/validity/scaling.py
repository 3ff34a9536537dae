"""Choose `--slow` and `--thin`, and tell what a choice will cost in time and memory."""

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, Self

from testbed.collectives.routes import connections
from testbed.core import limits
from testbed.core.errors import InputError
from testbed.core.units import format_duration, format_rate, format_size
from testbed.runtime.trial import WINDOW_S
from testbed.schema.result import Calibration
from testbed.schema.scaling import Scaling
from testbed.schema.scenario import RunSettings, Scenario
from testbed.simulator.predict import Forecast, Simulator
from testbed.topology.packets import (
    all_states,
    impaired_links,
    iteration_at_slowest_s,
    largest_packet_bytes,
    may_drop,
)
from testbed.validity import overhead

# torch copies each all-gather's result while the links idle, for about the share of the capacity that they use.
_CAPACITY_USED_BY_SHARDS = 0.02
_PACKET_GRAIN = 0.02
_SMALL_PACKET_BYTES = 20_000  # below this, the ACK for each packet takes a noticeable share of a ring's links
_SMALL_TOPK_PACKET_BYTES = 4400  # three segments: top-k leaves its links idle for much of the time
_COPYING = 0.03
_SHORTEST_ITERATION_S = 0.25
_LONGEST_ITERATION_S = 2.0
_SHORTEST_UNPACED_S = 0.1
PACING_MARGIN = 2.0  # paced compute may use half of the cores
_SLOWEST_BPS = 1e6
_RANK_BYTES = 30e6
_LONG_RUN_ITERATIONS, _SHORT_RUN_ITERATIONS = 30, 2
_STEPS = (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.4, 8)

IDEAL_MACHINE = Calibration(collective_s=0.0, capacity_bytes_per_s=1e30)
"""What is beyond a limit even on this can be refused before the real one is calibrated."""


class Aims(NamedTuple):
    """How much of each kind of overhead a scaling aims to stay below. The trust checks allow more."""

    collective_cost: float
    collectives_busy: float
    capacity_used: float
    capacity_used_by_packets: float
    """With a relay or with small packets, where the calibration has paid for most timers and wake-ups."""
    ping_cost: float


class Scaler:
    """The scaler of the real clock."""

    # Shaped links cost far more CPU for each byte than the calibration's unshaped ones, in timers and wake-ups.
    aims = Aims(
        collective_cost=0.04,
        collectives_busy=0.3,
        capacity_used=0.12,
        capacity_used_by_packets=0.25,
        ping_cost=0.025,
    )

    def __init__(
        self,
        scenario: Scenario,
        free_memory_bytes: int,
        *,
        collective_cost: float = 1.0,
        capacity_used: float | None = None,
        quickest: bool = False,
    ) -> None:
        """`collective_cost` and `capacity_used` are for a caller that needs lower aims than the usual."""
        self._longest_s = _SHORTEST_ITERATION_S if quickest else _LONGEST_ITERATION_S
        self.scenario = scenario
        self.model = Simulator(scenario)
        self._memory_limit = limits.MAX_MEMORY_SHARE * free_memory_bytes
        self._collective_cost = min(collective_cost, self.aims.collective_cost)
        if any(job.parallel and job.parallel.size("fsdp") > 1 for job in scenario.jobs):
            capacity_used = capacity_used or _CAPACITY_USED_BY_SHARDS
        by_packets = may_drop(scenario.topology) or impaired_links(scenario.topology)
        self._capacity_used = capacity_used or (
            self.aims.capacity_used_by_packets if by_packets else self.aims.capacity_used
        )
        self._slowest_bps = min(link.rate_bps for link in all_states(scenario.topology))
        self.forecasts = {policy.name: self.model.forecast(policy) for policy in scenario.policies}
        """For each policy, those of its jobs."""
        self._all = [forecast for forecasts in self.forecasts.values() for forecast in forecasts]
        self.span_s = self.model.span_s
        self._fastest_s = min(forecast.iteration_s for forecast in self._all)
        self._at_slowest_s = min(
            iteration_at_slowest_s(scenario.topology, each.timeline.marks_s, each.iteration_s) for each in self._all
        )
        self._bursts = [
            overhead.Bursts(scenario.topology, job, forecast.timeline)
            for forecasts in self.forecasts.values()
            for job, forecast in zip(scenario.jobs, forecasts, strict=True)
        ]
        self.load = overhead.Load(scenario, [forecast.plan for forecast in self._all])

    @classmethod
    def checked(cls, scenario: Scenario, free_memory_bytes: int, **options: Any) -> Self:
        """Refuses what is beyond a limit on any machine. A long run is judged first by a short one like it."""
        run = scenario.run
        if run.iterations * run.repeats > _LONG_RUN_ITERATIONS:
            short = run.model_copy(update={"iterations": min(run.iterations, _SHORT_RUN_ITERATIONS), "repeats": 1})
            jobs = tuple(job.model_copy(update={"compute_jitter": 0.0}) for job in scenario.jobs)
            sample = cls(scenario.model_copy(update={"run": short, "jobs": jobs}), free_memory_bytes, **options)
            sample.check(sample.choose(IDEAL_MACHINE), IDEAL_MACHINE, run)
        scaler = cls(scenario, free_memory_bytes, **options)
        scaler.check(scaler.choose(IDEAL_MACHINE), IDEAL_MACHINE)
        return scaler

    def choose(self, calibration: Calibration) -> Scaling:
        """The quickest scaling that the machine carries, within what the user fixed."""
        if self.scenario.run.slow is not None:
            return self._thinned(self.scenario.run.slow, calibration)
        # Short iterations are stretched for the timers' sake, and long ones shortened for the user's. TCP's
        # own timers cannot be shortened with them, so that is only for networks that never wake those.
        shortened = 1.0 if self.load.why_not_thin else min(1.0, self._longest_s / self._fastest_s)
        # At the slowest, gloo's own messages take long enough on the wire.
        stretched = min(_SHORTEST_ITERATION_S / self._fastest_s, self._slowest_bps / _SLOWEST_BPS)
        if self.load.trains:
            shortened = self._least_slow_for_training(calibration)
            if shortened == 1:
                return Scaling()
        for slow in ladder(max(stretched, shortened, limits.MIN_SLOW)):
            scaling = self._thinned(slow, calibration)
            if self._slowest_bps / slow <= _SLOWEST_BPS or self._carries(scaling, calibration):
                break
        return scaling

    def more(self, scaling: Scaling, causes: Collection[str]) -> Scaling | None:
        """A scaling that helps against these causes of doubt, or None if the user has fixed what could."""
        run, slow, thin = self.scenario.run, scaling.slow, scaling.thin
        if "thin" in causes and run.thin is None and run.slow is None and thin > 1:
            return Scaling(slow=2 * slow, thin=max(1.0, thin / 2))
        if ("load" in causes or "slow" in causes) and run.slow is None:
            return Scaling(slow=2 * slow, thin=thin)
        if "load" in causes and "thin" not in causes and run.thin is None and not self.load.why_not_thin:
            return Scaling(slow=slow, thin=2 * thin)
        return None

    def largest_packet_bytes(self, scaling: Scaling) -> int:
        most = min(each.largest_packet_bytes for each in self._bursts)
        return largest_packet_bytes(self.scenario.topology, scaling, self._at_slowest_s, most)

    def memory_bytes(self, scaling: Scaling) -> float:
        """What the ranks of one run need together."""
        trained = sum(len(job.ranks) * job.training.memory_bytes for job in self.scenario.jobs if job.training)
        return self._tensor_bytes() / scaling.thin + self._ranks() * _RANK_BYTES + trained

    def check(self, scaling: Scaling, calibration: Calibration, longer: RunSettings | None = None) -> None:
        """Refuse what is beyond a limit, also with the iterations and repeats of `longer`."""
        if (memory := self.memory_bytes(scaling)) > self._memory_limit:
            remedy = "a smaller workload" if self.load.why_not_thin else "more --thin"
            raise InputError(
                f"with {scaling} the ranks need {format_size(round(memory))} of memory, and the limit is "
                f"{format_size(round(self._memory_limit))} ({limits.MAX_MEMORY_SHARE:.0%} of what is free): "
                f"use {remedy}, or fewer workers"
            )
        if (duration_s := self.duration_s(scaling, calibration, longer)) > limits.MAX_DURATION_S:
            raise InputError(
                f"with {scaling} this would take {format_duration(duration_s)}, and the limit is "
                f"{format_duration(limits.MAX_DURATION_S)}: ask for fewer iterations, repeats, policies, "
                "buckets or workers, or use `testbed predict`"
            )
        if (slowest_bps := scaling.rate_bps(self._slowest_bps)) < limits.MIN_SCALED_RATE_BPS:
            raise InputError(
                f"with {scaling} a link would run at {format_rate(slowest_bps)}, and the limit is "
                f"{format_rate(limits.MIN_SCALED_RATE_BPS)}: lower --thin or --slow"
            )

    def duration_s(self, scaling: Scaling, calibration: Calibration, longer: RunSettings | None = None) -> float:
        run = longer or self.scenario.run
        more = run.iterations - self.scenario.run.iterations
        runs_s = [self.run_s(policy, scaling, calibration, more) for policy in self.forecasts]
        return max(*runs_s, run.repeats * sum(runs_s) / self.at_once())

    def at_once(self) -> int:
        """How many runs can go side by side."""
        return 1

    def run_s(self, policy: str, scaling: Scaling, calibration: Calibration, more_iterations: int = 0) -> float:
        """How long the user is expected to wait for one repeat of one policy."""
        lanes = len(self.forecasts[policy][0].plan.lanes)
        start_s = self._ranks() * (0.08 + 0.2 * self.load.trains + 0.007 * lanes)
        iterations_s = (self._iterations(policy) + more_iterations) * self.iteration_s(policy, scaling, calibration)
        return start_s + max(iterations_s, self.span_s * scaling.slow)

    def iteration_s(self, policy: str, scaling: Scaling, calibration: Calibration) -> float:
        """Of the slowest job on the ranks' clock, also if the machine and not the network is the bottleneck."""
        forecasts = self.forecasts[policy]
        machine_s = self._sent_bytes(policy) / scaling.thin / calibration.capacity_bytes_per_s
        machine_s += sum(map(_collectives, forecasts)) * calibration.collective_s
        return max(machine_s, *(forecast.iteration_s * scaling.slow for forecast in forecasts))

    def window_s(self, scaling: Scaling) -> float:
        """How often a run samples its queues."""
        return WINDOW_S

    def _iterations(self, policy: str) -> int:
        plans = [forecast.plan for forecast in self.forecasts[policy]]
        return plans[0].lead_in + sum(self.model.lengths(plans))

    def _sent_bytes(self, policy: str) -> float:
        """By all ranks in one iteration of each job, unthinned."""
        return sum(
            _compressed_bytes(forecast)
            if forecast.plan.compresses
            else 2 * (job.workers - (not job.servers)) * job.workload.bytes
            for job, forecast in zip(self.scenario.jobs, self.forecasts[policy], strict=True)
        )

    def _least_slow_for_training(self, calibration: Calibration) -> float:
        """1 lets it run freely, and any more paces it."""
        free_running = self.load.crowding <= 1 and self._fastest_s >= _SHORTEST_UNPACED_S
        if free_running and self._carries(Scaling(), calibration):
            return 1.0
        return PACING_MARGIN * max(1.0, self.load.crowding)

    def _thin_for_memory(self) -> float:
        return 2 * self._tensor_bytes() / self._memory_limit

    def _thinned(self, slow: float, calibration: Calibration) -> Scaling:
        thin = self.scenario.run.thin
        if thin is None and not self.load.why_not_thin:
            for_cpu = self.load.capacity_used(Scaling(slow=slow), calibration) / self._capacity_used
            copies = (overhead.copying(each.timeline, calibration) for each in self._all if each.plan.compresses)
            for_cpu = max(for_cpu, max(copies, default=0.0) / slow / _COPYING)
            thin = next(ladder(max(1.0, for_cpu, self._thin_for_memory())))
        return Scaling(slow=slow, thin=thin or 1)

    def _carries(self, scaling: Scaling, calibration: Calibration) -> bool:
        if self.load.capacity_used(scaling, calibration) > self._capacity_used:
            return False
        if self.load.ping_cost(scaling, calibration) > self.aims.ping_cost:
            return False
        largest = self.largest_packet_bytes(scaling)
        grain = max(
            overhead.packet_grain(self.scenario, scaling, largest, each.plan, each.iteration_s)
            for each in self._all
        )
        small = _SMALL_TOPK_PACKET_BYTES if all(each.plan.compresses for each in self._all) else _SMALL_PACKET_BYTES
        # Slowing helps these only by allowing less thinning.
        if (grain > _PACKET_GRAIN or largest < small) and self._thinned(
            limits.MAX_SCALE, calibration
        ).thin < scaling.thin:
            return False
        cost_s = calibration.collective_s / scaling.slow
        for forecasts in self.forecasts.values():
            busy = (overhead.collectives_busy(each.timeline, each.plan, scaling, calibration) for each in forecasts)
            if sum(busy) > self.aims.collectives_busy:
                return False
        if any(job.parallel for job in self.scenario.jobs):  # their groups cost less than `cost_s` each
            costs = (overhead.collective_cost(each.timeline, scaling, calibration, each.plan) for each in self._all)
            free = max(each.share(scaling, 0) for each in self._bursts)
            return max(costs) <= self._collective_cost and free <= overhead.AIM
        return not cost_s or all(
            overhead.collective_cost(forecast.timeline, scaling, calibration, forecast.plan)
            <= self._collective_cost
            for policy in self.scenario.policies
            for forecast in self.model.forecast(policy, overhead_s=cost_s)
        )

    def _ranks(self) -> int:
        return sum(len(job.ranks) for job in self.scenario.jobs)

    def _tensor_bytes(self) -> float:
        buffers = max(len(forecast.plan.buffers) for forecast in self._all)
        # Servers receive every worker's gradient beside their own sums.
        copies = [buffers * len(job.ranks) + job.workers * bool(job.servers) for job in self.scenario.jobs]
        return sum(count * job.rank_bytes for count, job in zip(copies, self.scenario.jobs, strict=True))


def _collectives(forecast: Forecast) -> float:
    """In each iteration."""
    return overhead.collectives(forecast.timeline, forecast.plan) / (len(forecast.timeline.marks_s) - 1)


def _compressed_bytes(forecast: Forecast) -> float:
    """That all workers send in each iteration."""
    spans = overhead.timed_transfers(forecast.timeline)
    sent = sum(span.bytes * payload for span in spans for *_, payload in connections(span.kind, span.members))
    return sent / (len(forecast.timeline.marks_s) - 1)


def ladder(least: float) -> Iterator[float]:
    """Round factors from `least` up to the limit, which always ends them."""
    for decade in range(math.floor(math.log10(least)), round(math.log10(limits.MAX_SCALE))):
        for step in _STEPS:
            if (factor := float(f"{step}e{decade}")) >= least:
                yield factor
    yield limits.MAX_SCALE

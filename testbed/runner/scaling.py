"""Choose `--slow` and `--thin`, and tell what a choice will cost in time and memory."""

import math
from collections.abc import Iterator

from testbed.errors import InputError
from testbed.model.predict import JobModel
from testbed.results.format import Calibration
from testbed.runner import strain
from testbed.spec import limits
from testbed.spec.scaling import Scaling
from testbed.spec.scenario import Scenario
from testbed.spec.units import format_duration, format_rate, format_size

# Shaped links cost far more CPU for each byte than the calibration's unshaped ones, in timers and wake-ups.
_CAPACITY_USED = 0.12
_COLLECTIVE_COST = 0.04
_COLLECTIVES_BUSY = 0.3
_PACKET_GRAIN = 0.02
_SHORTEST_ITERATION_S = 0.25
_LONGEST_ITERATION_S = 2.0
_RANK_BYTES = 30e6
_STEPS = (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.4, 8)

IDEAL_MACHINE = Calibration(collective_s=0.0, capacity_bytes_per_s=1e30)
"""What is beyond a limit even on this can be refused before the real one is calibrated."""


class Scaler:
    def __init__(self, scenario: Scenario, free_memory_bytes: int) -> None:
        self._scenario = scenario
        self._job = scenario.jobs[0]
        self._model = JobModel(self._job, scenario.topology)
        self._memory_limit = limits.MAX_MEMORY_SHARE * free_memory_bytes
        self.forecasts = {policy.name: self._model.forecast(policy) for policy in scenario.policies}

    def choose(self, calibration: Calibration) -> Scaling:
        """The quickest scaling that the machine carries, within what the user fixed."""
        if self._scenario.run.slow is not None:
            return self._thinned(self._scenario.run.slow, calibration)
        fastest_s = min(forecast.iteration_s for forecast in self.forecasts.values())
        # Short iterations are stretched for the timers' sake, and long ones shortened for the user's.
        least = max(_SHORTEST_ITERATION_S / fastest_s, min(1.0, _LONGEST_ITERATION_S / fastest_s))
        for slow in _ladder(max(least, limits.MIN_SLOW)):
            scaling = self._thinned(slow, calibration)
            if self._carries(scaling, calibration):
                break
        return scaling

    def more(self, scaling: Scaling) -> Scaling | None:
        """Half the load, or None if the user has fixed both factors."""
        if self._scenario.run.slow is None:
            return Scaling(slow=2 * scaling.slow, thin=scaling.thin)
        if self._scenario.run.thin is None:
            return Scaling(slow=scaling.slow, thin=2 * scaling.thin)
        return None

    def check(self, scaling: Scaling, calibration: Calibration) -> None:
        """Refuse what is beyond a limit."""
        memory = self._tensor_bytes() / scaling.thin + len(self._job.ranks) * _RANK_BYTES
        if memory > self._memory_limit:
            raise InputError(
                f"with {scaling} the ranks need {format_size(round(memory))} of memory, and the limit is "
                f"{format_size(round(self._memory_limit))} ({limits.MAX_MEMORY_SHARE:.0%} of what is free): "
                "raise --thin, or use fewer workers"
            )
        if (duration_s := self.duration_s(scaling, calibration)) > limits.MAX_DURATION_S:
            raise InputError(
                f"with {scaling} this would take {format_duration(duration_s)}, and the limit is "
                f"{format_duration(limits.MAX_DURATION_S)}: ask for fewer iterations, repeats, policies, "
                "buckets or workers, or use `testbed predict`"
            )
        slowest_bps = scaling.rate_bps(min(link.rate_bps for link in self._scenario.topology.links))
        if slowest_bps < limits.MIN_SCALED_RATE_BPS:
            raise InputError(
                f"with {scaling} a link would run at {format_rate(slowest_bps)}, and the limit is "
                f"{format_rate(limits.MIN_SCALED_RATE_BPS)}: lower --thin or --slow"
            )

    def duration_s(self, scaling: Scaling, calibration: Calibration) -> float:
        run_s = sum(self.run_s(policy, scaling, calibration) for policy in self.forecasts)
        return self._scenario.run.repeats * run_s

    def run_s(self, policy: str, scaling: Scaling, calibration: Calibration) -> float:
        """The expected real time of one repeat of one policy."""
        run, plan = self._scenario.run, self.forecasts[policy].plan
        iterations = run.warmup + plan.lead_in + run.iterations
        start_s = len(plan.roles) * (0.08 + 0.007 * len(plan.lanes))
        return start_s + iterations * self.iteration_s(policy, scaling, calibration)

    def iteration_s(self, policy: str, scaling: Scaling, calibration: Calibration) -> float:
        """In real time, also if the machine and not the network is the bottleneck."""
        ranks = len(self._job.ranks)
        sent = 2 * (ranks - 1) * self._job.workload.bytes / scaling.thin
        machine_s = sent / calibration.capacity_bytes_per_s + self._collectives(policy) * calibration.collective_s
        return max(self.forecasts[policy].iteration_s * scaling.slow, machine_s)

    def _thinned(self, slow: float, calibration: Calibration) -> Scaling:
        if (thin := self._scenario.run.thin) is None:
            for_cpu = strain.capacity_used(self._scenario, Scaling(slow=slow), calibration) / _CAPACITY_USED
            thin = next(_ladder(max(1.0, for_cpu, 2 * self._tensor_bytes() / self._memory_limit)))
        return Scaling(slow=slow, thin=thin)

    def _carries(self, scaling: Scaling, calibration: Calibration) -> bool:
        if strain.capacity_used(self._scenario, scaling, calibration) > _CAPACITY_USED:
            return False
        cost_s = calibration.collective_s / scaling.slow
        for name, forecast in self.forecasts.items():
            grain = strain.packet_grain(self._scenario, scaling, forecast.plan, forecast.iteration_s)
            # Slowing helps the grain only by allowing less thinning.
            if grain > _PACKET_GRAIN and self._may_thin_less(scaling, calibration):
                return False
            if self._collectives(name) * cost_s > _COLLECTIVES_BUSY * forecast.iteration_s:
                return False
        return not cost_s or all(
            strain.collective_cost(self._model.forecast(policy, overhead_s=cost_s).timeline, scaling, calibration)
            <= _COLLECTIVE_COST
            for policy in self._scenario.policies
        )

    def _may_thin_less(self, scaling: Scaling, calibration: Calibration) -> bool:
        return self._thinned(limits.MAX_SCALE, calibration).thin < scaling.thin

    def _collectives(self, policy: str) -> float:
        timeline = self.forecasts[policy].timeline
        return len(strain.timed_transfers(timeline)) / (len(timeline.marks_s) - 1)

    def _tensor_bytes(self) -> float:
        buffers = max(len(forecast.plan.buffers) for forecast in self.forecasts.values())
        return len(self._job.ranks) * buffers * self._job.workload.bytes


def _ladder(least: float) -> Iterator[float]:
    """Round factors from `least` up to the limit, which always ends them."""
    for decade in range(math.floor(math.log10(least)), round(math.log10(limits.MAX_SCALE))):
        for step in _STEPS:
            if (factor := float(f"{step}e{decade}")) >= least:
                yield factor
    yield limits.MAX_SCALE

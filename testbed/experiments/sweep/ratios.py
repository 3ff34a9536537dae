"""The ratio of compute to communication, (F + B) / C: where its peak is, and which rate gives it."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from testbed.analysis.statistics import is_tie
from testbed.core.errors import InputError
from testbed.core.limits import MAX_RATE_BPS, MIN_RATE_BPS
from testbed.core.units import format_rate
from testbed.schedulers.buckets import Bucket, cut
from testbed.schema.scenario import Scenario
from testbed.simulator.predict import Simulator
from testbed.workloads import closed_form, workload_of

SPAN = 5.0
"""Placed ratios reach this factor below and above the peak."""
PROBE_BPS = 1e10
_CLOSE = 1e-6


def compute_ms(scenario: Scenario) -> float:
    workload = scenario.jobs[0].workload
    return workload.forward_ms + workload.backward_ms


def transfer_ms(simulator: Simulator) -> float:
    return 1000 * simulator.scenario.jobs[0].workload.bytes * simulator.contexts[0].seconds_per_byte


def peak_ratio(scenario: Scenario) -> float:
    """The ratio at which the optimal order gains most over a barrier, or over serial if that is a tie."""
    job, workload = scenario.jobs[0], workload_of(scenario.jobs[0])
    buckets, layers = cut(job.workload.layers, job.buckets), cut(job.workload.layers, "layer")
    at_one = compute_ms(scenario) / 1000 / job.workload.bytes
    if not at_one or not workload.replicated:  # the closed forms know only data parallelism
        return 1.0

    def gain(over_s: Callable[[Sequence[Bucket], float], float], ratio: float) -> float:
        return over_s(buckets, at_one / ratio) / closed_form.optimal_s(layers, at_one / ratio)

    best = _highest(partial(gain, closed_form.barrier_s))
    if is_tie(gain(closed_form.barrier_s, best), 1):
        best = _highest(partial(gain, closed_form.serial_s))
    # The exchange overlaps with one micro-batch's compute only, and the slowest worker sets the pace.
    return float(f"{best * workload.micro_batches / job.straggler:.3g}")


def around(peak: float, count: int) -> list[float]:
    """Ratios at the peak and on both sides of it. They lie closer near it, where the gain changes fastest."""
    half = count // 2
    offsets = [(index - half) / max(half, 1) for index in range(count)]
    digits = 3 if count <= 50 else 6
    return [float(f"{peak * SPAN ** (offset * (1 + abs(offset)) / 2):.{digits}g}") for offset in offsets]


def rates_for(wanted: Sequence[float], at: Callable[[float], Scenario]) -> list[float]:
    """The rate for each of these rising ratios. `at` gives the scenario at a rate."""
    low_bps, high_bps = _rate_for(wanted[0], at), _rate_for(wanted[-1], at)
    if math.isclose(low_bps / wanted[0], high_bps / wanted[-1], rel_tol=2 * _CLOSE):
        return [_rounded(ratio * high_bps / wanted[-1]) for ratio in wanted]
    return [_rate_for(ratio, at) for ratio in wanted]


def rate_text(rate_bps: float) -> str:
    """A rate as --rate takes it, without loss."""
    return f"{rate_bps / 1e9:.12g}gbit"


def _rate_for(ratio: float, at: Callable[[float], Scenario]) -> float:
    rate_bps = PROBE_BPS
    for _ in range(60):  # one step is enough, unless some links keep a rate of their own
        scenario = at(rate_bps)
        name = scenario.jobs[0].workload.name
        if not (own := compute_ms(scenario) / transfer_ms(Simulator(scenario))):
            raise InputError(f"{name} has no compute time, so no rate changes its ratio")
        if math.isclose(own, ratio, rel_tol=_CLOSE):
            return rate_bps
        rate_bps = min(max(_rounded(rate_bps * ratio / own), MIN_RATE_BPS), MAX_RATE_BPS)
    raise InputError(
        f"no rate from {format_rate(MIN_RATE_BPS)} to {format_rate(MAX_RATE_BPS)} gives {name} a ratio of "
        f"{ratio:g}: the nearest is {own:.3g}. Choose other ratios, and leave out measured costs and links with "
        "a rate of their own"
    )


def _rounded(rate_bps: float) -> float:
    return float(f"{rate_bps:.7g}")


def _highest(gain: Callable[[float], float]) -> float:
    """The ratio of the highest gain. Of equal peaks, it is the one nearest to 1."""
    best = 1.0
    for factor in (1.6, 1.125, 1.03, 1.0075):
        near = [best * factor**step for step in range(-4, 5)]
        best = max(near, key=lambda ratio: (round(gain(ratio), 9), -abs(math.log(ratio))))
    return best
